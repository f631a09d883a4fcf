// The slots and their reads, and a layer's pass. prefetch.cpp has the rest of the class.
#include "cache.h"

#include <stdexcept>

#include "../kernels/team.h"

namespace offload {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Index kSlotTries = 8;
constexpr Index kPassingShare =
    8; // One layer's reads take at most this share of the slots at once.

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

void shift(Expert& expert, int64_t bytes) {
  for (std::vector<Block>* blocks : {&expert.up, &expert.down, &expert.gate})
    for (Block& block : *blocks) block.data += bytes;
  for (const char** bias : {&expert.up_bias, &expert.down_bias})
    if (*bias) *bias += bytes;
}

bool is_backward(const Routing& routing) {
  return routing.training && routing.training->is_backward();
}

Index pop(std::deque<Index>& numbers) {
  const Index number = numbers.front();
  numbers.pop_front();
  return number;
}

} // namespace

ExpertCache::ExpertCache(Fetcher& fetcher, char* memory, std::vector<int64_t> slot_offsets,
                         Index window, Usage usage, std::vector<CachedLayer> layers,
                         std::vector<CachedExpert> experts, std::vector<int64_t> request_offsets,
                         std::vector<ExpertShape> shapes)
    : fetcher_(fetcher), memory_(memory), most_window_(window), usage_(usage),
      slots_(usage_, experts.size(), std::move(slot_offsets)), layers_(std::move(layers)),
      experts_(std::move(experts)), request_offsets_(std::move(request_offsets)),
      shapes_(std::move(shapes)), tickets_(request_offsets_.size(), kUnread),
      located_at_(experts_.size()), needed_(layers_.size()), open_(layers_.size()),
      is_prefetched_(experts_.size()) {}

void ExpertCache::run_layer(const Kernels& kernels, int threads, Index layer,
                            const Routing& routing, const std::function<void()>& look_ahead) {
  const Clock::time_point start = Clock::now();
  const double accounted = counts.kernel_seconds + fetcher_.stall_seconds;
  note(layer, routing.chosen, routing.tokens, routing.top_k);
  count(needed_[layer], false);
  hold(needed_[layer]);
  queue_absent();
  const auto chore = [&] {
    const Clock::time_point begun = Clock::now();
    start_queued(kPrefetch);
    look_ahead();
    counts.chore_seconds += seconds_since(begun);
  };
  Team::gather(threads, [&] { Team::overlap(chore, [&] { run(kernels, threads, routing); }); });
  counts.host_seconds +=
      seconds_since(start) - (counts.kernel_seconds + fetcher_.stall_seconds - accounted);
}

const std::vector<Index>& ExpertCache::note(Index layer, const int64_t* chosen, Index tokens,
                                            Index top_k, Sweep sweep) {
  const auto [first, count, is_decoding] = layers_.at(layer);
  layer_ = layer, tokens_ = tokens;
  tokens_of_.assign(count, 0);
  // Some routers mark a token that goes to no expert with an index out of range.
  for (Index pair = 0; pair < tokens * top_k; ++pair)
    if (uint64_t(chosen[pair]) < uint64_t(count)) ++tokens_of_[chosen[pair]];
  needed_[layer].clear();
  for (Index index = 0; index < count; ++index)
    if (tokens_of_[index]) needed_[layer].push_back(first + index);
  usage_.note(first, count, tokens_of_.data(), tokens, top_k);
  if (!is_decoding) usage_.discount(first, count);
  // The layers that a long pass has yet to run would lose the experts that they need.
  const bool is_reversed = sweep == Sweep::backward;
  slots_.first_favoured = is_reversed ? 0 : first + count;
  slots_.end_favoured = is_reversed ? first : experts_.size();
  slots_.favour = tokens > 1 ? 2 * Usage::gain(count, tokens, top_k) : 0;
  settle(layer);
  upcoming_.clear();
  sweep == Sweep::inference ? expect_next_layer() : expect_again(layer + (is_reversed ? -1 : 1));
  return tokens_of_;
}

void ExpertCache::count(const std::vector<Index>& needed, bool is_on_gpu) {
  counts.uses += needed.size();
  for (const Index number : needed) {
    const int64_t length = experts_.at(number).length;
    const bool was_prefetched = std::binary_search(right_.begin(), right_.end(), number);
    counts.bytes_used += length;
    if (is_on_gpu && usage_.is_in_vram[number]) ++counts.in_vram;
    else if (is_ready(number) || (!was_prefetched && has(number))) ++counts.in_ram;
    else counts.bytes_missed += length;
  }
  right_.clear();
}

void ExpertCache::request(const std::vector<Index>& needed) {
  hold(needed);
  ask();
}

