// The loops of transposed_kernels.h, over the vector type of loops.h. Weights lie along the vector
// and tokens are broadcast, so a stored row is never turned into a column.
#pragma once

#include "transposed_kernels.h"

namespace offload {
namespace {

// Returns where the word for this column goes, in a panel that is `Depth` words deep.
template <class V, Index Depth> inline float* word_of_column(float* words, Index column) {
  constexpr Index width = 2 * V::lanes;
  return words + column / width * width * Depth + column % width;
}

template <class V> void fill_with_floats(const float* rows, float* words, float*) {
  for (Index column = 0; column < kChunk; column += V::lanes)
    V::store(word_of_column<V, kTransposedRows>(words, column), V::load(rows + column));
}

template <class V, Index TokenWords, int Tokens>
void transposed_tile(const float* x, const float* words, Index depth, float* out) {
  constexpr Index width = 2 * V::lanes;
  typename V::Vector sums[Tokens][2];
  UNROLL for (int t = 0; t < Tokens; ++t) sums[t][0] = sums[t][1] = V::splat(0);
  for (Index i = 0; i < depth; ++i) {
    const typename V::Vector low = V::load(words + i * width),
                             high = V::load(words + i * width + V::lanes);
    UNROLL for (int t = 0; t < Tokens; ++t) {
      const typename V::Vector input = V::splat(x[t * TokenWords + i]);
      sums[t][0] = V::fma(low, input, sums[t][0]);
      sums[t][1] = V::fma(high, input, sums[t][1]);
    }
  }
  UNROLL for (int t = 0; t < Tokens; ++t) UNROLL for (int v = 0; v < 2; ++v) {
    float* target = out + t * width + v * V::lanes;
    V::store(target, V::load(target) + sums[t][v]);
  }
}

template <class V, Index RowsInWord, int Tokens = V::tile_rows>
TransposedKernels transposed_kernels(Filler fill) {
  constexpr Index token_words = kTransposedRows / RowsInWord;
  if constexpr (Tokens == 0) {
    return {RowsInWord, token_words, fill};
  } else {
    TransposedKernels kernels = transposed_kernels<V, RowsInWord, Tokens - 1>(fill);
    kernels.tile[Tokens - 1] = transposed_tile<V, token_words, Tokens>;
    return kernels;
  }
}

} // namespace
} // namespace offload
