// The loops of gather_kernels.h. What loops.h says about linkage holds here too.
#pragma once

#include "gather_kernels.h"
#include "loads.h"

namespace offload {
namespace {

constexpr int kBundleRows = 16; // They stay in L1 while every token uses them.
constexpr int kSquareRows = 4;

// The addresses of some rows, and of those that are prefetched meanwhile.
struct Bundle {
  const char *rows[kBundleRows], *ahead[kBundleRows];
  int count;

  // The last row is repeated where there are too few.
  Bundle(const Gathered& w, Index first)
      : count(w.count - first < kBundleRows ? int(w.count - first) : kBundleRows) {
    for (int r = 0; r < kBundleRows; ++r) rows[r] = address(w, first + (r < count ? r : count - 1));
  }

  // Each pass over the rows asks for its share of the next ones, so that memory is never idle.
  void aim(const Gathered& w, Index first, Index pass, Index passes) {
    const Index low = pass * kBundleRows / passes, high = (pass + 1) * kBundleRows / passes;
    for (int r = 0; r < kBundleRows; ++r) ahead[r] = rows[r];
    for (Index r = low; r < high && first + count + r < w.known; ++r)
      ahead[(r - low) * kBundleRows / (high - low)] = address(w, first + count + r);
  }

  static const char* address(const Gathered& w, Index row) {
    return w.data + (w.indices ? w.indices[row] : row) * w.stride;
  }
};

// Returns the vector whose lane i is the sum of parts[i].
template <class V> inline typename V::Vector sum_each(typename V::Vector* parts) {
  UNROLL for (int half = V::lanes / 2; half > 0; half /= 2) UNROLL for (int i = 0; i < half; ++i) {
    typename V::Vector low, high;
    V::zip(parts[i], parts[i + half], low, high);
    parts[i] = low + high;
  }
  return parts[0];
}

template <class V, Format F, int T>
inline void dot_square(const Bundle& bundle, int first, Index length, const float* x,
                       Index x_stride, float* out, Index out_stride) {
  constexpr int R = kSquareRows;
  typename V::Vector sums[T * R], weights[R];
  UNROLL for (int n = 0; n < T * R; ++n) sums[n] = V::splat(0);
  const auto add = [&](Index i) {
    UNROLL for (int t = 0; t < T; ++t) {
      const typename V::Vector token = V::load(x + t * x_stride + i);
      UNROLL for (int r = 0; r < R; ++r) sums[t * R + r] =
          V::fma(weights[r], token, sums[t * R + r]);
    }
  };
  Index i = 0;
  for (; i + V::lanes <= length; i += V::lanes) {
    UNROLL for (int r = 0; r < R; ++r) {
      __builtin_prefetch(bundle.ahead[first + r] + i * kSize<F>, 0, 2);
      weights[r] = load<V, F>(bundle.rows[first + r] + i * kSize<F>);
    }
    add(i);
  }
  if (i < length) {
    UNROLL for (int r = 0; r < R; ++r) weights[r] =
        load_some<V, F>(bundle.rows[first + r] + i * kSize<F>, length - i);
    add(i);
  }
  float found[T * R];
  UNROLL for (int n = 0; n < T * R; n += V::lanes) V::store(found + n, sum_each<V>(sums + n));
  const auto deliver = [&](int rows) {
    UNROLL for (int t = 0; t < T; ++t) for (int r = 0; r < rows; ++r) {
      out[t * out_stride + r] += found[t * R + r];
    }
  };
  first + R <= bundle.count ? deliver(R) : deliver(bundle.count - first);
}

template <class V, Format F>
void gathered_dot(const Gathered& w, const float* x, Index x_stride, Index tokens, float* out,
                  Index out_stride) {
  constexpr int T = V::accumulators >= 16 ? 4 : 2;
  for (Index first = 0; first < w.count; first += kBundleRows) {
    Bundle bundle(w, first);
    for (Index t = 0; t < tokens; t += T) {
      bundle.aim(w, first, t / T, tokens / T);
      for (int r = 0; r < bundle.count; r += kSquareRows)
        dot_square<V, F, T>(bundle, r, w.length, x + t * x_stride, x_stride,
                            out + t * out_stride + first + r, out_stride);
    }
  }
}

// Adds to `Vectors` vectors of each token's sums, from element `i` on.
template <class V, Format F, int Vectors, class Load>
inline void axpy_strip(const Bundle& bundle, Index i, const float* x, Index x_stride, float* out,
                       Index out_stride, Load read) {
  constexpr int T = kGatherTokens;
  constexpr Index step = V::lanes * kSize<F>;
  typename V::Vector sums[T][Vectors];
  // From zero: added to `out` one by one, small terms would be rounded away beside a large one.
  UNROLL for (int t = 0; t < T; ++t) UNROLL for (int v = 0; v < Vectors; ++v) {
    sums[t][v] = V::splat(0);
  }
  ROLLED for (int r = 0; r < bundle.count; ++r) {
    typename V::Vector weights[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) {
      if (v * step % kCacheLine == 0)
        __builtin_prefetch(bundle.ahead[r] + i * kSize<F> + v * step, 0, 2);
      weights[v] = read(bundle.rows[r] + i * kSize<F> + v * step);
    }
    UNROLL for (int t = 0; t < T; ++t) {
      const typename V::Vector share = V::splat(x[t * x_stride + r]);
      UNROLL for (int v = 0; v < Vectors; ++v) sums[t][v] = V::fma(weights[v], share, sums[t][v]);
    }
  }
  UNROLL for (int t = 0; t < T; ++t) UNROLL for (int v = 0; v < Vectors; ++v) {
    float* target = out + t * out_stride + i + v * V::lanes;
    V::store(target, V::load(target) + sums[t][v]);
  }
}

template <class V, Format F>
void gathered_axpy(const Gathered& w, const float* x, Index x_stride, Index tokens, float* out,
                   Index out_stride) {
  constexpr int vectors = V::accumulators >= 16 ? 4 : 2;
  const auto whole = [](const char* source) { return load<V, F>(source); };
  const auto last = [&](const char* source) {
    return load_some<V, F>(source, w.length % V::lanes);
  };
  for (Index first = 0; first < w.count; first += kBundleRows) {
    Bundle bundle(w, first);
    for (Index t = 0; t < tokens; t += kGatherTokens) {
      bundle.aim(w, first, t / kGatherTokens, tokens / kGatherTokens);
      const float* shares = x + t * x_stride + first;
      float* sums = out + t * out_stride;
      Index i = 0;
      for (; i + vectors * V::lanes <= w.length; i += vectors * V::lanes)
        axpy_strip<V, F, vectors>(bundle, i, shares, x_stride, sums, out_stride, whole);
      for (; i + V::lanes <= w.length; i += V::lanes)
        axpy_strip<V, F, 1>(bundle, i, shares, x_stride, sums, out_stride, whole);
      if (i < w.length) axpy_strip<V, F, 1>(bundle, i, shares, x_stride, sums, out_stride, last);
    }
  }
}

template <class V> GatherKernels gather_kernels() {
  return {{gathered_dot<V, Format::f32>, gathered_dot<V, Format::bf16>},
          {gathered_axpy<V, Format::f32>, gathered_axpy<V, Format::bf16>}};
}

} // namespace
} // namespace offload
