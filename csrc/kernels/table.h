// The contract between the threaded drivers and each instruction set's inner loops.
#pragma once

#include "format_kernels.h"
#include "functions.h"
#include "gather_kernels.h"
#include "rank_kernels.h"
#include "recurrent_kernels.h"
#include "transposed_kernels.h"

namespace offload {

struct Kernels {
  const char* name;
  Index lanes;
  Index tile_rows;
  FormatKernels formats[kFormatCount];
  Tile tile[2];       // indexed by the number of token vectors in use, less one
  Tile pair_tile[2];  // the same on words of two bf16; null without native bf16
  RowKernel pair_dot; // `dot` on such words, or null
  void (*narrow_to_bf16)(const float* source, char* target, Index count);
  void (*activate)(const Gate& gate, const float* source, float* target, Index width);
  // Both sizes are multiples of `lanes`.
  void (*transpose)(const float* source, Index source_stride, float* target, Index target_stride,
                    Index rows, Index columns);
  float (*sum)(const float* source, Index count, int way);
  // `out` may be one of the operands.
  void (*map)(Function function, const float* a, const float* b, const float* c, float* out,
              Index count);
  // These two take rows of two vectors, and keep a figure for each column.
  void (*raise_to_highest)(const float* scores, Index rows, float* highest);
  // scores = e^(scores - highest), which are also added to the totals.
  void (*exponentiate)(float* scores, Index rows, const float* highest, float* totals);
  RankKernels rank;
  GatherKernels gather;
  RecurrentKernels recurrent;
  RecurrentBackwardKernels recurrent_backward;
  TransposedKernels transposed_floats, transposed_pairs = {}, transposed_bytes = {};
};

Kernels portable_kernels();
Kernels avx2_kernels();
Kernels avx512_kernels();
Kernels avx512_vnni_kernels();
Kernels avx512_bf16_kernels();
Kernels neon_kernels();

} // namespace offload
