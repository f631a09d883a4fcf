// The delta rule, linear attention and Mamba-2, as csrc/kernels/recurrent_kernels.h defines their
// steps.
//
// A state's columns do not affect each other, so a block takes a few of one head's through all the
// tokens. `S::kLanes` threads share the rows of two columns, and keep them in their registers. The
// tokens come in turns through shared memory, and the next turn's are read meanwhile.
//
// Mamba-2 is linear attention whose queries are C, whose keys are B and whose values are x. Its
// state is stored transposed.
#pragma once

#include <recurrent.cuh>

template <class S> class Scan {
  static constexpr int kWarps = S::kThreads / kWarp, kBlockColumns = 2 * S::kThreads / S::kLanes;
  static constexpr int kQuads = (S::kRows - 1) / (4 * S::kLanes) + 1; // of rows, in each thread
  static constexpr int kDepth = 4 * S::kLanes * kQuads;               // the rows with their padding
  static constexpr int kFetched = kDepth / kWarp, kDecays = S::kDecaysByRow ? kFetched : 1;
  static constexpr int kQuery = S::kIsMamba ? 2 : 0, kKey = 1, kValue = S::kIsMamba ? 0 : 2;
  static constexpr int kDecay = 3, kStrength = 4; // Mamba-2's time steps make both of these.

  struct alignas(16) Token {
    float query[kDepth], key[kDepth], decays[S::kDecaysByRow ? kDepth : 4];
    float values[kBlockColumns];
    // Each thread's share of the output. The padding puts their rows in different banks.
    float shares[S::kLanes][kBlockColumns + 4];
    float strength;
  };

  // One lane's part of a token, as it was read. Converting it at once would wait for it.
  struct Fetched {
    typename S::Query query[kFetched];
    typename S::In1 key[kFetched];
    typename S::Value value;
    typename S::In3 decays[kDecays];
    typename S::In4 strength;
  };

public:
  DEVICE explicit Scan(const Recurrence& a)
      : a_(a), batch_(blockIdx.z), head_(blockIdx.y), first_column_(blockIdx.x * kBlockColumns) {}

  DEVICE void run() {
    __shared__ Token turn[S::kTokens];
    const int tokens = a_.shape[1];
    float* stored = a_.find_state<float>();
    if (stored) stored += (i64(batch_) * gridDim.y + head_) * S::kRows * S::kColumns;
    for_each_token(0, [&](int n, int, int token) { fetch(fetched_[n], token); });
    if (stored) move_state<false>(stored);
    if constexpr (S::kIsMamba) {
      bias_ = to_float(a_.in[4].at<typename S::In4>(head_));
      rate_ = -expf(to_float(a_.in[5].at<typename S::In5>(head_)));
      skip_ = to_float(a_.in[6].at<typename S::In6>(head_));
    }
#pragma unroll 1
    for (int first = 0; first < tokens; first += S::kTokens) {
      for_each_token(first, [&](int n, int slot, int) { share(fetched_[n], turn[slot]); });
      for_each_token(first + S::kTokens, [&](int n, int, int token) { fetch(fetched_[n], token); });
      __syncthreads();
#pragma unroll 1
      for (int slot = 0; slot < min(S::kTokens, tokens - first); ++slot) advance(turn[slot]);
      __syncthreads();
      for_each_token(first, [&](int, int slot, int token) { deliver(turn[slot], token); });
    }
    if (stored) move_state<true>(stored);
  }

private:
  static DEVICE int lane() { return threadIdx.x % kWarp; }
  static DEVICE int row_of(int quad) { return 4 * (quad * S::kLanes + threadIdx.x % S::kLanes); }
  static DEVICE int own_column() { return threadIdx.x / S::kLanes * 2; } // within the block's

  // A turn's tokens are dealt out to the warps.
  template <class Action> DEVICE void for_each_token(int first, Action act) {
#pragma unroll
    for (int n = 0; n < S::kTokens / kWarps; ++n)
      if (const int slot = n * kWarps + threadIdx.x / kWarp; first + slot < a_.shape[1])
        act(n, slot, first + slot);
  }

  template <class T, int Count>
  DEVICE void fetch_rows(T (&target)[Count], int input, int token, int head) const {
    const T* source = &a_.in[input].at<T>(batch_, token, head);
    const i64 stride = S::kIsDense ? 1 : a_.in[input].strides[3];
#pragma unroll
    for (int n = 0; n < Count; ++n) {
      const int row = lane() + n * kWarp;
      target[n] = source[(kDepth == S::kRows ? row : min(row, S::kRows - 1)) * stride];
    }
  }

  DEVICE void fetch(Fetched& own, int token) const {
    const int key_head = head_ / a_.heads_for_a_key;
    const int column = min(first_column_ + lane() % kBlockColumns, S::kColumns - 1);
    fetch_rows(own.query, kQuery, token, key_head);
    fetch_rows(own.key, kKey, token, key_head);
    own.value = a_.in[kValue].at<typename S::Value>(batch_, token, head_, column);
    if constexpr (S::kDecaysByRow) fetch_rows(own.decays, kDecay, token, head_);
    else own.decays[0] = a_.in[kDecay].at<typename S::In3>(batch_, token, head_);
    if constexpr (!S::kIsMamba)
      own.strength = a_.in[kStrength].at<typename S::In4>(batch_, token, head_);
  }

  template <class T> DEVICE void share_rows(const T* own, float* target, float scale) const {
    float rows[kFetched], squares = 0;
#pragma unroll
    for (int n = 0; n < kFetched; ++n) {
      rows[n] = lane() + n * kWarp < S::kRows ? to_float(own[n]) : 0.f;
      squares += rows[n] * rows[n];
    }
    if (S::kIsDelta && a_.settings[0]) scale *= rsqrtf(warp_sum(squares) + kLengthEpsilon);
#pragma unroll
    for (int n = 0; n < kFetched; ++n) target[lane() + n * kWarp] = rows[n] * scale;
  }

  DEVICE void share(const Fetched& own, Token& token) const {
    share_rows(own.query, token.query, S::kIsDelta ? 1.f / sqrtf(float(S::kRows)) : 1.f);
    share_rows(own.key, token.key, 1.f);
    if (lane() < kBlockColumns) token.values[lane()] = to_float(own.value);
    if constexpr (S::kDecaysByRow) {
#pragma unroll
      for (int n = 0; n < kFetched; ++n)
        token.decays[lane() + n * kWarp] = expf(to_float(own.decays[n]));
    }
    if (lane()) return;
    if constexpr (!S::kIsMamba) {
      token.strength = to_float(own.strength);
      if constexpr (!S::kDecaysByRow) token.decays[0] = expf(to_float(own.decays[0]));
    } else {
      const float least = a_.settings[0], most = a_.settings[1];
      float step = softplus(to_float(own.decays[0]) + bias_);
      step = step < least ? least : step, step = step > most ? most : step;
      token.strength = step, token.decays[0] = expf(rate_ * step);
    }
  }

  static DEVICE void read_quad(float (&target)[4], const float* source) {
    const float4 quad = *reinterpret_cast<const float4*>(source);
    target[0] = quad.x, target[1] = quad.y, target[2] = quad.z, target[3] = quad.w;
  }

  template <class Action> DEVICE void for_each_held(int quad, Action act) {
#pragma unroll
    for (int n = 0; n < 8; ++n) act(state_[quad][n / 2][n % 2], n / 2, n % 2);
  }

  // Even and odd rows are summed apart, so that four chains of additions overlap.
  DEVICE void advance(Token& token) {
    const float2 pair = *reinterpret_cast<const float2*>(token.values + own_column());
    const float values[2] = {pair.x, pair.y}, decay = token.decays[0];
    float keys[kQuads][4], known[2][2] = {}, written[2], out[2][2] = {};
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      float decays[4] = {decay, decay, decay, decay};
      if constexpr (S::kDecaysByRow) read_quad(decays, token.decays + row_of(quad));
      read_quad(keys[quad], token.key + row_of(quad));
      for_each_held(quad, [&](float& held, int row, int column) {
        held *= decays[row];
        if constexpr (S::kIsDelta) known[column][row % 2] += keys[quad][row] * held;
      });
    }
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      float value = values[column];
      if constexpr (S::kIsDelta) value -= warp_sum<S::kLanes>(known[column][0] + known[column][1]);
      else if (S::kIsMamba && threadIdx.x % S::kLanes == 0) out[column][0] = skip_ * value;
      written[column] = token.strength * value;
    }
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      float query[4];
      read_quad(query, token.query + row_of(quad));
      for_each_held(quad, [&](float& held, int row, int column) {
        held += keys[quad][row] * written[column];
        out[column][row % 2] += query[row] * held;
      });
    }
    *reinterpret_cast<float2*>(token.shares[threadIdx.x % S::kLanes] + own_column()) =
        make_float2(out[0][0] + out[0][1], out[1][0] + out[1][1]);
  }

  DEVICE void deliver(const Token& own, int token) const {
    const int column = first_column_ + lane();
    if (lane() >= kBlockColumns || column >= S::kColumns) return;
    float sum = 0;
#pragma unroll
    for (int n = 0; n < S::kLanes; ++n) sum += own.shares[n][lane()];
    a_.out.at<typename S::Out>(batch_, token, head_, column) = from_float<typename S::Out>(sum);
  }

  // What a thread holds of neighbours in the stored state goes in one access, if that is aligned.
  template <bool Stores> DEVICE void move_state(float* stored) {
    constexpr int kRun = !S::kIsMamba ? 2 - S::kColumns % 2 : S::kRows % 4 ? 1 : 4;
    if (reinterpret_cast<u64>(stored) % (4 * kRun)) move_runs<Stores, 1>(stored);
    else move_runs<Stores, kRun>(stored);
  }

  template <bool Stores, int Count> DEVICE void move_runs(float* stored) {
    struct alignas(4 * Count) Run {
      float numbers[Count];
    };
#pragma unroll
    for (int first = 0; first < 8 * kQuads; first += Count) {
      const auto row_at = [](int n) { return S::kIsMamba ? n % 4 : n / 2 % 4; };
      const auto column_at = [](int n) { return S::kIsMamba ? n / 4 % 2 : n % 2; };
      const int row = row_of(first / 8) + row_at(first);
      const int column = first_column_ + own_column() + column_at(first);
      if (kDepth != S::kRows && row >= S::kRows) continue;
      if (S::kColumns % kBlockColumns && column >= S::kColumns) continue;
      const int place = S::kIsMamba ? column * S::kRows + row : row * S::kColumns + column;
      Run run;
      if (!Stores) run = *reinterpret_cast<const Run*>(stored + place);
#pragma unroll
      for (int n = first; n < first + Count; ++n) {
        float& held = state_[n / 8][row_at(n)][column_at(n)];
        if (Stores) run.numbers[n - first] = held;
        else held = run.numbers[n - first];
      }
      if (Stores) *reinterpret_cast<Run*>(stored + place) = run;
    }
  }

  const Recurrence& a_;
  const int batch_, head_, first_column_;
  float bias_, rate_, skip_; // Mamba-2's
  Fetched fetched_[S::kTokens / kWarps];
  float state_[kQuads][4][2] = {};
};
