// `dot_bytes` and `unpack`, 64 weights at a time. In the general loop's 32, they are bound by
// arithmetic and not by memory. It needs AVX-512 with VNNI.
#pragma once

#include <immintrin.h>

#include <type_traits>

#include "packed_loops.h"
#include "wide_codes.h"

namespace offload {
namespace {

// Multiplies a chunk's k-th 64 weights. `scales` has one for each group of the chunk.
template <int Group>
inline __m512 add_sixty_four(__m512 sum, __m512i codes, const ByteChunk& x, __m512 scales, int k) {
  const __m512i lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  const __m512i groups = (__m512i)(((__v16si)lanes * 4 + 64 * k) / Group);
  const __m512i products =
      _mm512_dpbusd_epi32(_mm512_setzero_si512(), codes, _mm512_loadu_si512(x.codes + 64 * k));
  return _mm512_fmadd_ps(_mm512_cvtepi32_ps(products), _mm512_permutexvar_ps(groups, scales), sum);
}

struct WideQ4_K {
  // Eight scales and then eight minimums.
  static __m512 scales_of(const uint8_t* p) {
    // Each lane takes the byte with its low bits, and next to it any byte with its top two.
    constexpr auto from = [](int low, int top = 0x80) {
      return int32_t(0x80800000 | top << 8 | low);
    };
    const __m512i header = _mm512_broadcast_i32x4(read<__m128i>(p));
    const __m512i bytes = _mm512_shuffle_epi8(
        header, _mm512_setr_epi32(from(4), from(5), from(6), from(7), from(12, 4), from(13, 5),
                                  from(14, 6), from(15, 7), from(8), from(9), from(10), from(11),
                                  from(12, 8), from(13, 9), from(14, 10), from(15, 11)));
    const __v16si shifts = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 4, 4, 4, 4};
    const __v16si masks = {63, 63, 63, 63, 15, 15, 15, 15, 63, 63, 63, 63, 15, 15, 15, 15};
    const __v16si six_bits = ((__v16si)bytes >> shifts & masks) | ((__v16si)bytes >> 10 & 0x30);
    const __m256i halves = _mm256_shuffle_epi8(
        _mm512_castsi512_si256(header), _mm512_castsi512_si256(_mm512_inserti32x4(
                                            _mm512_set1_epi16(0x0100), _mm_set1_epi16(0x0302), 1)));
    return _mm512_cvtph_ps(halves) * _mm512_cvtepi32_ps((__m512i)six_bits);
  }

  static void add(const uint8_t* p, const uint8_t*, const ByteChunk& x, Index, __m512 (&sums)[2]) {
    // The high nibbles stay where they are, so their scales are a sixteenth.
    constexpr float high = 1.f / 16;
    const __m512 signs = {1, high, 1, high, 1, high, 1, high, -1, -1, -1, -1, -1, -1, -1, -1};
    // The offsets follow sixteen scales, of which eight are in use.
    const __m512 tokens = _mm512_mask_loadu_ps(_mm512_loadu_ps(x.scales), 0xff00, x.scales + 8);
    const __m512 scales = scales_of(p) * (tokens * signs);
    __m512 own[2] = {_mm512_maskz_mov_ps(0xff00, scales), sums[1]};
    UNROLL for (int k = 0; k < 4; ++k) {
      const __m512i codes = both_halves(p + 16 + 32 * k) & by_half(0x0f0f0f0f, 0xf0f0f0f0);
      own[k % 2] = add_sixty_four<32>(own[k % 2], codes, x, scales, k);
    }
    sums[0] += own[0], sums[1] = own[1];
  }
};

struct WideQ6_K {
  static void add(const uint8_t* p, const uint8_t*, const ByteChunk& x, Index, __m512 (&sums)[2]) {
    const __m512 stored = _mm512_cvtph_ps(_mm256_set1_epi16(read<int16_t>(p + 208))) *
                          _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(read<__m128i>(p + 192)));
    const __m512 scales = stored * _mm512_loadu_ps(x.scales);
    __m512 own[2] = {stored * (_mm512_loadu_ps(x.offsets) * -32.f), sums[1]};
    UNROLL for (int k = 0; k < 4; ++k) {
      const __m512i low = _mm512_srli_epi32(_mm512_loadu_si512(p + k / 2 * 64), k % 2 * 4);
      const __m512i top = _mm512_rolv_epi32(both_halves(p + 128 + k / 2 * 32),
                                            k % 2 ? by_half(0, 30) : by_half(4, 2));
      const __m512i codes = (low & _mm512_set1_epi8(0x0f)) | (top & _mm512_set1_epi8(0x30));
      own[k % 2] = add_sixty_four<16>(own[k % 2], codes, x, scales, k);
    }
    sums[0] += own[0], sums[1] = own[1];
  }
};

