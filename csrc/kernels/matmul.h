#pragma once

#include <memory>
#include <vector>

#include "table.h"

namespace offload {

// Consecutive stored rows of a weight.
struct Block {
  const char* data;
  Index first_row;
  Index rows;
};

struct Operands {
  const char* x;    // [tokens][inputs]
  const char* bias; // [outputs] in x_format, or null
  char* out;        // [tokens][outputs], f32 or bf16; f32 when `transposed`
  Index tokens, inputs, outputs;
  Format x_format, weight_format, out_format;
  bool transposed;     // the weight is stored [inputs][outputs] instead of [outputs][inputs]
  const Index* x_rows; // the row of x for each token, or null for 0, 1, 2, ...
  bool rounds;         // x may be rounded to 8 bits, if the weight is quantized
};

// out = x . weight + bias, for a weight that arrives in blocks. The activations are prepared once;
// `out` is complete when every stored row has been passed to `multiply`, in order. A transposed
// weight's tiles prepare them as they go, so `x` and `x_rows` must last until then.
class Matmul {
public:
  Matmul(const Kernels& kernels, int threads, const Operands& operands);
  void multiply(const std::vector<Block>& blocks);

  // The same in two steps, for a caller that threads over several matmuls. `divide` gives the
  // number of tasks, enough to keep `threads` busy. Any thread may then `run` each of them.
  Index divide(const std::vector<Block>& blocks, int threads);
  void run(Index task) const;
  Index outputs_per_task(const std::vector<Block>& blocks, int threads) const;

  // For one token without a bias, a caller may keep the prepared activations itself, in
  // `prepared_floats` that begin a cache line. Making such a matmul allocates and reads nothing.
  // After `widen_activations`, any thread may multiply by them, for any weight of that format.
  Matmul(const Kernels& kernels, int threads, const Operands& operands, float* prepared);
  Index prepared_floats() const { return x_words_; }
  void widen_activations();
  // Computes those of these outputs that the blocks have, at most `outputs_per_task` of them.
  void multiply_outputs(const std::vector<Block>& blocks, Index first, Index count) const;

private:
  // What a 32-bit word of the prepared activations, and of a panel, holds.
  enum class Words { floats, pairs, bytes };

  // The part of the matmul that one task computes.
  struct Part {
    const char* weights;
    Index first_output, outputs, first_input, inputs;
  };

  bool choose_tiles() const;
  Words choose_words() const;
  Index words_for(Index elements) const;
  void to_words(const FormatKernels& format, const char* source, Index count, float* target,
                Index words) const;
  void prepare(Index token, Index first, Index count, float* target, Index words) const;
  void pack_activations();
  void group_tokens(int threads);
  void multiply_rows(const Part& part) const;
  void multiply_columns(const Part& part) const;
  void multiply_tiles(const Part& part, Index first_token) const;
  void fill_panel(const Part& part, Index output, Index input, Index count, float* panel) const;
  void write(Index token, const Part& part, float* sums) const;

  const Kernels& kernels_;
  const FormatKernels& weight_;
  const Operands op_;
  const int threads_;
  const bool tiled_;
  const Words words_;
  const Index panel_length_; // in elements
  const Index x_words_;      // words of one token, padded
  const Index row_stride_;   // bytes of one stored row
  Index task_tokens_, token_groups_;
  std::unique_ptr<float[]> storage_;
  float* x_;
  std::vector<float> bias_;
  std::vector<Part> parts_;
  Index parts_per_task_ = 1;
};

// Runs several matmuls, each with its blocks, in one parallel loop. `sharers` is as in `divide`.
void multiply_together(const std::vector<std::unique_ptr<Matmul>>& matmuls,
                       const std::vector<const std::vector<Block>*>& blocks, int sharers,
                       int threads);

} // namespace offload
