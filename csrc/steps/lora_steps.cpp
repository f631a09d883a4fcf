// The step that adds each token's adapter to a matmul's result.
#include <algorithm>

#include "../kernels/parallel.h"
#include "program.h"

namespace offload {
namespace {

constexpr Index kSerialFactors = 1 << 14; // so few elements are not worth sharing among threads
constexpr Index kLeastRanks = 4; // that a task takes, since the dot product has such blocks

class LoraStep : public Step {
public:
  LoraStep(const Lora& lora, AdapterRows adapters, View x, View base, View out)
      : Step(matmuls), lora_(lora), adapters_(adapters), rows_(x.shape[0]), x_(x.data),
        x_format_(Format(x.type)), base_{base.data, base.type, base.strides[1]},
        out_{out.data, out.type, out.strides[1]} {}

  void run(const Kernels& kernels, int threads) override {
    const Index count = rows_ * lora_.outputs, lows = find_groups();
    if (groups_.empty()) {
      std::copy_n(base_.data, count * base_.stride, out_.data);
      return;
    }
    // All the steps share this, so it stays in the processor's cache.
    thread_local std::vector<float> kept;
    const size_t needed = lows + (out_.is_floats() ? 0 : count);
    if (kept.size() < needed) kept.resize(needed);
    float* low = kept.data();
    float* sums = out_.is_floats() ? reinterpret_cast<float*>(out_.data) : low + lows;
    copy_floats(kernels, base_, count, sums);
    shrink(kernels, lows * lora_.inputs < kSerialFactors ? 1 : threads, low);
    expand(kernels, lows * lora_.outputs < kSerialFactors ? 1 : threads, low, sums);
    if (!out_.is_floats()) write_floats(kernels, sums, count, out_);
  }

private:
  // Neighbouring rows that have one adapter, and so share the reading of its factors.
  struct Group {
    const Factors* factors;
    Index first, rows;
    Index low; // where its products with `a` start
  };

  // Returns how many floats the groups' products with `a` take.
  Index find_groups() {
    groups_.clear();
    Index lows = 0;
    for (Index row = 0; row < rows_; ++row) {
      const Factors* factors = lora_.of_row(adapters_, row, rows_);
      if (!factors) continue;
      Group* last = groups_.empty() ? nullptr : &groups_.back();
      const bool follows = last && last->factors == factors && last->first + last->rows == row;
      if (follows && last->rows < kDotTokens) ++last->rows;
      else groups_.push_back({factors, row, 1, lows});
      lows += factors->rank;
    }
    return lows;
  }

  void shrink(const Kernels& kernels, int threads, float* low) const {
    const Index row_bytes = kernels.formats[int(x_format_)].bytes(lora_.inputs);
    const Index parts = ceil_div(threads, groups_.size());
    parallel_for(groups_.size() * parts, threads, [&](Index task) {
      const Group& group = groups_[task / parts];
      const Index rank = group.factors->rank, step = round_up(ceil_div(rank, parts), kLeastRanks);
      const Index first = task % parts * step;
      if (first >= rank) return;
      LoraProduct(kernels, lora_, *group.factors, 0)
          .shrink(x_ + group.first * row_bytes, x_format_, nullptr, group.rows, low + group.low,
                  first, std::min(first + step, rank));
    });
  }

  // A thread takes the same columns of every group, so an adapter that recurs is in its cache.
  void expand(const Kernels& kernels, int threads, const float* low, float* sums) const {
    const Index outputs = lora_.outputs, step = round_up(ceil_div(outputs, threads), kChunk);
    parallel_for(ceil_div(outputs, step), threads, [&](Index task) {
      for (const Group& group : groups_)
        LoraProduct(kernels, lora_, *group.factors, 0)
            .expand(low + group.low, group.rows, sums + group.first * outputs, outputs, task * step,
                    std::min((task + 1) * step, outputs));
    });
  }

  const Lora& lora_;
  const AdapterRows adapters_;
  const Index rows_;
  const char* const x_;
  const Format x_format_;
  const Run base_, out_;
  std::vector<Group> groups_;
};

} // namespace

Made lora_step(const Lora& lora, AdapterRows adapters, View x, View base, View out) {
  return std::make_unique<LoraStep>(lora, adapters, x, base, out);
}

} // namespace offload
