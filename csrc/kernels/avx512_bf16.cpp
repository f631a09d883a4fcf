// AVX-512 VNNI, with dot products of pairs of bf16.
#include "avx512.h"
#include "loops.h"

namespace offload {
namespace {

struct Avx512Pairs : Avx512 {
  static Vector fma(Vector a, Vector b, Vector c) {
    return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
  }
};

void fill_with_pairs(const float* rows, float* words, float*) {
  const SixteenWords lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const __m512i order = (__m512i)(lanes | (lanes + 16) << 16);
  for (Index column = 0; column < kChunk; column += 16) {
    const __m512bh both =
        _mm512_cvtne2ps_pbh(Avx512::load(rows + kChunk + column), Avx512::load(rows + column));
    _mm512_storeu_si512(word_of_column<Avx512, kTransposedRows / 2>(words, column),
                        _mm512_permutexvar_epi16(order, (__m512i)both));
  }
}

} // namespace

Kernels avx512_bf16_kernels() {
  Kernels kernels = avx512_vnni_kernels();
  kernels.name = "avx512_bf16";
  kernels.pair_tile[0] = tile<Avx512Pairs, 1>;
  kernels.pair_tile[1] = tile<Avx512Pairs, 2>;
  kernels.transposed_pairs = transposed_kernels<Avx512Pairs, 2>(fill_with_pairs);
  // It has been timed only there, and Intel's cores issue dot products of pairs more slowly.
  if (__builtin_cpu_is("amd")) kernels.pair_dot = dot<Avx512Pairs, Format::f32>;
  return kernels;
}

} // namespace offload
