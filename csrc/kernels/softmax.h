// What the ways of attending share: turning scores into weights, and weighted sums into results.
#pragma once

#include <memory>

#include "attention.h"

namespace offload {

constexpr Index kMostSplits = 64; // parts into which one query's keys are divided
constexpr Index kMostWidth = 2 * kMaxLanes;

// Copies part of a query, scaled so that its products with the keys are ready for `cap`.
void read_scaled(const Kernels& kernels, const Attention& attention, Run query, Index count,
                 float* target);
void cap(const Kernels& kernels, const Attention& attention, float* scores, Index count);

// Turns scores into weights, and rescales what came before if one of them is the highest yet.
// `scores` has room for a multiple of kMostWidth.
void weigh_row(const Kernels& kernels, float* scores, Index count, float& highest, float& total,
               float* sums, Index size);

// Takes each query's weighted sum of values, which may come in parts, and writes its result.
class AttentionResults {
public:
  AttentionResults(const Kernels& kernels, const Attention& attention);
  void split_into(Index parts);
  // `sums` may be overwritten.
  void deliver(Index batch, Index head, Index query, Index part, float* sums, float highest,
               float total) const;
  void join(int threads) const; // once every part has been delivered

private:
  Index part_size() const { return size_ + 2; }
  void join_parts(Index n) const;
  void write(Index n, float* sums, float highest, float total) const;
  void add_to(float* running, const float* sums, float highest, float total) const;

  const Kernels& kernels_;
  const Attention& a_;
  const Index heads_, queries_, rows_, size_;
  Index parts_ = 1;
  std::unique_ptr<float[]> partial_; // for each part: the sums, the highest score and the total
};

} // namespace offload
