// Attention's gradients. Scores are computed again, a tile at a time, and hidden tiles are skipped.
//
// With e = exp(score - highest) and g = the output's gradient / the total of e, a score's gradient
// is e * (value . g - out . g). A "row" is one query of one head, as in attention.cpp.
#include "key_ranges.h"
#include "scratch.h"

namespace offload {
namespace {

constexpr Index kKeys = 48; // keys in a panel; a multiple of every ISA's lanes and tile rows
constexpr Index kRows = kPanelDepth;
constexpr Index kMostWidth = 2 * kMaxLanes;
constexpr float kLeastWeight = 1e-20f; // a smaller one would lead to denormals, which are slow

// Rows of floats, in the two orders that the tiles multiply.
struct Operand {
  Index size, padded;
  float* by_element; // [tile of rows][element][row in the tile]
  float* by_row;     // [part of the elements][row][element in the part]
};

// One head of keys of one sequence, with the heads of queries that share it.
class HeadJob {
public:
  HeadJob(const Kernels& kernels, const Attention& attention, const AttentionGradients& gradients,
          const KeyRanges& key_ranges, Index batch, Index head)
      : kernels_(kernels), a_(attention), g_(gradients), key_ranges_(key_ranges), batch_(batch),
        head_(head), group_(a_.query.shape[1] / a_.keys.shape[1]), width_(2 * kernels.lanes),
        line_(round_up(std::max(a_.keys.shape[3], a_.values.shape[3]), 2 * kKeys)),
        scratch_(kRows * (5 * line_ + 2) + (4 * kKeys + line_) * kPanelStride +
                 kKeys * (2 * width_ + line_)),
        queries_(operand(a_.keys.shape[3])), given_(operand(a_.values.shape[3])),
        query_sums_(scratch_.take(kRows * line_)), highest_(scratch_.take(kRows)),
        shifts_(scratch_.take(kRows)), keys_(panel(kKeys)), values_(panel(kKeys)),
        turned_keys_(panel(line_)), weights_(panel(kKeys)), slopes_(panel(kKeys)),
        scores_(scratch_.take(kKeys * width_)), dots_(scratch_.take(kKeys * width_)),
        strip_(scratch_.take(kKeys * line_)) {}

  void run() {
    const Index all = group_ * a_.query.shape[2];
    for (first_row_ = 0; first_row_ < all; first_row_ += kRows) {
      rows_ = std::min(kRows, all - first_row_);
      KeyRange seen = {a_.keys.shape[2], 0, true};
      for (Index at = 0; at < rows_; at += width_) seen.include(read_tile(at));
      std::fill_n(query_sums_, kRows * line_, 0.f);
      for (Index start = seen.first; start < seen.last; start += kKeys)
        run_panel(start, std::min(kKeys, seen.last - start));
      for (Index at = 0; at < rows_; at += width_) write_tile(at);
    }
  }

private:
  Operand operand(Index size) {
    return {size, round_up(size, width_), scratch_.take(kRows * line_),
            scratch_.take(kRows * line_)};
  }
  float* panel(Index rows) { return scratch_.take(rows * kPanelStride, 0); }

  Index head_of(Index row) const { return head_ * group_ + (first_row_ + row) % group_; }
  Index query_of(Index row) const { return (first_row_ + row) / group_; }
  Run run_of(const View& view, Index row) const {
    return run_at(view, batch_, head_of(row), query_of(row));
  }

  // Returns the keys that any of the tile's rows sees.
  KeyRange read_tile(Index at) {
    const Index rows = std::min(width_, rows_ - at);
    KeyRange& seen = tile_key_ranges_[at / width_] = {a_.keys.shape[2], 0, true};
    float factors[kMostWidth], out[kPanelDepth];
    std::fill_n(factors, width_, a_.scale);
    fill(queries_, a_.query, at, factors);
    std::fill_n(highest_ + at, width_, 0.f);
    std::fill_n(shifts_ + at, width_, 0.f);
    for (Index i = 0; i < rows; ++i) {
      float both[2];
      copy_floats(kernels_, run_of(a_.statistics, at + i), 2, both);
      highest_[at + i] = both[0], factors[i] = both[1] == 0 ? 0 : 1 / both[1];
      seen.include(key_ranges_.of(batch_, head_of(at + i), query_of(at + i)));
    }
    fill(given_, g_.out, at, factors);
    for (Index i = 0; i < rows; ++i) {
      copy_floats(kernels_, run_of(a_.out, at + i), given_.size, out);
      kernels_.map(Function::mul, out, strip_ + i * line_, out, out, given_.size);
      shifts_[at + i] = kernels_.sum(out, given_.size, 0);
    }
    return seen;
  }

  // Leaves the tile's rows in the strip too.
  void fill(const Operand& operand, const View& view, Index at, const float* factors) {
    std::fill_n(strip_, width_ * line_, 0.f);
    for (Index i = 0; i < width_; ++i) {
      float* row = strip_ + i * line_;
      if (at + i < rows_) {
        copy_floats(kernels_, run_of(view, at + i), operand.size, row);
        for (Index element = 0; element < operand.size; ++element) row[element] *= factors[i];
      }
      for (Index first = 0; first < operand.padded; first += width_)
        std::copy_n(row + first, width_, operand.by_row + first * kRows + (at + i) * width_);
    }
    kernels_.transpose(strip_, line_, operand.by_element + at * line_, width_, width_,
                       operand.padded);
  }

