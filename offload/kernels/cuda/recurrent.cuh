// The operations of csrc/kernels/recurrent.h, each in one launch for any number of tokens.
//
// `S` is a shape from recurrent.py. It names the type of each input, as `In0` to `In6`.
#pragma once

#include <common.cuh>

constexpr float kLengthEpsilon = 1e-6f;

struct Operand {
  void* data;
  i64 strides[4];

  template <class T> DEVICE T& at(int i, int j = 0, int k = 0, int l = 0) const {
    return static_cast<T*>(data)[i * strides[0] + j * strides[1] + k * strides[2] + l * strides[3]];
  }
  template <class T, class... Indices> DEVICE void store(float value, Indices... indices) const {
    at<T>(indices...) = from_float<T>(value);
  }
};

struct Recurrence {
  Operand in[7], out;
  void* state;
  void* const* state_in_vram; // Where it is null, the field before it serves.
  int shape[4];               // of the output
  int heads_for_a_key;
  float settings[3];

  template <class T> DEVICE T* find_state() const {
    return static_cast<T*>(state_in_vram ? *state_in_vram : state);
  }
};

// Returns a bit for each of some tokens, from the lowest, that is set if it starts a packed
// sequence.
template <class S, int Count> DEVICE u32 find_starts(const Recurrence& a, int batch, int first) {
  static_assert(Count <= 32);
  u32 starts = 0;
  if constexpr (S::kIsPacked) {
#pragma unroll
    for (int n = 0; n < Count; ++n)
      if (first + n >= 0 && first + n < a.shape[1])
        starts |= u32(to_float(a.in[3].at<typename S::In3>(batch, first + n)) != 0) << n;
  }
  return starts;
}

// Whether two of those tokens, of which the first is not the later, are of one sequence.
DEVICE bool are_together(u32 starts, int first, int second) {
  return !(starts >> (first + 1) & ((1u << (second - first)) - 1));
}

// Fills a channel's weights, and returns its bias.
template <class S> DEVICE float fetch_taps(const Recurrence& a, int channel, float* weights) {
#pragma unroll
  for (int tap = 0; tap < S::kTaps; ++tap)
    weights[tap] = to_float(a.in[1].at<typename S::In1>(channel, tap));
  return a.in[2].data ? to_float(a.in[2].at<typename S::In2>(channel)) : 0.f;
}

// Returns the sum, before any SiLU, whose oldest input is the n-th.
template <class S>
DEVICE float convolve_token(const float* inputs, const float* weights, float sum, u32 starts,
                            int n) {
#pragma unroll
  for (int tap = 0; tap < S::kTaps; ++tap)
    if (are_together(starts, n + tap, n + S::kTaps - 1)) sum += weights[tap] * inputs[n + tap];
  return sum;
}

// A thread takes one channel through `S::kTokens` tokens. Only the first of them needs the state,
// so that one also writes the new state.
template <class S> DEVICE void convolve(const Recurrence& a) {
  constexpr int kPast = S::kTaps - 1;
  const int tokens = a.shape[1], channels = a.shape[2], batch = blockIdx.y;
  const int across = (channels - 1) / S::kThreads + 1, first = blockIdx.x / across * S::kTokens;
  const int channel = blockIdx.x % across * S::kThreads + threadIdx.x;
  if (channel >= channels) return;
  auto* state = first ? nullptr : a.find_state<typename S::State>();
  if (state) state += (i64(batch) * channels + channel) * S::kTaps;
  const auto* x = &a.in[0].at<typename S::In0>(batch, 0, channel);
  const auto input = [&](int token) {
    if (token < 0) return state ? to_float(state[S::kTaps + token]) : 0.f;
    return to_float(x[min(token, tokens - 1) * a.in[0].strides[1]]);
  };
  float inputs[kPast + S::kTokens], weights[S::kTaps], latest[S::kTaps];
#pragma unroll
  for (int n = 0; n < kPast + S::kTokens; ++n) inputs[n] = input(first + n - kPast);
  const float bias = fetch_taps<S>(a, channel, weights);
  if (state) {
#pragma unroll
    for (int tap = 0; tap < S::kTaps; ++tap)
      latest[tap] = S::kTokens == 1 ? inputs[tap] : input(tokens - S::kTaps + tap);
#pragma unroll
    for (int tap = 0; tap < S::kTaps; ++tap)
      state[tap] = from_float<typename S::State>(latest[tap]);
  }
  const u32 starts = find_starts<S, kPast + S::kTokens>(a, batch, first - kPast);
  auto* out = &a.out.at<typename S::Out>(batch, first, channel);
#pragma unroll
  for (int n = 0; n < S::kTokens; ++n) {
    float sum = convolve_token<S>(inputs, weights, bias, starts, n);
    if (a.settings[0]) sum = __fdividef(sum, 1.f + expf(-sum));
    if (first + n < tokens) out[n * a.out.strides[1]] = from_float<typename S::Out>(sum);
  }
}

// The lanes are one warp, or a whole block. A block must meet at a barrier before it sums again.
template <int Lanes> DEVICE float sum_of_lanes(float value) {
  value = warp_sum(value);
  if constexpr (Lanes > kWarp) {
    __shared__ float of_warp[Lanes / kWarp];
    if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = warp_sum<Lanes / kWarp>(of_warp[threadIdx.x % (Lanes / kWarp)]);
  }
  return value;
}

// `S::kLanes` threads share one group of one row, and hold it in their registers.
template <class S> DEVICE void norm_gated(const Recurrence& a) {
  constexpr int kEach = (S::kSize - 1) / S::kLanes + 1;
  const int task = blockIdx.x * (S::kThreads / S::kLanes) + threadIdx.x / S::kLanes;
  const int row = task / a.shape[1], group = task % a.shape[1], lane = threadIdx.x % S::kLanes;
  if (row >= a.shape[0]) return;
  float held[kEach], squares = 0;
#pragma unroll
  for (int n = 0; n < kEach; ++n) {
    const int place = min(lane + n * S::kLanes, S::kSize - 1);
    const float x = to_float(a.in[0].at<typename S::In0>(row, group, place));
    const float gate = to_float(a.in[1].at<typename S::In1>(row, group, place));
    const float gated = x * __fdividef(a.settings[2] ? 1.f : gate, 1.f + expf(-gate));
    const float measured = a.settings[1] ? gated : x;
    squares += lane + n * S::kLanes < S::kSize ? measured * measured : 0.f;
    held[n] = gated * to_float(a.in[2].at<typename S::In2>(group, place));
  }
  const float scale = rsqrtf(sum_of_lanes<S::kLanes>(squares) / S::kSize + a.settings[0]);
#pragma unroll
  for (int n = 0; n < kEach; ++n)
    if (const int place = lane + n * S::kLanes; place < S::kSize)
      a.out.at<typename S::Out>(row, group, place) = from_float<typename S::Out>(held[n] * scale);
}
