#include "levels.h"

#include <atomic>
#include <stdexcept>

namespace offload {

static std::vector<Kernels> detect() {
  std::vector<Kernels> levels{portable_kernels()};
#if defined(OFFLOAD_X86)
  // Every CPU with AVX2 and FMA also has F16C, which older compilers cannot ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return levels;
  levels.push_back(avx2_kernels());
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512vl"))
    return levels;
  levels.push_back(avx512_kernels());
  if (!__builtin_cpu_supports("avx512vnni")) return levels;
  levels.push_back(avx512_vnni_kernels());
#endif
#if defined(OFFLOAD_AVX512_BF16)
  if (__builtin_cpu_supports("avx512bf16")) levels.push_back(avx512_bf16_kernels());
#endif
#if defined(OFFLOAD_NEON)
  levels.push_back(neon_kernels());
#endif
  return levels;
}

const std::vector<Kernels>& supported_kernels() {
  static const std::vector<Kernels> levels = detect();
  return levels;
}

constexpr int kMostAdopted = 64;
static FormatKernels adopted[kMostAdopted];

Format adopt(const FormatKernels& format) {
  static std::atomic<int> count;
  const int place = count++;
  if (place >= kMostAdopted) throw std::length_error("too many formats");
  adopted[place] = format;
  return Format(kFormatCount + place);
}

const FormatKernels& kernels_of(const Kernels& level, Format format) {
  const int place = int(format);
  return place < kFormatCount ? level.formats[place] : adopted[place - kFormatCount];
}

} // namespace offload
