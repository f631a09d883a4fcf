// Many tokens by a weight that is stored [inputs][outputs]. Backward multiplies so by every weight.
#pragma once

#include "matmul.h"

namespace offload {

constexpr Index kMostTransposedTokens = 512; // Their sums stay in the L2 cache.

// Adds to `op.out` what a block of stored rows gives these tokens, for one chunk of outputs. The
// block's data begins at that chunk. The block of the first row starts the sums from `bias`
// instead. A sum's order depends on the block's bounds alone.
void add_transposed(const Kernels& kernels, const Operands& op, const Block& block,
                    const float* bias, Index first_output, Index first_token, Index tokens);

} // namespace offload
