// Strided tensors, and reading and writing runs of their elements as floats.
#pragma once

#include <vector>

#include "table.h"

namespace offload {

enum class Type : int { f32, bf16, i64, i32, boolean }; // the first two are also Formats

struct View {
  char* data = nullptr;
  Type type = Type::f32;
  std::vector<Index> shape, strides; // the latter in bytes
};

struct Run {
  char* data;
  Type type;
  Index stride;

  bool is_floats() const { return type == Type::f32 && stride == 4; }
};

// Returns the run that starts at this element of a view with four dimensions.
inline Run run_at(const View& view, Index batch, Index head, Index token, Index element = 0) {
  const Index* strides = view.strides.data();
  return {view.data + batch * strides[0] + head * strides[1] + token * strides[2] +
              element * strides[3],
          view.type, strides[3]};
}

// A run is passed by reference, since copying one that has just been made stalls the processor.
// Returns the run in place if it holds floats, or else a copy as floats in `room`.
const float* read_floats(const Kernels& kernels, const Run& run, Index count, float* room);
// Always copies the run, as floats, to `target`.
void copy_floats(const Kernels& kernels, const Run& run, Index count, float* target);
void write_floats(const Kernels& kernels, const float* source, Index count, const Run& run);

} // namespace offload
