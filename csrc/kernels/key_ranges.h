// Which keys each query of an attention sees.
#pragma once

#include <algorithm>
#include <cmath>

#include "attention.h"

namespace offload {

constexpr float kNever = -INFINITY; // the score of a hidden key

// The keys that a query may see. If it is plain, it sees all of them, with nothing added.
struct KeyRange {
  Index first, last;
  bool is_plain;

  void include(const KeyRange& other) {
    if (other.first < other.last)
      first = std::min(first, other.first), last = std::max(last, other.last);
  }
};

class KeyRanges {
public:
  static constexpr Index kMostKeys = 256; // the most keys that `hide` takes

  KeyRanges(const Kernels& kernels, const Attention& attention);
  void find(int threads);

  const KeyRange& of(Index batch, Index head, Index query) const {
    return key_ranges_[(batch * mask_heads_ + (mask_heads_ > 1 ? head : 0)) * queries_ + query];
  }

  // Applies the mask to a query's scores for `count` keys from `start`.
  void hide(Index batch, Index head, Index query, Index start, Index count, float* scores,
            Index stride) const;

private:
  KeyRange find_key_range(Index n) const;
  bool is_seen(float mask) const;

  const Kernels& kernels_;
  const Attention& a_;
  const Index queries_, keys_, mask_heads_;
  std::vector<KeyRange> key_ranges_;
};

} // namespace offload
