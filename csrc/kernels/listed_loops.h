// The inner loops over a list of scattered rows, for one token. What loops.h says about linkage
// holds here too.
#pragma once

#include "listed_prefetch.h"
#include "loads.h"

namespace offload {
namespace {

constexpr Index kQ8Block = 32, kQ8BlockBytes = 34;

template <class V, Format F> FLATTEN void listed_dot(const Listed& w, const float* x, float* out) {
  constexpr Index per_line = kCacheLine / kSize<F>;
  for (Index first = 0; first < w.count; first += kListedTogether) {
    const char* const* rows = w.rows + first;
    typename V::Vector sums[kListedTogether];
    UNROLL for (int r = 0; r < kListedTogether; ++r) sums[r] = V::splat(0);
    ListedPrefetcher ahead(rows, w.length * kSize<F>, w.way);
    Index i = 0;
    for (; i + per_line <= w.length; i += per_line) {
      ahead.advance<kCacheLine>(i * kSize<F>);
      UNROLL for (int r = 0; r < kListedTogether; ++r) {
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
template <class V, Format F> FLATTEN void listed_axpy(const Listed& w, const float* x, float* out) {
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
    ListedPrefetcher ahead(rows, w.length * kSize<F>, w.way);
    Index i = 0;
    for (; i + per_line <= w.length; i += per_line) {
      ahead.advance<kCacheLine>(i * kSize<F>);
      UNROLL for (Index j = 0; j < per_line; j += V::lanes) add(i + j, load<V, F>);
    }
    for (; i < w.length; i += V::lanes) {
      const Index count = w.length - i < V::lanes ? w.length - i : V::lanes;
      add(i, [&](const char* source) { return load_some<V, F>(source, count); });
    }
  }
}

template <class V> FLATTEN void listed_q8_axpy(const Listed& w, const float* x, float* out) {
  constexpr int vectors = kQ8Block / V::lanes;
  for (Index first = 0; first < w.count; first += kListedTogether) {
    const char* const* rows = w.rows + first;
    typename V::Vector factors[kListedTogether];
    UNROLL for (int r = 0; r < kListedTogether; ++r) factors[r] = V::splat(x[first + r]);
    ListedPrefetcher ahead(rows, w.length / kQ8Block * kQ8BlockBytes, w.way);
    for (Index i = 0, place = 0; i < w.length; i += kQ8Block, place += kQ8BlockBytes) {
      ahead.advance<kQ8BlockBytes>(place);
      typename V::Vector sums[vectors];
      UNROLL for (int v = 0; v < vectors; ++v) sums[v] = V::load(out + i + v * V::lanes);
      UNROLL for (int r = 0; r < kListedTogether; ++r) {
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

} // namespace
} // namespace offload