// Sorts the experts by where they are, and keeps those that have a slot from losing it.
void ExpertCache::hold(const std::vector<Index>& needed) {
  if (!slots_.count) throw std::logic_error("the cache has no slots");
  for (const std::deque<Index>* left : {&ready_, &coming_})
    for (const Index number : *left) slots_.is_held[number] = false;
  for (const Index number : batch_) slots_.is_held[number] = false;
  batch_.clear(), ready_.clear(), coming_.clear(), absent_.clear();
  for (const Index number : needed) {
    if (slots_.slot_of(number) == kNone) {
      absent_.push_back(number);
      continue;
    }
    slots_.is_held[number] = true;
    (is_ready(number) ? ready_ : coming_).push_back(number);
    if (is_ready(number)) continue;
    for (Index n = experts_[number].first_request; n < experts_[number].end_request; ++n)
      if (tickets_[n] >= 0) fetcher_.queue().promote(tickets_[n]);
    queue(number);
  }
}

void ExpertCache::ask() {
  queue_absent();
  start_queued(kPrefetch);
  if (absent_.empty()) prefetch_next_layer();
}

// Queues only a few reads, so that a prompt's experts pass through the same few slots.
void ExpertCache::queue_absent() {
  slots_.reconsider();
  while (!absent_.empty() && Index(coming_.size()) < window()) {
    if (take_slot(absent_.front())) {
      slots_.is_held[absent_.front()] = true;
      queue(absent_.front());
      coming_.push_back(pop(absent_));
    } else if (coming_.empty() && ready_.empty() &&
               prefetched_) { // They hold every slot that fits.
      for (size_t number = 0; number < experts_.size(); ++number) close_prefetch(number);
    } else {
      break;
    }
  }
}

// Those that have arrived go first, which frees their slots for more reads. The others that are in
// RAM fill the time between arrivals.
const std::vector<Index>& ExpertCache::next_batch(bool is_whole) {
  if (!batch_.empty()) {
    for (const Index number : batch_) slots_.is_held[number] = false;
    batch_.clear();
    ask();
  }
  is_whole |= !mechanisms.starts_early || !mechanisms.overlaps;
  while (!coming_.empty()) {
    const CachedExpert& expert = experts_[coming_.front()];
    const Index end = is_whole ? expert.end_request : expert.first_down;
    const bool has_work = mechanisms.overlaps && !(batch_.empty() && ready_.empty());
    // While there is other work, an expert joins only if nothing of it would be waited for.
    if (has_work && !has_arrived(coming_.front(), expert.end_request)) break;
    finish(coming_.front(), end);
    batch_.push_back(pop(coming_));
  }
  const bool has_reads_to_start = !absent_.empty() || !upcoming_.empty();
  const size_t most = has_reads_to_start ? std::max<Index>(1, window() / 2) : experts_.size();
  while (!ready_.empty() && batch_.size() < most) batch_.push_back(pop(ready_));
  if (batch_.empty() && !absent_.empty()) throw std::logic_error("no slot holds this expert");
  return batch_;
}

void ExpertCache::compute(const Kernels& kernels, int threads, const Routing& routing,
                          const std::vector<Index>& numbers) {
  const Clock::time_point start = Clock::now();
  const double stalled = fetcher_.stall_seconds;
  std::vector<Index> rest = numbers, others;
  std::vector<const Expert*> alike;
  for (; !rest.empty(); rest.swap(others)) {
    const int shape = experts_.at(rest[0]).shape;
    alike.clear(), others.clear();
    for (const Index number : rest) {
      if (slots_.slot_of(number) == kNone) throw std::logic_error("the expert is not in RAM");
      if (experts_[number].shape != shape) others.push_back(number);
      else
        alike.push_back(&experts_[number].located), counts.kernel_bytes += experts_[number].length;
    }
    const Index first = rest[0] - alike[0]->index;
    if (is_backward(routing))
      run_experts_backward(kernels, threads, shapes_.at(shape), routing, alike);
    else
      run_experts(kernels, threads, shapes_.at(shape), routing, alike,
                  [&](const Expert& expert) { wait_for(first + expert.index); });
  }
  counts.kernel_seconds += seconds_since(start) - (fetcher_.stall_seconds - stalled);
}

void ExpertCache::run(const Kernels& kernels, int threads, const Routing& routing) {
  Team::gather(threads, [&] {
    while (!next_batch(is_backward(routing)).empty()) compute(kernels, threads, routing, batch_);
  });
}

void ExpertCache::resize(Index count) {
  if (count < 0 || count > slots_.capacity()) throw std::out_of_range("slots");
  for (Index slot = count; slot < slots_.count; ++slot) evict(slot);
  slots_.count = count;
}

void ExpertCache::load(Index number, Index slot) {
  if (slot >= slots_.count || slots_.size(slot) < experts_.at(number).size)
    throw std::out_of_range("the slot does not hold this expert");
  if (const Index old = slots_.slot_of(number); old != kNone) evict(old);
  place(number, slot);
  queue(number);
  start_queued(kBackground);
}

