#pragma once

#include <vector>

#include "table.h"

namespace offload {

// Returns the kernels that this CPU can run, slowest first.
const std::vector<Kernels>& supported_kernels();

// Takes in another library's kernels for a format, which then serve every ISA.
Format adopt(const FormatKernels& format);

const FormatKernels& kernels_of(const Kernels& isa, Format format);

} // namespace offload
