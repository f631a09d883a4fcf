// Finds the fastest way to fetch weights from RAM, by timing the real matmuls. No way is best
// everywhere: the one that suits a Zen 5 takes 1.4 times as long as another on a Zen 4.
#pragma once

#include <atomic>
#include <chrono>

#include "table.h"

namespace offload {

// Forces every chooser to take this way, so that tests reach each. -1 ends that.
void force_fetch(int way);

class FetchChooser {
public:
  // Calls read(way), which reads this many bytes. Now and then, a few calls in a row are trials.
  template <class Read> void run(Index bytes, Read read) {
    const int trial = next_trial(bytes);
    if (trial < 0) return read(chosen());
    const auto start = std::chrono::steady_clock::now();
    read(way_of(trial));
    const std::chrono::duration<float> taken = std::chrono::steady_clock::now() - start;
    note(trial, taken.count() / bytes);
  }

private:
  static constexpr int kRounds = 32;

  int next_trial(Index bytes);
  int chosen() const;
  static int way_of(int trial);
  void note(int trial, float seconds_for_a_byte);

  alignas(128) std::atomic<int> best_{0}; // Every thread reads it, so it has its lines to itself.
  alignas(128) std::atomic<unsigned> calls_{0};
  std::atomic<float> costs_[kFetchWays][kRounds] = {};
};

// A single token and a few are tuned apart, since they have different loops.
FetchChooser& chooser_for(Format format, Index tokens);

} // namespace offload
