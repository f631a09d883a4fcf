// What a layer of frozen experts needs besides its routing, when gradients are taken.
#pragma once

#include "mixture.h"

namespace offload {

// One of LoRA's two factors for a stack. Each list has the address of a row of floats for each
// expert and rank, in that order.
struct TrainedFactor {
  float* const* rows = nullptr;
  float* const* gradient = nullptr; // null if it is frozen, and in the forward pass
  bool is_blank = false;            // The gradient is overwritten, instead of being added to.
};

// Adds scale * (x . a^T) . b to a stack's products. A rank of 0 means that the stack has none.
struct TrainedLora {
  Index rank = 0;
  float scale = 0;
  TrainedFactor a, b;
};

// One of an expert's matrices. The values index its parts in offload/kernels/mixture.py.
enum class ExpertMatrix : int { gate = -1, up = 0, down = 1 };

// Passes every row of one of an expert's matrices to the matmul. It may block or throw.
using MatrixReader = std::function<void(ExpertMatrix, Matmul&)>;

// A gate that has no kernel. It fills so many rows of `activated` from those of `products`. If it
// `is_backward`, it replaces the products with their gradient, given the other's. It may throw.
using ForeignGate =
    std::function<void(float* products, float* activated, Index rows, bool is_backward)>;

// The gradient of a layer's output, and where that of the routing's weights goes.
struct OutputGradient {
  const char* data = nullptr; // [tokens][hidden], in x's format; null in the forward pass
  float* wide = nullptr;      // the same as floats
  float* for_weights = nullptr;
};

struct Training {
  // The results of the first matmul, [tokens][top_k][gate and up], in f32 or bf16. The forward pass
  // writes them, unless this is null, so that the backward pass computes nothing again.
  char* products;
  Format products_format;
  float* wide_x; // as floats
  TrainedLora up, down;
  OutputGradient gradient;
  MatrixReader read = {}; // for a single expert, whose blocks are then not used
  ForeignGate gate = {};  // in place of the shape's

  bool is_backward() const { return gradient.data != nullptr; }
};

// Adds these experts' share of x's gradient to the routing's sums, and gives the gradients of their
// factors and of their routing weights. It reads each expert once.
void run_experts_backward(const Kernels& kernels, int threads, const ExpertShape& shape,
                          const Routing& routing, const std::vector<const Expert*>& experts);

} // namespace offload
