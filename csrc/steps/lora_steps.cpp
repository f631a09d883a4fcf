// The step that adds each token's adapter to the results of matmuls.
#include <algorithm>

#include "../kernels/parallel.h"
#include "program.h"

namespace offload {
namespace {

constexpr Index kSerialFactors = 1 << 14; // so few elements are not worth sharing among threads

// The factors are small, so all of a step is one parallel loop. Threads that share a group's
// columns each repeat its first product, which takes less time than waiting for one another.
class LoraStep : public Step {
public:
  explicit LoraStep(std::vector<LoraSum> sums) : Step(matmuls), sums_(std::move(sums)) {}

  void run(const Kernels& kernels, int threads) override {
    groups_.clear();
    Index work = 0;
    for (const LoraSum& sum : sums_) work += add_groups(sum);
    if (groups_.empty()) return;
    if (work < kSerialFactors) threads = 1;
    const Index parts = ceil_div(threads, groups_.size());
    parallel_for(groups_.size() * parts, threads, [&](Index task) {
      const Group& group = groups_[task / parts];
      const Index outputs = group.sum->lora->outputs;
      const Index step = round_up(ceil_div(outputs, parts), kChunk), first = task % parts * step;
      if (first < outputs) add(kernels, group, first, std::min(first + step, outputs));
    });
  }

private:
  // Neighbouring rows that have one adapter, and so share the reading of its factors.
  struct Group {
    const LoraSum* sum;
    const Factors* factors;
    Index first, rows;
  };

  static Run at(const View& view, Index row, Index column) {
    return {view.data + row * view.strides[0] + column * view.strides[1], view.type,
            view.strides[1]};
  }

  // Copies the rows that have no adapter. Returns the multiplications that the others take.
  Index add_groups(const LoraSum& sum) {
    const Lora& lora = *sum.lora;
    const Index rows = sum.x.shape[0];
    Index work = 0;
    for (Index first = 0, end; first < rows; first = end) {
      const Factors* factors = lora.of_row(sum.adapters, first, rows);
      const Index last = std::min(first + kDotTokens, rows);
      for (end = first + 1; end < last && lora.of_row(sum.adapters, end, rows) == factors;) ++end;
      if (factors) {
        groups_.push_back({&sum, factors, first, end - first});
        work += (end - first) * factors->rank * (lora.inputs + lora.outputs);
      } else {
        std::copy(at(sum.base, first, 0).data, at(sum.base, end, 0).data,
                  at(sum.out, first, 0).data);
      }
    }
    return work;
  }

  static void add(const Kernels& kernels, const Group& group, Index first, Index end) {
    const LoraSum& sum = *group.sum;
    const Index outputs = sum.lora->outputs, rank = group.factors->rank;
    thread_local std::vector<float> kept;
    if (Index(kept.size()) < group.rows * (outputs + rank))
      kept.resize(group.rows * (outputs + rank));
    float *totals = kept.data(), *low = totals + group.rows * outputs;
    const LoraProduct product(kernels, *sum.lora, *group.factors, 0);
    product.shrink(at(sum.x, group.first, 0).data, Format(sum.x.type), nullptr, group.rows, low);
    for (Index row = 0; row < group.rows; ++row)
      copy_floats(kernels, at(sum.base, group.first + row, first), end - first,
                  totals + row * outputs + first);
    product.expand(low, group.rows, totals, first, end);
    for (Index row = 0; row < group.rows; ++row)
      write_floats(kernels, totals + row * outputs + first, end - first,
                   at(sum.out, group.first + row, first));
  }

  const std::vector<LoraSum> sums_;
  std::vector<Group> groups_;
};

} // namespace

Made lora_step(std::vector<LoraSum> sums) { return std::make_unique<LoraStep>(std::move(sums)); }

} // namespace offload
