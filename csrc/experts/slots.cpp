#include "slots.h"

#include <algorithm>
#include <cmath>
#include <functional>

namespace offload {
namespace {

constexpr double kHalfLife = 4, kPromptWorth = 0.05;
constexpr Index kMostEvidence = 8;
constexpr double kEmptyWorth = -2, kOversized = 1e6, kSpared = 1e9;
constexpr size_t kCandidates = 16;

// An expert that is also in VRAM is worth less than any other, and the least if it is sure to stay.
double redundant_worth(double score) { return 1 / (2 + score) - 1; }

} // namespace

double Usage::gain(Index count, Index tokens, Index top_k) {
  return double(std::min(tokens, kMostEvidence) * top_k) / count;
}

void Usage::note(Index first, Index count, const Index* tokens_of, Index tokens, Index top_k) {
  const double decay = std::pow(0.5, gain(count, tokens, top_k) / kHalfLife);
  const double weight = double(std::min(tokens, kMostEvidence)) / tokens;
  for (Index i = 0; i < count; ++i) scores[first + i] *= decay;
  for (Index i = 0; i < count; ++i) {
    if (!tokens_of[i]) continue;
    scores[first + i] += tokens_of[i] * weight;
    totals[first + i] += tokens_of[i] * weight;
  }
}

void Usage::discount(Index first, Index count) {
  for (Index i = first; i < first + count; ++i) scores[i] = std::min(scores[i], kPromptWorth);
}

Slots::Slots(const Usage& usage, Index experts, std::vector<int64_t> offsets)
    : is_held(experts), is_spared(experts), usage_(usage), offsets_(std::move(offsets)),
      owners_(offsets_.size() - 1, kNone), slot_of_(experts, kNone) {
  for (Index slot = 0; slot < capacity(); ++slot) sizes_.push_back(size(slot));
  std::sort(sizes_.begin(), sizes_.end());
  sizes_.erase(std::unique(sizes_.begin(), sizes_.end()), sizes_.end());
}

void Slots::assign(Index slot, Index expert) {
  if (const Index old = owners_.at(slot); old != kNone) slot_of_[old] = kNone, --placed_;
  owners_[slot] = expert;
  if (expert != kNone) slot_of_.at(expert) = slot, ++placed_;
}

Index Slots::weakest(int64_t size) {
  const auto fitting = std::lower_bound(sizes_.begin(), sizes_.end(), size);
  if (fitting == sizes_.end()) return kNone;
  if (candidates_.empty() || *fitting != candidates_size_) find_candidates(*fitting);
  if (candidates_.empty()) return kNone;
  const Index slot = candidates_.back().second;
  candidates_.pop_back();
  return must_stay(owners_[slot]) ? weakest(size) : slot;
}

void Slots::find_candidates(int64_t wanted) {
  candidates_.clear();
  candidates_size_ = wanted;
  double bound = INFINITY;
  for (Index slot = 0; slot < count; ++slot) {
    const Index expert = owners_[slot];
    double worth = kEmptyWorth;
    if (expert != kNone) {
      const bool is_favoured = first_favoured <= expert && expert < end_favoured;
      worth = usage_.scores[expert] + (is_favoured ? favour : 0);
      if (usage_.is_in_vram[expert]) worth = redundant_worth(usage_.scores[expert]);
    }
    if (worth >= bound || size(slot) < wanted || must_stay(expert)) continue;
    if (size(slot) > wanted) worth += kOversized;
    if (expert != kNone && is_spared[expert]) worth += kSpared;
    if (worth >= bound) continue;
    const std::pair candidate{worth, slot};
    const auto first = candidates_.begin();
    candidates_.insert(std::upper_bound(first, candidates_.end(), candidate, std::greater()),
                       candidate);
    if (candidates_.size() > kCandidates) candidates_.erase(candidates_.begin());
    if (candidates_.size() == kCandidates) bound = candidates_.front().first;
  }
}

} // namespace offload
