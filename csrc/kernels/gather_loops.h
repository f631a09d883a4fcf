// The loops of gather_kernels.h. What loops.h says about linkage holds here too.
#pragma once

#include "gather_kernels.h"
#include "loads.h"

namespace offload {
namespace {

inline const char* address_of(const Gathered& w, Index row) {
  return w.data + (w.indices ? w.indices[row] : row) * w.stride;
}

// Some rows, which stay in L1 while every token uses them.
struct Bundle {
  const char* rows[kBundleRows]; // the last is repeated where there are too few
  Index length;
  int count;

  Bundle(const Gathered& w, Index first)
      : length(w.length), count(w.count - first < kBundleRows ? w.count - first : kBundleRows) {
    for (int r = 0; r < kBundleRows; ++r)
      rows[r] = address_of(w, first + (r < count ? r : count - 1));
  }
};

// Asks for the next bundle a little at a time, and for each row from its start to its end.
class Prefetcher {
public:
  Prefetcher(const Gathered& w, Index first, Index row_bytes)
      : w_(&w), row_(first),
        last_((first + kBundleRows < w.known ? first + kBundleRows : w.known) - 1),
        row_bytes_(row_bytes) {
    // The rows lie in several pages, whose addresses are thus all translated at once.
    for (Index row = first; row <= last_; ++row) __builtin_prefetch(address_of(w, row), 0, 2);
    turn();
  }

  template <Index Bytes> void advance() {
    UNROLL for (Index byte = 0; byte < Bytes; byte += kCacheLine)
        __builtin_prefetch(next_ + byte, 0, 2);
    if ((next_ += Bytes) >= end_) turn();
  }

private:
  void turn() {
    next_ = address_of(*w_, row_ < last_ ? row_++ : last_);
    end_ = next_ + row_bytes_;
  }

