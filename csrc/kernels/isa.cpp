#include "isa.h"

namespace offload {

static std::vector<Kernels> detect() {
  std::vector<Kernels> isas{portable_kernels()};
#if defined(OFFLOAD_X86)
  // Every CPU with AVX2 and FMA also has F16C, which older compilers cannot ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return isas;
  isas.push_back(avx2_kernels());
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512vl"))
    return isas;
  isas.push_back(avx512_kernels());
  if (!__builtin_cpu_supports("avx512vnni")) return isas;
  isas.push_back(avx512_vnni_kernels());
#endif
#if defined(OFFLOAD_AVX512_BF16)
  if (__builtin_cpu_supports("avx512bf16")) isas.push_back(avx512_bf16_kernels());
#endif
#if defined(OFFLOAD_NEON)
  isas.push_back(neon_kernels());
#endif
  return isas;
}

const std::vector<Kernels>& supported_kernels() {
  static const std::vector<Kernels> isas = detect();
  return isas;
}

} // namespace offload
