#include "fetching.h"

#include <algorithm>
#include <stdexcept>

#include "team.h"

namespace offload {
namespace {

constexpr Index kLeastTimedBytes = 32 << 10;
constexpr unsigned kCallsBetweenContests = 1 << 14;

std::atomic<int> forced{-1};

} // namespace

void force_fetch(int way) {
  if (way < -1 || way >= kFetchWays) throw std::out_of_range("way");
  forced = way;
}

int FetchChooser::next_trial(Index bytes) {
  // Only a team's leader makes trials, or every task of every core would write to this count.
  if (bytes < kLeastTimedBytes || forced >= 0 || Team::is_helper()) return -1;
  const unsigned call = calls_.load(std::memory_order_relaxed) % kCallsBetweenContests;
  calls_.store(call + 1, std::memory_order_relaxed);
  return call < kFetchWays * kRounds ? call : -1;
}

int FetchChooser::chosen() const {
  const int way = forced;
  return way < 0 ? best_.load() : way;
}

// Each round starts elsewhere, or a way might always get the same part of a matmul.
int FetchChooser::way_of(int trial) {
  return (trial + (unsigned(trial / kFetchWays) * 0x9e3779b9u >> 24)) % kFetchWays;
}

void FetchChooser::note(int trial, float seconds_for_a_byte) {
  costs_[way_of(trial)][trial / kFetchWays] = seconds_for_a_byte;
  if (trial < kFetchWays * kRounds - 1) return;
  float medians[kFetchWays];
  for (int way = 0; way < kFetchWays; ++way) {
    float own[kRounds];
    std::copy_n(costs_[way], kRounds, own);
    std::nth_element(own, own + kRounds / 2, own + kRounds);
    medians[way] = own[kRounds / 2];
  }
  best_ = std::min_element(medians, medians + kFetchWays) - medians;
}

FetchChooser& chooser_for(Format format, Index tokens) {
  static FetchChooser choosers[kFormatCount][2];
  return choosers[int(format)][tokens > 1];
}

} // namespace offload
