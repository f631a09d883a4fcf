// The steps that take no weight matrix: norms, rotations, activations and routing are made of them.
#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "program.h"

namespace offload {
namespace {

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

Run from(Run run, Index element) { return {run.data + element * run.stride, run.type, run.stride}; }

class MapStep : public Step {
public:
  MapStep(Function function, const std::vector<View>& views, char* const* base)
      : Step(small), function_(function), base_(base), walk_(views, true) {}

  void run(const Kernels& kernels, int) override {
    alignas(64) float rooms[kMostViews][kRunFloats];
    const char* held[kMostViews] = {}; // the element that a room is full of
    if (base_) walk_.move_first(*base_);
    walk_.each_row([&](const Run* runs) {
      for (Index first = 0; first < walk_.length(); first += kRunFloats) {
        const Index count = std::min(kRunFloats, walk_.length() - first);
        const float* in[kMostViews] = {rooms[0], rooms[0], rooms[0], rooms[0]};
        for (int v = 1; v < walk_.count(); ++v) {
          const Run run = from(runs[v], first);
          if (run.is_floats()) in[v] = reinterpret_cast<float*>(run.data);
          else if (held[v] == run.data && !run.stride) in[v] = rooms[v];
          else in[v] = read_floats(kernels, run, count, rooms[v]), held[v] = run.data;
        }
        const Run out = from(runs[0], first);
        if (out.is_floats()) {
          kernels.map(function_, in[1], in[2], in[3], reinterpret_cast<float*>(out.data), count);
          continue;
        }
        if (function_ != Function::copy)
          kernels.map(function_, in[1], in[2], in[3], rooms[0], count);
        write_floats(kernels, in[function_ == Function::copy], count, out);
      }
    });
  }

private:
  const Function function_;
  char* const* const base_;
  Walk walk_;
};

class AlongStep : public Step {
public:
  AlongStep(Along kind, const std::vector<View>& views)
      : Step(small), kind_(kind), walk_(views, false) {
    for (size_t v = 0; v < views.size(); ++v) lengths_[v] = views[v].shape.back();
  }

  void run(const Kernels& kernels, int) override {
    thread_local std::vector<float> room;
    const Index longest = *std::max_element(lengths_, lengths_ + kMostViews);
    if (Index(room.size()) < 3 * longest) room.resize(3 * longest);
    walk_.each_row([&](const Run* runs) {
      const auto read = [&](int v, int place) {
        return read_floats(kernels, runs[v], lengths_[v], &room[place * longest]);
      };
      float* out = room.data();
      const Index count = lengths_[1];
      switch (kind_) {
      case Along::sum:
        *out = kernels.sum(read(1, 1), count, 0);
        break;
      case Along::mean:
        *out = kernels.sum(read(1, 1), count, 0) / count;
        break;
      case Along::amax:
        *out = highest(read(1, 1), count);
        break;
      case Along::softmax:
        softmax(kernels, read(1, 1), count, out);
        break;
      case Along::topk:
      case Along::unsorted_topk:
        top(read(2, 2), lengths_[2], count, out, out + longest);
        write_floats(kernels, out + longest, count, runs[1]);
        break;
      case Along::gather: {
        const float *source = read(1, 1), *places = read(2, 2);
        for (Index i = 0; i < lengths_[2]; ++i) out[i] = source[checked(places[i], count)];
        break;
      }
      case Along::scatter: {
        copy_floats(kernels, runs[0], lengths_[0], out);
        const float *places = read(1, 1), *source = read(2, 2);
        for (Index i = 0; i < count; ++i) out[checked(places[i], lengths_[0])] = source[i];
      }
      }
      write_floats(kernels, out, lengths_[0], runs[0]);
    });
  }

private:
  static Index checked(float place, Index count) {
    if (!(place >= 0 && place < count)) throw std::out_of_range("an index is out of range");
    return Index(place);
  }

  static bool is_above(float a, float b) { return (std::isnan(a) && !std::isnan(b)) || a > b; }

  static float highest(const float* values, Index count) {
    return *std::min_element(values, values + count, is_above);
  }

  static void softmax(const Kernels& kernels, const float* values, Index count, float* out) {
    const float most = highest(values, count);
    for (Index i = 0; i < count; ++i) out[i] = values[i] - most;
    kernels.map(Function::exp, out, out, out, out, count);
    const float share = 1 / kernels.sum(out, count, 0);
    for (Index i = 0; i < count; ++i) out[i] *= share;
  }

  // Scores in 16 bits often tie. Selecting in torch's two ways gives the winners that it gives.
  void top(const float* values, Index count, Index k, float* best, float* places) const {
    thread_local std::vector<std::pair<float, Index>> all;
    all.resize(count);
    for (Index i = 0; i < count; ++i) all[i] = {values[i], i};
    const auto before = [](const auto& a, const auto& b) { return is_above(a.first, b.first); };
    if (64 * k <= count) std::partial_sort(all.begin(), all.begin() + k, all.end(), before);
    else {
      std::nth_element(all.begin(), all.begin() + k - 1, all.end(), before);
      if (kind_ == Along::topk) std::sort(all.begin(), all.begin() + k - 1, before);
    }
    for (Index i = 0; i < k; ++i) best[i] = all[i].first, places[i] = all[i].second;
  }

  const Along kind_;
  const Walk walk_;
  Index lengths_[kMostViews] = {};
};

} // namespace

Made map_step(Function function, const std::vector<View>& views, char* const* base) {
  return std::make_unique<MapStep>(function, views, base);
}

Made along_step(Along kind, const std::vector<View>& views) {
  return std::make_unique<AlongStep>(kind, views);
}

} // namespace offload