void ExpertCache::recover() {
  queued_.clear(), batch_.clear(), ready_.clear(), coming_.clear(), absent_.clear();
  spared_.clear(), right_.clear(), upcoming_.clear();
  for (std::vector<Prediction>& predictions : open_) predictions.clear();
  for (std::vector<uint8_t>* flags : {&slots_.is_held, &slots_.is_spared, &is_prefetched_})
    std::fill(flags->begin(), flags->end(), false);
  prefetched_ = 0;
  for (size_t number = 0; number < experts_.size(); ++number) {
    if (is_ready(number) || slots_.slot_of(number) == kNone) continue;
    const CachedExpert& expert = experts_[number];
    std::fill(tickets_.begin() + expert.first_request, tickets_.begin() + expert.end_request,
              kUnread);
    slots_.assign(slots_.slot_of(number), kNone);
  }
}

Index ExpertCache::window() const {
  return std::max<Index>(2, std::min(most_window_, slots_.count / kPassingShare));
}

// Whether the expert is in RAM, or will be once the reads that were asked for are done.
bool ExpertCache::has(Index number) const {
  const auto first = tickets_.begin() + experts_[number].first_request;
  const auto end = tickets_.begin() + experts_[number].end_request;
  return std::find(first, end, kUnread) == end;
}

bool ExpertCache::has_arrived(Index number, Index end_request) {
  for (Index n = end_request - 1; n >= experts_[number].first_request; --n)
    if (tickets_[n] == kUnread ||
        (tickets_[n] >= 0 && !fetcher_.queue().ends_within(tickets_[n], 0)))
      return false;
  return true;
}

char* ExpertCache::address_of(Index number, Index request) const {
  return memory_ + located_at_[number] + request_offsets_[request];
}

// The weakest slots are often those of wrong prefetches. One that the drive is still filling would
// have to be waited for, so a few of the next are tried. Only an expert that `is_needed` now takes
// the slot of one that is held for other passes.
bool ExpertCache::take_slot(Index number, bool is_needed) {
  const auto weakest = [&] {
    const Index slot = slots_.weakest(experts_[number].size);
    const Index owner = slot == kNone ? kNone : slots_.owner(slot);
    return !is_needed && owner != kNone && usage_.scores[owner] >= kHeldScore ? kNone : slot;
  };
  Index slot = weakest();
  for (Index tries = 0, other; slot != kNone && tries < kSlotTries && is_filling(slot); ++tries)
    if ((other = weakest()) != kNone) slot = other;
  if (slot != kNone) place(number, slot);
  return slot != kNone;
}

bool ExpertCache::is_filling(Index slot) {
  const Index number = slots_.owner(slot);
  if (number == kNone) return false;
  for (Index n = experts_[number].first_request; n < experts_[number].end_request; ++n)
    if (tickets_[n] >= 0 && !fetcher_.queue().ends_within(tickets_[n], 0)) return true;
  return false;
}

void ExpertCache::place(Index number, Index slot) {
  evict(slot);
  slots_.assign(slot, number);
  shift(experts_[number].located, slots_.offset(slot) - located_at_[number]);
  located_at_[number] = slots_.offset(slot);
}

void ExpertCache::evict(Index slot) {
  const Index number = slots_.owner(slot);
  if (number == kNone) return;
  const CachedExpert& expert = experts_[number];
  for (Index n = expert.end_request - 1; n >= expert.first_request; --n) {
    if (tickets_[n] >= 0) fetcher_.queue().cancel(tickets_[n]);
    tickets_[n] = kUnread;
  }
  if (is_ready(number)) ready_length -= expert.length, ready_size -= expert.size;
  usage_.ready_slots[number] = kNone;
  close_prefetch(number);
  slots_.assign(slot, kNone);
}

void ExpertCache::queue(Index number) {
  for (Index n = experts_[number].first_request; n < experts_[number].end_request; ++n)
    if (tickets_[n] == kUnread) queued_.emplace_back(n, address_of(number, n));
}

void ExpertCache::start_queued(int priority) {
  const std::vector<int64_t> tickets = fetcher_.start(queued_, priority);
  for (size_t i = 0; i < tickets.size(); ++i) tickets_[queued_[i].first] = tickets[i];
  queued_.clear();
}

void ExpertCache::finish(Index number, Index end_request) {
  if (is_ready(number)) return;
  start_queued(kPrefetch);
  const CachedExpert& expert = experts_[number];
  for (Index n = expert.first_request; n < end_request; ++n) {
    if (tickets_[n] == kUnread) throw std::logic_error("the expert has not been asked for");
    if (tickets_[n] != kRead) fetcher_.finish(n, address_of(number, n), tickets_[n]);
    tickets_[n] = kRead;
  }
  if (end_request < expert.end_request) return;
  usage_.ready_slots[number] = slots_.slot_of(number);
  ready_length += expert.length, ready_size += expert.size;
}

} // namespace offload
