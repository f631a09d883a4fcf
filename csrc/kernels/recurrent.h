// The operations of recurrent layers, for one token or for many.
#pragma once

#include "view.h"

namespace offload {

// Each kind lists its inputs, its state and its settings. An input in brackets may have no data.
// The output has the shape of x, or of the values.
enum class Recurrent : int {
  // x [batch][tokens][channels], contiguous weights [channels][taps], (bias [channels]).
  // A fourth input, [batch][tokens], is not zero where a packed sequence starts, and needs no
  // state.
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
  // The delta rule's operands, but a token writes its whole value, and nothing is scaled or
  // normalised. Mamba-2 is trained in this form. There are no settings.
  linear_attention,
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

// Where the gradients of a call go. Each has the shape of what it is the gradient of.
struct RecurrentGradients {
  std::vector<View> inputs; // A convolution's, and that of a norm's weights, may have no data.
  View state;               // a scan's, after the tokens; it becomes that before them
  // Contiguous float32 room for sums that several tasks share. Its shape sets the tasks. A norm's
  // is [parts of the rows][groups][size]. A scan's is [batch][bundles][2][tokens][rows], with the
  // last two rounded up to kChunkTokens. A bundle is some heads that have one key head.
  View partial;
};

// Takes any call but Mamba-2's, with the gradient of its output in the output's place. A scan's
// state is that before the tokens, and is only read. A convolution has none. A scan keeps a state
// for every chunk in each thread, so it should be given a few hundred tokens at a time.
// The threads do not change the result.
void reverse_recurrent(const Kernels& kernels, int threads, const RecurrentCall& call,
                       const RecurrentGradients& gradients);

} // namespace offload
