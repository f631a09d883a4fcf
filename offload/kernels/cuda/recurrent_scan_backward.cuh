// The gradients of the delta rule and of linear attention, in three launches that store no state.
//
// 1. Columns do not affect each other. Some threads take each of the state's forward for the
//    errors, while others take each of its gradient's backward, for those of what is written.
// 2. Once both are known, rows do not affect each other. Some threads take each of the gradient's
//    backward and then the state's forward, for the gradients of the queries, keys and decays.
// 3. A warp finishes each token of a key head, which takes sums over rows, columns and heads.
//
// So each sum stays within a warp, and has one order.
#pragma once

#include <recurrent_backward.cuh>

// What the launches know of one head. `room` holds a Record for each sequence, head and token.
template <class S> class ReversedHead {
public:
  struct Record {
    float errors[S::kColumns], of_written[S::kColumns];
    // The first two are for the scaled queries and keys, and lack a token's reading of itself.
    float of_query[S::kRows], of_key[S::kRows], of_log_decay[S::kRows];
  };

  DEVICE ReversedHead(const Reversal& a, int batch, int head) : a(a), batch(batch), head(head) {}

  static DEVICE int lane() { return threadIdx.x % kWarp; }
  DEVICE i64 number() const { return i64(batch) * a.shape[2] + head; }
  DEVICE Record& record(int token) const {
    return reinterpret_cast<Record*>(a.room)[number() * a.shape[1] + token];
  }
  template <class T> DEVICE float read(const Operand& operand, int token, int place = 0) const {
    return to_float(operand.at<T>(batch, token, head, place));
  }
  DEVICE float strength(int token) const { return read<typename S::In4>(a.in[4], token); }
  DEVICE float of_out(int token, int column) const {
    return read<typename S::Out>(a.out, token, column);
  }
  DEVICE float decay(int token, int row) const {
    return expf(read<typename S::In3>(a.in[3], token, S::kDecaysByRow ? row : 0));
  }

  // Side 0 is the query and side 1 the key, both as they were given.
  template <int Side> DEVICE float given(int token, int row) const {
    const int key_head = head / a.heads_for_a_key;
    if (Side) return to_float(a.in[1].at<typename S::In1>(batch, token, key_head, row));
    return to_float(a.in[0].at<typename S::In0>(batch, token, key_head, row));
  }
  // A whole warp calls these two. The first gives 1 where nothing is normalised.
  template <int Side> DEVICE float inverse_length(int token) const {
    if (!S::kNormalizes) return 1.f;
    float squares = 0;
    for_lanes<S::kRows>(
        [&](int, int row) { squares += given<Side>(token, row) * given<Side>(token, row); });
    return rsqrtf(warp_sum(squares) + kLengthEpsilon);
  }
  template <int Side> DEVICE float scale(int token) const {
    return inverse_length<Side>(token) * (S::kIsDelta && !Side ? rsqrtf(S::kRows) : 1.f);
  }

  // Deals some places out to a warp's lanes, and counts those of each lane.
  template <int Count, class Action> static DEVICE void for_lanes(Action act) {
#pragma unroll
    for (int n = 0; n * kWarp < Count; ++n)
      if (const int place = lane() + n * kWarp; Count % kWarp == 0 || place < Count) act(n, place);
  }

  const Reversal& a;
  const int batch, head;
};

