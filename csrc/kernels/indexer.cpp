#include "indexer.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "parallel.h"
#include "scratch.h"

namespace offload {
namespace {

constexpr Index kTaskRows = 128; // one row is one head of one query
constexpr Index kPageKeys = 64;  // scored at once
constexpr Index kSpanKeys = 256; // that one thread takes while decoding

// Returns the run along the last dimension of a view with two or three.
Run row_of(const View& view, Index batch, Index row = 0) {
  return {view.data + batch * view.strides[0] + row * view.strides[1], view.type,
          view.strides.back()};
}

void copy_run(const Kernels& kernels, Run source, Index count, Run target) {
  write_floats(kernels, read_floats(kernels, source, count, Scratch(count).take(count)), count,
               target);
}

// Returns an integer that is ordered as the score is. A NaN is the highest, as in torch.
int32_t ordered(float score) {
  if (score != score) return INT32_MAX;
  int32_t bits;
  std::memcpy(&bits, &score, 4);
  return bits < 0 ? ~(bits & INT32_MAX) : bits;
}

int32_t count_at_least(const int32_t* scores, Index count, int32_t least) {
  int32_t found = 0;
  for (Index i = 0; i < count; ++i) found += scores[i] >= least;
  return found;
}

// Selects in torch's two ways, from `candidates` scores of which all after `count` are the lowest.
void take_as_torch(const int32_t* scores, Index count, Index candidates, Index kept, int32_t* out) {
  std::vector<std::pair<int32_t, int32_t>> all(candidates);
  for (Index i = 0; i < candidates; ++i) all[i] = {i < count ? scores[i] : INT32_MIN, i};
  const auto before = [](const auto& a, const auto& b) { return a.first > b.first; };
  if (64 * kept <= candidates)
    std::partial_sort(all.begin(), all.begin() + kept, all.end(), before);
  else std::nth_element(all.begin(), all.begin() + kept - 1, all.end(), before);
  for (Index i = 0; i < kept; ++i) out[i] = all[i].second;
  std::sort(out, out + kept);
}

// Writes the indices of the `kept` highest scores, in rising order. The threshold is found a bit at
// a time, in loops that have no branch to mispredict. With few heads, many scores tie at zero.
void take_highest(const int32_t* scores, Index count, Index candidates, Index kept, int32_t* out) {
  if (!kept) return;
  int64_t least = INT32_MIN;
  for (int64_t step = int64_t(1) << 31; step; step /= 2)
    if (count_at_least(scores, count, least + step) >= kept) least += step;
  if (count_at_least(scores, count, least) > kept)
    return take_as_torch(scores, count, candidates, kept, out);
  for (Index i = 0, taken = 0; taken < kept; ++i) {
    out[taken] = i;
    taken += scores[i] >= least;
  }
}

class Job {
public:
  Job(const Kernels& kernels, const Selection& selection)
      : kernels_(kernels), s_(selection), queries_(s_.query.shape[1]), heads_(s_.query.shape[2]),
        size_(s_.query.shape[3]), rows_(round_up(heads_, kGatherTokens)),
        depth_(round_up(size_, kMaxLanes) | kMaxLanes),
        kept_(s_.gives_groups ? s_.budget : s_.budget / s_.group_size) {}

  // A prompt's queries are divided among the threads, and a decoding step's keys.
  void run(int threads) const {
    const Index batch = s_.query.shape[0], together = std::max<Index>(1, kTaskRows / rows_);
    const Index blocks = ceil_div(queries_, together);
    const auto run_block = [&](Index n, int own_threads) {
      const Index first = n % blocks * together;
      select(n / blocks, first, std::min(together, queries_ - first), own_threads);
    };
    if (blocks > 1) return parallel_for(batch * blocks, threads, [&](Index n) { run_block(n, 1); });
    for (Index n = 0; n < batch; ++n) run_block(n, threads);
  }

private:
  // Returns how many real tokens a query sees, itself among them. Padding sees none.
  Index seen_by(Index batch, Index query) const {
    const Index place = s_.counts.tokens - queries_ + query;
    return s_.counts.is_real(batch, place) ? s_.counts.before(batch, place + 1) : 0;
  }

  void select(Index batch, Index first, Index count, int threads) const {
    Index groups = 0;
    for (Index q = 0; q < count; ++q)
      groups = std::max(groups, seen_by(batch, first + q) / s_.group_size);
    std::vector<int32_t> scores, chosen(std::min(groups, kept_));
    if (groups > kept_) scores = score(batch, first, count, groups, threads);
    for (Index q = 0; q < count; ++q) {
      const Index seen = seen_by(batch, first + q), own = seen / s_.group_size;
      if (own > kept_)
        take_highest(&scores[q * groups], own, s_.keys.shape[1], kept_, chosen.data());
      else std::iota(chosen.begin(), chosen.end(), 0);
      write(batch, first + q, chosen.data(), std::min(own, kept_), seen);
    }
  }

