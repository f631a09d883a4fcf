// How the drivers of recurrent layers, forward and backward, read a call's operands and settings.
#pragma once

#include <cmath>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include "recurrent.h"

namespace offload {

// Strong decays make subnormal numbers, on which x86 is many times slower.
class SubnormalsAsZero {
#ifdef __SSE__
public:
  SubnormalsAsZero() { _mm_setcsr(before_ | _MM_FLUSH_ZERO_ON); }
  ~SubnormalsAsZero() { _mm_setcsr(before_); }

private:
  const unsigned before_ = _mm_getcsr();
#endif
};

// Returns the run along the last dimension that starts at these indices.
template <class... Indices> Run along(const View& view, Indices... indices) {
  char* data = view.data;
  const Index* stride = view.strides.data();
  ((data += indices * *stride++), ...);
  return {data, view.type, view.strides.back()};
}

// The same for a contiguous view, whose run may go on through the following rows.
template <class... Indices> Run onward(const View& view, Indices... indices) {
  return {along(view, indices...).data, view.type, view.type == Type::f32 ? 4 : 2};
}

template <class... Indices> float element(const Kernels& kernels, const View& view, Indices... at) {
  float room;
  return *read_floats(kernels, along(view, at...), 1, &room);
}

// One head's tokens lie too far apart for the processor to see them coming.
inline void prefetch(Run run, Index count) {
  if (run.stride > 4) return;
  for (Index i = 0; i < count * run.stride; i += kCacheLine) __builtin_prefetch(run.data + i);
}

inline bool starts_sequence(const Kernels& kernels, const RecurrentCall& convolution, Index batch,
                            Index token) {
  return convolution.inputs.size() > 3 && element(kernels, convolution.inputs[3], batch, token);
}

inline bool normalizes(const RecurrentCall& scan) {
  return scan.kind == Recurrent::delta_rule && scan.settings[0];
}

inline float query_scale(const RecurrentCall& scan) {
  return scan.kind == Recurrent::delta_rule ? 1 / std::sqrt(float(scan.inputs[1].shape[3])) : 1;
}

inline NormGating gating_of(const RecurrentCall& norm) {
  return {norm.settings[0], bool(norm.settings[1]), bool(norm.settings[2])};
}

} // namespace offload
