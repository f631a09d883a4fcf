// Inner loops, written once over a vector type V that each instruction set supplies.
//
// Everything here has internal linkage and uses no standard template: the linker must never
// pick a copy that was compiled for a wider instruction set than the caller's.
#pragma once

#include <cstring>

#include "elementwise.h"
#include "gather_loops.h"
#include "listed_loops.h"
#include "loads.h"
#include "rank_loops.h"
#include "recurrent_backward_loops.h"
#include "recurrent_loops.h"
#include "table.h"
#include "transposed_loops.h"

namespace offload {
namespace {

constexpr Index kLead = 3072; // bytes by which a single stream's prefetch runs further ahead

template <class V, Format F> void widen(const char* source, float* target, Index count) {
  Index i = 0;
  for (; i + V::lanes <= count; i += V::lanes)
    V::store(target + i, load<V, F>(source + i * kSize<F>));
  if (i == count) return;
  float rest[V::lanes];
  V::store(rest, load_some<V, F>(source + i * kSize<F>, count - i));
  std::memcpy(target + i, rest, (count - i) * sizeof(float));
}

template <class V> void narrow_to_bf16(const float* source, char* target, Index count) {
  for (Index i = 0; i < count; ++i) {
    uint32_t bits;
    std::memcpy(&bits, source + i, 4);
    const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
    const uint16_t nearest_even = is_nan ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    std::memcpy(target + 2 * i, &nearest_even, 2);
  }
}

// How a block of rows is drawn from RAM.
enum class Fetch {
  in_order,   // neighbouring rows, prefetched as one stream with the non-temporal hint
  next_block, // neighbouring rows, each prefetched into L2
  apart,      // rows that lie far apart, as streams that the processor itself follows
};

// Every row is summed in the same order whatever R and T are, so neither the split into units
// nor the thread count changes a result.
template <class V, Format F, Fetch How, int R, int T>
inline void dot_block(const char* w, Index stride, Index length, const float* x, Index x_stride,
                      float* out, Index out_stride, Index gap = 1) {
  constexpr Index per_line = kCacheLine / kSize<F>;
  typename V::Vector sums[R][T];
  UNROLL for (int r = 0; r < R; ++r) UNROLL for (int t = 0; t < T; ++t) sums[r][t] = V::splat(0);
  const auto add = [&](int r, Index i, typename V::Vector weights) {
    UNROLL for (int t = 0; t < T; ++t) {
      sums[r][t] = V::fma(weights, V::load(x + t * x_stride + i), sums[r][t]);
    }
  };
  Index i = 0;
  for (; i + per_line <= length; i += per_line) {
    UNROLL for (int r = 0; r < R; ++r) {
      const char* line = w + r * stride + i * kSize<F>;
      if constexpr (How == Fetch::in_order)
        __builtin_prefetch(w + R * stride + kLead + (i * R + r * per_line) * kSize<F>, 0, 0);
      else if constexpr (How == Fetch::next_block) __builtin_prefetch(line + R * stride, 0, 2);
      UNROLL for (Index j = 0; j < per_line; j += V::lanes) {
        add(r, i + j, load<V, F>(line + j * kSize<F>));
      }
    }
  }
  for (; i < length; i += V::lanes) {
    const Index count = length - i < V::lanes ? length - i : V::lanes;
    UNROLL for (int r = 0; r < R; ++r) {
      add(r, i, load_some<V, F>(w + r * stride + i * kSize<F>, count));
    }
  }
  UNROLL for (int r = 0; r < R; ++r) UNROLL for (int t = 0; t < T; ++t) {
    out[t * out_stride + r * gap] = V::sum(sums[r][t]);
  }
}

constexpr int kBlockTokens = 4;

// More tokens than a block takes go in two halves, and the second finds the rows in the cache.
template <int T> constexpr int kFirstHalf = T > kBlockTokens ? (T + 1) / 2 : T;

template <class V, Format F, Fetch How, int R, int T>
inline void dot_halves(const char* w, Index stride, Index length, const float* x, Index x_stride,
                       float* out, Index out_stride, Index gap = 1) {
  constexpr int first = kFirstHalf<T>;
  dot_block<V, F, How, R, first>(w, stride, length, x, x_stride, out, out_stride, gap);
  if constexpr (T > first)
    dot_block<V, F, Fetch::apart, R, T - first>(w, stride, length, x + first * x_stride, x_stride,
                                                out + first * out_stride, out_stride, gap);
}

template <class V, Format F, Fetch How, int MostRows, int T>
void dot_tokens(Rows w, const float* x, Index x_stride, float* out, Index out_stride) {
  constexpr int fitting = V::accumulators / kFirstHalf<T>;
  constexpr int R = fitting >= MostRows ? MostRows : fitting >= 4 ? 4 : 2;
  const Index blocks = w.count / R, gap = How == Fetch::apart ? blocks : 1;
  for (Index block = 0; block < blocks; ++block) {
    const Index r = How == Fetch::apart ? block : block * R;
    dot_halves<V, F, How, R, T>(w.data + r * w.stride, gap * w.stride, w.length, x, x_stride,
                                out + r, out_stride, gap);
  }
  for (Index r = blocks * R; r < w.count; ++r)
    dot_halves<V, F, How, 1, T>(w.data + r * w.stride, w.stride, w.length, x, x_stride, out + r,
                                out_stride);
}

template <class V, Format F, Fetch How, int MostRows, int MostForOne = MostRows>
void dot_fetching(Rows w, const float* x, Index x_stride, Index tokens, float* out,
                  Index out_stride) {
  using Kernel = void (*)(Rows, const float*, Index, float*, Index);
  constexpr Kernel by_tokens[kDotTokens] = {
      dot_tokens<V, F, How, MostForOne, 1>, dot_tokens<V, F, How, MostRows, 2>,
      dot_tokens<V, F, How, MostRows, 3>,   dot_tokens<V, F, How, MostRows, 4>,
      dot_tokens<V, F, How, MostRows, 5>,   dot_tokens<V, F, How, MostRows, 6>,
      dot_tokens<V, F, How, MostRows, 7>,   dot_tokens<V, F, How, MostRows, 8>};
  for (Index t = 0; t < tokens; t += kDotTokens)
    by_tokens[(tokens - t < kDotTokens ? tokens - t : kDotTokens) - 1](
        w, x + t * x_stride, x_stride, out + t * out_stride, out_stride);
}

// These have won on a Zen 3, a Zen 4, a Zen 5 and an Ice Lake, in that order.
template <class V, Format F>
void dot(Rows w, const float* x, Index x_stride, Index tokens, float* out, Index out_stride) {
  // On narrower vectors, two rows' chains of additions would be slower than the memory.
  constexpr int few = V::lanes == kMaxLanes ? 2 : 4;
  constexpr RowKernel ways[kFetchWays] = {
      dot_fetching<V, F, Fetch::apart, 4>, dot_fetching<V, F, Fetch::apart, 8>,
      dot_fetching<V, F, Fetch::in_order, 4, few>, dot_fetching<V, F, Fetch::next_block, 8>};
  ways[w.way](w, x, x_stride, tokens, out, out_stride);
}

template <class V, Format F, int R>
inline void axpy_block(const char* w, Index stride, Index length, const float* x, Index x_stride,
                       Index tokens, float* out, Index out_stride) {
  typename V::Vector weights[R];
  const auto add = [&](Index t, typename V::Vector sum) {
    UNROLL for (int r = 0; r < R; ++r) sum = V::fma(weights[r], V::splat(x[t * x_stride + r]), sum);
    return sum;
  };
  Index i = 0;
  for (; i + V::lanes <= length; i += V::lanes) {
    UNROLL for (int r = 0; r < R; ++r) {
      const char* source = w + r * stride + i * kSize<F>;
      __builtin_prefetch(source + R * stride, 0, 2);
      weights[r] = load<V, F>(source);
    }
    for (Index t = 0; t < tokens; ++t) {
      float* sums = out + t * out_stride + i;
      V::store(sums, add(t, V::load(sums)));
    }
  }
  if (i == length) return;
  UNROLL for (int r = 0; r < R; ++r) {
    weights[r] = load_some<V, F>(w + r * stride + i * kSize<F>, length - i);
  }
  for (Index t = 0; t < tokens; ++t) {
    float rest[V::lanes] = {};
    std::memcpy(rest, out + t * out_stride + i, (length - i) * sizeof(float));
    V::store(rest, add(t, V::load(rest)));
    std::memcpy(out + t * out_stride + i, rest, (length - i) * sizeof(float));
  }
}

template <class V, Format F>
void axpy(Rows w, const float* x, Index x_stride, Index tokens, float* out, Index out_stride) {
  Index r = 0;
  for (; r + 8 <= w.count; r += 8)
    axpy_block<V, F, 8>(w.data + r * w.stride, w.stride, w.length, x + r, x_stride, tokens, out,
                        out_stride);
  for (; r < w.count; ++r)
    axpy_block<V, F, 1>(w.data + r * w.stride, w.stride, w.length, x + r, x_stride, tokens, out,
                        out_stride);
}

// Tokens lie along the vector and weights are broadcast, so weights are never reordered.
template <class V, int Vectors>
void tile(const float* panel, const float* x, Index depth, float* out, const Ahead& ahead) {
  constexpr int R = V::tile_rows;
  constexpr Index width = 2 * V::lanes;
  constexpr Index run = (kPanelDepth + R - 1) / R; // the words during which one row is asked for
  const Index step = (ahead.bytes + run - 2) / (run - 1);
  // Asking for an address that is not mapped would walk the page tables every time.
  const char* row = ahead.bytes ? ahead.data : reinterpret_cast<const char*>(panel);
  typename V::Vector sums[R][Vectors];
  // From zero: added to `out` one by one, small terms would be rounded away beside a large one.
  UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < Vectors; ++v) {
    sums[r][v] = V::splat(0);
  }
  for (Index i = 0; i < depth; row += ahead.stride) {
    const Index end = i + run < depth ? i + run : depth;
    for (const char* wanted = row; i < end; ++i, wanted += step) {
      __builtin_prefetch(wanted, 0, 2);
      typename V::Vector tokens[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) tokens[v] = V::load(x + i * width + v * V::lanes);
      if constexpr (V::lanes == kMaxLanes) // two lines a turn outrun the core's own prefetcher
        UNROLL for (int v = 0; v < Vectors; ++v)
            __builtin_prefetch(x + (i + 16) * width + v * V::lanes);
      UNROLL for (int r = 0; r < R; ++r) {
        const typename V::Vector weight = V::splat(panel[r * kPanelStride + i]);
        UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = V::fma(tokens[v], weight, sums[r][v]);
      }
    }
  }
  UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < Vectors; ++v) {
    float* target = out + r * width + v * V::lanes;
    V::store(target, V::load(target) + sums[r][v]);
  }
}

