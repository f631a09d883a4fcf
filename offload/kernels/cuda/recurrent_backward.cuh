// The gradients of the convolution and of the gated norm. `S` is a shape from
// recurrent_backward.py.
//
// The tokens are dealt out to a fixed number of parts. Each part leaves its share of the weights'
// gradients in `room`, where they are added up afterwards, so no sum depends on timing.
#pragma once

#include <recurrent.cuh>

// The output's gradient is in the output's place. An input's gradient has that input's type.
struct Reversal : Recurrence {
  Operand gradients[5];
  float* state_gradient;
  float* room;
};

// A thread takes one channel through some runs of `S::kTokens` tokens. `room` is
// [parts][channels][taps + 1], with the bias last, or null.
template <class S> DEVICE void reverse_convolution(const Reversal& a) {
  constexpr int kPast = S::kTaps - 1, kSums = S::kTokens + kPast;
  const int tokens = a.shape[1], channels = a.shape[2], runs = (tokens - 1) / S::kTokens + 1;
  const int channel = blockIdx.x * S::kThreads + threadIdx.x;
  if (channel >= channels) return;
  float weights[S::kTaps], totals[S::kTaps + 1] = {};
  const float bias = fetch_taps<S>(a, channel, weights);
#pragma unroll 1
  for (int run = blockIdx.y; run < a.shape[0] * runs; run += gridDim.y) {
    const int batch = run / runs, first = run % runs * S::kTokens;
    const u32 starts = find_starts<S, kPast + kSums>(a, batch, first - kPast);
    const auto fetch = [&](const Operand& operand, auto type, int token) {
      const bool is_there = token >= 0 && token < tokens;
      return is_there ? to_float(operand.at<decltype(type)>(batch, token, channel)) : 0.f;
    };
    float inputs[kPast + kSums], sums[kSums]; // the latter's gradients
#pragma unroll
    for (int n = 0; n < kPast + kSums; ++n)
      inputs[n] = fetch(a.in[0], typename S::In0(), first + n - kPast);
#pragma unroll
    for (int n = 0; n < kSums; ++n) {
      sums[n] = fetch(a.out, typename S::Out(), first + n);
      if (!a.settings[0]) continue;
      const float sum = convolve_token<S>(inputs, weights, bias, starts, n);
      const float share = __fdividef(1.f, 1.f + expf(-sum));
      sums[n] *= share * (1.f + sum * (1.f - share));
    }
#pragma unroll
    for (int n = 0; n < S::kTokens; ++n) {
      float sum = 0;
#pragma unroll
      for (int tap = 0; tap < S::kTaps; ++tap) {
        const int later = n + kPast - tap;
        if (are_together(starts, n + kPast, later + kPast)) sum += weights[tap] * sums[later];
        if (are_together(starts, n + tap, n + kPast)) totals[tap] += inputs[n + tap] * sums[n];
      }
      totals[S::kTaps] += sums[n];
      if (a.gradients[0].data && first + n < tokens)
        a.gradients[0].store<typename S::In0>(sum, batch, first + n, channel);
    }
  }
  if (!a.room) return;
#pragma unroll
  for (int n = 0; n <= S::kTaps; ++n)
    a.room[(i64(blockIdx.y) * channels + channel) * (S::kTaps + 1) + n] = totals[n];
}

// `S::kLanes` threads share one group of some rows. `room` is [parts][groups][size], or null.
template <class S> DEVICE void reverse_gated_norm(const Reversal& a) {
  constexpr int kInBlock = S::kThreads / S::kLanes;
  const int part = blockIdx.x * kInBlock + threadIdx.x / S::kLanes, group = blockIdx.y;
  const int lane = threadIdx.x % S::kLanes;
  const bool gates_first = a.settings[1], is_sigmoid = a.settings[2];
  float* totals = a.room ? a.room + (i64(part) * gridDim.y + group) * S::kSize : nullptr;
  for (int place = lane; totals && place < S::kSize; place += S::kLanes) totals[place] = 0;
#pragma unroll 1
  for (int row = part; row < a.shape[0]; row += gridDim.x * kInBlock) {
    // Each element is read twice, the second time from the cache, since registers would run out.
    const auto for_each_element = [&](auto act) {
#pragma unroll 1
      for (int place = lane; place < S::kSize; place += S::kLanes) {
        const float gate = to_float(a.in[1].at<typename S::In1>(row, group, place));
        const float share = __fdividef(1.f, 1.f + expf(-gate)), outer = is_sigmoid ? 1.f : gate;
        act(place, to_float(a.in[0].at<typename S::In0>(row, group, place)), outer * share,
            share * (!is_sigmoid + outer * (1.f - share)),
            to_float(a.out.at<typename S::Out>(row, group, place)),
            to_float(a.in[2].at<typename S::In2>(group, place)));
      }
    };
    float squares = 0, along = 0;
    for_each_element([&](int, float x, float factor, float, float out, float weight) {
      const float measured = gates_first ? x * factor : x;
      squares += measured * measured, along += out * weight * x * factor;
    });
    const float scale = rsqrtf(sum_of_lanes<S::kLanes>(squares) / S::kSize + a.settings[0]);
    if (S::kLanes > kWarp) __syncthreads();
    const float pull = -sum_of_lanes<S::kLanes>(along) * scale * scale * scale / S::kSize;
    if (S::kLanes > kWarp) __syncthreads();
    for_each_element([&](int place, float x, float factor, float slope, float out, float weight) {
      const float of_gated = out * weight * scale + (gates_first ? pull * x * factor : 0.f);
      const float of_x = of_gated * factor + (gates_first ? 0.f : pull * x);
      a.gradients[0].store<typename S::In0>(of_x, row, group, place);
      a.gradients[1].store<typename S::In1>(of_gated * x * slope, row, group, place);
      if (totals) totals[place] += out * x * factor * scale;
    });
  }
}
