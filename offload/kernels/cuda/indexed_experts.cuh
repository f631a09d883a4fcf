// A layer's chosen experts for few tokens, each found through a table of the slots in VRAM.
#pragma once

#include <gate.cuh>
#include <tiles.cuh>

constexpr int kMostChoices = 128;

// A matrix in a slot.
struct Part {
  i64 offset, row_bytes;
};

struct Experts {
  const i64 *table, *chosen;
  const void* x;
  const float* weights;
  float *inner, *sums;
  Part gate_part, up_part, down_part; // The first two begin at the first neuron's weights.
  i64 up_bias, down_bias;             // offsets in a slot, or negative if there are none
  int experts, top_k, hidden, width, up_lanes, down_lanes;
  Dtype dtype, bias_dtype;
  Gate gate;
};

// Returns the slot of a token's choice, or null if its expert is absent.
DEVICE const u8* slot_of(const Experts& a, int choice) {
  const u64 expert = __ldg(a.chosen + choice);
  return reinterpret_cast<const u8*>(expert < u64(a.experts) ? __ldg(a.table + expert) : 0);
}

// In the first launch, `blockIdx.x` is a choice and `blockIdx.y` is a tile of neurons. So tokens
// that share an expert read its weights at the same time, and only one of them from VRAM.

DEVICE void write_neuron(const Experts& a, const u8* slot, int neuron, float gate, float up) {
  if (neuron >= a.width) return;
  if (a.up_bias >= 0) {
    const int first = a.gate.interleaved ? 2 * neuron : neuron;
    const int second = first + (a.gate.interleaved ? 1 : a.width);
    gate += read_one(slot + a.up_bias, a.bias_dtype, first);
    if (a.gate.has_up) up += read_one(slot + a.up_bias, a.bias_dtype, second);
  }
  a.inner[i64(blockIdx.x) * a.width + neuron] = a.gate.apply(gate, up);
}

// Multiplies the token's x by the rows that `row_at` gives for the block's tile.
template <class Decoder, int Rows, class RowAt>
DEVICE int multiply_input(const Experts& a, Tile<1>& tile, RowAt row_at) {
  const u8* rows[Rows];
#pragma unroll
  for (int row = 0; row < Rows; ++row) rows[row] = row_at(first_of_team<Rows>(a.up_lanes), row);
  const i64 x_at = i64(blockIdx.x / a.top_k) * a.hidden;
  const auto load = [&](Decoder(&loaded)[Rows], int piece) {
#pragma unroll
    for (int row = 0; row < Rows; ++row) loaded[row].load(rows[row], piece, a.hidden);
  };
  const auto read = [&](int, int piece, int run, float (&x)[kRun]) {
    const int column = Decoder::column(piece, run);
    read_run(a.x, a.dtype, x_at + column, a.hidden - column, x);
  };
  return multiply_rows<Decoder, Rows>(tile, Decoder::pieces(a.hidden), a.up_lanes, load, read);
}

DEVICE const u8* row_of(const Experts& a, const u8* slot, const Part& part, int neuron) {
  return slot + part.offset + min(neuron, a.width - 1) * part.row_bytes;
}

// The gate and up have one encoding, so a team takes both rows of each of its neurons.
template <class Decoder, int Rows> DEVICE void up_in_pairs(const Experts& a, Tile<1>& tile) {
  const u8* slot = slot_of(a, blockIdx.x);
  if (!slot) return;
  const int neurons = kThreads * Rows / 2 >> (__ffs(a.up_lanes) - 1), first = blockIdx.y * neurons;
  const int count = multiply_input<Decoder, Rows>(a, tile, [&](int team, int row) {
    return row_of(a, slot, row % 2 ? a.up_part : a.gate_part, first + team / 2 + row / 2);
  });
  if (const int own = threadIdx.x; own < neurons) {
    const float gate = tile.total(0, 2 * own, count), up = tile.total(0, 2 * own + 1, count);
    write_neuron(a, slot, first + own, gate, up);
  }
}

// The gate's rows are multiplied first, and then up's if there are any.
template <class GateDecoder, class UpDecoder, int Rows, bool HasUp>
DEVICE void up_in_turn(const Experts& a, Tile<1>& tile) {
  const u8* slot = slot_of(a, blockIdx.x);
  if (!slot) return;
  const int neurons = kThreads * Rows >> (__ffs(a.up_lanes) - 1), first = blockIdx.y * neurons;
  const int own = min(int(threadIdx.x), neurons - 1);
  const auto rows_of = [&](const Part& part) {
    return [&](int team, int row) { return row_of(a, slot, part, first + team + row); };
  };
  const int count = multiply_input<GateDecoder, Rows>(a, tile, rows_of(a.gate_part));
  const float gate = tile.total(0, own, count);
  if constexpr (HasUp) multiply_input<UpDecoder, Rows>(a, tile, rows_of(a.up_part));
  if (threadIdx.x < neurons) write_neuron(a, slot, first + own, gate, tile.total(0, own, count));
}

