// A feed-forward block that skips neurons for one token, by the rule of csrc/kernels/neurons.h.
#pragma once

#include <gate.cuh>
#include <tiles.cuh>

constexpr int kWarps = kThreads / kWarp;

// As in csrc/kernels/neurons.h. Whole numbers add up to the same in any order.
struct NeuronCounts {
  u64 neurons, active, dense_bytes, used_bytes;
};

DEVICE float above(float value, float limit) { return fabsf(value) <= limit ? 0 : value; }

// Every lane of the warp calls it.
DEVICE void count_lanes(u64* count, bool is_counted) {
  const u32 lanes = __ballot_sync(kWholeWarp, is_counted);
  if (lanes && threadIdx.x % kWarp == 0) atomicAdd(count, u64(__popc(lanes)));
}

// From the gate's values to the activations that are kept. The others become zero.
struct Activation {
  const void *gates, *ups; // `ups` is null unless they are known already
  void* inner;
  const float *gate_limits, *limits;
  NeuronCounts* counts;
  i64 dense_bytes, whole_bytes; // The last are of the matrices that skip nothing.
  const void* x;                // From here to `lanes`, only `wanted_up` reads them.
  const u8* up;
  const void* up_bias; // or null
  i64 row_bytes;
  Dtype x_dtype;
  int hidden, lanes;
  int width;
  Dtype dtype; // of the gates, the ups and the inner values
  Gate gate;

  // Returns zero if the neuron's up row is not wanted.
  DEVICE float of_gate(int neuron) const {
    const float value = gate.activation(read_one(gates, dtype, neuron));
    return gate.has_up ? above(value, __ldg(gate_limits + neuron)) : value;
  }

  // Returns whether the neuron is active.
  DEVICE bool write(int neuron, float activation, float up_value) const {
    if (gate.has_up && activation != 0) activation *= gate.up_factor(up_value);
    activation = above(activation, __ldg(limits + neuron));
    write_one(inner, dtype, neuron, activation);
    return activation != 0;
  }

  DEVICE void count_call() const {
    if (blockIdx.x || blockIdx.y || threadIdx.x) return;
    atomicAdd(&counts->neurons, u64(width));
    atomicAdd(&counts->dense_bytes, u64(dense_bytes));
    atomicAdd(&counts->used_bytes, u64(whole_bytes));
  }
};

// A thread takes one neuron.
DEVICE void activate(const Activation& a) {
  const int neuron = blockIdx.x * kThreads + threadIdx.x;
  bool is_active = false;
  if (neuron < a.width) {
    const float up = a.ups ? read_one(a.ups, a.dtype, neuron) : 0;
    is_active = a.write(neuron, a.of_gate(neuron), up);
  }
  count_lanes(&a.counts->active, is_active);
  a.count_call();
}

// Those of a block's kThreads neurons whose threads want them, in their order.
struct Wanted {
  u32 lanes[kWarps];
  u8 places[kThreads];

  // Every thread calls it. Returns how many there are.
  DEVICE int gather(bool is_wanted) {
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    const u32 own = __ballot_sync(kWholeWarp, is_wanted);
    if (lane == 0) lanes[warp] = own;
    __syncthreads();
    int count = 0, place = __popc(own & ((1u << lane) - 1));
#pragma unroll
    for (int n = 0; n < kWarps; ++n) {
      count += __popc(lanes[n]);
      if (n < warp) place += __popc(lanes[n]);
    }
    if (is_wanted) places[place] = threadIdx.x;
    __syncthreads();
    return count;
  }
};

// Multiplies x by the up rows that are wanted. `blockIdx.x` is a group of kThreads neurons,
// and `blockIdx.y` is a tile of its wanted rows. So the tiles are full, and spare blocks end at
// once.
template <class Decoder, int Rows>
DEVICE void wanted_up(const Activation& a, Tile<1>& tile, Wanted& wanted) {
  const int group = blockIdx.x * kThreads, own = group + threadIdx.x;
  const bool is_wanted = own < a.width && a.of_gate(own) != 0;
  const int total = wanted.gather(is_wanted);
  if (blockIdx.y == 0) {
    if (own < a.width && !is_wanted) a.write(own, 0, 0);
    if (threadIdx.x == 0) atomicAdd(&a.counts->used_bytes, u64(total * a.row_bytes));
    a.count_call();
  }
  const int size = kThreads * Rows >> (__ffs(a.lanes) - 1), first = blockIdx.y * size;
  if (first >= total) return;

  const u8* rows[Rows]; // A team beyond the list repeats its last row, which the cache then has.
#pragma unroll
  for (int row = 0; row < Rows; ++row) {
    const int place = min(first + first_of_team<Rows>(a.lanes) + row, total - 1);
    rows[row] = a.up + (group + wanted.places[place]) * a.row_bytes;
  }
  const auto load = [&](Decoder(&loaded)[Rows], int piece) {
#pragma unroll
    for (int row = 0; row < Rows; ++row) loaded[row].load(rows[row], piece, a.hidden);
  };
  const auto read = [&](int, int piece, int run, float (&x)[kRun]) {
    const int column = Decoder::column(piece, run);
    read_run(a.x, a.x_dtype, column, a.hidden - column, x);
  };
  const int count =
      multiply_rows<Decoder, Rows>(tile, Decoder::pieces(a.hidden), a.lanes, load, read);

  bool is_active = false;
  if (const int row = threadIdx.x; row < size && first + row < total) {
    const int neuron = group + wanted.places[first + row];
    const float bias = a.up_bias ? read_one(a.up_bias, a.x_dtype, neuron) : 0;
    is_active = a.write(neuron, a.of_gate(neuron), tile.total(0, row, count) + bias);
  }
  count_lanes(&a.counts->active, is_active);
}

