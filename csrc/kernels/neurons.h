#pragma once

#include <cstdint>
#include <vector>

#include "matmul.h"

namespace offload {

// A feed-forward block whose stored rows are its neurons. Each has its gate's row, its up row if
// the gate has one, and its column of the last matrix.
struct Neurons {
  Index hidden, width;
  Format format;
  Gate gate;
  const float* bias; // [gate, up][width], or null
};

struct NeuronOperands {
  const char* x; // [tokens][hidden]
  Format x_format;
  Index tokens;
  const uint8_t* mask; // [tokens][width]: which neurons count; null for all
  float* activations;  // [tokens][width], before the mask; or null
  float* sums;         // [tokens][hidden]
};

// Adds the outputs of the neurons in these blocks to the sums. For a few tokens, the column of a
// neuron that is zero or masked is not read.
void run_neurons(const Kernels& kernels, int threads, const Neurons& neurons,
                 const NeuronOperands& operands, const std::vector<Block>& blocks);

} // namespace offload
