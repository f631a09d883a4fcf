#pragma once

#include <vector>

#include "table.h"

namespace offload {

// The kernels that this CPU can run, slowest first.
const std::vector<Kernels>& supported_kernels();

} // namespace offload
