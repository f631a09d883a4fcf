// The inner loops of recurrent layers, and what they are given.
#pragma once

#include "format_kernels.h"

namespace offload {

constexpr Index kMostTaps = 8;
constexpr Index kChunkTokens = kMaxLanes; // A scan's backward pass takes so many at once.
constexpr float kLengthEpsilon = 1e-6f;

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

// kChunkTokens tokens of one head, as HeadTokens defines them. Sizes are multiples of kMaxLanes.
struct Chunk {
  Index depth, columns, stride;         // of the states
  const float* state;                   // before the tokens
  const float *queries, *keys, *decays; // [tokens][depth], already scaled and normalised
  const float* strengths;
  float* errors;   // [tokens][columns]: the values, from which `replay` takes what the keys recall
  float* overlaps; // [2][tokens][tokens], which `replay` writes
  float* room;     // of `chunk_room` floats
  void (*transpose)(const float*, Index, float*, Index, Index, Index); // as in Kernels
};

static constexpr Index chunk_room(Index depth, Index columns) {
  return kChunkTokens * (5 * depth + 3 * columns + 2 * kChunkTokens) + depth;
}

struct ChunkGradients {
  float* state;          // after the tokens; it becomes that before them
  float* outs;           // [2][tokens][columns]: the outputs', and then room for the values'
  float *queries, *keys; // These two are added to.
  float *log_decays, *strengths;
};

struct NormRow {
  const float *x, *gate, *weight;
};

struct NormRowGradients {
  const float* out;
  float *x, *gate;
  float* weight; // It is added to, unless it is null.
  float* room;   // for two rows
};

struct RecurrentBackwardKernels {
  // These two are indexed by whether it is the delta rule. A chunk is replayed before it is
  // reversed. The next state may be null.
  void (*replay[2])(const Chunk& chunk, float* next_state);
  void (*reverse[2])(const Chunk& chunk, const ChunkGradients& gradients);
  float (*dot_product)(const float* a, const float* b, Index count);
  void (*add_products)(const float* a, const float* b, float* sums, Index count);
  // out = a * x + b * y. Here and in `reverse_silu`, `out` may be one of the operands.
  void (*combine)(float a, const float* x, float b, const float* y, float* out, Index count);
  void (*reverse_silu)(const float* x, const float* gradient, float* out, Index count);
  void (*reverse_gated_norm)(NormGating gating, const NormRow& row,
                             const NormRowGradients& gradients, Index count);
};

} // namespace offload
