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

} // namespace

Kernels avx512_bf16_kernels() {
  Kernels kernels = avx512_vnni_kernels();
  kernels.name = "avx512_bf16";
  kernels.pair_tile[0] = tile<Avx512Pairs, 1>;
  kernels.pair_tile[1] = tile<Avx512Pairs, 2>;
  // It has been timed only there, and Intel's cores issue dot products of pairs more slowly.
  if (__builtin_cpu_is("amd")) kernels.pair_dot = dot<Avx512Pairs, Format::f32>;
  return kernels;
}

} // namespace offload
