#pragma once

#include <functional>
#include <vector>

#include "lora.h"
#include "matmul.h"

namespace offload {

// Where one expert's weights lie.
struct Expert {
  Index index; // as the router numbers it
  std::vector<Block> up, down;
  const char *up_bias, *down_bias; // or null
  std::vector<Block> gate = {};    // the gate's rows if they lie apart; `up` then has the others
};

// Flips some signs, and then multiplies each block by the normalised Hadamard matrix.
struct Rotation {
  Index block = 0;          // a power of two, or 0 for no rotation
  std::vector<float> signs; // one for each value, or none if all are 1
};

// What the experts of a layer have in common.
struct ExpertShape {
  Index hidden, width; // the sizes of an expert's input, and of what `down` takes
  Format up_format, down_format, bias_format;
  bool up_transposed, down_transposed;
  Gate gate;
  bool rounds;                      // x may be rounded to 8 bits, if the weights are quantized
  Rotation rotation;                // of the gate's output, if one is folded into `down`
  Format gate_format = Format::f32; // of `Expert::gate`
};

struct Training;

struct Routing {
  const char* x; // [tokens][hidden]
  Format x_format;
  Index tokens, top_k;
  const int64_t* chosen; // [tokens][top_k]
  const float* weights;  // [tokens][top_k]
  double* sums;          // [tokens][hidden]; so wide that the experts' order does not show
  ExpertsLora lora = {};
  const Training* training = nullptr; // see mixture_training.h
};

using ExpertHook = std::function<void(const Expert&)>;

// Adds these experts' weighted outputs to the sums, reading each expert once. This thread calls
// `before_down`, which may block or throw, for each expert that a token chose: after its gate and
// up products, and before its `down` or `down_bias` is read.
void run_experts(const Kernels& kernels, int threads, const ExpertShape& shape,
                 const Routing& routing, const std::vector<const Expert*>& experts,
                 const ExpertHook& before_down = {});

} // namespace offload
