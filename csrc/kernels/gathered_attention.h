// Attention that reads only the keys and values which each query has selected.
#pragma once

#include "attention.h"

namespace offload {

// Whether that is quicker than to score every key in tiles, and hide those that are not selected.
bool is_worth_gathering(const Attention& attention);

void attend_gathered(const Kernels& kernels, int threads, const Attention& attention);

} // namespace offload
