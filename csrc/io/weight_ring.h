// Streams a fixed cycle of units through a ring of memory, for a fused step.
#pragma once

#include <deque>

#include "fetcher.h"

namespace offload {

// Unit n is the fetcher's request n. Reading ahead goes on across the end of the cycle.
class WeightRing {
public:
  WeightRing(Fetcher& fetcher, std::vector<int64_t> sizes, char* memory, int64_t capacity);

  // Returns where the unit's request was read. That is valid until `release`.
  const char* take(int64_t unit);
  void release();
  // Cancels the reads, after which the memory is free for other uses.
  void stop();

private:
  struct Slot {
    int64_t unit, start, ticket;
  };

  void expect(int64_t unit);
  int64_t place_for(int64_t size) const;
  void read_ahead();

  Fetcher& fetcher_;
  const std::vector<int64_t> sizes_;
  char* const memory_;
  const int64_t capacity_;
  std::deque<Slot> slots_;
  int64_t next_ = 0; // the first unit that has no slot
  bool is_taken_ = false;
};

} // namespace offload