template <int Group> inline __m512i wide_codes(Unpacked<Group>, const uint8_t* p, int k) {
  return read<__m512i>(p + 64 * k);
}

// The same for any type. Those two, which make up Q4_K_M, have been worth loops of their own.
template <class P, class F> struct WideProducts {
  template <class Prepared>
  static void add(const uint8_t* p, const Prepared& prepared, const ByteChunk& x, Index rest,
                  __m512 (&sums)[2]) {
    const Scales stored = F::scales(p);
    __m512 scales, offsets;
    if constexpr (F::group == 32) {
      scales = _mm512_castps256_ps512(stored.scale[0] * read<Floats>(x.scales));
      offsets = _mm512_zextps256_ps512(-offsets_of<P, F>(stored, 0) * read<Floats>(x.offsets));
    } else {
      const __m512 both = (__m512)joined(stored.scale[0], stored.scale[1]);
      scales = both * _mm512_loadu_ps(x.scales);
      const __m512 taken =
          F::has_minimum ? (__m512)joined(offsets_of<P, F>(stored, 0), offsets_of<P, F>(stored, 1))
                         : both * float(F::zero);
      offsets = -taken * _mm512_loadu_ps(x.offsets);
    }
    __m512 own[2] = {offsets, sums[1]};
    UNROLL for (int k = 0; k < 4; ++k) {
      if (F::block < kChunk && k && 64 * k >= rest) break;
      own[k % 2] = add_sixty_four<F::group>(own[k % 2], Wide<F>::codes(prepared, k), x, scales, k);
    }
    sums[0] += own[0], sums[1] = own[1];
  }
};

template <class F, class Products>
FLATTEN void wide_dot(Rows w, const float* x, Index x_stride, Index tokens, float* out,
                      Index out_stride) {
  const Index unpadded = rows_with_more<F>(w);
  for (Index r = 0; r < w.count; ++r) {
    for (Index t = 0; t < tokens; ++t) {
      const ByteChunk* chunks = reinterpret_cast<const ByteChunk*>(x + t * x_stride);
      __m512 sums[2] = {};
      for_each_prepared<F, Wide<F>>(
          w.data + r * w.stride, w.length,
          [&](const uint8_t* p, const auto& prepared, Index index) {
            prefetch_after<F>(p, w.way);
            Products::add(p, prepared, chunks[index], w.length - index * kChunk, sums);
          },
          r < unpadded);
      out[t * out_stride + r] = _mm512_reduce_add_ps(sums[0] + sums[1]);
    }
  }
}

template <class P, class F>
FLATTEN void wide_unpack(const char* source, float* words, Index count) {
  for_each_prepared<F, Wide<F>>(
      source, count, [&](const uint8_t* p, const auto& prepared, Index index) {
        ByteChunk& chunk = reinterpret_cast<ByteChunk*>(words)[index];
        unpack_scales<P, F>(p, chunk);
        UNROLL for (int k = 0; k < 4; ++k) write(chunk.codes + 64 * k, Wide<F>::codes(prepared, k));
      });
}

// Sets the loops that multiply bytes.
template <class V, class F> void set_wide_loops(FormatKernels& kernels) {
  using B = typename V::Unpacker;
  using P = typename V::Products;
  using Panel = Unpacked<F::group>;
  using Products = std::conditional_t<
      std::is_same_v<F, SixBitScaled<B, 4>>, WideQ4_K,
      std::conditional_t<std::is_same_v<F, Q6_K<B>>, WideQ6_K, WideProducts<P, F>>>;
  if constexpr (F::is_integer)
    set_byte_loops<V, F>(kernels, wide_dot<F, Products>, wide_unpack<P, F>);
  if constexpr (F::has_codebook) kernels.unpacked_dot = wide_dot<Panel, WideProducts<P, Panel>>;
}

} // namespace
} // namespace offload
