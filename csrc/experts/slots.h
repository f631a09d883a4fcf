// Which experts a cache keeps. offload/experts/policy.py is the reference for these rules.
#pragma once

#include <vector>

#include "../kernels/format_kernels.h"

namespace offload {

constexpr Index kNone = -1;
constexpr double kHeldScore = 1e8; // of an expert that several passes are about to use in turn

// Arrays by expert, which Python owns and also uses.
struct Usage {
  double* scores; // uses, decayed
  double* totals; // uses, not decayed
  const bool* is_in_vram;
  int64_t* ready_slots;  // the slot in RAM that has all of it, or kNone
  const int32_t* copies; // those to a GPU that may still read that slot

  // Notes a pass of the `count` experts from `first`. `tokens_of` has each one's tokens.
  void note(Index first, Index count, const Index* tokens_of, Index tokens, Index top_k);
  void discount(Index first, Index count);
  // Returns the score that such a pass adds to an average expert.
  static double gain(Index count, Index tokens, Index top_k);
};

// Which expert each slot holds. Both are known by their numbers.
class Slots {
public:
  // `offsets` has the start of each slot that there could be, and the end of the last.
  Slots(const Usage& usage, Index experts, std::vector<int64_t> offsets);

  Index capacity() const { return owners_.size(); }
  Index owner(Index slot) const { return owners_.at(slot); }
  Index slot_of(Index expert) const { return slot_of_.at(expert); }
  Index placed() const { return placed_; }
  int64_t offset(Index slot) const { return offsets_[slot]; }
  int64_t size(Index slot) const { return offsets_[slot + 1] - offsets_[slot]; }
  void assign(Index slot, Index expert);

  // Returns the slot to fill next with an expert of this size, or kNone. It is never that of one
  // that `is_held` or is being copied, and that of one that `is_spared` only for want of another.
  Index weakest(int64_t size);
  // Must follow any change that may make a slot weaker.
  void reconsider() { candidates_.clear(); }

  Index count = 0; // the slots that there is memory for
  std::vector<uint8_t> is_held, is_spared;
  Index first_favoured = 0, end_favoured = 0; // These experts' scores count as `favour` more.
  double favour = 0;

private:
  bool must_stay(Index expert) const {
    return expert != kNone && (is_held[expert] || usage_.copies[expert]);
  }
  void find_candidates(int64_t size);

  const Usage& usage_;
  const std::vector<int64_t> offsets_;
  std::vector<int64_t> sizes_; // the distinct ones, in rising order
  std::vector<Index> owners_, slot_of_;
  Index placed_ = 0;
  // One scan of the slots serves several reads. The weakest is last.
  std::vector<std::pair<double, Index>> candidates_;
  int64_t candidates_size_ = 0;
};

} // namespace offload