// Zipping the two halves log2(lanes) times transposes a square of vectors.
template <class V>
void transpose(const float* source, Index source_stride, float* target, Index target_stride,
               Index rows, Index columns) {
  constexpr int N = V::lanes;
  for (Index row = 0; row < rows; row += N) {
    for (Index column = 0; column < columns; column += N) {
      typename V::Vector square[N], zipped[N];
      UNROLL for (int i = 0; i < N; ++i) {
        square[i] = V::load(source + (row + i) * source_stride + column);
      }
      UNROLL for (int round = 1; round < N; round *= 2) {
        UNROLL for (int i = 0; i < N / 2; ++i) {
          V::zip(square[i], square[i + N / 2], zipped[2 * i], zipped[2 * i + 1]);
        }
        UNROLL for (int i = 0; i < N; ++i) square[i] = zipped[i];
      }
      UNROLL for (int i = 0; i < N; ++i) {
        V::store(target + (column + i) * target_stride + row, square[i]);
      }
    }
  }
}

// Reads eight distant streams at once, which keeps the most loads in flight. The probe times it.
template <class V, int Locality> float sum_fetching(const float* source, Index count) {
  constexpr int streams = 8;
  const Index length = count / streams / kMaxLanes * kMaxLanes;
  typename V::Vector sums[streams];
  UNROLL for (int s = 0; s < streams; ++s) sums[s] = V::splat(0);
  for (Index i = 0; i < length; i += V::lanes) {
    UNROLL for (int s = 0; s < streams; ++s) {
      if constexpr (Locality >= 0) __builtin_prefetch(source + s * length + i + 256, 0, Locality);
      sums[s] = V::fma(V::load(source + s * length + i), V::splat(1), sums[s]);
    }
  }
  float total = 0;
  UNROLL for (int s = 0; s < streams; ++s) total += V::sum(sums[s]);
  for (Index i = streams * length; i < count; ++i) total += source[i];
  return total;
}

