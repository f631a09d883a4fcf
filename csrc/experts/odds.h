// Decides which predictions of a later layer's experts are worth a read.
#pragma once

#include <algorithm>
#include <chrono>

#include "../io/read_queue.h"
#include "../kernels/format_kernels.h"

namespace offload {

constexpr int kMostDepth = 3; // in layers

// Each kind of prediction, by its depth and its rank, keeps a record of how often it was right. A
// right prefetch gains only where the drive would have idled, and a wrong one costs only where it
// would not. So one pays if its chance is above the drive's busy share, within bounds.
class Odds {
public:
  // One token's predictions are ranked. Those of several tokens are counted as votes.
  static int kind_of(int depth, Index tokens, Index rank, Index votes) {
    const Index own =
        tokens == 1 ? kVotes + std::min(rank, kRanks - 1) : std::min(votes, kVotes) - 1;
    return depth * (kVotes + kRanks) + own;
  }

  void note(int kind, bool is_right) {
    Record& record = records_[kind];
    record = {record.right * kMemory + is_right, record.all * kMemory + 1};
  }

  bool pays(int kind) const {
    return pays_at((records_[kind].right + 1) / (records_[kind].all + 2));
  }
  bool pays_at(double chance) const {
    return chance >= std::clamp(busy_, least_chance, most_chance);
  }

  // A busy drive has no time to read far ahead.
  int depth() const { return busy_ < kFarBelow ? 3 : busy_ < kAheadBelow ? 2 : 1; }

  // Is called for each layer, and now and then measures the drive's busy share.
  void review(ReadQueue& queue) {
    if (++layers_ % kReviewedLayers) return;
    const Clock::time_point now = Clock::now();
    const double busy_seconds = queue.busy_seconds();
    const double seconds = std::chrono::duration<double>(now - reviewed_).count();
    busy_ += (std::min(1.0, (busy_seconds - busy_seconds_) / seconds) - busy_) / 2;
    reviewed_ = now, busy_seconds_ = busy_seconds;
  }

  double least_chance = 0.3, most_chance = 0.85;

private:
  using Clock = std::chrono::steady_clock;
  static constexpr Index kVotes = 3, kRanks = 16, kReviewedLayers = 64;
  static constexpr double kMemory = 0.99, kAheadBelow = 0.5, kFarBelow = 0.25;

  struct Record {
    double right = 0, all = 0;
  };

  Record records_[kMostDepth * (kVotes + kRanks)];
  double busy_ = 1, busy_seconds_ = 0;
  Clock::time_point reviewed_ = Clock::now();
  Index layers_ = 0;
};

} // namespace offload
