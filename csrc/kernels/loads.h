// Loading vectors from rows of plain formats. What loops.h says about linkage holds here too.
#pragma once

#include <cstring>

#include "format_kernels.h"

namespace offload {
namespace {

template <Format F> constexpr Index kSize = F == Format::f32 ? 4 : 2;

template <class V, Format F> inline typename V::Vector load(const char* source) {
  if constexpr (F == Format::bf16) return V::load_bf16(source);
  else if constexpr (F == Format::f16) return V::load_f16(source);
  else return V::load(source);
}

template <class V, Format F> inline typename V::Vector load_some(const char* source, Index count) {
  char padded[V::lanes * kSize<F>] = {};
  std::memcpy(padded, source, count * kSize<F>);
  return load<V, F>(padded);
}

} // namespace
} // namespace offload
