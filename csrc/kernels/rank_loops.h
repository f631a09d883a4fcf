// The loops of rank_kernels.h. What loops.h says about linkage holds here too.
#pragma once

#include "loads.h"
#include "rank_kernels.h"

namespace offload {
namespace {

constexpr int kRankBlock = 4;     // rows or vectors along one side of a block of sums
constexpr Index kRankAhead = 256; // floats by which a row is prefetched

// A block that reaches past the end of a list repeats the last row, and drops those sums.
inline Index within(const FloatRows& list, Index row) {
  return row < list.count ? row : list.count - 1;
}

template <class V> void rank_dots(FloatRows left, FloatRows right, Index length, float* out) {
  constexpr int L = V::accumulators / kRankBlock, R = kRankBlock;
  for (Index j = 0; j < right.count; j += R) {
    for (Index i = 0; i < left.count; i += L) {
      const float *lefts[L], *rights[R];
      UNROLL for (int l = 0; l < L; ++l) lefts[l] = left.rows[within(left, i + l)];
      UNROLL for (int r = 0; r < R; ++r) rights[r] = right.rows[within(right, j + r)];
      const float* next = right.rows[within(right, j + R + i / L % R)];
      typename V::Vector sums[L][R];
      UNROLL for (int l = 0; l < L; ++l) UNROLL for (int r = 0; r < R; ++r) {
        sums[l][r] = V::splat(0);
      }
      const auto add = [&](auto load_from) {
        typename V::Vector loaded[L];
        UNROLL for (int l = 0; l < L; ++l) loaded[l] = load_from(lefts[l]);
        UNROLL for (int r = 0; r < R; ++r) {
          const typename V::Vector other = load_from(rights[r]);
          UNROLL for (int l = 0; l < L; ++l) sums[l][r] = V::fma(loaded[l], other, sums[l][r]);
        }
      };
      Index n = 0;
      for (; n + V::lanes <= length; n += V::lanes) {
        __builtin_prefetch(next + n, 0, 2);
        add([&](const float* row) { return V::load(row + n); });
      }
      if (n < length)
        add([&](const float* row) {
          return load_some<V, Format::f32>(reinterpret_cast<const char*>(row + n), length - n);
        });
      UNROLL for (int l = 0; l < L; ++l) UNROLL for (int r = 0; r < R; ++r) {
        out[within(left, i + l) * right.count + within(right, j + r)] = V::sum(sums[l][r]);
      }
    }
  }
}

// Combines so many vectors of columns, from the `first`.
template <class V, int Vectors>
inline void combine_columns(FloatRows targets, Coefficients by, FloatRows sources, Index first,
                            bool adds) {
  constexpr int T = V::accumulators / kRankBlock;
  for (Index i = 0; i < targets.count; i += T) {
    const float* factors[T];
    typename V::Vector sums[T][Vectors];
    UNROLL for (int t = 0; t < T; ++t) {
      factors[t] = by.data + within(targets, i + t) * by.target_stride;
      UNROLL for (int v = 0; v < Vectors; ++v) sums[t][v] = V::splat(0);
    }
    for (Index k = 0; k < sources.count; ++k) {
      const float* source = sources.rows[k] + first;
      __builtin_prefetch(source + kRankAhead + i / T % Vectors * V::lanes, 0, 2);
      typename V::Vector loaded[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) loaded[v] = V::load(source + v * V::lanes);
      UNROLL for (int t = 0; t < T; ++t) {
        const typename V::Vector factor = V::splat(factors[t][k * by.source_stride]);
        UNROLL for (int v = 0; v < Vectors; ++v) sums[t][v] = V::fma(factor, loaded[v], sums[t][v]);
      }
    }
    UNROLL for (int t = 0; t < T; ++t) {
      if (i + t >= targets.count) break;
      UNROLL for (int v = 0; v < Vectors; ++v) {
        float* target = targets.rows[i + t] + first + v * V::lanes;
        __builtin_prefetch(target + kRankAhead, 0, 2);
        V::store(target, adds ? V::load(target) + sums[t][v] : sums[t][v]);
      }
    }
  }
}

template <class V>
void rank_combine(FloatRows targets, Coefficients by, FloatRows sources, Index first, Index end,
                  bool adds) {
  for (; first + kRankBlock * V::lanes <= end; first += kRankBlock * V::lanes)
    combine_columns<V, kRankBlock>(targets, by, sources, first, adds);
  for (; first + V::lanes <= end; first += V::lanes)
    combine_columns<V, 1>(targets, by, sources, first, adds);
  for (; first < end; ++first) {
    for (Index i = 0; i < targets.count; ++i) {
      float sum = 0;
      for (Index k = 0; k < sources.count; ++k)
        sum += by.data[i * by.target_stride + k * by.source_stride] * sources.rows[k][first];
      targets.rows[i][first] = adds ? targets.rows[i][first] + sum : sum;
    }
  }
}

template <class V> RankKernels rank_kernels() { return {rank_dots<V>, rank_combine<V>}; }

} // namespace
} // namespace offload
