#include "weight_ring.h"

#include <algorithm>
#include <stdexcept>

namespace offload {

WeightRing::WeightRing(Fetcher& fetcher, std::vector<int64_t> sizes, char* memory, int64_t capacity)
    : fetcher_(fetcher), sizes_(std::move(sizes)), memory_(memory), capacity_(capacity) {
  if (sizes_.empty() || int64_t(sizes_.size()) != fetcher.request_count() ||
      *std::max_element(sizes_.begin(), sizes_.end()) > capacity)
    throw std::invalid_argument("the ring must have room for each of its units");
}

// Starts reading from this unit on, unless it is the next already.
void WeightRing::expect(int64_t unit) {
  if (!is_taken_ && !slots_.empty() && slots_.front().unit == unit) return;
  stop();
  next_ = unit;
  read_ahead();
}

const char* WeightRing::take(int64_t unit) {
  expect(unit);
  is_taken_ = true;
  fetcher_.finish(unit, memory_ + slots_.front().start, slots_.front().ticket);
  return memory_ + slots_.front().start;
}

void WeightRing::release() {
  slots_.pop_front();
  is_taken_ = false;
  read_ahead();
}

void WeightRing::stop() {
  // From the back, so that no read starts only because an earlier one was cancelled.
  for (; !slots_.empty(); slots_.pop_back()) fetcher_.queue().cancel(slots_.back().ticket);
  is_taken_ = false;
}

// Returns where a slot of this size can follow the last one, or -1.
int64_t WeightRing::place_for(int64_t size) const {
  if (slots_.empty()) return 0;
  const int64_t first = slots_.front().start;
  const int64_t end = slots_.back().start + sizes_[slots_.back().unit];
  if (end <= first) return end + size <= first ? end : -1;
  return end + size <= capacity_ ? end : size <= first ? 0 : -1;
}

void WeightRing::read_ahead() {
  for (int64_t start;
       slots_.size() < sizes_.size() && (start = place_for(sizes_.at(next_))) >= 0;) {
    slots_.push_back({next_, start, fetcher_.start({{next_, memory_ + start}}, kPrefetch)[0]});
    next_ = (next_ + 1) % sizes_.size();
  }
}

} // namespace offload
