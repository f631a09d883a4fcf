// Visiting the elements of strided views, for the small steps.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>

#include "../kernels/view.h"

namespace offload {

constexpr int kMostViews = 4, kMostDimensions = 6;
constexpr Index kRunFloats = 512;

// Visits the last dimension of views that agree in all the others.
class Walk {
public:
  Walk(const std::vector<View>& views, bool merges_last) : count_(views.size()) {
    const std::vector<Index>& shape = views.at(0).shape;
    if (count_ > kMostViews || shape.size() > kMostDimensions) throw std::length_error("a step");
    // From the innermost outwards; what runs on from the last in every view is merged with it.
    for (Index dimension = shape.size() - 1; dimension >= 0; --dimension) {
      const bool is_kept = !merges_last && !rank_;
      if (shape[dimension] == 1 && !is_kept) continue;
      bool runs_on = rank_ > !merges_last;
      for (int v = 0; runs_on && v < count_; ++v)
        runs_on = views[v].strides[dimension] == strides_[rank_ - 1][v] * sizes_[rank_ - 1];
      if (runs_on) {
        sizes_[rank_ - 1] *= shape[dimension];
        continue;
      }
      for (int v = 0; v < count_; ++v) strides_[rank_][v] = views[v].strides[dimension];
      sizes_[rank_++] = shape[dimension];
    }
    rank_ = std::max(rank_, 1);
    for (int v = 0; v < count_; ++v) first_[v] = {views[v].data, views[v].type, strides_[0][v]};
  }

  int count() const { return count_; }
  Index length() const { return sizes_[0]; }
  Type type(int view) const { return first_[view].type; }
  void move_first(char* data) { first_[0].data = data; }

  template <class Action> void each_row(Action action) const {
    Run runs[kMostViews];
    std::copy_n(first_, kMostViews, runs);
    for (Index places[kMostDimensions] = {};;) {
      action(runs);
      int level = 1;
      for (; level < rank_; ++level) {
        const bool wraps = ++places[level] == sizes_[level];
        for (int v = 0; v < count_; ++v)
          runs[v].data += strides_[level][v] * (wraps ? 1 - sizes_[level] : 1);
        if (!wraps) break;
        places[level] = 0;
      }
      if (level == rank_) return;
    }
  }

private:
  int count_, rank_ = 0;
  Run first_[kMostViews] = {};
  Index sizes_[kMostDimensions] = {1}, strides_[kMostDimensions][kMostViews] = {};
};

inline Run from(const Run& run, Index element) {
  return {run.data + element * run.stride, run.type, run.stride};
}

inline bool is_integral(Type type) { return type != Type::f32 && type != Type::bf16; }

inline int64_t integer_at(Run run, Index element) {
  const char* data = run.data + element * run.stride;
  if (run.type == Type::i64) return *reinterpret_cast<const int64_t*>(data);
  return run.type == Type::i32 ? *reinterpret_cast<const int32_t*>(data) : *data != 0;
}

inline void set_integer(Run run, Index element, int64_t value) {
  char* data = run.data + element * run.stride;
  if (run.type == Type::i64) *reinterpret_cast<int64_t*>(data) = value;
  else if (run.type == Type::i32) *reinterpret_cast<int32_t*>(data) = int32_t(value);
  else *data = value != 0;
}

// Calls the action with a number that is as wide as an element of this type.
template <class Action> void with_width(Type type, Action action) {
  if (type == Type::i64) action(uint64_t());
  else if (type == Type::bf16) action(uint16_t());
  else if (type == Type::boolean) action(uint8_t());
  else action(uint32_t());
}

} // namespace offload
