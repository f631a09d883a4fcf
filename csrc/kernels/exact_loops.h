// Inner loops that widen quantized weights to floats, so that activations stay as they are.
#pragma once

#include "chunks.h"
#include "quant_types.h"

namespace offload {
namespace {

// A chunk of a type whose levels are no multiples of one step. It is decoded as it is used.
template <class F> struct LevelledChunk {
  const uint8_t* p;

  // Calls action(i, k, weights) for each eight weights: the k-th of the i-th 32.
  template <class Action> void for_each_eight(Action action) const {
    ROLLED for (int i = 0; i < 8; ++i) {
      Floats values[4];
      F::values(p, i, values);
      UNROLL for (int k = 0; k < 4; ++k) action(i, k, values[k]);
    }
  }
};

// The same for the other types, which share their loops once their codes are signed bytes.
template <class B, int Group, bool HasMinimum> struct IntegerChunk {
  Scales scales;
  Bytes codes[8];

  template <class F> __attribute__((noinline)) FLATTEN void decode(const uint8_t* p) {
    const auto prepared = F::prepare(p);
    scales = F::scales(p);
    EACH_PART for (int i = 0; i < 8; ++i) codes[i] = F::codes(prepared, i) - uint8_t(F::zero);
  }
  template <class Action> void for_each_eight(Action action) const {
    const auto at = [](const void* start, int i) { return static_cast<const char*>(start) + i; };
    ROLLED for (int i = 0; i < 8; ++i) UNROLL for (int k = 0; k < 4; ++k) {
      const int place = (i * (32 / Group) + 8 * k / Group) * sizeof(float);
      Floats values = B::floats(read<uint64_t>(at(codes, 32 * i + 8 * k))) *
                      B::splat(read<float>(at(scales.scale, place)));
      if (HasMinimum) values -= B::splat(read<float>(at(scales.minimum, place)));
      action(i, k, values);
    }
  }
};

template <class B, class F> inline auto chunk_at(const uint8_t* p) {
  if constexpr (F::is_integer) {
    IntegerChunk<B, F::group, F::has_minimum> chunk;
    chunk.template decode<F>(p);
    return chunk;
  } else {
    return LevelledChunk<F>{p};
  }
}

template <class Chunk>
__attribute__((noinline)) FLATTEN void widen_chunk(const Chunk& chunk, float* out) {
  chunk.for_each_eight([&](int i, int k, Floats values) { write(out + 32 * i + 8 * k, values); });
}

template <class Chunk>
__attribute__((noinline)) FLATTEN void add_chunk(const Chunk& chunk, const float* x, Floats& sum) {
  Floats parts[4] = {sum};
  chunk.for_each_eight([&](int i, int k, Floats weights) {
    parts[k] += weights * read<Floats>(x + 32 * i + 8 * k);
  });
  sum = (parts[0] + parts[1]) + (parts[2] + parts[3]);
}

template <class B, class F>
FLATTEN void widen_packed(const char* source, float* target, Index count) {
  for_each_chunk<F>(source, count, [&](const uint8_t* p, Index index) {
    const Index rest = count - index * kChunk;
    float last[kChunk];
    widen_chunk(chunk_at<B, F>(p), rest < kChunk ? last : target + index * kChunk);
    if (rest < kChunk) std::memcpy(target + index * kChunk, last, rest * sizeof(float));
  });
}

template <class B, class F>
FLATTEN void dot_exact(Rows w, const float* x, Index x_stride, Index tokens, float* out,
                       Index out_stride) {
  for (Index r = 0; r < w.count; ++r) {
    Floats sums[kDotTokens];
    ROLLED for (Index t = 0; t < tokens; ++t) sums[t] = Floats{};
    for_each_chunk<F>(w.data + r * w.stride, w.length, [&](const uint8_t* p, Index index) {
      prefetch_after<F>(p, w.way);
      const auto chunk = chunk_at<B, F>(p);
      ROLLED for (Index t = 0; t < tokens; ++t)
          add_chunk(chunk, x + t * x_stride + index * kChunk, sums[t]);
    });
    ROLLED for (Index t = 0; t < tokens; ++t) out[t * out_stride + r] = B::sum(sums[t]);
  }
}

} // namespace
} // namespace offload
