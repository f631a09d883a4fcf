// Only the dot products of bytes differ from AVX-512.
#include "avx512.h"
#include "packed_loops.h"
#include "wide_dots.h"

namespace offload {
namespace {

struct VnniProducts256 {
  using Words = Ints;
  static constexpr bool is_narrow = false;

  static Ints add_quads(Ints sums, Ints w, Ints x) {
    return (Ints)_mm256_dpbusd_epi32((__m256i)sums, (__m256i)w, (__m256i)x);
  }
};

struct VnniProducts512 {
  using Words = SixteenWords;
  static constexpr bool is_narrow = false;

  static Words add_quads(Words sums, Words w, Words x) {
    return (Words)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)w, (__m512i)x);
  }
};

struct Avx512Vnni : Avx512 {
  using Unpacker = X86Bytes<VnniProducts256>;
  using Products = VnniProducts512;
};

} // namespace

Kernels avx512_vnni_kernels() {
  Kernels kernels = with_quant_types<Avx512Vnni>(avx512_kernels());
  widen_dots<Avx512Vnni::Unpacker>(kernels);
  kernels.name = "avx512_vnni";
  return kernels;
}

} // namespace offload
