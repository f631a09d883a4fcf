#pragma once

#include "table.h"

namespace offload {

// One step's numbers, with the bias corrections worked in.
struct AdamStep {
  float gradient_scale, decay, first_rate, beta2, second_rate, root_correction, eps, step_size;
};

// Neither result depends on the number of threads.
void adamw(int threads, const AdamStep& step, float* weight, const float* gradient, float* first,
           float* second, Index count);
double sum_of_squares(int threads, const float* values, Index count);

} // namespace offload
