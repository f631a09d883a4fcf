#include "neurons.h"

#include <algorithm>

#include "parallel.h"

namespace offload {
namespace {

constexpr Index kGroup = 16;  // neurons whose rows are multiplied side by side
constexpr Index kBand = 1024; // neurons of one tiled matmul
constexpr Index kSharesForAThread = 3;

class Run {
public:
  Run(const Kernels& kernels, int threads, const Neurons& neurons, const NeuronOperands& op)
      : kernels_(kernels), stored_(kernels.formats[int(neurons.format)]), threads_(threads),
        neurons_(neurons), op_(op), inputs_(1 + neurons.gate.has_up),
        part_bytes_(stored_.bytes(neurons.hidden)), row_bytes_((inputs_ + 1) * part_bytes_) {}

  // Neighbours are joined, and then cut to at most this many neurons.
  std::vector<Block> cut(const std::vector<Block>& blocks, Index most) const {
    std::vector<Block> pieces;
    for (Block rest : blocks) {
      while (rest.rows) {
        const Block* last = pieces.empty() ? nullptr : &pieces.back();
        if (!last || last->rows == most || last->first_row + last->rows != rest.first_row ||
            last->data + last->rows * row_bytes_ != rest.data)
          pieces.push_back({rest.data, rest.first_row, 0});
        const Index taken = std::min(rest.rows, most - pieces.back().rows);
        pieces.back().rows += taken;
        rest = {rest.data + taken * row_bytes_, rest.first_row + taken, rest.rows - taken};
      }
    }
    return pieces;
  }

  // Each share of the groups has sums of its own, so the order of additions is always the same.
  void by_rows(const std::vector<Block>& groups) const {
    const Index hidden = neurons_.hidden, stride = round_up(hidden, kChunk);
    const Index count = groups.size(), size = op_.tokens * hidden;
    const Index shares = std::min(kSharesForAThread * threads_, ceil_div(count, 4));
    const FormatKernels& given = kernels_.formats[int(op_.x_format)];
    std::vector<float> x(op_.tokens * stride), sums(shares * size);
    for (Index t = 0; t < op_.tokens; ++t)
      given.widen(op_.x + given.bytes(t * hidden), x.data() + t * stride, hidden);
    parallel_for(shares, threads_, [&](Index share) {
      for (Index n = count * share / shares; n < count * (share + 1) / shares; ++n)
        add_group(groups[n], x.data(), stride, sums.data() + share * size);
    });
    for (Index share = 0; share < shares; ++share)
      for (Index i = 0; i < size; ++i) op_.sums[i] += sums[share * size + i];
  }

  void by_tiles(const Block& band) const {
    const Index tokens = op_.tokens, hidden = neurons_.hidden, count = band.rows;
    std::unique_ptr<float[]> values(new float[tokens * std::max(inputs_ * count, hidden)]);
    std::unique_ptr<float[]> activated(new float[tokens * count]);
    char* out = reinterpret_cast<char*>(values.get());
    std::vector<Block> rows;
    for (Index part = 0; part < inputs_; ++part)
      rows.push_back({band.data + part * part_bytes_, part * count, count});
    Matmul(kernels_, threads_,
           {op_.x, nullptr, out, tokens, hidden, inputs_ * count, op_.x_format, neurons_.format,
            Format::f32, false, nullptr, false, row_bytes_})
        .multiply(rows);
    parallel_for(tokens, threads_, [&](Index t) {
      activate(t, band, values.get() + t * inputs_ * count, activated.get() + t * count);
    });
    Matmul(kernels_, threads_,
           {reinterpret_cast<char*>(activated.get()), nullptr, out, tokens, count, hidden,
            Format::f32, neurons_.format, Format::f32, true, nullptr, false, row_bytes_})
        .multiply({{band.data + inputs_ * part_bytes_, 0, count}});
    parallel_for(tokens, threads_, [&](Index t) {
      for (Index i = t * hidden; i < (t + 1) * hidden; ++i) op_.sums[i] += values[i];
    });
  }

private:
  void activate(Index token, const Block& block, float* values, float* activated) const {
    const Index count = block.rows, place = token * neurons_.width + block.first_row;
    for (Index part = 0; neurons_.bias && part < inputs_; ++part)
      for (Index i = 0; i < count; ++i)
        values[part * count + i] += neurons_.bias[part * neurons_.width + block.first_row + i];
    kernels_.activate(neurons_.gate, values, activated, count);
    if (op_.activations) std::copy_n(activated, count, op_.activations + place);
    for (Index i = 0; op_.mask && i < count; ++i)
      if (!op_.mask[place + i]) activated[i] = 0;
  }

  void add_group(const Block& group, const float* x, Index stride, float* sums) const {
    const Index count = group.rows, hidden = neurons_.hidden, tokens = op_.tokens;
    float values[kDotTokens * 2 * kGroup], activated[kDotTokens * kGroup];
    for (Index part = 0; part < inputs_; ++part)
      stored_.spaced_dot({group.data + part * part_bytes_, row_bytes_, count, hidden}, x, stride,
                         tokens, values + part * count, 2 * kGroup);
    bool is_active[kGroup + 1] = {};
    for (Index t = 0; t < tokens; ++t) {
      activate(t, group, values + t * 2 * kGroup, activated + t * kGroup);
      for (Index i = 0; i < count; ++i) is_active[i] |= activated[t * kGroup + i] != 0;
    }
    const char* columns = group.data + inputs_ * part_bytes_;
    for (Index first = 0, end; first < count; first = end + 1) {
      for (end = first; is_active[end];) ++end;
      stored_.axpy({columns + first * row_bytes_, row_bytes_, end - first, hidden},
                   activated + first, kGroup, tokens, sums, hidden);
    }
  }

  const Kernels& kernels_;
  const FormatKernels& stored_;
  const int threads_;
  const Neurons& neurons_;
  const NeuronOperands& op_;
  const Index inputs_, part_bytes_, row_bytes_;
};

} // namespace

void run_neurons(const Kernels& kernels, int threads, const Neurons& neurons,
                 const NeuronOperands& operands, const std::vector<Block>& blocks) {
  const Run run(kernels, threads, neurons, operands);
  if (operands.tokens <= kDotTokens) return run.by_rows(run.cut(blocks, kGroup));
  for (const Block& band : run.cut(blocks, kBand)) run.by_tiles(band);
}

} // namespace offload
