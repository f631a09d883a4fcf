// Attention keeps a running softmax over tiles of keys, so no matrix of scores is built.
#include "attention.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "gathered_attention.h"
#include "key_ranges.h"
#include "parallel.h"
#include "scratch.h"
#include "softmax.h"

namespace offload {
namespace {

constexpr Index kPageKeys = 256;    // scored at once for a few queries
constexpr Index kStreams = 8;       // keys that are read side by side
constexpr Index kPanelKeys = 96;    // scored at once for many queries; a multiple of each tile side
constexpr Index kRowStep = 48;      // also a multiple of each tile side
constexpr Index kSharedKeys = 1024; // shorter sequences get one thread
constexpr Index kTaskRows = 256, kTaskFloats = 1 << 15; // of queries, so that they stay in L2
static_assert(kPageKeys <= KeyRanges::kMostKeys);

// A "row" is one query of one head. Those that share a head of keys are numbered query by query.
struct Task {
  Index batch, first_head, last_head, first_row, rows, first_key, last_key, split;
};

class Job {
public:
  Job(const Kernels& kernels, int threads, const Attention& attention)
      : kernels_(kernels), threads_(threads), a_(attention), batch_(a_.query.shape[0]),
        heads_(a_.query.shape[1]), queries_(a_.query.shape[2]), size_(a_.query.shape[3]),
        key_heads_(a_.keys.shape[1]), keys_(a_.keys.shape[2]), key_size_(a_.keys.shape[3]),
        value_size_(a_.values.shape[3]), group_(heads_ / key_heads_), rows_(group_ * queries_),
        width_(2 * kernels.lanes), key_ranges_(kernels, attention), results_(kernels, attention) {}

  void run() {
    const int threads = batch_ * heads_ * queries_ * keys_ * size_ < kSerialWork / 4 ? 1 : threads_;
    key_ranges_.find(threads);
    const std::vector<Task> tasks = divide();
    parallel_for(tasks.size(), threads,
                 [&](Index n) { rows_ <= kDotTokens ? run_few(tasks[n]) : run_many(tasks[n]); });
    results_.join(threads);
  }

private:
  Index head_of(Index key_head, Index row) const { return key_head * group_ + row % group_; }

  std::vector<Task> divide() {
    const Index most_rows = std::clamp(kTaskFloats / size_ / width_ * width_, width_, kTaskRows);
    // The keys are divided only while decoding, and by sizes alone.
    const Index splits =
        queries_ > kDotTokens ? 1 : std::clamp<Index>(kTaskRows * 8 / rows_, 1, kMostSplits);
    const Index step =
        round_up(ceil_div(keys_, splits), rows_ <= kDotTokens ? kPageKeys : 2 * kPanelKeys);
    const Index parts = ceil_div(keys_, step);
    results_.split_into(parts);
    // A token's heads lie together, so a few rows take as many of them as the threads allow.
    const Index sharers = ceil_div(2 * threads_, batch_ * parts);
    const Index heads = rows_ <= kDotTokens ? ceil_div(key_heads_, sharers) : 1;
    std::vector<Task> tasks;
    for (Index batch = 0; batch < batch_; ++batch)
      for (Index head = 0; head < key_heads_; head += heads)
        for (Index split = 0; split < parts; ++split)
          for (Index row = 0; row < rows_; row += most_rows)
            tasks.push_back({batch, head, std::min(key_heads_, head + heads), row,
                             std::min(most_rows, rows_ - row), split * step,
                             std::min(keys_, (split + 1) * step), split});
    return tasks;
  }

  // Returns the task's keys that any of these rows sees.
  KeyRange common_key_range(const Task& task, Index first_row, Index rows) const {
    KeyRange common = {keys_, 0, true};
    for (Index head = task.first_head; head < task.last_head; ++head)
      for (Index row = first_row; row < first_row + rows; ++row)
        common.include(key_ranges_.of(task.batch, head_of(head, row), row / group_));
    return {std::max(common.first, task.first_key), std::min(common.last, task.last_key), true};
  }

  void read_query(const Task& task, Index key_head, Index row, Index first, Index count,
                  float* target) const {
    const Run run = run_at(a_.query, task.batch, head_of(key_head, row), row / group_, first);
    read_scaled(kernels_, a_, run, count, target);
  }

