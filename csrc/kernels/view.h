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

// The floats themselves if that is what the run holds, or else a copy in `room`.
const float* read_floats(const Kernels& kernels, Run run, Index count, float* room);
// The same, but always in `target`.
void copy_floats(const Kernels& kernels, Run run, Index count, float* target);
void write_floats(const Kernels& kernels, const float* source, Index count, Run run);

} // namespace offload