// `S::kLanes` threads keep one column or one row of a state in their registers, and a block has
// several such lines. The tokens come in turns through shared memory.
template <class S, bool IsRow> class StateLine : public ReversedHead<S> {
public:
  static constexpr int kLength = IsRow ? S::kColumns : S::kRows;
  static constexpr int kAllLines = IsRow ? S::kRows : S::kColumns, kLines = S::kThreads / S::kLanes;
  static constexpr int kQuads = (kLength - 1) / (4 * S::kLanes) + 1;
  static constexpr int kPadded = 4 * S::kLanes * kQuads;

  struct alignas(16) Token {
    float along[3][kPadded]; // vectors that run along a line, padded with zeros
    float across[4][kLines]; // numbers that each line has for itself
  };

  DEVICE StateLine(const Reversal& a, Token* turn, int block)
      : ReversedHead<S>(a, blockIdx.z, blockIdx.y), turn_(turn), first_(block * kLines) {}

  static DEVICE int own() { return threadIdx.x / S::kLanes; }
  DEVICE int line() const { return first_ + own(); }
  DEVICE bool writes() const { return threadIdx.x % S::kLanes == 0 && line() < kAllLines; }

  // Gives each held number with its place in a stored state.
  template <class Action> DEVICE void for_stored(Action act) {
#pragma unroll
    for (int n = 0; n < 4 * kQuads; ++n) {
      const int place = place_of(n / 4) + n % 4;
      const int row = IsRow ? line() : place, column = IsRow ? place : line();
      if (row < S::kRows && column < S::kColumns)
        act(held_[n], (this->number() * S::kRows + row) * S::kColumns + column);
    }
  }

  DEVICE void load(const void* state) {
#pragma unroll
    for (int n = 0; n < 4 * kQuads; ++n) held_[n] = 0;
    if (state)
      for_stored([&](float& held, i64 at) { held = static_cast<const float*>(state)[at]; });
  }

  // Gives each held number with the token's three that lie beside it. Unused ones are not read.
  template <class Action> DEVICE void for_held(const Token& token, Action act) {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const auto read = [&](int n) {
        return *reinterpret_cast<const float4*>(token.along[n] + place_of(quad));
      };
      const float4 x = read(0), y = read(1), z = read(2);
      float* held = held_ + 4 * quad;
      act(held[0], x.x, y.x, z.x), act(held[1], x.y, y.y, z.y);
      act(held[2], x.z, y.z, z.z), act(held[3], x.w, y.w, z.w);
    }
  }

  // A warp calls `share(token, index)` to fill a token, and every thread calls `step` on each.
  template <class Share, class Step> DEVICE void walk(bool is_backward, Share share, Step step) {
    const int tokens = this->a.shape[1];
#pragma unroll 1
    for (int done = 0; done < tokens; done += S::kTokens) {
      const int count = min(S::kTokens, tokens - done);
      const auto index = [&](int slot) {
        return is_backward ? tokens - 1 - done - slot : done + slot;
      };
#pragma unroll 1
      for (int slot = threadIdx.x / kWarp; slot < count; slot += S::kThreads / kWarp)
        share(turn_[slot], index(slot));
      __syncthreads();
#pragma unroll 1
      for (int slot = 0; slot < count; ++slot) step(turn_[slot], index(slot));
      __syncthreads();
    }
  }

  template <class Get> static DEVICE void share_along(float* target, Get get) {
    ReversedHead<S>::template for_lanes<kPadded>(
        [&](int, int place) { target[place] = place < kLength ? get(place) : 0.f; });
  }

  template <class Get> DEVICE void share_across(float* target, Get get) const {
    if (const int n = this->lane(); n < kLines) target[n] = get(min(first_ + n, kAllLines - 1));
  }

private:
  static DEVICE int place_of(int quad) { return 4 * (quad * S::kLanes + threadIdx.x % S::kLanes); }

  Token* const turn_;
  const int first_;
  float held_[4 * kQuads];
};

