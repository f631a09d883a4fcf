// The loops of transposed_kernels.h on words of four bytes, in AVX-512 VNNI.
//
// A quant type's scales change along a stored row, so no integer sum can run across its rows as
// they are. Each row's chunk is therefore rounded again to 8 bits, with one scale, and that scale
// moves into the token's input for the row. A NaN or an infinity passes into a scale.
#pragma once

#include "avx512.h"
#include "transposed_loops.h"

namespace offload {
namespace {

constexpr Index kQuads = kTransposedRows / 4;

// Returns the largest magnitude. Compared as integers, a NaN is larger than any number.
template <int Count> inline float largest_of(const __m512 (&values)[Count]) {
  __m512i most = _mm512_setzero_si512();
  UNROLL for (int i = 0; i < Count; ++i) {
    most = _mm512_max_epi32(most, (__m512i)_mm512_abs_ps(values[i]));
  }
  const int32_t bits = _mm512_reduce_max_epi32(most);
  return read<float>(&bits);
}

inline __m512 to_127(float largest) { return _mm512_set1_ps(largest > 1e-36f ? 127 / largest : 0); }

inline void fill_with_bytes(const float* rows, float* words, float* scales) {
  const __m512 rounder = _mm512_set1_ps(12582912.f + 128); // leaves a whole number in the low byte
  __m512 factors[4];
  UNROLL for (int r = 0; r < 4; ++r) {
    __m512 row[kChunk / 16];
    UNROLL for (int i = 0; i < kChunk / 16; ++i) row[i] = Avx512::load(rows + r * kChunk + 16 * i);
    const float largest = largest_of(row);
    scales[r] = largest * (1.f / 127);
    factors[r] = to_127(largest);
  }
  UNROLL for (Index column = 0; column < kChunk; column += 16) {
    const auto codes = [&](int r) {
      return (__m512i)Avx512::fma(Avx512::load(rows + r * kChunk + column), factors[r], rounder);
    };
    // The second byte of each is zero, so the upper two can be shifted in together.
    const __m512i low = _mm512_or_si512(codes(0), _mm512_slli_epi16(codes(1), 8));
    const __m512i high = _mm512_or_si512(codes(2), _mm512_slli_epi16(codes(3), 8));
    const __m512i quads = _mm512_mask_blend_epi16(0xaaaaaaaa, low, _mm512_slli_epi32(high, 16));
    _mm512_storeu_si512(word_of_column<Avx512, kQuads>(words, column), quads);
  }
}

inline void round_token(const float* x, const float* scales, RoundedToken* token) {
  __m512 values[kTransposedRows / 16];
  UNROLL for (int i = 0; i < kTransposedRows / 16; ++i) {
    values[i] = Avx512::load(x + 16 * i) * Avx512::load(scales + 16 * i);
  }
  const float largest = largest_of(values);
  const __m512 factor = to_127(largest);
  const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  __m512i sum = _mm512_setzero_si512();
  UNROLL for (int i = 0; i < kTransposedRows / 16; i += 4) {
    const auto whole = [&](int k) { return _mm512_cvtps_epi32(values[i + k] * factor); };
    const __m512i bytes = _mm512_packs_epi16(_mm512_packs_epi32(whole(0), whole(1)),
                                             _mm512_packs_epi32(whole(2), whole(3)));
    _mm512_storeu_si512(token->quads + 4 * i, _mm512_permutexvar_epi32(order, bytes));
    sum = _mm512_dpbusd_epi32(sum, _mm512_set1_epi8(char(128)), bytes);
  }
  token->start = -_mm512_reduce_add_epi32(sum);
  token->scale = largest * (1.f / 127);
}

template <int Tokens>
void transposed_byte_tile(const float* x, const float* words, Index depth, float* out) {
  const RoundedToken* tokens = reinterpret_cast<const RoundedToken*>(x);
  SixteenWords sums[Tokens][2];
  UNROLL for (int t = 0; t < Tokens; ++t) sums[t][0] = sums[t][1] =
      SixteenWords{} + tokens[t].start;
  for (Index i = 0; i < depth; ++i) {
    const __m512 weights[2] = {Avx512::load(words + i * 32), Avx512::load(words + i * 32 + 16)};
    UNROLL for (int t = 0; t < Tokens; ++t) {
      const __m512i quad = _mm512_set1_epi32(tokens[t].quads[i]);
      // From the intrinsic, GCC copies each sum between registers.
      UNROLL for (int v = 0; v < 2; ++v) {
        asm("vpdpbusd %2, %1, %0" : "+v"(sums[t][v]) : "v"(weights[v]), "v"(quad));
      }
    }
  }
  UNROLL for (int t = 0; t < Tokens; ++t) UNROLL for (int v = 0; v < 2; ++v) {
    float* target = out + t * 32 + v * 16;
    const __m512 sum = _mm512_cvtepi32_ps((__m512i)sums[t][v]);
    Avx512::store(target, Avx512::fma(sum, Avx512::splat(tokens[t].scale), Avx512::load(target)));
  }
}

template <int Tokens = Avx512::tile_rows> TransposedKernels transposed_byte_kernels() {
  if constexpr (Tokens == 0) {
    return {4, sizeof(RoundedToken) / 4, fill_with_bytes, round_token};
  } else {
    TransposedKernels kernels = transposed_byte_kernels<Tokens - 1>();
    kernels.tile[Tokens - 1] = transposed_byte_tile<Tokens>;
    return kernels;
  }
}

} // namespace
} // namespace offload