  // Returns [count][groups].
  std::vector<int32_t> score(Index batch, Index first, Index count, Index groups,
                             int threads) const {
    std::vector<int32_t> scores(count * groups);
    const Index all = count * rows_, span = threads > 1 ? kSpanKeys : groups;
    parallel_for(ceil_div(groups, span), threads, [&](Index part) {
      Scratch scratch(all * (depth_ + kPageKeys + 1));
      float *queries = scratch.take(all * depth_, 0), *weights = scratch.take(all, 1);
      float* products = scratch.take(all * kPageKeys);
      for (Index q = 0; q < count; ++q) {
        for (Index head = 0; head < heads_; ++head)
          copy_floats(kernels_, run_at(s_.query, batch, first + q, head), size_,
                      queries + (q * rows_ + head) * depth_);
        if (s_.weights.data)
          copy_floats(kernels_, row_of(s_.weights, batch, first + q), heads_, weights + q * rows_);
      }
      const Index end = std::min(groups, (part + 1) * span);
      for (Index start = part * span; start < end; start += kPageKeys) {
        const Index keys = std::min(kPageKeys, end - start);
        std::fill_n(products, all * kPageKeys, 0.f);
        kernels_.gather.dot[int(s_.keys.type)]({row_of(s_.keys, batch, start).data,
                                                s_.keys.strides[1], nullptr, keys, end - start,
                                                size_},
                                               queries, depth_, all, products, kPageKeys);
        for (Index q = 0; q < count; ++q)
          add_heads(products + q * rows_ * kPageKeys, weights + q * rows_, keys,
                    &scores[q * groups + start]);
      }
    });
    return scores;
  }

  void add_heads(const float* products, const float* weights, Index keys, int32_t* scores) const {
    float sums[kPageKeys] = {};
    for (Index head = 0; head < heads_; ++head, products += kPageKeys)
      for (Index i = 0; i < kPageKeys; ++i) sums[i] += weights[head] * std::max(products[i], 0.f);
    std::transform(sums, sums + keys, scores, ordered);
  }

  void write(Index batch, Index query, const int32_t* chosen, Index count, Index seen) const {
    int32_t* const begin = reinterpret_cast<int32_t*>(row_of(s_.out, batch, query).data);
    int32_t* out = begin;
    const Index size = s_.gives_groups ? 1 : s_.group_size;
    for (Index i = 0; i < count; ++i)
      for (Index member = 0; member < size; ++member) *out++ = chosen[i] * size + member;
    for (Index rank = seen - seen % size; s_.has_tail && rank < seen; ++rank) *out++ = rank;
    std::fill(out, begin + s_.out.shape[2], -1);
    if (s_.gives_groups || !s_.counts.data) return;
    Index place = 0;
    for (int32_t* rank = begin; rank < out; *rank++ = place)
      while (s_.counts.before(batch, place + 1) <= *rank) ++place;
  }

  const Kernels& kernels_;
  const Selection& s_;
  const Index queries_, heads_, size_, rows_, depth_;
  const Index kept_; // groups
};

} // namespace

void select_keys(const Kernels& kernels, int threads, const Selection& selection) {
  Job(kernels, selection).run(threads);
}

void extend_group(const Kernels& kernels, const View& states, const View& tail, const View& group,
                  const TokenCounts& counts) {
  const Index size = tail.shape[1], width = tail.shape[2], last = counts.tokens - 1;
  for (Index batch = 0; batch < tail.shape[0]; ++batch) {
    const Index slot = counts.before(batch, last) % size;
    const bool is_real = counts.is_real(batch, last);
    if (is_real) copy_run(kernels, row_of(states, batch), width, row_of(tail, batch, slot));
    for (Index member = 0; member < size; ++member) {
      const Run own = row_of(tail, batch, member);
      copy_run(kernels, own, width, row_of(group, batch, member));
      if (is_real && slot == size - 1) std::memset(own.data, 0, width * own.stride);
    }
  }
}

void store_index_keys(const Kernels& kernels, const View& fresh, const View& keys, Index group_size,
                      const TokenCounts& counts) {
  for (Index batch = 0; batch < fresh.shape[0]; ++batch) {
    const Index group = counts.before(batch, counts.tokens - 1) / group_size;
    copy_run(kernels, row_of(fresh, batch), fresh.shape[1], row_of(keys, batch, group));
  }
}

} // namespace offload
