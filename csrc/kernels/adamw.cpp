// RAM limits these loops on any instruction set, so there is one version of them.
#include "adamw.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "parallel.h"

namespace offload {
namespace {

constexpr Index kTaskElements = 1 << 15;

Index tasks_for(Index count) { return (count + kTaskElements - 1) / kTaskElements; }

void update(const AdamStep s, float* __restrict weight, const float* __restrict gradient,
            float* __restrict first, float* __restrict second, Index count) {
  for (Index i = 0; i < count; ++i) {
    const float g = gradient[i] * s.gradient_scale;
    const float m = first[i] + (g - first[i]) * s.first_rate;
    const float v = second[i] * s.beta2 + s.second_rate * g * g;
    first[i] = m;
    second[i] = v;
    weight[i] = weight[i] * s.decay - s.step_size * m / (std::sqrt(v) / s.root_correction + s.eps);
  }
}

} // namespace

void adamw(int threads, const AdamStep& step, float* weight, const float* gradient, float* first,
           float* second, Index count) {
  parallel_for(tasks_for(count), threads, [&](Index task) {
    const Index at = task * kTaskElements;
    update(step, weight + at, gradient + at, first + at, second + at,
           std::min(kTaskElements, count - at));
  });
}

double sum_of_squares(int threads, const float* values, Index count) {
  constexpr Index kSums = 16;
  std::vector<double> totals(tasks_for(count));
  parallel_for(totals.size(), threads, [&](Index task) {
    const Index end = std::min(count, (task + 1) * kTaskElements);
    double sums[kSums] = {};
    Index i = task * kTaskElements;
    for (; i + kSums <= end; i += kSums)
      for (Index j = 0; j < kSums; ++j) sums[j] += double(values[i + j]) * values[i + j];
    for (; i < end; ++i) sums[0] += double(values[i]) * values[i];
    totals[task] = std::accumulate(sums, sums + kSums, 0.0);
  });
  return std::accumulate(totals.begin(), totals.end(), 0.0);
}

} // namespace offload