// Even blocks go forward, and odd blocks backward.
template <class S> DEVICE void reverse_columns(const Reversal& a) {
  using Line = StateLine<S, false>;
  using Token = typename Line::Token;
  __shared__ Token turn[S::kTokens];
  Line line(a, turn, blockIdx.x / 2);
  const bool is_backward = blockIdx.x % 2;
  const auto share = [&](Token& token, int t) {
    const float key_scale = line.template scale<1>(t);
    line.share_along(token.along[0],
                     [&](int r) { return line.template given<1>(t, r) * key_scale; });
    line.share_along(token.along[1], [&](int row) { return line.decay(t, row); });
    line.share_across(token.across[0], [&](int) { return line.strength(t); });
    line.share_across(token.across[1], [&](int column) {
      if (is_backward) return line.of_out(t, column);
      return line.template read<typename S::In2>(a.in[2], t, column);
    });
    if (!is_backward) return;
    const float scale = line.template scale<0>(t);
    line.share_along(token.along[2], [&](int r) { return line.template given<0>(t, r) * scale; });
  };
  const auto forward = [&](const Token& token, int t) {
    float recalled = 0, error = token.across[1][line.own()];
    if constexpr (S::kIsDelta) {
      line.for_held(token, [&](float& held, float key, float decay, float) {
        recalled += key * (held *= decay);
      });
      error -= warp_sum<S::kLanes>(recalled);
      const float written = token.across[0][line.own()] * error;
      line.for_held(token, [&](float& held, float key, float, float) { held += key * written; });
    }
    if (line.writes()) line.record(t).errors[line.line()] = error;
  };
  const auto backward = [&](const Token& token, int t) {
    const float of_out = token.across[1][line.own()];
    float of_written = 0;
    line.for_held(token, [&](float& held, float key, float, float query) {
      of_written += key * (held += query * of_out);
    });
    of_written = warp_sum<S::kLanes>(of_written);
    const float of_error = token.across[0][line.own()] * of_written;
    line.for_held(token, [&](float& held, float key, float decay, float) {
      held = (S::kIsDelta ? held - key * of_error : held) * decay;
    });
    if (line.writes()) line.record(t).of_written[line.line()] = of_written;
  };
  line.load(is_backward ? a.state_gradient : a.state);
  if (is_backward) line.walk(true, share, backward);
  else line.walk(false, share, forward);
}

// The gradient of a decay's logarithm is that of the token before, less what that token read of
// the state, and plus what it wrote for later ones. Its reading of its own writing would cancel, so
// it is left out, and the rounding stays small beside the tiny gradient of a strong decay.
template <class S> DEVICE void reverse_rows(const Reversal& a) {
  using Line = StateLine<S, true>;
  using Token = typename Line::Token;
  enum { kQuery, kKey, kDecay, kOfKey };
  __shared__ Token turn[S::kTokens];
  Line line(a, turn, blockIdx.x);
  const auto share = [&](Token& token, int t) {
    const auto& record = line.record(t);
    const float strength = line.strength(t);
    const float query = line.template scale<0>(t), key = line.template scale<1>(t);
    line.share_along(token.along[0], [&](int c) { return strength * record.errors[c]; });
    line.share_along(token.along[1], [&](int c) { return line.of_out(t, c); });
    if (S::kIsDelta)
      line.share_along(token.along[2], [&](int c) { return strength * record.of_written[c]; });
    line.share_across(token.across[kQuery],
                      [&](int r) { return line.template given<0>(t, r) * query; });
    line.share_across(token.across[kKey],
                      [&](int r) { return line.template given<1>(t, r) * key; });
    line.share_across(token.across[kDecay], [&](int row) { return line.decay(t, row); });
  };
  line.load(a.state_gradient);
  line.walk(true, share, [&](const Token& token, int t) {
    const auto own = [&](int which) { return token.across[which][line.own()]; };
    const float query = own(kQuery), key = own(kKey), decay = own(kDecay);
    float of_key = 0;
    line.for_held(token, [&](float& held, float written, float of_out, float of_error) {
      of_key += held * written;
      held += query * of_out;
      held = (S::kIsDelta ? held - key * of_error : held) * decay;
    });
    of_key = warp_sum<S::kLanes>(of_key);
    if (line.writes()) line.record(t).of_key[line.line()] = of_key;
  });
  float of_log_decay = 0;
  line.for_stored([&](float held, i64 at) {
    a.state_gradient[at] = held;
    if (a.state) of_log_decay += held * static_cast<const float*>(a.state)[at];
  });
  of_log_decay = warp_sum<S::kLanes>(of_log_decay);

  const auto share_more = [&](Token& token, int t) {
    share(token, t);
    line.share_across(token.across[kOfKey], [&](int row) { return line.record(t).of_key[row]; });
  };
  line.load(a.state);
  line.walk(false, share_more, [&](const Token& token, int t) {
    const auto own = [&](int which) { return token.across[which][line.own()]; };
    const float key = own(kKey), decay = own(kDecay);
    float of_query = 0, recalled = 0;
    line.for_held(token, [&](float& held, float written, float of_out, float of_error) {
      of_query += (held *= decay) * of_out;
      if (S::kIsDelta) recalled += held * of_error;
      held += key * written;
    });
    of_query = warp_sum<S::kLanes>(of_query);
    if (S::kIsDelta) recalled = warp_sum<S::kLanes>(recalled);
    if (line.writes()) {
      auto& record = line.record(t);
      record.of_query[line.line()] = of_query;
      record.of_key[line.line()] = own(kOfKey) - recalled;
      record.of_log_decay[line.line()] = of_log_decay;
    }
    of_log_decay += key * (own(kOfKey) + recalled) - own(kQuery) * of_query;
  });
}

