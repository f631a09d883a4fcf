// Decodes the types of quant_types.h and codebook_types.h in AVX-512, 64 weights at a time.
#pragma once

#include <immintrin.h>

#include "codebook_types.h"

namespace offload {
namespace {

typedef uint16_t WideShorts __attribute__((vector_size(64)));

template <class T> inline __m512i joined(T low, T high) {
  return _mm512_inserti64x4(_mm512_castsi256_si512((__m256i)low), (__m256i)high, 1);
}

inline __m512i both_halves(const uint8_t* p) { return _mm512_broadcast_i64x4(read<__m256i>(p)); }

inline __m512i by_half(int32_t low, int32_t high) {
  return _mm512_inserti64x4(_mm512_set1_epi32(low), _mm256_set1_epi32(high), 1);
}

// Looks the low nibble of each byte up among sixteen levels.
inline __m512i levels_of(const void* levels, __m512i nibbles) {
  return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(levels)),
                             nibbles & _mm512_set1_epi8(15));
}

// Puts the low and then the high nibble of each of 32 bytes in the low bits of two.
inline __m512i wide_paired_nibbles(const uint8_t* first, const uint8_t* second) {
  const __m512i each =
      _mm512_cvtepu8_epi16(_mm256_setr_m128i(read<__m128i>(first), read<__m128i>(second)));
  return each | _mm512_slli_epi16(each, 4);
}

// Puts every low nibble of 16 bytes in the low bits of a byte, then every high one, and so again.
inline __m512i wide_split_nibbles(const uint8_t* first, const uint8_t* second) {
  const __m512i bytes = _mm512_mask_broadcast_i32x4(_mm512_broadcast_i32x4(read<__m128i>(first)),
                                                    0xff00, read<__m128i>(second));
  return _mm512_srlv_epi64(bytes, _mm512_setr_epi64(0, 0, 4, 4, 0, 0, 4, 4));
}

// Returns the k-th 64 of fields that fill the lowest bits of 32 bytes, then the next, and so on.
template <int Width> inline __m512i wide_planes(const uint8_t* p, int k) {
  const int from = 2 * k * Width % 8;
  return _mm512_srlv_epi32(both_halves(p + 2 * k * Width / 8 * 32), by_half(from, from + Width)) &
         _mm512_set1_epi8((1 << Width) - 1);
}

// Adds `value` to the k-th 64 codes, where a plane of single bits is set.
inline __m512i with_plane(__m512i codes, const uint8_t* p, int k, int value) {
  const __m512i bits = by_half(0x01010101u << 2 * k, 0x02020202u << 2 * k);
  return _mm512_mask_add_epi8(codes, _mm512_test_epi8_mask(both_halves(p), bits), codes,
                              _mm512_set1_epi8(value));
}

// Looks 32 indices up among `Count` words. A permutation takes 64, and higher bits choose its
// result.
template <int Count> inline __m512i words_at(const uint16_t* table, __m512i indices) {
  if constexpr (Count == 64) {
    return _mm512_permutex2var_epi16(read<__m512i>(table), indices, read<__m512i>(table + 32));
  } else {
    return _mm512_mask_blend_epi16(_mm512_test_epi16_mask(indices, _mm512_set1_epi16(Count / 2)),
                                   words_at<Count / 2>(table, indices),
                                   words_at<Count / 2>(table + Count / 2, indices));
  }
}

// Each of these returns the k-th 64 codes of a chunk.

template <class B> inline __m512i wide_codes(Q8_0<B>, const uint8_t* p, int k) {
  return joined(read<Bytes>(p + 68 * k + 2), read<Bytes>(p + 68 * k + 36)) ^ _mm512_set1_epi8(-128);
}

template <class B, int Bits, bool HasOffset, int Size>
inline __m512i wide_codes(Simple<B, Bits, HasOffset, Size>, const uint8_t* p, int k) {
  const uint8_t *first = p + Size * (2 * k + 1) - 16, *second = first + Size;
  const __m512i codes = wide_split_nibbles(first, second) & _mm512_set1_epi8(15);
  if (Bits == 4) return codes;
  const __mmask64 fifths = read<uint32_t>(first - 4) | uint64_t(read<uint32_t>(second - 4)) << 32;
  return _mm512_mask_add_epi8(codes, fifths, codes, _mm512_set1_epi8(16));
}

