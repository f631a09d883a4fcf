// The inner loops of recurrent layers' gradients. As in loops.h, all of it has internal linkage.
//
// A chunk of linear attention is a few matmuls with the state S from before it. Let D(t, s) be the
// decay after token s up to token t, by rows, and w[s] what token s writes. Then
//   error[t] = value[t] - (key[t] D(t, -1)) S - sum over s < t of (key[t] D(t, s) . key[s]) w[s]
//   out[t] = (query[t] D(t, -1)) S + sum over s <= t of (query[t] D(t, s) . key[s]) w[s]
//   next S = D(last, -1) S + sum over s of (key[s] D(last, s)) x w[s]
// The bracketed dot products are the overlaps. Decays are only ever multiplied, so none overflows.
#pragma once

#include "recurrent_loops.h"

namespace offload {
namespace {

// out = kept * base + left x right, where `kept` has a factor for each row.
struct SmallMatmul {
  const float* left;
  Index left_row, left_step; // its strides, along the rows of the result and along the sum
  const float* right;
  Index right_stride;
  Index rows, terms, columns; // The first and the last are multiples of kMaxLanes.
  float* out;
  Index out_stride;
  const float* base = nullptr; // laid out as `out`, which it may be; null for zeros
  const float* kept = nullptr; // null for ones
};

template <class V, int R, int W>
inline void multiply_tile(const SmallMatmul m, Index row, Index column) {
  typename V::Vector sums[R][W] = {};
  const float *left = m.left + row * m.left_row, *right = m.right + column;
  for (Index i = 0; i < m.terms; ++i, left += m.left_step, right += m.right_stride) {
    typename V::Vector rights[W];
    UNROLL for (int w = 0; w < W; ++w) rights[w] = V::load(right + w * V::lanes);
    UNROLL for (int r = 0; r < R; ++r) {
      const auto factor = V::splat(left[r * m.left_row]);
      UNROLL for (int w = 0; w < W; ++w) sums[r][w] = V::fma(factor, rights[w], sums[r][w]);
    }
  }
  const Index first = row * m.out_stride + column;
  if (m.base) UNROLL for (int r = 0; r < R; ++r) {
      const auto kept = V::splat(m.kept ? m.kept[row + r] : 1.f);
      UNROLL for (int w = 0; w < W; ++w) {
        const float* base = m.base + first + r * m.out_stride + w * V::lanes;
        sums[r][w] = V::fma(kept, V::load(base), sums[r][w]);
      }
    }
  UNROLL for (int r = 0; r < R; ++r) UNROLL for (int w = 0; w < W; ++w) {
    V::store(m.out + first + r * m.out_stride + w * V::lanes, sums[r][w]);
  }
}

template <class V, int W = V::accumulators < 16 ? 2 : 4>
void multiply(const SmallMatmul& m, Index column = 0) {
  constexpr int R = 8 * W <= V::accumulators ? 8 : 4;
  for (; column + W * V::lanes <= m.columns; column += W * V::lanes)
    for (Index row = 0; row < m.rows; row += R) multiply_tile<V, R, W>(m, row, column);
  if constexpr (W > 1) multiply<V, W / 2>(m, column);
}

template <class V, bool IsDelta> class ChunkLoops {
  using Vector = typename V::Vector;
  static constexpr int T = kChunkTokens;
  static constexpr int kReaders = IsDelta ? 2 * T : T; // the queries, and then the keys

public:
  static void replay(const Chunk& chunk, float* next_state) {
    ChunkLoops loops(chunk);
    loops.fold_decays();
    loops.find_overlaps();
    if (IsDelta) loops.find_errors();
    if (!next_state) return;
    loops.find_written();
    multiply<V>({loops.writers_, 1, chunk.depth, loops.written_, chunk.columns, chunk.depth, T,
                 chunk.columns, next_state, chunk.stride, chunk.state, loops.whole_decay_});
  }

  static void reverse(const Chunk& chunk, const ChunkGradients& gradients) {
    ChunkLoops loops(chunk);
    loops.fold_decays();
    loops.find_written();
    loops.reverse_values(gradients);
    loops.reverse_state(gradients);
    for (Index row = 0; row < chunk.depth; row += V::lanes) loops.reverse_decays(gradients, row);
  }

private:
  explicit ChunkLoops(const Chunk& chunk) : c_(chunk), next_(chunk.room) {}

  float* take(Index count) { return (next_ += count) - count; }

  void fold_decays() const {
    for (Index i = 0; i < c_.depth; i += V::lanes) {
      Vector since_start = V::splat(1), until_end = since_start;
      for (int t = 0; t < T; ++t) {
        const Index early = t * c_.depth + i, late = (T - 1 - t) * c_.depth + i;
        since_start *= V::load(c_.decays + early);
        V::store(readers_ + early, V::load(c_.queries + early) * since_start);
        if (IsDelta)
          V::store(readers_ + T * c_.depth + early, -V::load(c_.keys + early) * since_start);
        V::store(writers_ + late, V::load(c_.keys + late) * until_end);
        until_end *= V::load(c_.decays + late);
      }
      V::store(whole_decay_ + i, since_start);
    }
  }

  // Takes the overlaps of token t with the N tokens up to `last`. `decay` holds D(t, last).
  template <int N> void overlap_with(int t, int last, float* decay) const {
    Vector of_query[N] = {}, of_key[N] = {};
    for (Index i = 0; i < c_.depth; i += V::lanes) {
      const Vector query = V::load(c_.queries + t * c_.depth + i);
      const Vector key = V::load(c_.keys + t * c_.depth + i);
      Vector between = last == t ? V::splat(1) : V::load(decay + i);
      UNROLL for (int n = 0; n < N; ++n) {
        const Index at = (last - n) * c_.depth + i;
        const Vector earlier = V::load(c_.keys + at) * between;
        of_query[n] = V::fma(query, earlier, of_query[n]);
        if (IsDelta) of_key[n] = V::fma(key, earlier, of_key[n]);
        between *= V::load(c_.decays + at);
      }
      V::store(decay + i, between);
    }
    UNROLL for (int n = 0; n < N; ++n) {
      c_.overlaps[t * T + last - n] = V::sum(of_query[n]);
      if (IsDelta) c_.overlaps[(T + t) * T + last - n] = -V::sum(of_key[n]);
    }
  }

  void find_overlaps() const {
    for (int n = 0; n < T * T; ++n) c_.overlaps[n] = 0;
    for (int t = 0; t < T; ++t) {
      int last = t;
      for (; last >= 3; last -= 4) overlap_with<4>(t, last, by_row_);
      for (; last >= 0; --last) overlap_with<1>(t, last, by_row_);
    }
  }

  void find_errors() const {
    multiply<V>({readers_ + T * c_.depth, c_.depth, 1, c_.state, c_.stride, T, c_.depth, c_.columns,
                 c_.errors, c_.columns, c_.errors});
    for (Index i = 0; i < c_.columns; i += V::lanes) {
      Vector written[T];
      UNROLL for (int t = 0; t < T; ++t) {
        Vector error = V::load(c_.errors + t * c_.columns + i);
        UNROLL for (int s = 0; s < t; ++s) {
          error = V::fma(V::splat(c_.overlaps[(T + t) * T + s]), written[s], error);
        }
        V::store(c_.errors + t * c_.columns + i, error);
        written[t] = error * V::splat(c_.strengths[t]);
      }
    }
  }

  void find_written() const {
    for (int t = 0; t < T; ++t)
      for (Index at = t * c_.columns; at < (t + 1) * c_.columns; at += V::lanes)
        V::store(written_ + at, V::load(c_.errors + at) * V::splat(c_.strengths[t]));
  }

  // Gives the gradients of the values, which are those of the errors, and of the strengths.
  void reverse_values(const ChunkGradients& d) const {
    const Index columns = c_.columns;
    float* values = d.outs + T * columns;
    multiply<V>({writers_, c_.depth, 1, d.state, c_.stride, T, c_.depth, columns, values, columns});
    multiply<V>({c_.overlaps, 1, T, d.outs, columns, T, T, columns, values, columns, values});
    Vector strengths[T] = {};
    for (Index i = 0; i < columns; i += V::lanes) {
      Vector errors[T];
      UNROLL for (int s = T - 1; s >= 0; --s) {
        Vector written = V::load(values + s * columns + i);
        if constexpr (IsDelta) UNROLL for (int t = T - 1; t > s; --t) {
            written = V::fma(V::splat(c_.overlaps[(T + t) * T + s]), errors[t], written);
          }
        strengths[s] = V::fma(written, V::load(c_.errors + s * columns + i), strengths[s]);
        V::store(values + s * columns + i, errors[s] = written * V::splat(c_.strengths[s]));
      }
    }
    for (int t = 0; t < T; ++t) d.strengths[t] = V::sum(strengths[t]);
  }

  // Gives the gradients of the overlaps and of all that `fold_decays` made, which they replace.
  // Then it takes the state's gradient back. Sums along a state's rows have the tokens in a vector.
  void reverse_state(const ChunkGradients& d) const {
    const Index depth = c_.depth, columns = c_.columns;
    const auto along_rows = [&](const float* state, const float* tokens, Index count, float* out) {
      c_.transpose(tokens, columns, by_column_, count, count, columns);
      multiply<V>({state, c_.stride, 1, by_column_, count, depth, columns, count, by_row_, count});
      c_.transpose(by_row_, count, out, depth, depth, count);
    };
    along_rows(d.state, written_, T, writers_);
    for (Index row = 0; row < depth; ++row) {
      Vector sum = V::splat(0);
      for (Index at = row * c_.stride; at < row * c_.stride + columns; at += V::lanes)
        sum = V::fma(V::load(c_.state + at), V::load(d.state + at), sum);
      d.log_decays[row] = V::sum(sum) * whole_decay_[row];
    }
    multiply<V>({readers_, 1, depth, d.outs, columns, depth, kReaders, columns, d.state, c_.stride,
                 d.state, whole_decay_});
    along_rows(c_.state, d.outs, kReaders, readers_);
    multiply<V>({written_, columns, 1, by_column_, kReaders, T, columns, kReaders,
                 overlap_gradients_, kReaders});
  }

  // Gives one vector of rows of the gradients of the queries, the keys and the decays. A token's
  // logarithm gets the terms of all that is written before it and read from it on. A token's
  // reading of its own writing, and the last token's writing, are kept out of those sums: they
  // would cancel, and leave their rounding beside the tiny gradient of a strong decay.
  void reverse_decays(const ChunkGradients& d, Index row) const {
    const auto at = [&](const float* rows, int t) { return V::load(rows + t * c_.depth + row); };
    const auto add = [&](float* rows, int t, Vector more) {
      V::store(rows + t * c_.depth + row, at(rows, t) + more);
    };
    const auto overlap = [&](int reader, int s) {
      return V::splat(overlap_gradients_[s * kReaders + reader]);
    };
    Vector from_here_on = V::splat(0), until_end = V::splat(1), later[T], carried[T];
    UNROLL for (int t = T - 1; t >= 0; --t) {
      Vector query = V::splat(0), read = query, written = query, between = at(c_.decays, t);
      UNROLL for (int s = t - 1; s >= 0; --s) {
        const Vector earlier = at(c_.keys, s) * between;
        query = V::fma(overlap(t, s), earlier, query);
        if (IsDelta) read = V::fma(overlap(T + t, s), earlier, read);
        between *= at(c_.decays, s);
      }
      query = V::fma(at(readers_, t), between, query);
      if (IsDelta) read = V::fma(at(readers_, T + t), between, read);
      UNROLL for (int u = T - 1; u > t; --u) {
        Vector reader = overlap(u, t) * at(c_.queries, u);
        if (IsDelta) reader -= overlap(T + u, t) * at(c_.keys, u);
        written = (written + reader) * at(c_.decays, u);
      }
      const Vector key = at(c_.keys, t), into_state = at(writers_, t) * until_end;
      later[t] = from_here_on += at(c_.queries, t) * query - key * (read + written);
      carried[t] = key * into_state;
      until_end *= at(c_.decays, t);
      add(d.queries, t, V::fma(overlap(t, t), key, query));
      add(d.keys, t, V::fma(overlap(t, t), at(c_.queries, t), written - read + into_state));
    }
    Vector before = at(d.log_decays, 0);
    for (int t = 0; t < T; before += carried[t++])
      V::store(d.log_decays + t * c_.depth + row, before + later[t]);
  }

  const Chunk c_;
  float* next_;
  float* const readers_ = take(2 * T * c_.depth); // each times D(t, -1), and the keys negated
  float* const writers_ = take(T * c_.depth);     // the keys times D(last, s)
  float* const whole_decay_ = take(c_.depth);
  float* const by_row_ = take(2 * T * c_.depth);
  float* const by_column_ = take(2 * T * c_.columns);
  float* const written_ = take(T * c_.columns);
  float* const overlap_gradients_ = take(2 * T * T); // [s][reader]
};

inline void add_products(const float* a, const float* b, float* __restrict sums, Index count) {
  for (Index i = 0; i < count; ++i) sums[i] += a[i] * b[i];
}

inline void combine(float a, const float* x, float b, const float* y, float* out, Index count) {
  _Pragma("GCC ivdep") for (Index i = 0; i < count; ++i) out[i] = a * x[i] + b * y[i];
}

inline void reverse_silu(const float* x, const float* gradient, float* out, Index count) {
  _Pragma("GCC ivdep") for (Index i = 0; i < count; ++i) {
    const float share = sigmoid(x[i]);
    out[i] = gradient[i] * share * (1 + x[i] * (1 - share));
  }
}

template <class V>
void reverse_gated_norm(NormGating gating, const NormRow& row, const NormRowGradients& d,
                        Index count) {
  const float *x = row.x, *gate = row.gate, *weight = row.weight, *out = d.out;
  float* __restrict factor = d.room, * __restrict gated = d.room + count;
  float* __restrict of_x = d.x, * __restrict of_gate = d.gate;
  const float is_silu = !gating.is_sigmoid, is_first = gating.gates_first;
  _Pragma("GCC ivdep") for (Index i = 0; i < count; ++i) {
    const float share = sigmoid(gate[i]), outer = is_silu * gate[i] + (1 - is_silu);
    factor[i] = outer * share;
    gated[i] = x[i] * factor[i];
    of_gate[i] = share * (is_silu + outer * (1 - share)); // the factor's slope, for now
    of_x[i] = out[i] * weight[i];
  }
  const float* measured = gating.gates_first ? gated : x;
  const float mean = dot_product<V>(measured, measured, count) / count;
  const float scale = 1.f / __builtin_sqrtf(mean + gating.epsilon);
  const float pull = -dot_product<V>(of_x, gated, count) * scale * scale * scale / count;
  const float pull_on_gated = is_first * pull, pull_on_x = pull - pull_on_gated;
  _Pragma("GCC ivdep") for (Index i = 0; i < count; ++i) {
    const float of_gated = of_x[i] * scale + pull_on_gated * gated[i];
    of_gate[i] *= of_gated * x[i];
    of_x[i] = of_gated * factor[i] + pull_on_x * x[i];
  }
  if (float* __restrict sums = d.weight)
    for (Index i = 0; i < count; ++i) sums[i] += out[i] * gated[i] * scale;
}

template <class V> RecurrentBackwardKernels recurrent_backward_kernels() {
  return {{ChunkLoops<V, false>::replay, ChunkLoops<V, true>::replay},
          {ChunkLoops<V, false>::reverse, ChunkLoops<V, true>::reverse},
          dot_product<V>,
          add_products,
          combine,
          reverse_silu,
          reverse_gated_norm<V>};
}

} // namespace
} // namespace offload