// Plain weights stored [hidden, outputs]. A block takes one piece of the gate and one of up.
template <class GateDecoder, class UpDecoder>
DEVICE void up_transposed(const Experts& a, Tile<1>& tile) {
  const u8* slot = slot_of(a, blockIdx.x);
  if (!slot) return;
  const i64 x_at = i64(blockIdx.x / a.top_k) * a.hidden;
  const int length = a.gate.interleaved ? 2 * a.width : a.width;
  const auto multiply = [&](auto unloaded, const Part& part, int piece) {
    using Decoder = decltype(unloaded);
    const auto load = [&](Decoder& decoder, int input) {
      decoder.load(slot + part.offset + input * part.row_bytes, piece, length);
    };
    const auto read = [&](int, int input) { return read_one(a.x, a.dtype, x_at + input); };
    return multiply_columns<Decoder, 1>(tile, a.hidden, load, read);
  };
  const int count = multiply(GateDecoder(), a.gate_part, blockIdx.y);
  if (a.gate.interleaved) { // One piece has both outputs of 16 neurons.
    const int own = threadIdx.x % kRun;
    const float gate = tile.total(0, 2 * own, count), up = tile.total(0, 2 * own + 1, count);
    if (threadIdx.x < kRun) write_neuron(a, slot, blockIdx.y * kRun + own, gate, up);
    return;
  }
  const int own = threadIdx.x % kPiece;
  const float gate = tile.total(0, own, count);
  if (a.gate.has_up) multiply(UpDecoder(), a.up_part, blockIdx.y);
  if (threadIdx.x < kPiece)
    write_neuron(a, slot, blockIdx.y * kPiece + own, gate, tile.total(0, own, count));
}

// In the second launch, `blockIdx.x` is a token and `blockIdx.y` is a tile of outputs. The present
// experts' rows are taken end to end as one long row, which keeps all lanes busy on short ones.

struct Present {
  const u8* slots[kMostChoices];
  const float* inners[kMostChoices];
  float weights[kMostChoices];
  int count;

  DEVICE void gather(const Experts& a) {
    if (threadIdx.x < kWarp) {
      int found = 0;
      for (int first = 0; first < a.top_k; first += kWarp) {
        const int rank = first + threadIdx.x, choice = blockIdx.x * a.top_k + rank;
        const float weight = rank < a.top_k ? __ldg(a.weights + choice) : 0;
        const u8* slot = rank < a.top_k ? slot_of(a, choice) : nullptr;
        const u32 lanes = __ballot_sync(kWholeWarp, slot != nullptr);
        const int place = found + __popc(lanes & ((1u << threadIdx.x) - 1));
        if (slot)
          slots[place] = slot, weights[place] = weight, inners[place] = a.inner + choice * a.width;
        found += __popc(lanes);
      }
      if (threadIdx.x == 0) count = found;
    }
    __syncthreads();
  }

  DEVICE void write(const Experts& a, int output, float sum) const {
    if (output >= a.hidden) return;
    for (int n = 0; n < count && a.down_bias >= 0; ++n)
      sum += weights[n] * read_one(slots[n] + a.down_bias, a.bias_dtype, output);
    a.sums[i64(blockIdx.x) * a.hidden + output] = sum;
  }
};

template <class Decoder, int Rows>
DEVICE void down_by_rows(const Experts& a, Tile<1>& tile, Present& present) {
  present.gather(a);
  const int outputs = kThreads * Rows >> (__ffs(a.down_lanes) - 1), first = blockIdx.y * outputs;
  const int pieces = Decoder::pieces(a.width), own = first + first_of_team<Rows>(a.down_lanes);
  i64 offsets[Rows];
#pragma unroll
  for (int row = 0; row < Rows; ++row)
    offsets[row] = a.down_part.offset + min(own + row, a.hidden - 1) * a.down_part.row_bytes;
  const u32 reciprocal = (1u << 31) / pieces + 1;
  const auto expert_of = [&](u32 piece) { return int(u64(piece) * reciprocal >> 31); };
  const auto load = [&](Decoder(&loaded)[Rows], int piece) {
    const int expert = expert_of(piece);
    const u8* slot = present.slots[expert];
#pragma unroll
    for (int row = 0; row < Rows; ++row)
      loaded[row].load(slot + offsets[row], piece - expert * pieces, a.width);
  };
  const auto read = [&](int, int piece, int run, float (&x)[kRun]) {
    const int expert = expert_of(piece);
    const int column = Decoder::column(piece - expert * pieces, run);
    read_run(present.inners[expert], kFloat32, column, a.width - column, x);
#pragma unroll
    for (int n = 0; n < kRun; ++n) x[n] *= present.weights[expert];
  };
  const int count =
      multiply_rows<Decoder, Rows>(tile, present.count * pieces, a.down_lanes, load, read);
  if (threadIdx.x < outputs)
    present.write(a, first + threadIdx.x, tile.total(0, threadIdx.x, count));
}

template <class Decoder>
DEVICE void down_transposed(const Experts& a, Tile<1>& tile, Present& present) {
  present.gather(a);
  const auto load = [&](Decoder& decoder, int input) {
    const int expert = input / a.width, neuron = input % a.width;
    decoder.load(row_of(a, present.slots[expert], a.down_part, neuron), blockIdx.y, a.hidden);
  };
  const auto read = [&](int, int input) {
    const int expert = input / a.width, neuron = input % a.width;
    return present.weights[expert] * __ldg(present.inners[expert] + neuron);
  };
  const int count = multiply_columns<Decoder, 1>(tile, present.count * a.width, load, read);
  if (threadIdx.x < kPiece)
    present.write(a, blockIdx.y * kPiece + threadIdx.x, tile.total(0, threadIdx.x, count));
}
