// Only the tiles differ from AVX-512 VNNI: small batches are bound by memory, not by arithmetic.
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
  return kernels;
}

} // namespace offload
