// The inner loops of recurrent layers. As in loops.h, all of it has internal linkage.
#pragma once

#include "elementwise.h"
#include "recurrent_kernels.h"

namespace offload {
namespace {

template <class V> float dot_product(const float* a, const float* b, Index count) {
  typename V::Vector sum = V::splat(0);
  Index i = 0;
  for (; i + V::lanes <= count; i += V::lanes) sum = V::fma(V::load(a + i), V::load(b + i), sum);
  float total = V::sum(sum);
  for (; i < count; ++i) total += a[i] * b[i];
  return total;
}

template <class V> float sum_of_squares(const float* x, Index count) {
  return dot_product<V>(x, x, count);
}

// How much of what token s writes is still there for the query and the key of a later token t.
template <int T> struct Overlaps {
  float of_query[T][T], of_key[T][T]; // [t][s]
};

// Lets T tokens share one reading and one writing of the state. Each query and key takes on the
// decay since the state was read, `spare` gets each key with the decay until it is written, and
// the first row of `decays` gets that of all the tokens. Decays are only ever multiplied, so none
// can overflow, however strong it is.
template <class V, int T, bool IsDelta> Overlaps<T> fold_decays(const HeadTokens& head) {
  using Vector = typename V::Vector;
  const Index depth = head.depth;
  float query_scale[T], key_scale[T];
  UNROLL for (int t = 0; t < T; ++t) {
    const auto inverse_length = [&](const float* x) {
      if (!head.normalizes) return 1.f;
      return 1.f / __builtin_sqrtf(sum_of_squares<V>(x + t * depth, depth) + kLengthEpsilon);
    };
    query_scale[t] = head.scale * inverse_length(head.queries);
    key_scale[t] = inverse_length(head.keys);
  }
  Vector of_query[T][T] = {}, of_key[T][T] = {};
  for (Index i = 0; i < depth; i += V::lanes) {
    Vector since_start = V::splat(1), decayed[T];
    UNROLL for (int t = 0; t < T; ++t) {
      const Index at = t * depth + i;
      const Vector decay = V::load(head.decays + at);
      const Vector query = V::load(head.queries + at) * V::splat(query_scale[t]);
      const Vector key = decayed[t] = V::load(head.keys + at) * V::splat(key_scale[t]);
      UNROLL for (int s = 0; s < t; ++s) {
        decayed[s] *= decay;
        if constexpr (IsDelta) of_key[t][s] = V::fma(key, decayed[s], of_key[t][s]);
      }
      UNROLL for (int s = 0; s <= t; ++s) {
        of_query[t][s] = V::fma(query, decayed[s], of_query[t][s]);
      }
      since_start *= decay;
      V::store(head.queries + at, query * since_start);
      if constexpr (IsDelta) V::store(head.keys + at, key * since_start);
    }
    UNROLL for (int t = 0; t < T; ++t) V::store(head.spare + t * depth + i, decayed[t]);
    V::store(head.decays + i, since_start);
  }
  Overlaps<T> overlaps = {};
  UNROLL for (int t = 0; t < T; ++t) UNROLL for (int s = 0; s <= t; ++s) {
    overlaps.of_query[t][s] = V::sum(of_query[t][s]);
    if (IsDelta && s < t) overlaps.of_key[t][s] = V::sum(of_key[t][s]);
  }
  return overlaps;
}

// Columns of the state do not meet. This takes W vectors of them through the T tokens.
template <class V, int T, int W, bool IsDelta>
inline void advance_columns(const HeadTokens head, const Overlaps<T>& overlaps, Index column) {
  using Vector = typename V::Vector;
  Vector out[T][W] = {}, written[T][W] = {};
  float* row = head.state + column;
  for (Index i = 0; i < head.rows; ++i, row += head.stride) {
    Vector state[W];
    UNROLL for (int w = 0; w < W; ++w) state[w] = V::load(row + w * V::lanes);
    UNROLL for (int t = 0; t < T; ++t) {
      const Vector query = V::splat(head.queries[t * head.depth + i]);
      UNROLL for (int w = 0; w < W; ++w) out[t][w] = V::fma(query, state[w], out[t][w]);
      if constexpr (IsDelta) {
        const Vector key = V::splat(head.keys[t * head.depth + i]);
        UNROLL for (int w = 0; w < W; ++w) written[t][w] = V::fma(key, state[w], written[t][w]);
      }
    }
  }
  UNROLL for (int t = 0; t < T; ++t) UNROLL for (int w = 0; w < W; ++w) {
    float* value = head.values + t * head.columns + column + w * V::lanes;
    Vector recalled = written[t][w];
    if constexpr (IsDelta) UNROLL for (int s = 0; s < t; ++s) {
        recalled = V::fma(V::splat(overlaps.of_key[t][s]), written[s][w], recalled);
      }
    written[t][w] = (V::load(value) - recalled) * V::splat(head.strengths[t]);
    UNROLL for (int s = 0; s <= t; ++s) {
      out[t][w] = V::fma(V::splat(overlaps.of_query[t][s]), written[s][w], out[t][w]);
    }
    V::store(value, out[t][w]);
  }
  row = head.state + column;
  for (Index i = 0; i < head.rows; ++i, row += head.stride) {
    Vector state[W];
    UNROLL for (int w = 0; w < W; ++w) {
      state[w] = V::load(row + w * V::lanes) * V::splat(head.decays[i]);
      // These rows are in the cache by now, so RAM is free to bring those of the next head.
      if (T == 1 && w * V::lanes % kMaxLanes == 0)
        __builtin_prefetch(row + head.rows * head.stride + w * V::lanes, 0, 2);
    }
    UNROLL for (int t = 0; t < T; ++t) {
      const Vector key = V::splat(head.spare[t * head.depth + i]);
      UNROLL for (int w = 0; w < W; ++w) state[w] = V::fma(key, written[t][w], state[w]);
    }
    UNROLL for (int w = 0; w < W; ++w) V::store(row + w * V::lanes, state[w]);
  }
}

template <class V, int T, int W, bool IsDelta>
inline void advance_from(const HeadTokens& head, const Overlaps<T>& overlaps, Index column) {
  for (; column + W * V::lanes <= head.columns; column += W * V::lanes)
    advance_columns<V, T, W, IsDelta>(head, overlaps, column);
  if constexpr (W > 1) advance_from<V, T, W / 2, IsDelta>(head, overlaps, column);
}

template <class V, int T, bool IsDelta> void advance_head(const HeadTokens& head) {
  constexpr int fitting = V::accumulators / (IsDelta ? 2 * T : T);
  constexpr int W = V::accumulators < 16 ? (T == 1 ? 4 : 2) : fitting < 8 ? fitting : 8;
  advance_from<V, T, W, IsDelta>(head, fold_decays<V, T, IsDelta>(head), 0);
}

template <class V>
void state_space_step(float* state, Index rows, Index length, float decay, const float* x,
                      const float* b, const float* c, float* out) {
  for (Index r = 0; r < rows; ++r, state += length) {
    const typename V::Vector input = V::splat(x[r]);
    typename V::Vector sum = V::splat(0);
    for (Index i = 0; i < length; i += V::lanes) {
      __builtin_prefetch(state + i + 1024, 0, 2);
      const auto next = V::fma(V::load(state + i), V::splat(decay), input * V::load(b + i));
      V::store(state + i, next);
      sum = V::fma(next, V::load(c + i), sum);
    }
    out[r] = V::sum(sum);
  }
}

// The compiler vectorises across the channels only where it knows the number of taps.
template <class Loop> inline void with_taps(Index taps, Loop loop) {
  if (taps == 4) loop(4);
  else if (taps == 3) loop(3);
  else loop(taps);
}

inline void convolve(const float* const* rows, const float* weights, Index taps, const float* bias,
                     float* __restrict out, Index width) {
  with_taps(taps, [=](Index count) __attribute__((always_inline)) {
    const float* own[kMostTaps];
    for (Index tap = 0; tap < count; ++tap) own[tap] = rows[tap];
    _Pragma("GCC ivdep") for (Index i = 0; i < width; ++i) {
      float sum = bias[i];
      for (Index tap = 0; tap < count; ++tap) sum += own[tap][i] * weights[tap * width + i];
      out[i] = sum;
    }
  });
}

inline void convolve_step(float* __restrict history, const float* __restrict weights, Index taps,
                          const float* x, const float* bias, float* __restrict out, Index width) {
  with_taps(taps, [&](Index count) __attribute__((always_inline)) {
    for (Index i = 0; i < width; ++i) {
      float sum = bias[i];
      UNROLL for (Index tap = 0; tap < count; ++tap) {
        const Index at = i * count + tap;
        history[at] = tap + 1 < count ? history[at + 1] : x[i];
        sum += history[at] * weights[at];
      }
      out[i] = sum;
    }
  });
}

template <class V>
void gated_norm(NormGating gating, const float* x, const float* gate, const float* weight,
                float* __restrict out, Index count) {
  map(gating.is_sigmoid ? Function::sigmoid : Function::silu, gate, gate, gate, out, count);
  for (Index i = 0; i < count; ++i) out[i] *= x[i];
  const float mean = sum_of_squares<V>(gating.gates_first ? out : x, count) / count;
  const float scale = 1.f / __builtin_sqrtf(mean + gating.epsilon);
  for (Index i = 0; i < count; ++i) out[i] *= scale * weight[i];
}

template <class V> RecurrentKernels recurrent_kernels() {
  constexpr int T = V::accumulators / 4; // a sum for each query and key, and two vectors of columns
  return {T,
          {advance_head<V, 1, true>, advance_head<V, T, true>},
          {advance_head<V, 1, false>, advance_head<V, T, false>},
          state_space_step<V>,
          convolve,
          convolve_step,
          gated_norm<V>};
}

} // namespace
} // namespace offload
