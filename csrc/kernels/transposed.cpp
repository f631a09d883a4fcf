#include "transposed.h"

#include <algorithm>
#include <cstring>

#include "isa.h"
#include "parallel.h"

namespace offload {
namespace {

constexpr Index kRowsAhead = 16, kTokensAhead = 24, kResultsAhead = 4;

// It is not initialised, so only the part that a thread uses costs memory.
struct alignas(64) TransposedScratch {
  float rows[4 * kChunk], scales[kTransposedRows];
  float panel[kTransposedRows * kChunk];
  float x[kMostTransposedTokens * kTransposedRows];
  float sums[kMostTransposedTokens * kChunk]; // [two vectors of columns][token][column]
};

const TransposedKernels& choose_loops(const Kernels& kernels, const Operands& op) {
  if (op.rounds && kernels_of(kernels, op.weight_format).fill_with_bytes)
    return kernels.transposed_bytes;
  // A quantized weight is rounded to bfloat16, as it is where a library expands it first.
  const bool is_bf16 = op.x_format == Format::bf16 && op.weight_format != Format::f32 &&
                       op.weight_format != Format::f16;
  if (is_bf16 && kernels.transposed_pairs.rows_in_word) return kernels.transposed_pairs;
  return kernels.transposed_floats;
}

void prefetch(const char* start, Index bytes) {
  for (Index byte = 0; byte < bytes + kCacheLine - 1; byte += kCacheLine)
    __builtin_prefetch(start + byte, 0, 2);
}

class TransposedTask {
public:
  TransposedTask(const Kernels& kernels, const Operands& op, Index first_output, Index first_token,
                 Index tokens, TransposedScratch& scratch)
      : kernels_(kernels), loops_(choose_loops(kernels, op)),
        weight_(kernels_of(kernels, op.weight_format)), op_(op), first_output_(first_output),
        outputs_(std::min(kChunk, op.outputs - first_output)), first_token_(first_token),
        tokens_(tokens), width_(2 * kernels.lanes), scratch_(scratch) {}

  void run(const Block& block, const float* bias) const {
    const Index stride = weight_.bytes(op_.outputs);
    std::fill_n(scratch_.sums, round_up(outputs_, width_) * tokens_, 0.f);
    for (Index row = 0; row < block.rows; row += kTransposedRows) {
      const Index rows = std::min(kTransposedRows, block.rows - row);
      fill_panel(block.data + row * stride, stride, rows);
      prepare_tokens(block.first_row + row, rows);
      multiply(ceil_div(rows, loops_.rows_in_word));
    }
    write(block.first_row == 0, bias);
  }

private:
  void fill_panel(const char* source, Index stride, Index rows) const {
    const Index together = loops_.rows_in_word, bytes = weight_.bytes(outputs_);
    const Decoder decode = loops_.round ? weight_.unpack : weight_.widen;
    const Filler fill = loops_.round ? weight_.fill_with_bytes : loops_.fill;
    if (outputs_ < kChunk) std::fill_n(scratch_.rows, together * kChunk, 0.f);
    for (Index first = 0; first < rows; first += together) {
      for (Index i = 0; i < together; ++i, source += stride) {
        prefetch(source + kRowsAhead * stride, bytes);
        if (first + i < rows) decode(source, scratch_.rows + i * kChunk, outputs_);
        else std::fill_n(scratch_.rows + i * kChunk, kChunk, 0.f);
      }
      fill(scratch_.rows, scratch_.panel + first / together * width_, scratch_.scales + first);
    }
    std::fill(scratch_.scales + rows, scratch_.scales + kTransposedRows, 0.f);
  }

  void prepare_tokens(Index first_input, Index count) const {
    const FormatKernels& format = kernels_.formats[int(op_.x_format)];
    const auto inputs_of = [&](Index t) {
      const Index row = op_.x_rows ? op_.x_rows[first_token_ + t] : first_token_ + t;
      return op_.x + format.bytes(row * op_.inputs + first_input);
    };
    std::fill(scratch_.rows + count, scratch_.rows + kTransposedRows, 0.f);
    for (Index t = 0; t < tokens_; ++t) {
      if (t + kTokensAhead < tokens_) prefetch(inputs_of(t + kTokensAhead), format.bytes(count));
      float* target = scratch_.x + t * loops_.token_words;
      if (loops_.round) {
        format.widen(inputs_of(t), scratch_.rows, count);
        loops_.round(scratch_.rows, scratch_.scales, reinterpret_cast<RoundedToken*>(target));
      } else if (loops_.rows_in_word == 2) {
        target[(count - 1) / 2] = 0;
        std::memcpy(target, inputs_of(t), 2 * count);
      } else {
        format.widen(inputs_of(t), target, count);
      }
    }
  }

  void multiply(Index depth) const {
    // The tiles are of nearly equal sizes, since one of few tokens waits for its own sums.
    const Index tiles = ceil_div(tokens_, kernels_.tile_rows);
    const Index smaller = tokens_ / tiles, larger_tiles = tokens_ % tiles;
    for (Index column = 0; column < outputs_; column += width_) {
      const float* words = scratch_.panel + column * (kTransposedRows / loops_.rows_in_word);
      for (Index tile = 0, t = 0; tile < tiles; ++tile) {
        const Index size = smaller + (tile < larger_tiles);
        loops_.tile[size - 1](scratch_.x + t * loops_.token_words, words, depth,
                              scratch_.sums + column * tokens_ + t * width_);
        t += size;
      }
    }
  }

  void write(bool is_first, const float* bias) const {
    float* out = reinterpret_cast<float*>(op_.out) + first_token_ * op_.outputs + first_output_;
    for (Index t = 0; t < tokens_; ++t, out += op_.outputs) {
      if (t + kResultsAhead < tokens_)
        prefetch(reinterpret_cast<char*>(out + kResultsAhead * op_.outputs), 4 * outputs_);
      const float* before = is_first ? bias + first_output_ : out;
      for (Index column = 0; column < outputs_; column += width_) {
        const float* sums = scratch_.sums + column * tokens_ + t * width_;
        const Index count = std::min(width_, outputs_ - column);
        for (Index i = 0; i < count; ++i) out[column + i] = before[column + i] + sums[i];
      }
    }
  }

  const Kernels& kernels_;
  const TransposedKernels& loops_;
  const FormatKernels& weight_;
  const Operands& op_;
  const Index first_output_, outputs_, first_token_, tokens_, width_;
  TransposedScratch& scratch_;
};

} // namespace

void add_transposed(const Kernels& kernels, const Operands& op, const Block& block,
                    const float* bias, Index first_output, Index first_token, Index tokens) {
  thread_local const std::unique_ptr<TransposedScratch> scratch(new TransposedScratch);
  TransposedTask(kernels, op, first_output, first_token, tokens, *scratch).run(block, bias);
}

} // namespace offload
