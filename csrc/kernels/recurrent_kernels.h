// The inner loops of recurrent layers, and what they are given.
#pragma once

#include "format_kernels.h"

namespace offload {

constexpr Index kMostTaps = 8;

// A few tokens of one head of linear attention. For each token in turn:
//   state = decay * state, by rows
//   written = strength * (value - key . state) under the delta rule, or else strength * value
//   state += key x written
//   out = query . state
struct HeadTokens {
  float* state;
  Index rows, columns, stride; // of the state; `columns` is a multiple of the lanes
  Index depth;                 // `rows`, rounded up to the lanes
  // Each is [tokens][depth] and padded with zeros. The loop overwrites them.
  float *queries, *keys, *decays;
  float* spare; // as large as one of those
  const float* strengths;
  float* values;   // [tokens][columns]; the outputs take their place
  float scale;     // of the queries
  bool normalizes; // queries and keys are first given a length of one
};

// out = norm(x) * weight * act(gate), or norm(x * act(gate)) * weight.
struct NormGating {
  float epsilon;
  bool gates_first;
  bool is_sigmoid; // or else SiLU
};

struct RecurrentKernels {
  using Advance = void (*)(const HeadTokens& head);

  Index block_tokens;
  // Indexed by whether there are `block_tokens` tokens or one.
  Advance delta_rule[2], linear_attention[2];
  // state[r] = decay * state[r] + x[r] * b, and out[r] = state[r] . c. The rows of the state are
  // contiguous, and their length is a multiple of the lanes.
  void (*state_space_step)(float* state, Index rows, Index length, float decay, const float* x,
                           const float* b, const float* c, float* out);
  // out = bias + the sum of rows[tap] * weights[tap], where the weights are [taps][width].
  void (*convolve)(const float* const* rows, const float* weights, Index taps, const float* bias,
                   float* out, Index width);
  // Shifts x into `history`, and convolves that. It and the weights are [width][taps].
  void (*convolve_step)(float* history, const float* weights, Index taps, const float* x,
                        const float* bias, float* out, Index width);
  void (*gated_norm)(NormGating gating, const float* x, const float* gate, const float* weight,
                     float* out, Index count);
};

} // namespace offload
