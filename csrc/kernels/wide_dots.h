// `dot_bytes` and `unpack`, 64 weights at a time. In the general loop's 32, they are bound by
// arithmetic and not by memory. It needs AVX-512 with VNNI.
#pragma once

#include <immintrin.h>

#include "wide_quarters.h"

namespace offload {
namespace {

constexpr int kWideRows = 4; // decoded together, so that they share each token's loads

template <int Group> inline __m512 add_products(__m512 sum, const Quarters& w, const Quarters& x) {
  __m512i products = _mm512_setzero_si512();
  UNROLL for (int j = 0; j < 4; ++j) {
    products = _mm512_dpbusd_epi32(products, w.codes[j], x.codes[j]);
  }
  const __m512 wide = _mm512_cvtepi32_ps(products), scales = w.scales * x.scales;
  if constexpr (Group == 32)
    return _mm512_fmadd_ps(wide, _mm512_moveldup_ps(scales),
                           _mm512_mask_add_ps(sum, 0xaaaa, sum, scales));
  else return _mm512_fmadd_ps(wide, scales, _mm512_fmadd_ps(w.offsets, x.offsets, sum));
}

// Adds up the lanes of each vector, in the same order for all four.
inline __m128 totals_of(const __m512 (&sums)[kWideRows]) {
  const auto pairs = [](__m512 a, __m512 b) {
    return (__m512d)(_mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b));
  };
  const __m512d low = pairs(sums[0], sums[1]), high = pairs(sums[2], sums[3]);
  const __m512 all = (__m512)_mm512_unpacklo_pd(low, high) + (__m512)_mm512_unpackhi_pd(low, high);
  const __m256 half = _mm512_castps512_ps256(all) + (__m256)_mm512_extractf64x4_pd((__m512d)all, 1);
  return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}

// Adds one chunk of each row, times each token, to the sums.
template <class F>
inline void add_chunks(const Quarters (&w)[kWideRows], const float* x, Index x_stride, Index tokens,
                       __m512 (*sums)[kWideRows]) {
  Index t = 0;
  do {
    const Quarters& token = *reinterpret_cast<const Quarters*>(x + t * x_stride);
    UNROLL for (int r = 0; r < kWideRows; ++r) {
      sums[t][r] = add_products<F::group>(sums[t][r], w[r], token);
    }
  } while (++t < tokens);
}

// Adds up to kWideRows rows, times each token, to the sums. `sees_more` is as in chunks.h.
template <class P, class F>
inline void add_rows(const Rows& w, bool sees_more, const float* x, Index x_stride, Index tokens,
                     __m512 (*sums)[kWideRows]) {
  using Decoder = Quartered<P, F>;
  constexpr Index together = 4; // chunks of a row that are prepared at once, as in chunks.h
  [[maybe_unused]] decltype(Wide<F>::prepare(nullptr)) prepared[together][kWideRows];
  uint8_t padded[kWideRows][F::chunk_bytes];
  const uint8_t* rows[kWideRows]; // where there are too few, the first is taken again
  UNROLL for (int r = 0; r < kWideRows; ++r) {
    rows[r] = reinterpret_cast<const uint8_t*>(w.data) + (r < w.count ? r * w.stride : 0);
  }
  const uint8_t* ahead = rows[0] + kWideRows * w.stride; // The next rows are asked for in order.
  for (Index index = 0, rest = w.length; rest > 0; ++index, rest -= kChunk) {
    if (F::block < kChunk && __builtin_expect(rest < kChunk && !sees_more, 0)) {
      UNROLL for (int r = 0; r < kWideRows; ++r) rows[r] = pad<F>(rows[r], rest, padded[r]);
    }
    if constexpr (F::has_codebook) {
      const Index due = index % together ? 0 : rest / kChunk < together ? rest / kChunk : together;
      ROLLED for (Index i = 0; i < due; ++i) {
        UNROLL for (int r = 0; r < kWideRows; ++r) {
          prepared[i][r] = Decoder::prepare(rows[r] + i * F::chunk_bytes);
        }
      }
    }
    Quarters decoded[kWideRows];
    UNROLL for (int r = 0; r < kWideRows; ++r) {
      prefetch_after<F>(ahead, w.way);
      if constexpr (F::has_codebook)
        decoded[r] = Decoder::decode(rows[r], prepared[index % together][r]);
      else decoded[r] = Decoder::decode(rows[r], rows[r]);
      rows[r] += F::chunk_bytes, ahead += F::chunk_bytes;
    }
    add_chunks<F>(decoded, x + index * kChunkWords, x_stride, tokens, sums);
  }
}

// The same for one token. It takes a row after another, which RAM delivers fastest.
template <class P, class F>
inline void add_rows(const Rows& w, bool sees_more, const float* x, __m512 (&sums)[kWideRows]) {
  using Decoder = Quartered<P, F>;
  const Quarters* token = reinterpret_cast<const Quarters*>(x);
  ROLLED for (Index r = 0; r < w.count; ++r) {
    __m512 sum = sums[r];
    for_each_prepared<F, Decoder>(
        w.data + r * w.stride, w.length,
        [&](const uint8_t* p, const auto& prepared, Index index) {
          prefetch_after<F>(p, w.way);
          sum = add_products<F::group>(sum, Decoder::decode(p, prepared), token[index]);
        },
        sees_more);
    sums[r] = sum;
  }
}

// A row is summed in the same order whichever rows and tokens are beside it.
template <class P, class F>
FLATTEN void wide_dot(Rows w, const float* x, Index x_stride, Index tokens, float* out,
                      Index out_stride) {
  const Index unpadded = rows_with_more<F>(w);
  __m512 sums[kMostRoundedDotTokens][kWideRows];
  std::memset(sums, 0, tokens * sizeof sums[0]);
  for (Index first = 0; first < w.count; first += kWideRows) {
    const Index count = w.count - first < kWideRows ? w.count - first : kWideRows;
    const Rows few = {w.data + first * w.stride, w.stride, count, w.length, w.way};
    const bool sees_more = first + count <= unpadded;
    if (tokens == 1) add_rows<P, F>(few, sees_more, x, sums[0]);
    else add_rows<P, F>(few, sees_more, x, x_stride, tokens, sums);
    for (Index t = 0; t < tokens; ++t) {
      _mm_mask_storeu_ps(out + t * out_stride + first, (1 << count) - 1, totals_of(sums[t]));
      UNROLL for (int r = 0; r < kWideRows; ++r) sums[t][r] = _mm512_setzero_ps();
    }
  }
}

template <class P, class F>
FLATTEN void wide_listed_dot(const Listed& w, const float* x, float* out) {
  static_assert(kListedTogether == kWideRows);
  using Decoder = Quartered<P, F>;
  const Quarters* token = reinterpret_cast<const Quarters*>(x);
  for (Index first = 0; first < w.count; first += kWideRows) {
    __m512 sums[kWideRows] = {};
    for_each_listed_chunk<F>(w.rows + first, w, [&](int r, const uint8_t* p, Index index) {
      sums[r] = add_products<F::group>(sums[r], Decoder::decode(p, p), token[index]);
    });
    _mm_storeu_ps(out + first, totals_of(sums));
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
  using P = typename V::Products;
  kernels.round_for_dot = round_to_quarters<typename V::Unpacker, F::group>;
  kernels.rounded_dot = wide_dot<P, F>;
  if constexpr (kHasListedDot<F>) kernels.listed_rounded_dot = wide_listed_dot<P, F>;
  kernels.rounded_dot_tokens = kMostRoundedDotTokens;
  kernels.unpack = wide_unpack<P, F>;
  set_byte_tiles<V, F>(kernels);
}

} // namespace
} // namespace offload
