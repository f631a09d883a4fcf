#pragma once

#include <cstdint>

#include "table.h"

namespace offload {

// out = factor * values + distance * signs, where a sign depends only on the key and on the
// element's number. `first` is that of values[0]. `out` may be `values`.
void add_signs(int threads, uint64_t key, Index first, float factor, float distance,
               const float* values, float* out, Index count);

} // namespace offload