template <class B> inline __m512i wide_codes(Q1_0<B>, const uint8_t* p, int k) {
  return _mm512_maskz_mov_epi8(read<uint64_t>(p + k / 2 * 18 + 2 + k % 2 * 8), _mm512_set1_epi8(2));
}

template <class B> inline __m512i wide_codes(Q2_0<B>, const uint8_t* p, int k) {
  const __m512i each = _mm512_cvtepu8_epi32(read<__m128i>(p + 18 * k + 2));
  const __m512i twice = each | _mm512_slli_epi32(each, 12);
  return (twice | _mm512_slli_epi32(twice, 6)) & _mm512_set1_epi8(3);
}

template <class B> inline __m512i wide_codes(Q2_K<B>, const uint8_t* p, int k) {
  return wide_planes<2>(p + 16, k);
}

template <class B> inline __m512i wide_codes(Q3_K<B>, const uint8_t* p, int k) {
  return with_plane(wide_planes<2>(p + 32, k), p, k, 4);
}

template <class B> inline __m512i wide_codes(SixBitScaled<B, 4>, const uint8_t* p, int k) {
  return wide_planes<4>(p + 16, k);
}

template <class B> inline __m512i wide_codes(SixBitScaled<B, 5>, const uint8_t* p, int k) {
  return with_plane(wide_planes<4>(p + 48, k), p + 16, k, 16);
}

template <class B> inline __m512i wide_codes(Q6_K<B>, const uint8_t* p, int k) {
  const __m512i low = _mm512_srli_epi32(read<__m512i>(p + k / 2 * 64), k % 2 * 4);
  const __m512i top =
      _mm512_rolv_epi32(both_halves(p + 128 + k / 2 * 32), k % 2 ? by_half(0, 30) : by_half(4, 2));
  return (low & _mm512_set1_epi8(0x0f)) | (top & _mm512_set1_epi8(0x30));
}

template <class B> inline __m512i wide_codes(IQ4_NL<B>, const uint8_t* p, int k) {
  return levels_of(kUnevenLevels, wide_split_nibbles(p + 36 * k + 2, p + 36 * k + 20));
}

template <class B> inline __m512i wide_codes(IQ4_XS<B>, const uint8_t* p, int k) {
  return levels_of(kUnevenLevels, wide_split_nibbles(p + 32 * k + 8, p + 32 * k + 24));
}

template <class B> inline __m512i wide_codes(TQ1_0<B>, const uint8_t* p, int k) {
  const __m512i bytes = joined(TQ1_0<B>::fractions(p, 2 * k), TQ1_0<B>::fractions(p, 2 * k + 1));
  const auto above = [&](int n) { return _mm512_cmpgt_epu8_mask(bytes, _mm512_set1_epi8(n)); };
  const __m512i ones = _mm512_maskz_mov_epi8(above(85), _mm512_set1_epi8(1));
  return _mm512_mask_add_epi8(ones, above(170), ones, ones);
}

template <class B> inline __m512i wide_codes(TQ2_0<B>, const uint8_t* p, int k) {
  return wide_planes<2>(p, k);
}

template <class B, bool IsPaired>
inline __m512i wide_codes(Mxfp4<B, IsPaired>, const uint8_t* p, int k) {
  const uint8_t *first = p + 34 * k + 1, *second = first + 17;
  return levels_of(kDoubledE2M1, IsPaired ? wide_paired_nibbles(first, second)
                                          : wide_split_nibbles(first, second));
}

template <class B, bool IsScaled>
inline __m512i wide_codes(Nvfp4<B, IsScaled>, const uint8_t* p, int k) {
  const __m256i bytes = read<__m256i>(Nvfp4<B, IsScaled>::nibbles_of(p, 2 * k));
  const __m512i doubled = _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 0, 1, 1, 2, 2, 3, 3),
                                                   _mm512_castsi256_si512(bytes));
  return levels_of(kDoubledE2M1,
                   _mm512_srlv_epi64(doubled, _mm512_setr_epi64(0, 4, 0, 4, 0, 4, 0, 4)));
}

