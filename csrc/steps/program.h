// A recorded block: steps over fixed addresses, which run without going back to Python.
#pragma once

#include <cmath>
#include <memory>
#include <vector>

#include "../experts/cache.h"
#include "../io/weight_ring.h"
#include "../kernels/attention.h"
#include "../kernels/indexer.h"
#include "../kernels/neurons.h"
#include "../kernels/recurrent.h"

namespace offload {

class Step {
public:
  enum Clock { small, matmuls, experts, attention, kClocks };

  explicit Step(Clock clock) : clock(clock) {}
  virtual ~Step() = default;
  virtual void run(const Kernels& kernels, int threads) = 0;

  const Clock clock;
};

using Made = std::unique_ptr<Step>;

template <class Action> Made step_of(Step::Clock clock, Action action) {
  struct Own : Step {
    Own(Clock clock, Action&& action) : Step(clock), action(std::move(action)) {}
    void run(const Kernels& kernels, int threads) override { action(kernels, threads); }
    Action action;
  };
  return std::make_unique<Own>(clock, std::move(action));
}

class Program {
public:
  Program(const Kernels& kernels, Index length) : kernels_(kernels), steps_(length) {}
  Program(const Program&) = delete;

  // A place without a step is left to the host.
  void set(Index place, Made step) { steps_.at(place) = std::move(step); }
  bool has_step(Index place) const { return place < Index(steps_.size()) && steps_[place]; }
  // Runs up to the next such place, or to the end, and returns that place. Once it has taken
  // `most_seconds`, it stops at the next change of clock.
  Index run(Index first, int threads, double most_seconds = INFINITY);
  // Returns the seconds that were spent since the last call.
  std::vector<double> take_seconds();

private:
  bool has_several_large_steps(Index first) const;
  Index run_steps(Index first, int threads, double most_seconds);

  const Kernels& kernels_;
  std::vector<Made> steps_;
  double seconds_[Step::kClocks] = {};
};

// The host rewrites these three for each token.
struct CacheEntry {
  char *keys, *values; // of the first new token
  Index tokens;        // that are seen, with the new ones
};
struct MaskEntry {
  char* data; // of the newest token's column
  Index batch_stride, head_stride, key_stride;
};
struct IndexEntry {
  char* keys; // of the first group
  TokenCounts counts;
};

// One sequence's rows in a packed batch. If it `defers`, its recurrent states stay as they are.
struct Stretch {
  Index first, count, defers;
};
// The host rewrites this for each pass. A stretch without rows ends the list.
using Stretches = const Stretch*;

// Works along the last dimension. offload/graph/steps.py has the same list.
enum class Along : int {
  sum,
  mean,
  amax,
  softmax,
  topk,
  unsorted_topk,
  gather,
  scatter,
  scatter_add,
  dot,
  cumsum,
  cummax
};

// The result comes first, and all have one shape. With `base`, the result lies where that points.
Made map_step(Function function, const std::vector<View>& views, char* const* base);
Made along_step(Along kind, const std::vector<View>& views);

// Where a weight's rows lie.
struct Placed {
  std::vector<Block> blocks;
  // For each block, the unit of the ring that has it or else kNone, or empty if none streams. The
  // `data` of a block that streams is its offset from where its unit was read.
  std::vector<Index> units = {};
};

struct Factor {
  Operands operands;
  Placed rows;
};

// out = base + what each row's adapter makes of x. All are contiguous, and a token's rows adjoin.
struct LoraSum {
  const Lora* lora;
  AdapterRows adapters;
  View x, base, out;
};

// Runs a later layer's router on this layer's input, and leaves its choices at `indices`.
struct Lookahead {
  Program* program;
  Index layer;
  const int64_t* indices;
  Index count;
};

// Matmuls of which none needs another's result. `ring` may be null if none of their blocks streams.
Made matmuls_step(std::vector<Factor> factors, WeightRing* ring);
// `parts` has the rows of each Neurons::Part. Both views are contiguous, and of one token.
Made neurons_step(Neurons neurons, View x, View out, std::vector<Placed> parts, WeightRing* ring);
// A matmul for each head, with `rows` of its `head_rows` stored ones from `first_row`. Both x and
// out are float32, and [heads][tokens][size].
Made by_head_step(Factor factor, Index heads, Index head_rows, Index first_row);
// Unpacks the rows of a table at `indices`, [count], into `out`, [count][length].
Made look_up_step(View indices, View out, Format format, std::vector<Block> blocks);
// All the views are contiguous. `lookaheads` are for the following layers, in order.
Made experts_step(ExpertCache& cache, Index layer, View x, View chosen, View weights, View out,
                  std::vector<Lookahead> lookaheads, ExpertsLora lora);
// Sums of which none needs another's result.
Made lora_step(std::vector<LoraSum> sums);
// The views of keys and values give the layout of one token. The mask gives only its type, and
// several queries take none.
Made attention_step(Attention attention, const CacheEntry* cache, const MaskEntry* mask,
                    Index window);
Made extend_group_step(View states, View tail, View group, const IndexEntry* entry);
// Stores the key of the new token's group, `fresh`, and then selects.
Made select_keys_step(View fresh, Selection selection, const IndexEntry* entry);
Made recurrent_step(RecurrentCall call);

// These take a packed batch apart. `caches` and `states` have an entry for each sequence, and the
// address in a state's view counts from that entry.
Made packed_append_step(View token, View rows, bool is_values, Stretches, const CacheEntry* caches);
Made packed_attention_step(Attention attention, Index window, Stretches, const CacheEntry* caches);
// The first `by_token` inputs have rows. `spare` has room for a copy of the state, `state_bytes`.
Made packed_recurrent_step(RecurrentCall call, Index by_token, char* spare, Index state_bytes,
                           Stretches, char* const* states);
// Adds `amount` for each token to a single integer.
Made packed_count_step(View counter, Index amount, Stretches, char* const* states);

} // namespace offload
