#pragma once

#include <vector>

#include "table.h"

namespace offload {

// Returns the kernels that this CPU can run, slowest first.
const std::vector<Kernels>& supported_kernels();

inline const FormatKernels& kernels_of(const Kernels& isa, Format format) {
  return isa.formats[int(format)];
}

} // namespace offload
