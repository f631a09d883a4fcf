// The inner loops for many tokens by a weight whose stored rows run along the outputs.
#pragma once

#include "format_kernels.h"

namespace offload {

// A panel is kTransposedRows stored rows of one chunk. Its 32-bit words each hold one column of
// one, two or four rows, and lie as [two vectors of columns][word][column].
constexpr Index kTransposedRows = 128;

// One token's inputs for a panel, each multiplied by its row's scale and rounded to a byte.
struct __attribute__((may_alias)) RoundedToken {
  int32_t quads[kTransposedRows / 4];
  int32_t start; // cancels the 128 that the panel adds to each weight
  float scale;
};

// The loops for one kind of word. An ISA that lacks the kind leaves `rows_in_word` at zero.
struct TransposedKernels {
  Index rows_in_word = 0;
  Index token_words = 0; // the room for one token's inputs
  Filler fill = nullptr; // from rows of floats; for bytes, each quant type has its own
  void (*round)(const float* x, const float* scales, RoundedToken* token) = nullptr;
  // sums[token][column] += x[token] . words[..][column]. The index is the tokens, less one.
  void (*tile[kMaxTileRows])(const float* x, const float* words, Index depth, float* sums) = {};
};

} // namespace offload
