// LoRA: out += scale * (x . a^T) . b, where each token may have another adapter.
#pragma once

#include <vector>

#include "table.h"

namespace offload {

// [matrices][rank][length]. The strides are in bytes.
struct LoraFactor {
  const char* data;
  Index matrix_stride, row_stride;
};

// One adapter's factors for a matrix, or for a stack of them. A rank of 0 means that it has none.
struct Factors {
  LoraFactor a, b; // Their rows are as long as the inputs and the outputs.
  Format format;
  Index rank;
  float scale;
};

// The adapters of a pass, as the host writes them: how many follow, and then the number of each
// token's adapter. A single number is for all the tokens.
using AdapterRows = const int32_t*;

// What the adapters add to a matrix, or to each of a stack.
struct Lora {
  Index inputs, outputs;
  std::vector<Factors> by_adapter;

  // Returns the factors for one of the pass's rows, or null.
  const Factors* of_row(AdapterRows adapters, Index row, Index rows) const {
    const Factors& own = by_adapter[adapters[1 + row * adapters[0] / rows]];
    return own.rank ? &own : nullptr;
  }
};

// Applies one adapter to one matrix of a stack, for up to kDotTokens tokens.
class LoraProduct {
public:
  LoraProduct(const Kernels& kernels, const Lora& lora, const Factors& factors, Index matrix)
      : kernels_(kernels), lora_(lora), factors_(factors), matrix_(matrix) {}

  // Fills `low`, [tokens][rank]. `x_rows` is as in Operands.
  void shrink(const char* x, Format x_format, const Index* x_rows, Index tokens, float* low) const;
  // Adds to these columns of `out`, [tokens][outputs].
  void expand(const float* low, Index tokens, float* out, Index first, Index end) const;
  // Does both in full.
  void add(const char* x, Format x_format, const Index* x_rows, Index tokens, float* out) const;

private:
  const Kernels& kernels_;
  const Lora& lora_;
  const Factors& factors_;
  const Index matrix_;
};

// The adapters of a layer's experts. Either stack may have none.
struct ExpertsLora {
  const Lora *up = nullptr, *down = nullptr;
  AdapterRows adapters = nullptr;
};

} // namespace offload