  void hide(const Task& task, Index key_head, Index row, Index start, Index count, float* scores,
            Index stride) const {
    key_ranges_.hide(task.batch, head_of(key_head, row), row / group_, start, count, scores,
                     stride);
  }

  Rows rows_at(const View& view, const Task& task, Index head, Index key, Index count) const {
    return {run_at(view, task.batch, head, key).data, view.strides[2], count, view.shape[3]};
  }

  // Attends with a few rows, at the speed of memory.
  void run_few(const Task& task) const {
    const Index all = (task.last_head - task.first_head) * rows_, extra = size_ - key_size_;
    const Index extra_at = round_up(key_size_, kMaxLanes),
                stride = extra_at + round_up(extra, kMaxLanes);
    Scratch scratch(all * (stride + kPageKeys + 2 * value_size_ + 2));
    float *queries = scratch.take(all * stride, 0), *scores = scratch.take(all * kPageKeys);
    float *sums = scratch.take(all * value_size_, 0), *highest = scratch.take(all, -FLT_MAX);
    float *totals = scratch.take(all, 0), *added = scratch.take(all * value_size_);
    for (Index n = 0; n < all; ++n) {
      const Index head = task.first_head + n / rows_;
      read_query(task, head, n % rows_, 0, key_size_, queries + n * stride);
      if (extra)
        read_query(task, head, n % rows_, key_size_, extra, queries + n * stride + extra_at);
    }
    // With several rows the arithmetic takes as long as the memory, and these loops are leaner.
    const bool is_bundled = rows_ % kGatherTokens == 0 && value_size_ % kMaxLanes == 0 && !extra;
    const Index type = int(a_.keys.type), step = is_bundled ? kBundleRows : kStreams;
    const FormatKernels& format = kernels_.formats[type];
    const KeyRange seen = common_key_range(task, 0, rows_);
    for (Index start = seen.first; start < seen.last; start += kPageKeys) {
      const Index count = std::min(kPageKeys, seen.last - start);
      const auto each_group = [&](auto action) {
        for (Index key = 0; key < count; key += step)
          for (Index head = task.first_head, n = 0; head < task.last_head; ++head, n += rows_)
            action(head, n, key, std::min(step, count - key));
      };
      const auto bundle = [&](const View& view, Index head, Index key, Index keys) {
        const Rows rows = rows_at(view, task, head, start + key, keys);
        return Gathered{rows.data,  rows.stride, nullptr, keys, seen.last - start - key,
                        rows.length};
      };
      if (is_bundled) std::fill_n(scores, all * kPageKeys, 0.f);
      each_group([&](Index head, Index n, Index key, Index keys) {
        float *target = scores + n * kPageKeys + key, more[kDotTokens * kStreams];
        if (is_bundled)
          return kernels_.gather.dot[type](bundle(a_.keys, head, key, keys), queries + n * stride,
                                           stride, rows_, target, kPageKeys);
        format.spaced_dot(rows_at(a_.keys, task, head, start + key, keys), queries + n * stride,
                          stride, rows_, target, kPageKeys);
        if (!extra) return;
        format.spaced_dot(rows_at(a_.extra_keys, task, head, start + key, keys),
                          queries + n * stride + extra_at, stride, rows_, more, kStreams);
        for (Index row = 0; row < rows_; ++row)
          for (Index i = 0; i < keys; ++i) target[row * kPageKeys + i] += more[row * kStreams + i];
      });
      for (Index n = 0; n < all; ++n) {
        cap(kernels_, a_, scores + n * kPageKeys, count);
        hide(task, task.first_head + n / rows_, n % rows_, start, count, scores + n * kPageKeys, 1);
        weigh_row(kernels_, scores + n * kPageKeys, count, highest[n], totals[n],
                  sums + n * value_size_, value_size_);
      }
      std::fill_n(added, all * value_size_, 0.f); // summed apart, as the weights are
      each_group([&](Index head, Index n, Index key, Index keys) {
        float *weights = scores + n * kPageKeys + key, *target = added + n * value_size_;
        if (is_bundled)
          kernels_.gather.axpy[type](bundle(a_.values, head, key, keys), weights, kPageKeys, rows_,
                                     target, value_size_);
        else
          format.axpy(rows_at(a_.values, task, head, start + key, keys), weights, kPageKeys, rows_,
                      target, value_size_);
      });
      kernels_.map(Function::add, sums, added, sums, sums, all * value_size_);
    }
    for (Index n = 0; n < all; ++n)
      deliver(task, task.first_head + n / rows_, n % rows_, sums + n * value_size_, highest[n],
              totals[n]);
  }