template <class S> DEVICE void finish_tokens(const Reversal& a) {
  using Head = ReversedHead<S>;
  constexpr int kEach = (S::kRows - 1) / kWarp + 1;
  const int t = blockIdx.x * (S::kThreads / kWarp) + threadIdx.x / kWarp;
  const int key_head = blockIdx.y, batch = blockIdx.z;
  if (t >= a.shape[1]) return;
  const Head first(a, batch, key_head * a.heads_for_a_key);
  float of_query[kEach] = {}, of_key[kEach] = {}, of_overlap = 0; // of the token's query and key
#pragma unroll 1
  for (int number = first.head; number < first.head + a.heads_for_a_key; ++number) {
    const Head head(a, batch, number);
    const auto& record = head.record(t);
    const float strength = head.strength(t);
    float of_strength = 0, of_log_decay = 0;
    Head::template for_lanes<S::kColumns>([&](int, int c) {
      of_strength += record.of_written[c] * record.errors[c];
      of_overlap += strength * record.errors[c] * head.of_out(t, c);
      a.gradients[2].store<typename S::In2>(strength * record.of_written[c], batch, t, number, c);
    });
    Head::template for_lanes<S::kRows>([&](int n, int row) {
      of_query[n] += record.of_query[row], of_key[n] += record.of_key[row];
      if (!S::kDecaysByRow) of_log_decay += record.of_log_decay[row];
      else a.gradients[3].store<typename S::In3>(record.of_log_decay[row], batch, t, number, row);
    });
    of_strength = warp_sum(of_strength), of_log_decay = warp_sum(of_log_decay);
    if (Head::lane()) continue;
    a.gradients[4].store<typename S::In4>(of_strength, batch, t, number);
    if (!S::kDecaysByRow) a.gradients[3].store<typename S::In3>(of_log_decay, batch, t, number);
  }
  of_overlap = warp_sum(of_overlap);
  const float query_scale = first.template scale<0>(t), key_scale = first.template scale<1>(t);
  const float query_inverse = first.template inverse_length<0>(t);
  float along_query = 0, along_key = 0; // the parts that normalising takes away
  Head::template for_lanes<S::kRows>([&](int n, int row) {
    const float query = first.template given<0>(t, row), key = first.template given<1>(t, row);
    along_query += query * (of_query[n] += of_overlap * key * key_scale);
    along_key += key * (of_key[n] += of_overlap * query * query_scale);
  });
  along_query = S::kNormalizes ? warp_sum(along_query) * query_inverse * query_inverse : 0.f;
  along_key = S::kNormalizes ? warp_sum(along_key) * key_scale * key_scale : 0.f;
  Head::template for_lanes<S::kRows>([&](int n, int row) {
    const float query = of_query[n] - along_query * first.template given<0>(t, row);
    const float key = of_key[n] - along_key * first.template given<1>(t, row);
    a.gradients[0].store<typename S::In0>(query * query_scale, batch, t, key_head, row);
    a.gradients[1].store<typename S::In1>(key * key_scale, batch, t, key_head, row);
  });
}
