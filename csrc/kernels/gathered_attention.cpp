// The heads that share keys also share a query's selection, so they are multiplied together.
// Neighbouring queries go through the cache side by side, and find each other's keys in L2.
#include "gathered_attention.h"

#include <algorithm>
#include <cfloat>

#include "parallel.h"
#include "scratch.h"
#include "softmax.h"

namespace offload {
namespace {

constexpr Index kTaskRows = 128;        // one row is one head of one query
constexpr Index kSplitKeys = 256;       // the fewest that are a task of their own while decoding
constexpr Index kSpanBytes = 256 << 10; // of keys or values that all of a task's queries go through
constexpr double kGatheringCost = 1.4;  // beside a product in tiles

struct Task {
  Index batch, key_head, first_query, queries, split;
};

// The part of a query's selection that a task takes, and how much of it has been read.
struct Cursor {
  const int32_t *begin, *next, *end;
};

class Job {
public:
  Job(const Kernels& kernels, const Attention& attention)
      : kernels_(kernels), a_(attention), queries_(a_.query.shape[2]),
        group_(a_.query.shape[1] / a_.keys.shape[1]), rows_(round_up(group_, kGatherTokens)),
        key_size_(a_.keys.shape[3]), extra_size_(a_.query.shape[3] - key_size_),
        value_size_(a_.values.shape[3]), results_(kernels, attention) {}

  void run(int threads) {
    const Index batch = a_.query.shape[0], most = std::min(a_.selected.shape[2], a_.keys.shape[2]);
    // The keys are divided only while decoding, and by sizes alone.
    const Index splits =
        queries_ > kDotTokens ? 1 : std::clamp<Index>(most / kSplitKeys, 1, kMostSplits);
    step_ = round_up(ceil_div(most, splits), kMostWidth);
    results_.split_into(splits);
    const Index together = std::max<Index>(1, kTaskRows / rows_);
    std::vector<Task> tasks;
    for (Index row = 0; row < batch; ++row)
      for (Index head = 0; head < a_.keys.shape[1]; ++head)
        for (Index split = 0; split < splits; ++split)
          for (Index query = 0; query < queries_; query += together)
            tasks.push_back({row, head, query, std::min(together, queries_ - query), split});
    if (batch * a_.query.shape[1] * queries_ * most * key_size_ < kSerialWork / 4) threads = 1;
    parallel_for(tasks.size(), threads, [&](Index n) { run_task(tasks[n]); });
    results_.join(threads);
  }

private:
  void run_task(const Task& task) const {
    const Index all = task.queries * rows_, extra_at = round_up(key_size_, kMaxLanes);
    // The strides are odd numbers of cache lines, so that rows use different cache sets.
    const Index depth = (extra_at + round_up(extra_size_, kMaxLanes)) | kMaxLanes;
    const Index line = step_ | kMaxLanes, outputs = round_up(value_size_, kMaxLanes) | kMaxLanes;
    Scratch scratch(all * (depth + line + outputs + 2));
    float *queries = scratch.take(all * depth, 0), *scores = scratch.take(all * line);
    float *sums = scratch.take(all * outputs, 0), *highest = scratch.take(all, -FLT_MAX);
    float* totals = scratch.take(all, 0);
    Cursor cursors[kTaskRows / kGatherTokens];
    const auto each_row = [&](auto action) {
      for (Index q = 0; q < task.queries; ++q)
        for (Index i = 0; i < group_; ++i)
          action(q * rows_ + i, task.key_head * group_ + i, task.first_query + q,
                 cursors[q].end - cursors[q].begin);
    };

    for (Index q = 0; q < task.queries; ++q) {
      const auto [begin, end] = SelectedKeys(a_.selected, task.batch, task.first_query + q);
      const Index first = std::min(task.split * step_, end - begin);
      const Index count = std::min(step_, end - begin - first);
      cursors[q] = {begin + first, nullptr, begin + first + count};
      for (Index i = 0; i < rows_; ++i) std::fill_n(scores + (q * rows_ + i) * line, count, 0.f);
    }
    each_row([&](Index n, Index head, Index query, Index) {
      float* target = queries + n * depth;
      read_scaled(kernels_, a_, run_at(a_.query, task.batch, head, query), key_size_, target);
      if (extra_size_)
        read_scaled(kernels_, a_, run_at(a_.query, task.batch, head, query, key_size_), extra_size_,
                    target + extra_at);
    });
    const auto score = [&](const View& keys, const float* asked) {
      sweep(task, keys, cursors, [&](const Gathered& found, Index n, Index done) {
        kernels_.gather.dot[int(keys.type)](found, asked + n * depth, depth, rows_,
                                            scores + n * line + done, line);
      });
    };
    score(a_.keys, queries);
    if (extra_size_) score(a_.extra_keys, queries + extra_at);
    each_row([&](Index n, Index, Index, Index count) {
      cap(kernels_, a_, scores + n * line, count);
      weigh_row(kernels_, scores + n * line, count, highest[n], totals[n], nullptr, 0);
    });
    sweep(task, a_.values, cursors, [&](const Gathered& found, Index n, Index done) {
      kernels_.gather.axpy[int(a_.values.type)](found, scores + n * line + done, line, rows_,
                                                sums + n * outputs, outputs);
    });
    each_row([&](Index n, Index head, Index query, Index) {
      results_.deliver(task.batch, head, query, task.split, sums + n * outputs, highest[n],
                       totals[n]);
    });
  }

  // Goes through the keys or the values a span at a time. Calls the action with each query's rows
  // in the span, its first row of the task, and the number of rows that it has had before.
  template <class Action>
  void sweep(const Task& task, const View& view, Cursor* cursors, Action action) const {
    const Index tokens = view.shape[2], size = view.shape[3];
    const Index span = task.queries > 1 ? ceil_div(kSpanBytes, size * view.strides[3]) : tokens;
    const char* data = run_at(view, task.batch, task.key_head, 0).data;
    for (Index q = 0; q < task.queries; ++q) cursors[q].next = cursors[q].begin;
    for (Index start = 0; start < tokens; start += span)
      for (Index q = 0; q < task.queries; ++q) {
        auto& [begin, next, end] = cursors[q];
        const Index within = std::lower_bound(next, end, start + span) - next;
        const Index count = std::min(round_up(within, kBundleRows), end - next); // no ragged ends
        if (!count) continue;
        action(Gathered{data, view.strides[2], next, count, end - next, size}, q * rows_,
               next - begin);
        next += count;
      }
  }

  const Kernels& kernels_;
  const Attention& a_;
  const Index queries_, group_, rows_, key_size_, extra_size_, value_size_;
  Index step_ = 0; // the most keys in one split
  AttentionResults results_;
};

} // namespace

bool is_worth_gathering(const Attention& a) {
  if (!a.selected.data) return false;
  const Index queries = a.query.shape[2], group = a.query.shape[1] / a.keys.shape[1];
  const Index seen = a.keys.shape[2] - queries / 2; // by the average query
  const Index gathered = std::min(a.selected.shape[2], seen) * round_up(group, kGatherTokens);
  return queries <= kDotTokens || kGatheringCost * gathered < seen * group;
}

void attend_gathered(const Kernels& kernels, int threads, const Attention& attention) {
  Job(kernels, attention).run(threads);
}

} // namespace offload