  void run_panel(Index start, Index count) {
    for (Index key = 0; key < count; ++key) {
      copy_floats(kernels_, run_at(a_.keys, batch_, head_, start + key), queries_.size,
                  keys_ + key * kPanelStride);
      copy_floats(kernels_, run_at(a_.values, batch_, head_, start + key), given_.size,
                  values_ + key * kPanelStride);
    }
    kernels_.transpose(keys_, kPanelStride, turned_keys_, kPanelStride, kKeys, queries_.padded);
    Index first = rows_, last = 0;
    for (Index at = 0; at < rows_; at += width_) {
      const KeyRange& key_range = tile_key_ranges_[at / width_];
      if (key_range.first < start + count && start < key_range.last)
        first = std::min(first, at), last = std::min(rows_, at + width_);
    }
    if (first >= last) return;
    for (Index at = first; at < last; at += width_) run_tile(at, start, count);
    add_to(g_.values, weights_, given_, start, count, first, last);
    add_to(g_.keys, slopes_, queries_, start, count, first, last);
  }

  void run_tile(Index at, Index start, Index count) {
    multiply(keys_, count, queries_.by_element + at * line_, queries_.size, cleared(scores_));
    multiply(values_, count, given_.by_element + at * line_, given_.size, cleared(dots_));
    for (Index row = at; row < std::min(rows_, at + width_); ++row)
      key_ranges_.hide(batch_, head_of(row), query_of(row), start, count, scores_ + row - at,
                       width_);
    float unused[kMostWidth] = {};
    kernels_.exponentiate(scores_, count, highest_ + at, unused);
    for (Index key = 0; key < count; ++key) {
      float* __restrict weights = scores_ + key * width_, * __restrict dots = dots_ + key * width_;
      for (Index i = 0; i < width_; ++i) {
        weights[i] = weights[i] < kLeastWeight ? 0 : weights[i];
        dots[i] = weights[i] * (dots[i] - shifts_[at + i]);
      }
      std::copy_n(weights, width_, weights_ + key * kPanelStride + at);
      std::copy_n(dots, width_, slopes_ + key * kPanelStride + at);
    }
    multiply(turned_keys_, queries_.size, dots_, count, query_sums_ + at * line_);
  }

  // gradient[key] += sum over the rows of factors[key][row] * operand[row]
  void add_to(const View& gradient, const float* factors, const Operand& operand, Index start,
              Index count, Index first, Index last) {
    for (Index part = 0; part < operand.size; part += width_) {
      multiply(factors + first, count, operand.by_row + part * kRows + first * width_, last - first,
               cleared(dots_));
      for (Index key = 0; key < count; ++key) {
        float* sums =
            reinterpret_cast<float*>(run_at(gradient, batch_, head_, start + key, part).data);
        kernels_.map(Function::add, sums, dots_ + key * width_, sums, sums,
                     std::min(width_, operand.size - part));
      }
    }
  }

  void write_tile(Index at) {
    kernels_.transpose(query_sums_ + at * line_, width_, strip_, line_, queries_.padded, width_);
    for (Index i = 0; i < std::min(width_, rows_ - at); ++i) {
      float* row = strip_ + i * line_;
      for (Index element = 0; element < queries_.size; ++element) row[element] *= a_.scale;
      write_floats(kernels_, row, queries_.size, run_of(g_.query, at + i));
    }
  }

  float* cleared(float* sums) const { return std::fill_n(sums, kKeys * width_, 0.f), sums; }

  void multiply(const float* panel, Index rows, const float* x, Index depth, float* sums) const {
    for (Index row = 0; row < rows; row += kernels_.tile_rows)
      kernels_.tile[1](panel + row * kPanelStride, x, depth, sums + row * width_, {});
  }

  const Kernels& kernels_;
  const Attention& a_;
  const AttentionGradients& g_;
  const KeyRanges& key_ranges_;
  const Index batch_, head_, group_, width_;
  const Index line_; // floats that hold any head, in whole tiles
  Scratch scratch_;
  const Operand queries_, given_;                            // the scaled queries, and g
  float *const query_sums_, *const highest_, *const shifts_; // a shift is out . g
  float *const keys_, *const values_, *const turned_keys_;   // panels
  float *const weights_, *const slopes_;                     // e and the scores' gradients, by key
  float *const scores_, *const dots_, *const strip_;
  Index first_row_ = 0, rows_ = 0;
  KeyRange tile_key_ranges_[kRows / 8];
};

} // namespace

void attend_backward(const Kernels& kernels, int threads, const Attention& attention,
                     const AttentionGradients& gradients) {
  KeyRanges key_ranges(kernels, attention);
  key_ranges.find(threads);
  const Index heads = attention.keys.shape[1];
  parallel_for(attention.keys.shape[0] * heads, threads, [&](Index n) {
    HeadJob(kernels, attention, gradients, key_ranges, n / heads, n % heads).run();
  });
}

} // namespace offload
