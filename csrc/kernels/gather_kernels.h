// The inner loops over rows that a list picks out, such as the keys that an indexer has selected.
#pragma once

#include "format_kernels.h"

namespace offload {

constexpr Index kGatherTokens = 4; // these loops take their tokens in multiples of this
constexpr Index kBundleRows = 16;  // and their rows best in multiples of this

struct Gathered {
  const char* data;
  Index stride;           // bytes
  const int32_t* indices; // null for rows that follow one another
  Index count;
  Index known;  // rows after `count` and before this one come next, and are prefetched
  Index length; // elements
};

using GatherKernel = void (*)(const Gathered& w, const float* x, Index x_stride, Index tokens,
                              float* out, Index out_stride);

// Each is indexed by the rows' format, which is f32 or bf16.
struct GatherKernels {
  // out[t][r] += x[t] . w[r]. Rows of x are padded with zeros to a multiple of kMaxLanes.
  GatherKernel dot[2];
  // out[t] += sum over r of x[t][r] * w[r]. Rows of out are padded to a multiple of kMaxLanes.
  GatherKernel axpy[2];
};

} // namespace offload