  const Gathered* w_;
  Index row_, last_, row_bytes_;
  const char *next_, *end_;
};

// Returns the vector whose lane i is the sum of parts[i], of which there are `lanes`.
template <class V, int Count = V::lanes>
inline typename V::Vector sum_each(const typename V::Vector* parts) {
  if constexpr (Count == 1) return parts[0];
  else {
    typename V::Vector halved[Count / 2], low, high;
    UNROLL for (int i = 0; i < Count / 2; ++i) {
      V::zip(parts[i], parts[i + Count / 2], low, high);
      halved[i] = low + high;
    }
    return sum_each<V, Count / 2>(halved);
  }
}

// Beside each of kGatherTokens, so many rows or vectors of a row are summed at once.
template <class V> constexpr int kAbreast = V::accumulators >= 16 ? 4 : 2;

// In both loops, `Passes` of them prefetch one bundle between them. A ragged row ends within a
// vector; copying that end out is a call, which would cost the others their registers.
template <class V, Format F, int Passes, bool IsRagged>
void dot_bundle(const Bundle& bundle, Prefetcher& shared, const float* x, Index x_stride,
                float* out, Index out_stride) {
  constexpr int T = kGatherTokens, R = kAbreast<V>;
  Prefetcher ahead = shared;
  for (int first = 0; first < bundle.count; first += R) {
    typename V::Vector sums[T * R];
    UNROLL for (int n = 0; n < T * R; ++n) sums[n] = V::splat(0);
    const auto add = [&](Index i, auto read) {
      typename V::Vector weights[R];
      UNROLL for (int r = 0; r < R; ++r) weights[r] = read(bundle.rows[first + r] + i * kSize<F>);
      UNROLL for (int t = 0; t < T; ++t) {
        const typename V::Vector token = V::load(x + t * x_stride + i);
        UNROLL for (int r = 0; r < R; ++r) sums[t * R + r] =
            V::fma(weights[r], token, sums[t * R + r]);
      }
    };
    Index i = 0;
    for (; i + V::lanes <= bundle.length; i += V::lanes) {
      ahead.advance<R * V::lanes * kSize<F> / Passes>();
      add(i, [](const char* source) { return load<V, F>(source); });
    }
    if constexpr (IsRagged)
      add(i, [&](const char* source) { return load_some<V, F>(source, bundle.length - i); });
    float found[T * R];
    UNROLL for (int n = 0; n < T * R; n += V::lanes) V::store(found + n, sum_each<V>(sums + n));
    if (first + R <= bundle.count) {
      UNROLL for (int t = 0; t < T; ++t) {
        typedef float Some __attribute__((vector_size(4 * kAbreast<V>)));
        Some before, added;
        std::memcpy(&before, out + t * out_stride + first, sizeof before);
        std::memcpy(&added, found + t * R, sizeof added);
        added += before;
        std::memcpy(out + t * out_stride + first, &added, sizeof added);
      }
    } else {
      for (int t = 0; t < T; ++t)
        for (int r = first; r < bundle.count; ++r)
          out[t * out_stride + r] += found[t * R + r - first];
    }
  }
  shared = ahead;
}

// Adds to `Vectors` vectors of each token's sums, from element `i` on.
template <class V, Format F, int Passes, int Vectors, class Load>
inline void axpy_strip(const Bundle& bundle, Prefetcher& ahead, Index i, const float* x,
                       Index x_stride, float* out, Index out_stride, Load read) {
  constexpr int T = kGatherTokens;
  constexpr Index step = V::lanes * kSize<F>;
  typename V::Vector sums[T][Vectors];
  // From zero: added to `out` one by one, small terms would be rounded away beside a large one.
  UNROLL for (int t = 0; t < T; ++t) UNROLL for (int v = 0; v < Vectors; ++v) {
    sums[t][v] = V::splat(0);
  }
  ROLLED for (int r = 0; r < bundle.count; ++r) {
    ahead.advance<Vectors * step / Passes>();
    typename V::Vector weights[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) weights[v] =
        read(bundle.rows[r] + i * kSize<F> + v * step);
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

template <class V, Format F, int Passes, bool IsRagged>
void axpy_bundle(const Bundle& bundle, Prefetcher& shared, const float* x, Index x_stride,
                 float* out, Index out_stride) {
  Prefetcher ahead = shared;
  const Index length = bundle.length;
  const auto whole = [](const char* source) { return load<V, F>(source); };
  Index i = 0;
  for (; i + kAbreast<V> * V::lanes <= length; i += kAbreast<V> * V::lanes)
    axpy_strip<V, F, Passes, kAbreast<V>>(bundle, ahead, i, x, x_stride, out, out_stride, whole);
  for (; i + V::lanes <= length; i += V::lanes)
    axpy_strip<V, F, Passes, 1>(bundle, ahead, i, x, x_stride, out, out_stride, whole);
  if constexpr (IsRagged)
    axpy_strip<V, F, Passes, 1>(
        bundle, ahead, i, x, x_stride, out, out_stride,
        [&](const char* source) { return load_some<V, F>(source, length - i); });
  shared = ahead;
}

template <class V, Format F, bool IsDot>
void gathered(const Gathered& w, const float* x, Index x_stride, Index tokens, float* out,
              Index out_stride) {
  using Loop = void (*)(const Bundle&, Prefetcher&, const float*, Index, float*, Index);
  constexpr Loop loops[2][3] = {
      {axpy_bundle<V, F, 1, true>, axpy_bundle<V, F, 1, false>, axpy_bundle<V, F, 2, false>},
      {dot_bundle<V, F, 1, true>, dot_bundle<V, F, 1, false>, dot_bundle<V, F, 2, false>}};
  const Loop loop = loops[IsDot][w.length % V::lanes ? 0 : tokens == kGatherTokens ? 1 : 2];
  for (Index first = 0; first < w.count; first += kBundleRows) {
    const Bundle bundle(w, first);
    Prefetcher ahead(w, first + bundle.count, w.length * kSize<F>);
    for (Index t = 0; t < tokens; t += kGatherTokens)
      loop(bundle, ahead, x + t * x_stride + (IsDot ? 0 : first), x_stride,
           out + t * out_stride + (IsDot ? first : 0), out_stride);
  }
}

template <class V> GatherKernels gather_kernels() {
  return {{gathered<V, Format::f32, true>, gathered<V, Format::bf16, true>},
          {gathered<V, Format::f32, false>, gathered<V, Format::bf16, false>}};
}

} // namespace
} // namespace offload