template <class V> float sum(const float* source, Index count, int way) {
  constexpr float (*ways[kFetchWays])(const float*, Index) = {
      sum_fetching<V, -1>, sum_fetching<V, 0>, sum_fetching<V, 2>, sum_fetching<V, 3>};
  return ways[way](source, count);
}

template <class V, Format F> FormatKernels format_kernels(const char* name) {
  FormatKernels format = {name, 1, kSize<F>, widen<V, F>, dot<V, F>, axpy<V, F>};
  format.spaced_dot = dot_fetching<V, F, Fetch::next_block, 8>;
  format.listed_dot = listed_dot<V, F>;
  format.listed_axpy = listed_axpy<V, F>;
  return format;
}

template <class V> Kernels make_kernels(const char* name) {
  static_assert(V::lanes <= kMaxLanes && V::tile_rows <= kMaxTileRows);
  return {name,
          V::lanes,
          V::tile_rows,
          {format_kernels<V, Format::f32>("float32"), format_kernels<V, Format::bf16>("bfloat16"),
           format_kernels<V, Format::f16>("float16")},
          {tile<V, 1>, tile<V, 2>},
          {nullptr, nullptr},
          nullptr,
          narrow_to_bf16<V>,
          activate,
          transpose<V>,
          sum<V>,
          map,
          raise_to_highest<2 * V::lanes>,
          exponentiate<2 * V::lanes>,
          rank_kernels<V>(),
          gather_kernels<V>(),
          recurrent_kernels<V>(),
          recurrent_backward_kernels<V>(),
          transposed_kernels<V, 1>(fill_with_floats<V>)};
}

} // namespace
} // namespace offload
