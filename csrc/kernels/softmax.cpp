#include "softmax.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "key_ranges.h"
#include "parallel.h"
#include "scratch.h"

namespace offload {

void read_scaled(const Kernels& kernels, const Attention& a, Run query, Index count,
                 float* target) {
  copy_floats(kernels, query, count, target);
  const float scale = a.softcap ? a.scale / a.softcap : a.scale;
  for (Index i = 0; i < count; ++i) target[i] *= scale;
}

void cap(const Kernels& kernels, const Attention& a, float* scores, Index count) {
  if (!a.softcap) return;
  kernels.map(Function::tanh, scores, scores, scores, scores, count);
  for (Index i = 0; i < count; ++i) scores[i] *= a.softcap;
}

void weigh_row(const Kernels& kernels, float* scores, Index count, float& highest, float& total,
               float* sums, Index size) {
  const Index width = 2 * kernels.lanes, lines = ceil_div(count, width);
  std::fill(scores + count, scores + lines * width, kNever);
  float columns[kMostWidth], totals[kMostWidth] = {};
  std::fill_n(columns, width, highest);
  kernels.raise_to_highest(scores, lines, columns);
  const float now = *std::max_element(columns, columns + width);
  if (now > highest && total) {
    const float factor = std::exp(highest - now);
    total *= factor;
    for (Index i = 0; i < size; ++i) sums[i] *= factor;
  }
  std::fill_n(columns, width, highest = now);
  kernels.exponentiate(scores, lines, columns, totals);
  for (Index i = 0; i < width; ++i) total += totals[i];
}

AttentionResults::AttentionResults(const Kernels& kernels, const Attention& attention)
    : kernels_(kernels), a_(attention), heads_(a_.query.shape[1]), queries_(a_.query.shape[2]),
      rows_(a_.query.shape[0] * heads_ * queries_), size_(a_.values.shape[3]) {}

void AttentionResults::split_into(Index parts) {
  parts_ = parts;
  if (parts > 1) partial_.reset(new float[rows_ * parts * part_size()]);
}

void AttentionResults::deliver(Index batch, Index head, Index query, Index part, float* sums,
                               float highest, float total) const {
  const Index n = (batch * heads_ + head) * queries_ + query;
  if (parts_ == 1) return write(n, sums, highest, total);
  float* end = std::copy_n(sums, size_, &partial_[(n * parts_ + part) * part_size()]);
  end[0] = highest, end[1] = total;
}

void AttentionResults::join(int threads) const {
  if (parts_ > 1) parallel_for(rows_, threads, [&](Index n) { join_parts(n); });
}

void AttentionResults::join_parts(Index n) const {
  const float *first = &partial_[n * parts_ * part_size()], *end = first + parts_ * part_size();
  float highest = -FLT_MAX, total = 0, *sums = Scratch(size_).take(size_, 0);
  for (const float* part = first; part < end; part += part_size())
    highest = std::max(highest, part[size_]);
  for (const float* part = first; part < end; part += part_size()) {
    const float factor = std::exp(part[size_] - highest);
    total += factor * part[size_ + 1];
    for (Index i = 0; i < size_; ++i) sums[i] += factor * part[i];
  }
  write(n, sums, highest, total);
}

void AttentionResults::write(Index n, float* sums, float highest, float total) const {
  const Index batch = n / queries_ / heads_, head = n / queries_ % heads_, query = n % queries_;
  if (a_.running.data) {
    const Run run = run_at(a_.running, batch, head, query);
    return add_to(reinterpret_cast<float*>(run.data), sums, highest, total);
  }
  if (a_.statistics.data) {
    const float both[] = {highest, total};
    write_floats(kernels_, both, 2, run_at(a_.statistics, batch, head, query));
  }
  if (a_.sinks.data && total) {
    float sink;
    copy_floats(kernels_, {a_.sinks.data + head * a_.sinks.strides[0], a_.sinks.type, 0}, 1, &sink);
    total += std::exp(sink - highest);
  }
  const float share = total == 0 ? 0 : 1 / total;
  for (Index i = 0; i < size_; ++i) sums[i] *= share;
  write_floats(kernels_, sums, size_, run_at(a_.out, batch, head, query));
}

void AttentionResults::add_to(float* running, const float* sums, float highest, float total) const {
  float &top = running[size_], &all = running[size_ + 1];
  const float now = std::max(top, highest);
  const float theirs = std::exp(top - now), ours = std::exp(highest - now);
  for (Index i = 0; i < size_; ++i) running[i] = theirs * running[i] + ours * sums[i];
  top = now, all = theirs * all + ours * total;
}

} // namespace offload
