// The operations of recurrent layers, for one token or for many.
#pragma once

#include "view.h"

namespace offload {

// Each kind lists its inputs, its state and its settings. An input in brackets may have no data.
// The output has the shape of x, or of the values.
enum class Recurrent : int {
  // x [batch][tokens][channels], contiguous weights [channels][taps], (bias [channels]).
  // The state is the latest inputs, [batch][channels][taps]. Whether SiLU follows.
  convolution,
  // Queries and keys [batch][tokens][key heads][rows], values [batch][tokens][heads][columns], the
  // decays' logarithms [batch][tokens][heads][1 or rows], and strengths [batch][tokens][heads].
  // The state is [batch][heads][rows][columns]. Whether queries and keys are normalised.
  delta_rule,
  // Mamba-2. x [batch][tokens][heads][size], B and C [batch][tokens][groups][length], time steps
  // [batch][tokens][heads], and for each head the steps' bias, log(-A) and D.
  // The state is [batch][heads][size][length]. The least and the greatest time step.
  state_space,
  // x and the gate [rows][groups][size], and weights [groups][size].
  // There is no state. The fields of NormGating.
  gated_norm,
};

// Views hold float32 or bf16, with any strides. The state is contiguous, and is updated in place.
// Without data it counts as zeros. Only a convolution's may be bf16.
struct RecurrentCall {
  Recurrent kind;
  std::vector<View> inputs;
  View state, out;
  std::vector<float> settings;
};

// The threads do not change the result.
void run_recurrent(const Kernels& kernels, int threads, const RecurrentCall& call);

} // namespace offload
