// The inner loops of a low-rank product whose rows of floats lie anywhere.
#pragma once

#include "format_kernels.h"

namespace offload {

struct FloatRows {
  float* const* rows;
  Index count;
};

// A matrix with any strides, in elements.
struct Coefficients {
  const float* data;
  Index target_stride, source_stride;
};

struct RankKernels {
  // out[i][j] = left[i] . right[j]. The rows of `right` are expected to come from RAM.
  void (*dots)(FloatRows left, FloatRows right, Index length, float* out);
  // targets[i] = sum over k of by[i][k] * sources[k], in the columns from `first` to `end`. If it
  // `adds`, the sum is added to the target.
  void (*combine)(FloatRows targets, Coefficients by, FloatRows sources, Index first, Index end,
                  bool adds);
};

} // namespace offload
