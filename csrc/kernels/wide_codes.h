// Decodes some of the types of quant_types.h and codebook_types.h in AVX-512, 64 weights at a time.
// Each `Wide::codes` calls action(k, codes) for the k-th 64 weights of a chunk.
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

template <class Each> constexpr WideShorts wide_shorts_by(Each each) {
  return shorts_by<WideShorts>(each);
}

// Looks the low nibble of each byte up among sixteen levels.
inline __m512i levels_of(const void* levels, __m512i nibbles) {
  return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(levels)),
                             nibbles & _mm512_set1_epi8(15));
}

// Puts the low and then the high nibble of each of 32 bytes in the low bits of two.
inline __m512i wide_paired_nibbles(const uint8_t* p) {
  const __m512i each = _mm512_cvtepu8_epi16(read<__m256i>(p));
  return each | _mm512_slli_epi16(each, 4);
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

template <class F> struct Wide {
  static constexpr bool exists = false;
};

struct HasWideCodes {
  static constexpr bool exists = true;
  static const uint8_t* prepare(const uint8_t* p) { return p; }
};

template <class B, template <class> class Type> struct Wide<Indexed<B, Type>> : HasWideCodes {
  using F = Indexed<B, Type>;
  static constexpr int width = F::width;
  // Permuting a small codebook is faster than loading each entry.
  static constexpr bool permutes = F::shape.entries <= 512;

  // Returns the values of the `part`-th 64 weights that 32 words of the codebook hold.
  static __m512i values_of(__m512i words, int part) {
    constexpr int bits = 16 / width;
    constexpr WideShorts owners = wide_shorts_by([](int n) { return n / (width / 2); });
    constexpr WideShorts shifts = wide_shorts_by([](int n) { return n % (width / 2) * bits; });
    const __m512i own =
        _mm512_permutexvar_epi16((__m512i)(owners + uint16_t(part * 64 / width)), words);
    return levels_of(F::book().levels,
                     _mm512_srlv_epi16(own, (__m512i)shifts) & _mm512_set1_epi8((1 << bits) - 1));
  }

  // With `permutes`, the indices are replaced by their words.
  static typename F::Prepared prepare(const uint8_t* p) {
    typename F::Prepared block = F::prepare(p);
    if constexpr (permutes) {
      UNROLL for (int k = 0; k < 8 / width; ++k) {
        const __m512i indices = joined(F::indices(p, 2 * k), F::indices(p, 2 * k + 1));
        write(block.indices + 32 * k, words_at<F::shape.entries>(F::book().words, indices));
      }
    }
    return block;
  }

  template <class Action> static void codes(const typename F::Prepared& block, Action action) {
    UNROLL for (int k = 0; k < 4; ++k) {
      constexpr int parts = width / 2; // of 64 weights, in 32 words
      __m512i values = permutes
                           ? values_of(read<__m512i>(block.indices + k / parts * 32), k % parts)
                           : joined(F::entries(block, 2 * k), F::entries(block, 2 * k + 1));
      if constexpr (F::has_signs) {
        const __m512i zero = _mm512_set1_epi8(F::zero);
        const __mmask64 signs = read<uint64_t>(block.by_eight + 8 * k);
        values = _mm512_mask_sub_epi8(_mm512_add_epi8(zero, values), signs, zero, values);
      } else if constexpr (F::has_steps) {
        constexpr WideShorts owners = wide_shorts_by([](int n) { return n / 4 * 0x101; });
        const __m512i steps = _mm512_set1_epi64(read<int64_t>(block.by_eight + 8 * k));
        values = values | _mm512_shuffle_epi8(steps, (__m512i)owners);
      }
      action(k, values);
    }
  }
};

template <class B> struct Wide<IQ4_XS<B>> : HasWideCodes {
  template <class Action> static void codes(const uint8_t* p, Action action) {
    UNROLL for (int k = 0; k < 4; ++k) {
      const __m512i bytes = _mm512_castsi256_si512(read<__m256i>(p + 8 + 32 * k));
      const __m512i nibbles = _mm512_srlv_epi64(_mm512_shuffle_i32x4(bytes, bytes, 0x50),
                                                _mm512_setr_epi64(0, 0, 4, 4, 0, 0, 4, 4));
      action(k, levels_of(kUnevenLevels, nibbles));
    }
  }
};

template <class B, bool IsScaled> struct Wide<Nvfp4<B, IsScaled>> : HasWideCodes {
  template <class Action> static void codes(const uint8_t* p, Action action) {
    UNROLL for (int k = 0; k < 4; ++k) {
      const __m256i bytes = read<__m256i>(Nvfp4<B, IsScaled>::nibbles_of(p, 2 * k));
      const __m512i doubled = _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 0, 1, 1, 2, 2, 3, 3),
                                                       _mm512_castsi256_si512(bytes));
      const __m512i nibbles = _mm512_srlv_epi64(doubled, _mm512_setr_epi64(0, 4, 0, 4, 0, 4, 0, 4));
      action(k, levels_of(kDoubledE2M1, nibbles));
    }
  }
};

template <class B> struct Wide<PairedNvfp4<B>> : HasWideCodes {
  template <class Action> static void codes(const uint8_t* p, Action action) {
    UNROLL for (int k = 0; k < 4; ++k) {
      action(k, levels_of(kDoubledE2M1, wide_paired_nibbles(p + 20 + 32 * k)));
    }
  }
};

template <class B> struct Wide<Q1_0<B>> : HasWideCodes {
  template <class Action> static void codes(const uint8_t* p, Action action) {
    UNROLL for (int k = 0; k < 4; ++k) {
      const __mmask64 bits = read<uint64_t>(p + k / 2 * 18 + 2 + k % 2 * 8);
      action(k, _mm512_maskz_mov_epi8(bits, _mm512_set1_epi8(2)));
    }
  }
};

template <class B> struct Wide<Q2_0<B>> : HasWideCodes {
  template <class Action> static void codes(const uint8_t* p, Action action) {
    UNROLL for (int k = 0; k < 4; ++k) {
      const __m512i each = _mm512_cvtepu8_epi32(read<__m128i>(p + 18 * k + 2));
      const __m512i twice = each | _mm512_slli_epi32(each, 12);
      action(k, (twice | _mm512_slli_epi32(twice, 6)) & _mm512_set1_epi8(3));
    }
  }
};

template <class B> struct Wide<TQ2_0<B>> : HasWideCodes {
  template <class Action> static void codes(const uint8_t* p, Action action) {
    UNROLL for (int k = 0; k < 4; ++k) {
      const __m512i shifts = k % 2 ? by_half(4, 6) : by_half(0, 2);
      action(k, _mm512_srlv_epi32(both_halves(p + k / 2 * 32), shifts) & _mm512_set1_epi8(3));
    }
  }
};

template <class B> struct Wide<TQ1_0<B>> : HasWideCodes {
  template <class Action> static void codes(const uint8_t* p, Action action) {
    using F = TQ1_0<B>;
    UNROLL for (int k = 0; k < 4; ++k) {
      const __m512i bytes = joined(F::fractions(p, 2 * k), F::fractions(p, 2 * k + 1));
      const auto above = [&](int n) { return _mm512_cmpgt_epu8_mask(bytes, _mm512_set1_epi8(n)); };
      const __m512i ones = _mm512_maskz_mov_epi8(above(85), _mm512_set1_epi8(1));
      action(k, _mm512_mask_add_epi8(ones, above(170), ones, ones));
    }
  }
};

} // namespace
} // namespace offload
