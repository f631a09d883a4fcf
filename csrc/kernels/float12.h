// FP12: a sign, four bits of exponent and bfloat16's seven of mantissa, under a power of two for
// each 64 weights. Its codes are halves with four bits left out, so the processor widens them.
// offload/formats/layouts.py has the same as data.
#pragma once

#include "bytes.h"
#include "loops.h"

namespace offload {
namespace {

struct Float12 {
  static constexpr Index block = 64, block_bytes = 97;

  static float scale(const char* p) {
    const uint32_t exponent = uint8_t(p[96]);
    const uint32_t bits = exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23;
    return read<float>(&bits);
  }
  // Two vectors of 16-bit words hold the high bytes of 16 weights twice over, and a third the rest.
  static void to_halves(const char* p, char* halves) {
    const Shorts rest = read<Shorts>(p + 64);
    const Shorts low[] = {rest << 3, rest >> 1, rest >> 5, rest >> 9};
    UNROLL for (int part = 0; part < 4; ++part) {
      const Shorts pair = read<Shorts>(p + part / 2 * 32);
      const Shorts high = (Shorts)((SignedShorts)(part % 2 ? pair : pair << 8) >> 1);
      write(halves + 32 * part, (high & 0xbf80) | (low[part] & 0x78));
    }
  }
};

template <class V> void widen_float12(const char* source, float* target, Index count) {
  for (Index first = 0; first < count; first += Float12::block, source += Float12::block_bytes) {
    char halves[2 * Float12::block];
    float last[Float12::block];
    float* out = count - first < Float12::block ? last : target + first;
    const typename V::Vector scale = V::splat(Float12::scale(source));
    Float12::to_halves(source, halves);
    UNROLL for (Index i = 0; i < Float12::block; i += V::lanes) {
      V::store(out + i, V::load_f16(halves + 2 * i) * scale);
    }
    if (out == last) std::memcpy(target + first, last, (count - first) * sizeof(float));
  }
}

// R rows that lie `gap` apart, so that each is a stream of its own.
template <class V, int R, int T>
inline void dot_float12_block(Rows w, Index row, Index gap, const float* x, Index x_stride,
                              float* out, Index out_stride) {
  typename V::Vector sums[R][T];
  UNROLL for (int r = 0; r < R; ++r) UNROLL for (int t = 0; t < T; ++t) sums[r][t] = V::splat(0);
  const char* first = w.data + row * w.stride;
  for (Index at = 0; at < w.length; at += Float12::block, first += Float12::block_bytes) {
    UNROLL for (int r = 0; r < R; ++r) {
      const char* block = first + r * gap * w.stride;
      __builtin_prefetch(block + 1024, 0, 2);
      __builtin_prefetch(block + 1024 + kCacheLine, 0, 2);
      char halves[2 * Float12::block];
      Float12::to_halves(block, halves);
      typename V::Vector own[T];
      UNROLL for (Index i = 0; i < Float12::block; i += V::lanes) {
        const typename V::Vector weights = V::load_f16(halves + 2 * i);
        UNROLL for (int t = 0; t < T; ++t) {
          const typename V::Vector inputs = V::load(x + t * x_stride + at + i);
          own[t] = i ? V::fma(weights, inputs, own[t]) : weights * inputs;
        }
      }
      const typename V::Vector scale = V::splat(Float12::scale(block));
      UNROLL for (int t = 0; t < T; ++t) sums[r][t] = V::fma(own[t], scale, sums[r][t]);
    }
  }
  UNROLL for (int r = 0; r < R; ++r) UNROLL for (int t = 0; t < T; ++t) {
    out[t * out_stride + row + r * gap] = V::sum(sums[r][t]);
  }
}

template <class V, int T>
void dot_float12_tokens(Rows w, const float* x, Index x_stride, float* out, Index out_stride) {
  constexpr int R = T == 1 ? 2 : 1;
  const Index gap = w.count / R;
  for (Index row = 0; row < gap; ++row)
    dot_float12_block<V, R, T>(w, row, gap, x, x_stride, out, out_stride);
  for (Index row = gap * R; row < w.count; ++row)
    dot_float12_block<V, 1, T>(w, row, 1, x, x_stride, out, out_stride);
}

template <class V>
void dot_float12(Rows w, const float* x, Index x_stride, Index tokens, float* out,
                 Index out_stride) {
  using Kernel = void (*)(Rows, const float*, Index, float*, Index);
  constexpr Kernel by_tokens[] = {dot_float12_tokens<V, 1>, dot_float12_tokens<V, 2>,
                                  dot_float12_tokens<V, 3>, dot_float12_tokens<V, 4>};
  for (Index t = 0; t < tokens; t += 4)
    by_tokens[tokens - t < 4 ? tokens - t - 1 : 3](w, x + t * x_stride, x_stride,
                                                   out + t * out_stride, out_stride);
}

template <class V> FormatKernels float12_kernels() {
  return {"FP12", Float12::block, Float12::block_bytes, widen_float12<V>, dot_float12<V>};
}

} // namespace
} // namespace offload