template <class B> inline __m512i wide_codes(PairedNvfp4<B>, const uint8_t* p, int k) {
  return levels_of(kDoubledE2M1, wide_paired_nibbles(p + 32 * k + 20, p + 32 * k + 36));
}

template <class B> inline __m512i wide_codes(SymmetricInt4<B>, const uint8_t* p, int k) {
  return wide_paired_nibbles(p + 36 * k + 2, p + 36 * k + 20) & _mm512_set1_epi8(15);
}

// Any other type is decoded in two halves.
template <class F> inline __m512i wide_codes(F, const uint8_t* p, int k) {
  return joined(F::codes(p, 2 * k), F::codes(p, 2 * k + 1));
}

// `prepare` and `codes`, as a quant type has them.
template <class F> struct Wide {
  static const uint8_t* prepare(const uint8_t* p) { return p; }
  static __m512i codes(const uint8_t* p, int k) { return wide_codes(F(), p, k); }
};

template <class B, template <class> class Type> struct Wide<Indexed<B, Type>> {
  using F = Indexed<B, Type>;
  static constexpr int width = F::width;
  // Permuting a small codebook is faster than loading each entry.
  static constexpr bool permutes = F::shape.entries <= 512;

  // Returns the values of the `part`-th 64 weights that 32 words of the codebook hold.
  static __m512i values_of(__m512i words, int part, __m128i levels) {
    constexpr int bits = 16 / width;
    constexpr WideShorts owners = shorts_by<WideShorts>([](int n) { return n / (width / 2); });
    constexpr WideShorts shifts =
        shorts_by<WideShorts>([](int n) { return n % (width / 2) * bits; });
    const uint16_t first = part * 64 / width;
    const __m512i own = _mm512_permutexvar_epi16((__m512i)(owners + first), words);
    return levels_of(&levels,
                     _mm512_srlv_epi16(own, (__m512i)shifts) & _mm512_set1_epi8((1 << bits) - 1));
  }

  // With `permutes`, the indices are replaced by their words.
  static typename F::Prepared prepare(const uint8_t* p) {
    return prepare(p, [](auto&) {});
  }

  // The same, but `reorder` may first move the indices, and their signs or steps.
  template <class Reorder> static typename F::Prepared prepare(const uint8_t* p, Reorder reorder) {
    __m512i indices[8 / width];
    UNROLL for (int k = 0; k < 8 / width; ++k) {
      indices[k] = joined(F::indices(p, 2 * k), F::indices(p, 2 * k + 1));
    }
    reorder(indices);
    typename F::Prepared block;
    UNROLL for (int k = 0; k < 8 / width; ++k) {
      if constexpr (permutes) indices[k] = words_at<F::shape.entries>(F::book().words, indices[k]);
      write(block.indices + 32 * k, indices[k]);
    }
    if constexpr (F::has_signs || F::has_steps) {
      Bytes by_eight;
      if constexpr (F::has_signs) by_eight = F::signs(p);
      else by_eight = F::steps(p);
      reorder(by_eight);
      write(block.by_eight, by_eight);
    }
    return block;
  }

  static __m512i codes(const typename F::Prepared& block, int k) {
    constexpr int parts = width / 2; // of 64 weights, in 32 words
    constexpr int zero = F::has_signs ? F::zero : 0;
    const __m512i values =
        permutes ? values_of(read<__m512i>(block.indices + k / parts * 32), k % parts,
                             _mm_add_epi8(read<__m128i>(F::book().levels), _mm_set1_epi8(zero)))
                 : _mm512_add_epi8(joined(F::entries(block, 2 * k), F::entries(block, 2 * k + 1)),
                                   _mm512_set1_epi8(zero));
    if constexpr (F::has_signs) {
      const __mmask64 signs = read<uint64_t>(block.by_eight + 8 * k);
      return _mm512_mask_sub_epi8(values, signs, _mm512_set1_epi8(2 * zero), values);
    } else if constexpr (F::has_steps) {
      constexpr WideShorts owners = shorts_by<WideShorts>([](int n) { return n / 4 * 0x101; });
      const __m512i steps = _mm512_set1_epi64(read<int64_t>(block.by_eight + 8 * k));
      return values | _mm512_shuffle_epi8(steps, (__m512i)owners);
    } else {
      return values;
    }
  }
};

} // namespace
} // namespace offload