// From the activations to the outputs, by a last matrix that has a row for each neuron.
struct Outputs {
  const float* inner;
  const u8* down;
  float* sums;      // [shares][hidden]
  const void* bias; // or null
  void* out;
  NeuronCounts* counts;
  i64 row_bytes;
  int hidden, width, shares, share_rows;
  Dtype dtype; // of the bias and of `out`
};

// The odd stride avoids bank conflicts.
using WarpSums = float[kWarps][kWarp][kPiece + 1];

// Adds up the active rows of one share of the neurons, which is `blockIdx.y`. A lane has one piece
// of each row, so a warp reads consecutive bytes, and the warps take 32 neurons each in turn.
template <class Decoder> DEVICE void add_active(const Outputs& a, WarpSums& by_warp) {
  static_assert(Decoder::kSpread == kPiece && !Decoder::kHasMinimum, "only scaled, plain pieces");
  constexpr int kAtOnce = 2;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int piece = min(int(blockIdx.x) * kWarp + lane, Decoder::pieces(a.hidden) - 1);
  const int start = blockIdx.y * a.share_rows, end = min(start + a.share_rows, a.width);
  float sums[kPiece] = {};
  int rows = 0;
#pragma unroll 1
  for (int first = start + warp * kWarp; first < end; first += kThreads) {
    const float own = first + lane < end ? __ldg(a.inner + first + lane) : 0;
    u32 left = __ballot_sync(kWholeWarp, own != 0);
    rows += __popc(left);
#pragma unroll 1
    while (left) {
      Decoder loaded[kAtOnce];
      float activations[kAtOnce];
      const int count = __popc(left);
      int place = 0;
#pragma unroll
      for (int step = 0; step < kAtOnce; ++step) {
        if (left) place = __ffs(left) - 1;
        left &= left - 1;
        loaded[step].load(a.down + (first + place) * a.row_bytes, piece, a.hidden);
        activations[step] = __shfl_sync(kWholeWarp, own, place);
      }
#pragma unroll
      for (int step = 0; step < kAtOnce; ++step) {
        if (step >= count) break;
#pragma unroll
        for (int run = 0; run < 2; ++run) {
          const Run decoded = loaded[step].decode(run);
          const float factor = decoded.scale * activations[step];
#pragma unroll
          for (int n = 0; n < kRun; ++n) sums[run * kRun + n] += decoded.codes[n] * factor;
        }
      }
    }
  }
  if (blockIdx.x == 0 && lane == 0) atomicAdd(&a.counts->used_bytes, u64(rows * a.row_bytes));

#pragma unroll
  for (int n = 0; n < kPiece; ++n) by_warp[warp][lane][n] = sums[n];
  __syncthreads();
  for (int own = warp; own < kWarp; own += kWarps) {
    const int output = (blockIdx.x * kWarp + own) * kPiece + lane;
    float sum = 0;
#pragma unroll
    for (int n = 0; n < kWarps; ++n) sum += by_warp[n][own][lane];
    if (output < a.hidden) a.sums[blockIdx.y * a.hidden + output] = sum;
  }
}

// Adds the shares in their order. A thread takes one output.
DEVICE void add_shares(const Outputs& a) {
  const int output = blockIdx.x * kThreads + threadIdx.x;
  if (output >= a.hidden) return;
  float sum = a.bias ? read_one(a.bias, a.dtype, output) : 0;
#pragma unroll 8
  for (int share = 0; share < a.shares; ++share) sum += __ldg(a.sums + share * a.hidden + output);
  write_one(a.out, a.dtype, output, sum);
}
