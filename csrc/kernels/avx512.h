#pragma once

#include "x86_bytes.h"

namespace offload {
namespace {

typedef int32_t SixteenWords __attribute__((vector_size(64)));

struct Avx512Products : NarrowSums<SixteenWords> {
  static Words signed_pairs(Words w, Words x) {
    const __m512i flipped = _mm512_mask_sub_epi8((__m512i)x, _mm512_movepi8_mask((__m512i)w),
                                                 _mm512_setzero_si512(), (__m512i)x);
    return pairs((Words)_mm512_abs_epi8((__m512i)w), (Words)flipped);
  }
};

struct Avx512 {
  using Vector = __m512;
  using Unpacker = X86Bytes<Avx2Products>; // a few tokens are bound by memory, not by width
  using Products = Avx512Products;
  static constexpr int lanes = 16, tile_rows = 12, accumulators = 16;

  static Vector splat(float value) { return _mm512_set1_ps(value); }
  static Vector fma(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }
  static float sum(Vector v) { return _mm512_reduce_add_ps(v); }
  static void store(float* target, Vector v) { _mm512_storeu_ps(target, v); }
  static Vector load(const void* source) { return _mm512_loadu_ps(source); }
  static __m256i load_halves(const void* source) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(source));
  }
  static Vector load_bf16(const void* source) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_halves(source)), 16));
  }
  static Vector load_f16(const void* source) { return _mm512_cvtph_ps(load_halves(source)); }
  static Vector splat_f16(const void* source) {
    return _mm512_cvtph_ps(_mm256_set1_epi16(read<int16_t>(source)));
  }
  static Vector load_i8(const void* source) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(read<__m128i>(source)));
  }
  static void zip(Vector a, Vector b, Vector& low, Vector& high) {
    const __m512i order = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    low = _mm512_permutex2var_ps(a, order, b);
    high = _mm512_permutex2var_ps(a, _mm512_add_epi32(order, _mm512_set1_epi32(8)), b);
  }
};

} // namespace
} // namespace offload
