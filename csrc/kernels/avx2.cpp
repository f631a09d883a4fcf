#include "loops.h"
#include "packed_loops.h"
#include "x86_bytes.h"

namespace offload {
namespace {

struct Avx2 {
  using Vector = __m256;
  using Unpacker = X86Bytes<Avx2Products>;
  using Products = Avx2Products;
  static constexpr int lanes = 8, tile_rows = 6, accumulators = 12;

  static Vector splat(float value) { return _mm256_set1_ps(value); }
  static Vector fma(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }
  static float sum(Vector v) { return Unpacker::sum(v); }
  static void store(float* target, Vector v) { _mm256_storeu_ps(target, v); }
  static Vector load(const void* source) {
    return _mm256_loadu_ps(static_cast<const float*>(source));
  }
  static __m128i load_halves(const void* source) {
    return _mm_loadu_si128(static_cast<const __m128i*>(source));
  }
  static Vector load_bf16(const void* source) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_halves(source)), 16));
  }
  static Vector load_f16(const void* source) { return _mm256_cvtph_ps(load_halves(source)); }
  static Vector splat_f16(const void* source) {
    return _mm256_cvtph_ps(_mm_set1_epi16(read<int16_t>(source)));
  }
  static Vector load_i8(const void* source) { return Unpacker::floats(read<uint64_t>(source)); }
  static void zip(Vector a, Vector b, Vector& low, Vector& high) {
    const Vector first = _mm256_unpacklo_ps(a, b), second = _mm256_unpackhi_ps(a, b);
    low = _mm256_permute2f128_ps(first, second, 0x20);
    high = _mm256_permute2f128_ps(first, second, 0x31);
  }
};

} // namespace

Kernels avx2_kernels() { return with_quant_types<Avx2>(make_kernels<Avx2>("avx2")); }

} // namespace offload
