// The experts in RAM: which are there, reading the others, and running a layer as they arrive.
#pragma once

#include <deque>

#include "../io/fetcher.h"
#include "../kernels/mixture_training.h"
#include "odds.h"
#include "slots.h"

namespace offload {

struct CachedLayer {
  Index first, count; // its experts' numbers
  bool is_decoding;   // or else only a prompt uses it
};

struct CachedExpert {
  Expert located;       // as it would lie in the first slot
  int shape;            // an index into the shapes, or -1 if the kernel cannot run it
  int64_t length, size; // its bytes as stored, and in a slot
  // Its requests. Those from `first_down` on have only what the second matmul needs.
  Index first_request, first_down, end_request;
};

struct ExpertCounts {
  int64_t uses = 0, in_vram = 0, in_ram = 0, bytes_used = 0, bytes_missed = 0;
  int64_t prefetches = 0, right_prefetches = 0, kernel_bytes = 0;
  double kernel_seconds = 0;
  // Of `run_layer`: its time outside the kernels and the waits, and its leader's time on reads and
  // predictions, most of which the other threads overlap.
  double host_seconds = 0, chore_seconds = 0;
};

// How a pass goes through the layers. In training, each layer is expected to need the experts that
// it needed last, which is exact in the backward pass.
enum class Sweep : int { inference, forward, backward };

// Mechanisms that an ablation turns off, one at a time.
struct Mechanisms {
  int most_depth = kMostDepth;
  bool withdraws = true;    // a wrong prefetch that has not started
  bool overlaps = true;     // computing the hits while the misses are read
  bool starts_early = true; // on the gate and up rows, before the down rows have come
  // A prompt reads the next layer's experts ahead once a layer's waits exceed this share of the
  // time of its experts' kernels.
  double prompt_stall = 0.5;
};

// A layer's pass is `note`, `count` and `request`, any number of `predict`, and then `run` or
// else `next` until it gives no more. It is not thread-safe, and after any exception `recover` must
// be called first. offload/experts/plain_cache.py is its reference.
class ExpertCache {
public:
  // `request_offsets` has each request's place in its expert's slot. `window` is how many experts
  // may be read at once. While experts are being copied, one of the first two slots must not be.
  ExpertCache(Fetcher& fetcher, char* memory, std::vector<int64_t> slot_offsets, Index window,
              Usage usage, std::vector<CachedLayer> layers, std::vector<CachedExpert> experts,
              std::vector<int64_t> request_offsets, std::vector<ExpertShape> shapes);

  // Notes a layer's routing, and settles what was predicted for it. Returns each expert's tokens.
  const std::vector<Index>& note(Index layer, const int64_t* chosen, Index tokens, Index top_k,
                                 Sweep sweep = Sweep::inference);
  // Counts where these experts are now.
  void count(const std::vector<Index>& needed, bool is_on_gpu);
  // Starts reading those of these experts that are absent.
  void request(const std::vector<Index>& needed);
  // Returns for how many layers ahead a prediction is of use.
  int depth() const;
  // Prefetches from what the router of a later layer would choose now, the surest first. The next
  // layer has a depth of 0.
  void predict(int depth, Index layer, const int64_t* indices, Index count);
  // Returns requested experts that are in RAM, which stay there until the next call.
  const std::vector<Index>& next() { return next_batch(true); }
  // Adds experts that are in RAM to the routing's sums, in a forward or a backward pass.
  void compute(const Kernels& kernels, int threads, const Routing& routing,
               const std::vector<Index>& numbers);
  // Adds all the requested experts, each as it arrives.
  void run(const Kernels& kernels, int threads, const Routing& routing);
  // Does a whole pass of a layer. The reads are started, and `look_ahead` is called to `predict`,
  // while the other threads begin on the experts that are in RAM.
  void run_layer(const Kernels& kernels, int threads, Index layer, const Routing& routing,
                 const std::function<void()>& look_ahead);

  // Keeps this many slots. New ones stay empty for now. No expert may be being copied, here or in
  // `load`.
  void resize(Index count);
  // Starts reading an expert into a slot, in the background.
  void load(Index number, Index slot);
  void wait_for(Index number) { finish(number, experts_.at(number).end_request); }
  // Forgets all but the experts that are ready. The queue's reads must have been cancelled.
  void recover();

  bool is_ready(Index number) const { return usage_.ready_slots[number] != kNone; }
  const Slots& slots() const { return slots_; }
  int64_t ready_length = 0, ready_size = 0;
  ExpertCounts counts;
  Mechanisms mechanisms;
  Odds odds;

private:
  static constexpr int64_t kUnread = -1, kRead = -2; // in place of a ticket

  struct Prediction {
    Index number;
    int kind; // or -1, for one that no router made
  };

  Index window() const;
  bool has(Index number) const;
  bool has_arrived(Index number, Index end_request);
  char* address_of(Index number, Index request) const;
  bool take_slot(Index number, bool is_needed = true);
  bool is_filling(Index slot);
  void place(Index number, Index slot);
  void evict(Index slot);
  void queue(Index number);
  void start_queued(int priority);
  void finish(Index number, Index end_request);
  void hold(const std::vector<Index>& needed);
  void queue_absent();
  void ask();
  const std::vector<Index>& next_batch(bool is_whole);
  void settle(Index layer);
  void expect_next_layer();
  void expect_again(Index layer);
  bool prefetch(Index number, Index most);
  void close_prefetch(Index number);
  void prefetch_next_layer();

  Fetcher& fetcher_;
  char* const memory_;
  const Index most_window_;
  Usage usage_;
  Slots slots_;
  const std::vector<CachedLayer> layers_;
  std::vector<CachedExpert> experts_;
  const std::vector<int64_t> request_offsets_;
  const std::vector<ExpertShape> shapes_;

  std::vector<int64_t> tickets_;    // by request
  std::vector<int64_t> located_at_; // by expert: the offset of the slot that `located` points into
  std::vector<std::pair<int64_t, char*>> queued_; // requests that are about to start together

  // The current layer's pass. Each needed expert is in one of the last four until it is done.
  Index layer_ = 0, tokens_ = 0;
  std::vector<Index> tokens_of_, batch_;
  std::vector<std::vector<Index>> needed_; // by each layer, in its latest pass
  std::deque<Index> ready_, coming_, absent_;

  std::vector<std::vector<Prediction>> open_; // by layer
  std::vector<uint8_t> is_prefetched_;        // and its layer has not been settled
  Index prefetched_ = 0;
  std::vector<Index> spared_, right_;
  std::vector<Index> upcoming_; // experts to prefetch in a long pass, the best last
  Index upcoming_layer_ = 0, most_upcoming_ = 0; // their layer, and the slots that they may take
  bool is_behind_ = false;                       // whether the drive has held this prompt up
  double stall_before_ = 0, kernels_before_ = 0; // as they were at the last layer
};

} // namespace offload
