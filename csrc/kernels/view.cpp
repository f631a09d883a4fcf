#include "view.h"

#include <algorithm>
#include <cstring>

namespace offload {
namespace {

template <class Element> void gather(Run run, Index count, float* target) {
  for (Index i = 0; i < count; ++i)
    target[i] = *reinterpret_cast<const Element*>(run.data + i * run.stride);
}

template <class Element> void scatter(const float* source, Index count, Run run) {
  for (Index i = 0; i < count; ++i)
    *reinterpret_cast<Element*>(run.data + i * run.stride) = static_cast<Element>(source[i]);
}

} // namespace

const float* read_floats(const Kernels& kernels, const Run& run, Index count, float* room) {
  if (run.is_floats()) return reinterpret_cast<const float*>(run.data);
  if (!run.stride && count > 1) {
    copy_floats(kernels, run, 1, room);
    std::fill_n(room + 1, count - 1, float(*room));
    return room;
  }
  switch (run.type) {
  case Type::f32:
    gather<float>(run, count, room);
    break;
  case Type::i64:
    gather<int64_t>(run, count, room);
    break;
  case Type::i32:
    gather<int32_t>(run, count, room);
    break;
  case Type::boolean:
    gather<uint8_t>(run, count, room);
    break;
  case Type::bf16:
    if (run.stride == 2) kernels.formats[int(Format::bf16)].widen(run.data, room, count);
    else
      for (Index i = 0; i < count; ++i) {
        const uint32_t bits = uint32_t(*reinterpret_cast<uint16_t*>(run.data + i * run.stride))
                              << 16;
        std::memcpy(room + i, &bits, 4);
      }
  }
  return room;
}

void copy_floats(const Kernels& kernels, const Run& run, Index count, float* target) {
  const float* found = read_floats(kernels, run, count, target);
  if (found != target) std::memcpy(target, found, count * sizeof(float));
}

void write_floats(const Kernels& kernels, const float* source, Index count, const Run& run) {
  if (run.is_floats()) {
    if (source != reinterpret_cast<float*>(run.data))
      std::memmove(run.data, source, count * sizeof(float));
    return;
  }
  switch (run.type) {
  case Type::f32:
    return scatter<float>(source, count, run);
  case Type::i64:
    return scatter<int64_t>(source, count, run);
  case Type::i32:
    return scatter<int32_t>(source, count, run);
  case Type::boolean:
    return scatter<bool>(source, count, run);
  case Type::bf16:
    if (run.stride == 2) return kernels.narrow_to_bf16(source, run.data, count);
    for (Index i = 0; i < count; ++i)
      kernels.narrow_to_bf16(source + i, run.data + i * run.stride, 1);
  }
}

} // namespace offload
