#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "parallel.h"

namespace offload {

// Carves aligned arrays out of memory that each thread keeps.
class Scratch {
public:
  explicit Scratch(Index floats) {
    thread_local std::vector<float> kept;
    if (Index(kept.size()) < floats + 16 * kMaxLanes) kept.resize(floats + 16 * kMaxLanes);
    next_ = kept.data() + (-reinterpret_cast<uintptr_t>(kept.data()) % 64) / sizeof(float);
  }
  float* take(Index count) { return std::exchange(next_, next_ + round_up(count, kMaxLanes)); }
  float* take(Index count, float value) { return std::fill_n(take(count), count, value) - count; }

private:
  float* next_;
};

} // namespace offload
