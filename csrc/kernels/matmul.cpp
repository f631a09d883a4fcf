#include "matmul.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "fetching.h"
#include "isa.h"
#include "parallel.h"
#include "transposed.h"

namespace offload {
namespace {

constexpr Index kTaskTokens = 256;                // a panel's depth of these stays in the L2 cache
constexpr Index kTaskOutputs = 192;               // and so do their sums
constexpr Index kOutputStep = 48;                 // a multiple of every ISA's lanes and tile rows
constexpr Index kDotStep = 32, kDotOutputs = 512; // a task of few rows makes short streams
constexpr Index kLeastSharedTokens = 96; // Fewer would spend their time on decoding the weights.

struct alignas(64) TileScratch {
  float panel[kMaxTileRows * kPanelStride];
  float sums[kTaskTokens * kTaskOutputs];
  float by_token[2 * kMaxLanes * kPanelDepth];
};
static_assert(kTaskOutputs <= kPanelDepth);
static_assert(kMostRoundedDotTokens * kDotOutputs <= kTaskTokens * kTaskOutputs);

// Returns the first whole cache line of floats that have kMaxLanes to spare.
float* aligned(float* start) {
  return start + -reinterpret_cast<uintptr_t>(start) % kCacheLine / sizeof(float);
}

TileScratch& tile_scratch() {
  thread_local const std::unique_ptr<TileScratch> scratch(new TileScratch());
  return *scratch;
}

} // namespace

Matmul::Matmul(const Kernels& kernels, int threads, const Operands& op, float* prepared)
    : kernels_(kernels), weight_(kernels_of(kernels, op.weight_format)), op_(op),
      threads_(op.tokens * op.inputs * op.outputs < kSerialWork ? 1 : threads),
      tiled_(choose_tiles()), words_(choose_words()),
      panel_length_(words_ == Words::floats ? kPanelDepth : 2 * kPanelDepth),
      x_words_(
          round_up(words_for(op.inputs), tiled_ || words_ == Words::bytes ? kMaxLanes : kChunk)),
      row_stride_(weight_.bytes(op.transposed ? op.outputs : op.inputs)), task_tokens_(kTaskTokens),
      token_groups_(tiled_ ? ceil_div(op.tokens, kTaskTokens) : 1), x_(prepared) {
  if (op.transposed && tiled_ && prepared)
    throw std::invalid_argument("packed weights lie by output");
}

Matmul::Matmul(const Kernels& kernels, int threads, const Operands& op)
    : Matmul(kernels, threads, op, nullptr) {
  if (!(tiled_ && op.transposed)) { // Those tiles prepare their own activations.
    const Index tokens = tiled_ ? round_up(op.tokens, 2 * kernels.lanes) : op.tokens;
    storage_.reset(new float[tokens * x_words_ + kMaxLanes]);
    x_ = aligned(storage_.get());
    tiled_ ? pack_activations() : widen_activations();
  }

  if (op.bias || op.transposed) bias_.resize(op.outputs);
  if (op.bias) kernels.formats[int(op.x_format)].widen(op.bias, bias_.data(), op.outputs);
  if (op.transposed && !(tiled_ && op.inputs))
    for (Index t = 0; t < op.tokens; ++t)
      std::copy(bias_.begin(), bias_.end(), reinterpret_cast<float*>(op.out) + t * op.outputs);
}

bool Matmul::choose_tiles() const {
  if (op_.transposed && !weight_.axpy) return true;
  return op_.tokens > (op_.rounds && weight_.round ? weight_.rounded_dot_tokens : kDotTokens);
}

Matmul::Words Matmul::choose_words() const {
  if (op_.rounds && weight_.round) return Words::bytes;
  const bool is_bf16 = op_.x_format == Format::bf16 && op_.weight_format == Format::bf16;
  const bool has_loop =
      tiled_ ? kernels_.pair_tile[0] != nullptr : kernels_.pair_dot && op_.inputs % 2 == 0;
  return is_bf16 && has_loop && !op_.transposed ? Words::pairs : Words::floats;
}

Index Matmul::words_for(Index elements) const {
  if (words_ == Words::bytes) return ceil_div(elements, kChunk) * kChunkWords;
  return words_ == Words::pairs ? ceil_div(elements, 2) : elements;
}

// Writes `words` words: `count` elements, widened or in pairs as they are, then zeros.
void Matmul::to_words(const FormatKernels& format, const char* source, Index count, float* target,
                      Index words) const {
  const Index written = count * (words_ == Words::pairs ? 2 : 4);
  if (words_ == Words::pairs) std::memcpy(target, source, written);
  else format.widen(source, target, count);
  std::memset(reinterpret_cast<char*>(target) + written, 0, words * 4 - written);
}

// The same for a part of a token.
void Matmul::prepare(Index token, Index first, Index count, float* target, Index words) const {
  const FormatKernels& format = kernels_.formats[int(op_.x_format)];
  const Index row = op_.x_rows ? op_.x_rows[token] : token;
  const char* source = op_.x + format.bytes(row * op_.inputs + first);
  if (words_ != Words::bytes) return to_words(format, source, count, target, words);
  const Rounder round = tiled_ ? weight_.round : weight_.round_for_dot;
  if (op_.x_format == Format::f32)
    return round(reinterpret_cast<const float*>(source), target, count);
  thread_local std::vector<float> wide;
  wide.resize(count);
  format.widen(source, wide.data(), count);
  round(wide.data(), target, count);
}

void Matmul::widen_activations() {
  const auto widen = [&](Index t) { prepare(t, 0, op_.inputs, x_ + t * x_words_, x_words_); };
  if (op_.tokens > kDotTokens) return parallel_for(op_.tokens, threads_, widen);
  for (Index t = 0; t < op_.tokens; ++t) widen(t);
}

// Lays the activations out as [tile][word][token in the tile].
void Matmul::pack_activations() {
  const Index width = 2 * kernels_.lanes, panels = ceil_div(op_.inputs, panel_length_);
  parallel_for(ceil_div(op_.tokens, width) * panels, threads_, [&](Index task) {
    const Index first_token = task / panels * width, input = task % panels * panel_length_;
    const Index count = std::min(panel_length_, op_.inputs - input);
    const Index depth = round_up(words_for(count), kMaxLanes);
    float* rows = tile_scratch().by_token;
    for (Index t = 0; t < width; ++t) {
      if (first_token + t >= op_.tokens) std::fill_n(rows + t * kPanelDepth, depth, 0.f);
      else prepare(first_token + t, input, count, rows + t * kPanelDepth, depth);
    }
    kernels_.transpose(rows, kPanelDepth, x_ + first_token * x_words_ + words_for(input) * width,
                       width, width, depth);
  });
}

Index Matmul::outputs_per_task(const std::vector<Block>& blocks, int threads) const {
  if (op_.transposed) return tiled_ ? kChunk : round_up(ceil_div(op_.outputs, threads), 128);
  Index outputs = 0;
  for (const Block& block : blocks) outputs += block.rows;
  const Index balanced = ceil_div(outputs * token_groups_, 4 * threads);
  if (!tiled_) return std::clamp(round_up(balanced, kDotStep), kDotStep, kDotOutputs);
  return std::clamp(round_up(balanced, kOutputStep), kOutputStep, kTaskOutputs);
}

void Matmul::multiply(const std::vector<Block>& blocks) {
  parallel_for(divide(blocks, threads_), threads_, [&](Index task) { run(task); });
}

void multiply_together(const std::vector<std::unique_ptr<Matmul>>& matmuls,
                       const std::vector<const std::vector<Block>*>& blocks, int sharers,
                       int threads) {
  std::vector<Index> ends;
  for (size_t i = 0; i < matmuls.size(); ++i)
    ends.push_back(matmuls[i]->divide(*blocks[i], sharers) + (i ? ends.back() : 0));
  parallel_for(ends.back(), threads, [&](Index n) {
    const Index place = std::upper_bound(ends.begin(), ends.end(), n) - ends.begin();
    matmuls[place]->run(n - (place ? ends[place - 1] : 0));
  });
}

// A transposed weight has a task for each chunk of its outputs, which may be too few for the
// threads.
void Matmul::group_tokens(int threads) {
  const Index wanted = threads > 1 ? ceil_div(4 * threads, ceil_div(op_.outputs, kChunk)) : 1;
  const Index groups = std::max(std::min(wanted, op_.tokens / kLeastSharedTokens),
                                ceil_div(op_.tokens, kMostTransposedTokens));
  task_tokens_ = groups ? ceil_div(op_.tokens, groups) : 1;
  token_groups_ = ceil_div(op_.tokens, task_tokens_);
}

Index Matmul::divide(const std::vector<Block>& blocks, int threads) {
  if (tiled_ && op_.transposed) group_tokens(threads);
  const Index step = outputs_per_task(blocks, threads);
  parts_.clear();
  if (op_.transposed) { // the blocks all add to the same outputs, so one task takes them in turn
    parts_per_task_ = std::max<Index>(1, blocks.size());
    for (Index i = 0; i < op_.outputs; i += step)
      for (const Block& block : blocks)
        parts_.push_back({block.data + weight_.bytes(i), i, std::min(step, op_.outputs - i),
                          block.first_row, block.rows});
  } else {
    for (const Block& block : blocks)
      for (Index i = 0; i < block.rows; i += step)
        parts_.push_back({block.data + i * row_stride_, block.first_row + i,
                          std::min(step, block.rows - i), 0, op_.inputs});
  }
  return parts_.size() / parts_per_task_ * token_groups_;
}

void Matmul::run(Index task) const {
  for (Index i = 0; i < parts_per_task_; ++i) {
    const Part& part = parts_[task / token_groups_ * parts_per_task_ + i];
    const Index first_token = task % token_groups_ * task_tokens_;
    if (tiled_ && op_.transposed)
      add_transposed(kernels_, op_, {part.weights, part.first_input, part.inputs}, bias_.data(),
                     part.first_output, first_token,
                     std::min(task_tokens_, op_.tokens - first_token));
    else if (tiled_) multiply_tiles(part, first_token);
    else if (op_.transposed) multiply_columns(part);
    else multiply_rows(part);
  }
}

void Matmul::multiply_outputs(const std::vector<Block>& blocks, Index first, Index count) const {
  if (op_.transposed) std::fill_n(reinterpret_cast<float*>(op_.out) + first, count, 0.f);
  for (const auto& [data, first_row, rows] : blocks) {
    const Index low = std::max(first, first_row), high = std::min(first + count, first_row + rows);
    if (op_.transposed)
      multiply_columns({data + weight_.bytes(first), first, count, first_row, rows});
    else if (low < high)
      multiply_rows({data + (low - first_row) * row_stride_, low, high - low, 0, op_.inputs});
  }
}

void Matmul::multiply_rows(const Part& part) const {
  float* sums = tile_scratch().sums;
  const RowKernel dot = words_ == Words::bytes   ? weight_.rounded_dot
                        : words_ == Words::pairs ? kernels_.pair_dot
                                                 : weight_.dot;
  const Index length = words_ == Words::pairs ? part.inputs / 2 : part.inputs;
  chooser_for(op_.weight_format, op_.tokens).run(part.outputs * row_stride_, [&](int way) {
    dot({part.weights, row_stride_, part.outputs, length, way}, x_, x_words_, op_.tokens, sums,
        kDotOutputs);
  });
  for (Index t = 0; t < op_.tokens; ++t) write(t, part, sums + t * kDotOutputs);
}

void Matmul::multiply_columns(const Part& part) const {
  weight_.axpy({part.weights, row_stride_, part.inputs, part.outputs}, x_ + part.first_input,
               x_words_, op_.tokens, reinterpret_cast<float*>(op_.out) + part.first_output,
               op_.outputs);
}

void Matmul::multiply_tiles(const Part& part, Index first_token) const {
  TileScratch& scratch = tile_scratch();
  const Index width = 2 * kernels_.lanes, rows = kernels_.tile_rows;
  const Index tokens = std::min(kTaskTokens, op_.tokens - first_token);
  const Index tiles = ceil_div(tokens, width), padded = round_up(part.outputs, kOutputStep);
  const Index panel_bytes = weight_.bytes(panel_length_), share = ceil_div(panel_bytes, tiles);
  const Tile* tile = words_ == Words::bytes   ? weight_.byte_tile
                     : words_ == Words::pairs ? kernels_.pair_tile
                                              : kernels_.tile;
  std::fill_n(scratch.sums, tiles * padded * width, 0.f);

  for (Index input = 0; input < part.inputs; input += panel_length_) {
    const Index count = std::min(panel_length_, part.inputs - input);
    const Index word = words_for(input), depth = words_for(count);
    for (Index output = 0; output < part.outputs; output += rows) {
      fill_panel(part, output, input, count, scratch.panel);
      const bool wraps = output + rows >= part.outputs;
      const char* next = part.weights + (wraps ? 0 : output + rows) * row_stride_ +
                         (input / panel_length_ + wraps) * panel_bytes;
      for (Index i = 0; i < tiles; ++i) {
        // Rows are seldom aligned, and then a panel's piece of one ends in a further line.
        const Index wanted = share + (i == tiles - 1) * kCacheLine;
        const Ahead ahead = {next + i * share, row_stride_, wanted};
        const float* x = x_ + (first_token + i * width) * x_words_ + word * width;
        tile[tokens - i * width > kernels_.lanes](
            scratch.panel, x, depth, scratch.sums + (i * padded + output) * width, ahead);
      }
    }
  }
  for (Index i = 0; i < tiles; ++i) {
    kernels_.transpose(scratch.sums + i * padded * width, width, scratch.by_token, kTaskOutputs,
                       padded, width);
    for (Index t = 0; t < std::min(width, tokens - i * width); ++t)
      write(first_token + i * width + t, part, scratch.by_token + t * kTaskOutputs);
  }
}

void Matmul::fill_panel(const Part& part, Index output, Index input, Index count,
                        float* panel) const {
  const Index rows = std::min(kernels_.tile_rows, part.outputs - output);
  const char* source = part.weights + output * row_stride_ + weight_.bytes(input);
  for (Index r = 0; r < rows; ++r, source += row_stride_) {
    if (words_ == Words::bytes) weight_.unpack(source, panel + r * kPanelStride, count);
    else to_words(weight_, source, count, panel + r * kPanelStride, words_for(count));
  }
  std::fill(panel + rows * kPanelStride, panel + kernels_.tile_rows * kPanelStride, 0.f);
}

void Matmul::write(Index token, const Part& part, float* sums) const {
  const Index first = token * op_.outputs + part.first_output;
  float* out = reinterpret_cast<float*>(op_.out);
  if (!bias_.empty())
    for (Index i = 0; i < part.outputs; ++i) sums[i] += bias_[part.first_output + i];
  if (op_.out_format == Format::bf16)
    kernels_.narrow_to_bf16(sums, op_.out + 2 * first, part.outputs);
  else std::copy_n(sums, part.outputs, out + first);
}

} // namespace offload
