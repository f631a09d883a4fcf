// Only the dot products of bytes differ from AVX-512.
#include "avx512.h"
#include "packed_loops.h"
#include "transposed_bytes.h"
#include "wide_dots.h"

namespace offload {
namespace {

struct VnniProducts {
  using Words = SixteenWords;
  static constexpr bool is_narrow = false;

  static Words add_quads(Words sums, Words w, Words x) {
    return (Words)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)w, (__m512i)x);
  }
};

struct Avx512Vnni : Avx512 {
  using Products = VnniProducts;
};

} // namespace

Kernels avx512_vnni_kernels() {
  using B = Avx512Vnni::Unpacker;
  Kernels kernels = avx512_kernels();
  for_each_quant_type<B>(kernels, [](auto type, const char*, FormatKernels& format) {
    using F = decltype(type);
    if constexpr (F::is_integer) {
      set_wide_loops<Avx512Vnni, F>(format);
      format.fill_with_bytes = fill_with_bytes<F::group, F::top>;
    }
  });
  kernels.transposed_bytes = transposed_byte_kernels();
  kernels.name = "avx512_vnni";
  return kernels;
}

} // namespace offload
