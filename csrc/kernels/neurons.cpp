#include "neurons.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "fetching.h"
#include "isa.h"
#include "parallel.h"

namespace offload {
namespace {

constexpr Index kListRows = 256; // A list is made from at most so many stored rows.
constexpr Index kShares = 32;    // Each has sums of its own, which are then added in their order.
constexpr Index kAddedTogether = 512;

// The rows of a block that a token needs, each with its place and a value.
class RowList {
public:
  // Takes the rows whose values are not zero.
  RowList(const char* data, Index stride, const float* given, Index rows) {
    for (Index i = 0; i < rows; ++i) { // It has no branch, which could not be predicted.
      addresses_[count] = data + i * stride, places[count] = i, values[count] = given[i];
      count += given[i] != 0;
    }
    std::fill_n(addresses_ + count, kListedPadding, count ? addresses_[count - 1] : data);
    std::fill_n(values + count, kListedTogether, 0.f);
  }

  Listed listed(Index length, int way) const { return {addresses_, count, length, way}; }

  Index count = 0;
  int places[kListRows + 1];
  float values[kListRows + kListedTogether];

private:
  const char* addresses_[kListRows + kListedPadding];
};

// A value that is not a number is kept.
void drop_small(float* values, const float* limits, Index count) {
  for (Index i = 0; i < count; ++i) values[i] = std::fabs(values[i]) <= limits[i] ? 0 : values[i];
}

FetchChooser& chooser_of(Neurons::Part part, Format format) {
  static FetchChooser choosers[3][kFormatCount];
  return choosers[part][int(format)];
}

Gate without_up(Gate gate) {
  gate.has_up = false;
  return gate;
}

} // namespace

SparseBlock::SparseBlock(const Kernels& kernels, int threads, const Neurons& neurons, const char* x,
                         char* out, Format format)
    : kernels_(kernels), threads_(neurons.hidden * neurons.width < kSerialWork ? 1 : threads),
      neurons_(neurons), x_(x), out_(out), format_(format),
      padded_(round_up(neurons.hidden, kChunk)), share_rows_(ceil_div(neurons.width, kShares)) {
  const NeuronMatrix& down = neurons.matrices[Neurons::kDown];
  if (neurons.matrices[Neurons::kUp].transposed ||
      (down.transposed && !kernels_of(kernels, down.format).listed_axpy))
    throw std::invalid_argument("no kernel skips neurons of this matrix");
  const Index by_neuron = round_up(neurons.width, kMaxLanes);
  thread_local std::vector<float> kept;
  kept.resize(std::max<Index>(kept.size(), 3 * by_neuron + (kShares + 1) * padded_ + kMaxLanes));
  gates_ = kept.data() + -reinterpret_cast<uintptr_t>(kept.data()) % kCacheLine / sizeof(float);
  activations_ = gates_ + by_neuron, up_bias_ = activations_ + by_neuron;
  up_x_ = up_bias_ + by_neuron, sums_ = up_x_ + padded_;
  gate_.emplace(kernels, threads, operands_of(Neurons::kGate));
  if (neurons.gate.has_up) prepare_for_up();
}

Operands SparseBlock::operands_of(Neurons::Part part) const {
  const auto [weight, transposed, bias] = neurons_.matrices[part];
  const Index hidden = neurons_.hidden, width = neurons_.width;
  const auto bytes = [](float* values) { return reinterpret_cast<char*>(values); };
  if (part == Neurons::kGate)
    return {x_,      bias,   bytes(gates_), 1,          hidden,  width,
            format_, weight, Format::f32,   transposed, nullptr, neurons_.rounds};
  return {bytes(activations_), nullptr, bytes(sums_), 1,     width,   hidden,
          Format::f32,         weight,  Format::f32,  false, nullptr, neurons_.rounds};
}

void SparseBlock::prepare_for_up() {
  const auto [format, _, bias] = neurons_.matrices[Neurons::kUp];
  const FormatKernels &given = kernels_.formats[int(format_)], &up = kernels_of(kernels_, format);
  const bool rounds = neurons_.rounds && up.round;
  float* wide = rounds ? sums_ : up_x_;
  given.widen(x_, wide, neurons_.hidden);
  std::fill(wide + neurons_.hidden, wide + padded_, 0.f);
  if (rounds) up.round_for_dot(wide, up_x_, neurons_.hidden);
  if (bias) given.widen(bias, up_bias_, neurons_.width);
}

void SparseBlock::multiply(Neurons::Part part, const std::vector<Block>& blocks) {
  if (part == Neurons::kGate) return gate_->multiply(blocks);
  if (part == Neurons::kUp) {
    const Index stride =
        kernels_of(kernels_, neurons_.matrices[part].format).bytes(neurons_.hidden);
    std::vector<Block> tasks;
    for (const auto& [data, first, rows] : blocks)
      for (Index i = 0; i < rows; i += kListRows)
        tasks.push_back({data + i * stride, first + i, std::min(kListRows, rows - i)});
    std::vector<Index> counts(tasks.size());
    parallel_for(tasks.size(), threads_, [&](Index n) { counts[n] = run_up(tasks[n]); });
    up_rows_ = std::accumulate(counts.begin(), counts.end(), up_rows_);
    return;
  }
  if (!std::exchange(has_started_down_, true)) start_down();
  if (down_) return down_->multiply(blocks);
  if (blocks.empty()) return;
  const Index first = blocks.front().first_row / share_rows_;
  const Index end = ceil_div(blocks.back().first_row + blocks.back().rows, share_rows_);
  parallel_for(end - first, threads_, [&](Index n) { run_share(first + n, blocks); });
}

// Sets the activations of these neurons, and returns how many of their up rows that took.
Index SparseBlock::run_up(const Block& rows) const {
  const NeuronMatrix& matrix = neurons_.matrices[Neurons::kUp];
  const Index stride = kernels_of(kernels_, matrix.format).bytes(neurons_.hidden);
  const Gate& gate = neurons_.gate;
  float *activations = activations_ + rows.first_row, dots[kListRows + kListedTogether];
  kernels_.activate(without_up(gate), gates_ + rows.first_row, activations, rows.rows);
  drop_small(activations, neurons_.gate_limits + rows.first_row, rows.rows);
  const RowList list(rows.data, stride, activations, rows.rows);
  chooser_of(Neurons::kUp, matrix.format).run(list.count * stride, [&](int way) {
    multiply_up(rows, list.listed(neurons_.hidden, way), list.places, dots);
  });
  for (Index i = 0; i < list.count; ++i) {
    const float value = dots[i] + (matrix.bias ? up_bias_[rows.first_row + list.places[i]] : 0);
    activations[list.places[i]] *=
        std::clamp(value, -gate.up_limit, gate.up_limit) + gate.up_offset;
  }
  drop_small(activations, neurons_.limits + rows.first_row, rows.rows);
  return list.count;
}

// Scattered rows come more slowly than a stream, so the last way multiplies all the rows. A row's
// sum is the same, bit for bit, in every kernel here.
void SparseBlock::multiply_up(const Block& rows, const Listed& w, const int* places,
                              float* dots) const {
  const Format format = neurons_.matrices[Neurons::kUp].format;
  const FormatKernels& up = kernels_of(kernels_, format);
  const bool rounds = neurons_.rounds && up.round;
  const RowKernel dot = rounds ? up.rounded_dot : up.dot;
  const Index stride = up.bytes(w.length);
  if (w.way == kFetchWays - 1) {
    chooser_for(format, 1).run(rows.rows * stride, [&](int way) {
      dot({rows.data, stride, rows.rows, w.length, way}, up_x_, 0, 1, dots, 0);
    });
    for (Index i = 0; i < w.count; ++i) dots[i] = dots[places[i]];
  } else if (const ListedKernel listed = rounds ? up.listed_rounded_dot : up.listed_dot) {
    listed(w, up_x_, dots);
  } else {
    for (Index i = 0; i < w.count; ++i)
      dot({w.rows[i], stride, 1, w.length, w.way}, up_x_, 0, 1, dots + i, 0);
  }
}

void SparseBlock::start_down() {
  const Index width = neurons_.width;
  if (!neurons_.gate.has_up) {
    kernels_.activate(neurons_.gate, gates_, activations_, width);
    drop_small(activations_, neurons_.limits, width);
  }
  active_ = width - std::count(activations_, activations_ + width, 0.f);
  if (!neurons_.matrices[Neurons::kDown].transposed)
    down_.emplace(kernels_, threads_, operands_of(Neurons::kDown));
}

// Adds the outputs of those of the share's neurons that the blocks have.
void SparseBlock::run_share(Index share, const std::vector<Block>& blocks) const {
  const Format format = neurons_.matrices[Neurons::kDown].format;
  const FormatKernels& down = kernels_of(kernels_, format);
  const Index begin = share * share_rows_, stride = down.bytes(neurons_.hidden);
  float* sums = sums_ + share * padded_;
  for (const auto& [data, first_row, rows] : blocks) {
    const Index end = std::min(begin + share_rows_, first_row + rows);
    for (Index row = std::max(begin, first_row); row < end; row += kListRows) {
      if (row == begin) std::fill_n(sums, padded_, 0.f);
      const RowList list(data + (row - first_row) * stride, stride, activations_ + row,
                         std::min(kListRows, end - row));
      chooser_of(Neurons::kDown, format).run(list.count * stride, [&](int way) {
        down.listed_axpy(list.listed(neurons_.hidden, way), list.values, sums);
      });
    }
  }
}

void SparseBlock::add_shares() const {
  const Index size = padded_, shares = ceil_div(neurons_.width, share_rows_);
  parallel_for(ceil_div(size, kAddedTogether), threads_, [&](Index n) {
    float* total = sums_ + n * kAddedTogether;
    const Index count = std::min(kAddedTogether, size - n * kAddedTogether);
    for (Index share = 1; share < shares; ++share)
      kernels_.map(Function::add, total, total + share * size, total, total, count);
  });
}

void SparseBlock::finish() {
  const Index hidden = neurons_.hidden, width = neurons_.width;
  const FormatKernels& given = kernels_.formats[int(format_)];
  const char* bias = neurons_.matrices[Neurons::kDown].bias;
  if (!down_) add_shares();
  if (bias) {
    given.widen(bias, up_x_, hidden);
    kernels_.map(Function::add, sums_, up_x_, sums_, sums_, hidden);
  }
  if (format_ == Format::bf16) kernels_.narrow_to_bf16(sums_, out_, hidden);
  else std::copy_n(sums_, hidden, reinterpret_cast<float*>(out_));

  const Index run[3] = {width, up_rows_, down_ ? width : active_};
  NeuronCounts& counts = *neurons_.counts;
  counts.neurons += width, counts.active += active_;
  for (const Neurons::Part part : {Neurons::kGate, Neurons::kUp, Neurons::kDown}) {
    if (part == Neurons::kUp && !neurons_.gate.has_up) continue;
    const Index bytes = kernels_of(kernels_, neurons_.matrices[part].format).bytes(hidden * width);
    counts.dense_bytes += bytes, counts.used_bytes += bytes * run[part] / width;
  }
}

} // namespace offload