  // Attends with many rows, in the matmul's tiles: rows lie along the vector, keys are broadcast.
  void run_many(const Task& task) const {
    const Index head = task.first_head, tiles = ceil_div(task.rows, width_), wide = tiles * width_;
    const Index depth = round_up(size_, kMaxLanes), panels = ceil_div(size_, kPanelDepth);
    const Index outputs = round_up(value_size_, kRowStep), line = std::max(depth, outputs);
    const Index panel_floats = kPanelKeys * kPanelStride;
    Scratch scratch(wide * (depth + outputs + 2) + panels * panel_floats + outputs * kPanelStride +
                    kMostWidth * (line + kPanelKeys));
    float *queries = scratch.take(wide * depth), *sums = scratch.take(wide * outputs, 0);
    float *highest = scratch.take(wide, -FLT_MAX), *totals = scratch.take(wide, 0);
    float *keys = scratch.take(panels * panel_floats),
          *values = scratch.take(outputs * kPanelStride);
    float *strip = scratch.take(kMostWidth * line), *scores = scratch.take(kMostWidth * kPanelKeys);

    KeyRange key_ranges[kTaskRows / 8];
    for (Index tile = 0; tile < tiles; ++tile) {
      const Index first = task.first_row + tile * width_,
                  rows = std::min(width_, task.rows - tile * width_);
      std::fill_n(strip, width_ * depth, 0.f);
      for (Index i = 0; i < rows; ++i)
        read_query(task, head, first + i, 0, size_, strip + i * depth);
      kernels_.transpose(strip, depth, queries + tile * width_ * depth, width_, width_, depth);
      key_ranges[tile] = common_key_range(task, first, rows);
    }
    const KeyRange seen = common_key_range(task, task.first_row, task.rows);
    for (Index start = seen.first; start < seen.last; start += kPanelKeys) {
      fill_panels(task, start, std::min(kPanelKeys, seen.last - start), keys, strip, values);
      for (Index tile = 0; tile < tiles; ++tile) {
        const Index count = std::min(kPanelKeys, key_ranges[tile].last - start), at = tile * width_;
        if (count <= 0 || start + count <= key_ranges[tile].first) continue;
        const Index rows = std::min(width_, task.rows - at);
        const Tile multiply = kernels_.tile[rows > kernels_.lanes];
        std::fill_n(scores, kPanelKeys * width_, 0.f);
        for (Index first = 0; first < size_; first += kPanelDepth)
          for (Index key = 0; key < count; key += kernels_.tile_rows)
            multiply(keys + first / kPanelDepth * panel_floats + key * kPanelStride,
                     queries + at * depth + first * width_, std::min(kPanelDepth, size_ - first),
                     scores + key * width_, {});
        cap(kernels_, a_, scores, count * width_);
        for (Index i = 0; i < rows; ++i)
          hide(task, head, task.first_row + at + i, start, count, scores + i, width_);
        weigh_tile(scores, count, highest + at, totals + at, sums + at * outputs);
        for (Index output = 0; output < value_size_; output += kernels_.tile_rows)
          multiply(values + output * kPanelStride, scores, count,
                   sums + at * outputs + output * width_, {});
      }
    }
    for (Index at = 0; at < wide; at += width_) {
      kernels_.transpose(sums + at * outputs, width_, strip, outputs, outputs, width_);
      for (Index i = 0; i < std::min(width_, task.rows - at); ++i)
        deliver(task, head, task.first_row + at + i, strip + i * outputs, highest[at + i],
                totals[at + i]);
    }
  }

