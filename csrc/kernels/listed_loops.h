// The inner loops over a list of scattered rows, for one token. What loops.h says about linkage
// holds here too.
#pragma once

#include "loads.h"

namespace offload {
namespace {

constexpr Index kQ8Block = 32, kQ8BlockBytes = 34;

// While some rows are used at the byte `place`, asks for as much of the rows that follow them.
template <int Way, Index Bytes>
inline void prefetch_next(const char* const* rows, int r, Index place) {
  constexpr int locality = Way % 2 ? 3 : 2, further = Way / 2 + 1;
  UNROLL for (Index byte = 0; byte < Bytes; byte += kCacheLine)
      __builtin_prefetch(rows[r + further * kListedTogether] + place + byte, 0, locality);
}

template <class V, Format F, int Way>
void listed_dot_fetching(const Listed& w, const float* x, float* out) {
  constexpr Index per_line = kCacheLine / kSize<F>;
  for (Index first = 0; first < w.count; first += kListedTogether) {
    const char* const* rows = w.rows + first;
    typename V::Vector sums[kListedTogether];
    UNROLL for (int r = 0; r < kListedTogether; ++r) sums[r] = V::splat(0);
    Index i = 0;
    for (; i + per_line <= w.length; i += per_line) {
      UNROLL for (int r = 0; r < kListedTogether; ++r) {
        prefetch_next<Way, kCacheLine>(rows, r, i * kSize<F>);
        UNROLL for (Index j = i; j < i + per_line; j += V::lanes) {
          sums[r] = V::fma(load<V, F>(rows[r] + j * kSize<F>), V::load(x + j), sums[r]);
        }
      }
    }
    for (; i < w.length; i += V::lanes) {
      const Index count = w.length - i < V::lanes ? w.length - i : V::lanes;
      UNROLL for (int r = 0; r < kListedTogether; ++r) {
        sums[r] = V::fma(load_some<V, F>(rows[r] + i * kSize<F>, count), V::load(x + i), sums[r]);
      }
    }
    UNROLL for (int r = 0; r < kListedTogether; ++r) out[first + r] = V::sum(sums[r]);
  }
}

// In both kinds of axpy the rows are added one after another, so the sums do not depend on how a
// list is cut. A row that only pads the list has a factor of zero.
template <class V, Format F, int Way>
void listed_axpy_fetching(const Listed& w, const float* x, float* out) {
  constexpr Index per_line = kCacheLine / kSize<F>;
  for (Index first = 0; first < w.count; first += kListedTogether) {
    const char* const* rows = w.rows + first;
    typename V::Vector factors[kListedTogether];
    UNROLL for (int r = 0; r < kListedTogether; ++r) factors[r] = V::splat(x[first + r]);
    const auto add = [&](Index i, auto read) {
      typename V::Vector sum = V::load(out + i);
      UNROLL for (int r = 0; r < kListedTogether; ++r) {
        sum = V::fma(read(rows[r] + i * kSize<F>), factors[r], sum);
      }
      V::store(out + i, sum);
    };
    Index i = 0;
    for (; i + per_line <= w.length; i += per_line) {
      UNROLL for (int r = 0; r < kListedTogether; ++r) {
        prefetch_next<Way, kCacheLine>(rows, r, i * kSize<F>);
      }
      UNROLL for (Index j = 0; j < per_line; j += V::lanes) add(i + j, load<V, F>);
    }
    for (; i < w.length; i += V::lanes) {
      const Index count = w.length - i < V::lanes ? w.length - i : V::lanes;
      add(i, [&](const char* source) { return load_some<V, F>(source, count); });
    }
  }
}

template <class V, int Way> void listed_q8_axpy_fetching(const Listed& w, const float* x, float* out) {
  constexpr int vectors = kQ8Block / V::lanes;
  for (Index first = 0; first < w.count; first += kListedTogether) {
    const char* const* rows = w.rows + first;
    typename V::Vector factors[kListedTogether];
    UNROLL for (int r = 0; r < kListedTogether; ++r) factors[r] = V::splat(x[first + r]);
    for (Index i = 0, place = 0; i < w.length; i += kQ8Block, place += kQ8BlockBytes) {
      typename V::Vector sums[vectors];
      UNROLL for (int v = 0; v < vectors; ++v) sums[v] = V::load(out + i + v * V::lanes);
      UNROLL for (int r = 0; r < kListedTogether; ++r) {
        prefetch_next<Way, kQ8BlockBytes>(rows, r, place);
        const char* block = rows[r] + place;
        const typename V::Vector scale = V::splat_f16(block) * factors[r];
        UNROLL for (int v = 0; v < vectors; ++v) {
          sums[v] = V::fma(V::load_i8(block + 2 + v * V::lanes), scale, sums[v]);
        }
      }
      UNROLL for (int v = 0; v < vectors; ++v) V::store(out + i + v * V::lanes, sums[v]);
    }
  }
}

template <class V, Format F> void listed_dot(const Listed& w, const float* x, float* out) {
  constexpr ListedKernel ways[kFetchWays] = {
      listed_dot_fetching<V, F, 0>, listed_dot_fetching<V, F, 1>, listed_dot_fetching<V, F, 2>,
      listed_dot_fetching<V, F, 3>};
  ways[w.way](w, x, out);
}

template <class V, Format F> void listed_axpy(const Listed& w, const float* x, float* out) {
  constexpr ListedKernel ways[kFetchWays] = {
      listed_axpy_fetching<V, F, 0>, listed_axpy_fetching<V, F, 1>, listed_axpy_fetching<V, F, 2>,
      listed_axpy_fetching<V, F, 3>};
  ways[w.way](w, x, out);
}

template <class V> void listed_q8_axpy(const Listed& w, const float* x, float* out) {
  constexpr ListedKernel ways[kFetchWays] = {
      listed_q8_axpy_fetching<V, 0>, listed_q8_axpy_fetching<V, 1>, listed_q8_axpy_fetching<V, 2>,
      listed_q8_axpy_fetching<V, 3>};
  ways[w.way](w, x, out);
}

} // namespace
} // namespace offload
