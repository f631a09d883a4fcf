// Prefetching for the loops over scattered rows. What loops.h says about linkage holds here too.
#pragma once

#include "format_kernels.h"

namespace offload {
namespace {

// Runs ahead of kListedTogether rows that are used side by side, and then goes on into the next
// ones. The processor's own prefetcher follows only long streams.
class ListedPrefetcher {
public:
  ListedPrefetcher(const char* const* rows, Index row_bytes, int way)
      : next_(rows + kListedTogether), is_for_l2_(way == 1) {
    constexpr Index leads[kFetchWays] = {2048, 4096, 4096, 1024};
    const Index lead = leads[way] < row_bytes ? leads[way] : row_bytes;
    turn_ = row_bytes - lead, row_bytes_ = row_bytes;
    UNROLL for (int r = 0; r < kListedTogether; ++r) ahead_[r] = rows[r] + lead;
  }

  // The rows' `Bytes` from `place` on are about to be used.
  template <Index Bytes> void advance(Index place) {
    if (__builtin_expect(place >= turn_, 0)) {
      UNROLL for (int r = 0; r < kListedTogether; ++r) ahead_[r] = next_[r] - place;
      turn_ += 2 * row_bytes_;
    }
    is_for_l2_ ? ask<Bytes, 2>(place) : ask<Bytes, 3>(place);
  }

private:
  template <Index Bytes, int Locality> void ask(Index place) const {
    asm volatile(""); // or GCC may find that this function has no effect, and drop its calls
    UNROLL for (Index byte = 0; byte < Bytes; byte += kCacheLine) {
      UNROLL for (int r = 0; r < kListedTogether; ++r) {
        __builtin_prefetch(ahead_[r] + place + byte, 0, Locality);
      }
    }
  }

  const char* const* next_;
  const char* ahead_[kListedTogether];
  Index turn_, row_bytes_;
  const bool is_for_l2_;
};

} // namespace
} // namespace offload