  // Keys as [panel][key][element], and values as [element][key]. The rest of a tile is zeros.
  void fill_panels(const Task& task, Index start, Index count, float* keys, float* strip,
                   float* values) const {
    const Index outputs = round_up(value_size_, kRowStep);
    for (Index key = 0; key < round_up(count, kernels_.tile_rows); ++key) {
      for (Index first = 0, end; first < size_; first = end) {
        const bool is_extra = first >= key_size_;
        end = std::min(is_extra ? size_ : key_size_, round_up(first + 1, kPanelDepth));
        float* target =
            keys + (first / kPanelDepth * kPanelKeys + key) * kPanelStride + first % kPanelDepth;
        if (key >= count) std::fill_n(target, end - first, 0.f);
        else
          read_ahead(is_extra ? a_.extra_keys : a_.keys, task, start + key,
                     first - is_extra * key_size_, end - first, target);
      }
    }
    for (Index first = 0; first < count; first += kMaxLanes) {
      for (Index i = 0; i < kMaxLanes; ++i) {
        const Index filled = first + i < count ? value_size_ : 0;
        if (filled) read_ahead(a_.values, task, start + first + i, 0, filled, strip + i * outputs);
        std::fill(strip + i * outputs + filled, strip + (i + 1) * outputs, 0.f);
      }
      kernels_.transpose(strip, outputs, values + first, kPanelStride, kMaxLanes, outputs);
    }
  }

  // One head's tokens lie too far apart for the processor to foresee the next.
  void read_ahead(const View& view, const Task& task, Index key, Index first, Index count,
                  float* target) const {
    const Run run = run_at(view, task.batch, task.first_head, key, first);
    for (Index byte = 0; byte < count * run.stride; byte += 64)
      __builtin_prefetch(run.data + kStreams * view.strides[2] + byte, 0, 2);
    copy_floats(kernels_, run, count, target);
  }

  void weigh_tile(float* scores, Index count, float* highest, float* totals, float* sums) const {
    float factors[kMostWidth], unused[kMostWidth] = {};
    std::copy_n(highest, width_, factors);
    kernels_.raise_to_highest(scores, count, highest);
    if (!std::equal(highest, highest + width_, factors)) {
      kernels_.exponentiate(factors, 1, highest, unused);
      kernels_.map(Function::mul, totals, factors, factors, totals, width_);
      for (float* row = sums; row < sums + value_size_ * width_; row += width_)
        kernels_.map(Function::mul, row, factors, factors, row, width_);
    }
    // Summed apart: one by one, small weights would be rounded away beside a sink's large one.
    float added[kMostWidth] = {};
    kernels_.exponentiate(scores, count, highest, added);
    for (Index i = 0; i < width_; ++i) totals[i] += added[i];
  }

  void deliver(const Task& task, Index key_head, Index row, float* sums, float highest,
               float total) const {
    results_.deliver(task.batch, head_of(key_head, row), row / group_, task.split, sums, highest,
                     total);
  }

  const Kernels& kernels_;
  const int threads_;
  const Attention& a_;
  const Index batch_, heads_, queries_, size_, key_heads_, keys_, key_size_, value_size_;
  const Index group_, rows_, width_;
  KeyRanges key_ranges_;
  AttentionResults results_;
};

// Copies one token's states into a sequence, and makes the view show what the sequence sees.
void append(View& states, char* memory, const Sequence& sequence) {
  const Index head = states.shape[3] * states.strides[3], token = states.shape[1] * head;
  for (Index h = 0; h < states.shape[1]; ++h)
    std::copy_n(states.data + h * states.strides[1], head,
                memory + sequence.place * token + h * head);
  states.data = memory + sequence.first * token;
  states.shape[2] = sequence.place + 1 - sequence.first;
  states.strides[1] = head, states.strides[2] = token;
}

} // namespace

void attend(const Kernels& kernels, int threads, const Attention& attention) {
  if (is_worth_gathering(attention)) attend_gathered(kernels, threads, attention);
  else Job(kernels, threads, attention).run();
}

void attend_sequences(const Kernels& kernels, int threads, const Attention& attention,
                      const std::vector<Sequence>& sequences) {
  const auto run = [&](Index n, int own_threads) {
    Attention own = attention;
    for (View* view : {&own.query, &own.keys, &own.values, &own.out})
      view->data += n * view->strides[0], view->shape[0] = 1;
    append(own.keys, sequences[n].keys, sequences[n]);
    append(own.values, sequences[n].values, sequences[n]);
    attend(kernels, own_threads, own);
  };
  const auto is_long = [&](Index n) {
    return sequences[n].place - sequences[n].first >= kSharedKeys;
  };
  parallel_for(sequences.size(), threads, [&](Index n) {
    if (!is_long(n)) run(n, 1);
  });
  for (Index n = 0; n < Index(sequences.size()); ++n)
    if (is_long(n)) run(n, threads);
}

} // namespace offload
