#include "lora.h"

#include <algorithm>

#include "parallel.h"

namespace offload {

void LoraProduct::shrink(const char* x, Format x_format, const Index* x_rows, Index tokens,
                         float* low) const {
  const FormatKernels &own = kernels_.formats[int(factors_.format)],
                      &source = kernels_.formats[int(x_format)];
  const Index inputs = lora_.inputs, padded = round_up(inputs, kChunk), rank = factors_.rank;
  thread_local std::vector<float> wide;
  if (Index(wide.size()) < tokens * padded) wide.resize(tokens * padded);
  for (Index t = 0; t < tokens; ++t) {
    float* row = wide.data() + t * padded;
    source.widen(x + (x_rows ? x_rows[t] : t) * source.bytes(inputs), row, inputs);
    std::fill(row + inputs, row + padded, 0.f);
  }
  const LoraFactor& a = factors_.a;
  const Rows rows{a.data + matrix_ * a.matrix_stride, a.row_stride, rank, inputs};
  own.dot(rows, wide.data(), padded, tokens, low, rank);
  for (Index i = 0; i < tokens * rank; ++i) low[i] *= factors_.scale;
}

void LoraProduct::expand(const float* low, Index tokens, float* out, Index first, Index end) const {
  const FormatKernels& own = kernels_.formats[int(factors_.format)];
  const LoraFactor& b = factors_.b;
  const Index rank = factors_.rank;
  const char* start = b.data + matrix_ * b.matrix_stride + own.bytes(first);
  const Rows rows{start, b.row_stride, rank, end - first};
  own.axpy(rows, low, rank, tokens, out + first, lora_.outputs);
}

void LoraProduct::add(const char* x, Format x_format, const Index* x_rows, Index tokens,
                      float* out) const {
  thread_local std::vector<float> low;
  low.resize(tokens * factors_.rank);
  shrink(x, x_format, x_rows, tokens, low.data());
  expand(low.data(), tokens, out, 0, lora_.outputs);
}

} // namespace offload
