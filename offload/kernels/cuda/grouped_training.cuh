// The steps of training a group of experts. Each takes all the experts in one launch.
//
// A pair is a place in the flattened choices, and so names a token and one of its experts.
#pragma once

#include <activations.cuh>
#include <gate.cuh>
#include <transposed_matmul.cuh>

// Some of one expert's pairs, and its weights, or those of their stored rows that lie in one page.
struct GroupTile {
  u8* address;
  int expert;
  int first, count; // in the list of pairs
  int first_row, rows;
};

// Activations with a row for each pair, or for each token.
struct Operand {
  void* values;
  i64 stride;
  int pairs_in_row, length;

  template <class T> DEVICE T* row(int pair) const {
    return static_cast<T*>(values) + pair / pairs_in_row * stride;
  }
};

// A matrix for each expert: in one tensor from `first` on, or else at an offset from its address.
struct Stack {
  u8* first;
  i64 offset, to_next_row;

  DEVICE u8* of(const GroupTile& tile) const {
    return first ? first + tile.expert * offset : tile.address + offset;
  }
};

struct Group {
  const GroupTile* tiles;
  const int* pairs;

  DEVICE int pair(const GroupTile& tile, int place) const {
    return __ldg(pairs + tile.first + place);
  }
};

// Reads a piece of float32 only as it is decoded, since a lane has no registers for four whole
// ones.
template <bool IsAligned> struct LateFloats : Blocks<kPiece, kPiece * sizeof(float)> {
  const float* values;
  int count;

  DEVICE void load(const u8* row, u32 piece, int length) {
    values = reinterpret_cast<const float*>(block_of(row, piece)), count = length - piece * kPiece;
    prefetch_to_l2(values);
  }

  DEVICE Run decode(int run) const {
    Run result = {{}, 1, 0};
    Span<kRun * sizeof(float), 16, true> bits;
    if constexpr (IsAligned) bits.load(reinterpret_cast<const u8*>(values + run * kRun));
#pragma unroll
    for (int n = 0; n < kRun; ++n) {
      if constexpr (IsAligned) result.codes[n] = __uint_as_float(bits.words[n]);
      else if (run * kRun + n < count) result.codes[n] = __ldg(values + run * kRun + n);
    }
    return result;
  }
};

template <class Decoder> struct AlongRows {
  using Type = Decoder;
};
template <bool IsAligned> struct AlongRows<Plain<IsAligned, float>> {
  using Type = LateFloats<IsAligned>;
};

struct GroupedProduct {
  Group group;
  Operand x, out, low; // `low` has a column for each of LoRA's ranks, or none
  Stack weights, factor;
  const float* routing; // If given, each pair's result is multiplied by its element.
  i64 bias;             // an offset from an expert's address, or negative if there is none
  int output_tiles;
  int adds; // to a result in float32, in any order, or else it sets one of x's type
  Dtype bias_dtype;
  float scale;
};

template <class T, bool IsAligned>
DEVICE Tokens<T, IsAligned> tokens_of(const Group& group, const GroupTile& tile, const Operand& x,
                                      int first_column, int columns) {
  const auto row_of = [&](int place) { return group.pair(tile, place) / x.pairs_in_row; };
  return Tokens<T, IsAligned>(static_cast<const T*>(x.values) + first_column, x.stride, tile.count,
                              columns, row_of);
}

// Computes x times the weights, plus `low` times the factor, plus the bias. The stored rows are the
// inputs if it `IsTransposed`, and else the outputs.
template <class T, bool IsAligned, class Decoder, class FactorDecoder, bool IsTransposed>
DEVICE void grouped_product(const GroupedProduct& a) {
  __shared__ SharedTiles<T> shared;
  const GroupTile tile = a.group.tiles[blockIdx.x / a.output_tiles];
  const int output_tile = blockIdx.x % a.output_tiles;
  const int inputs = IsTransposed ? min(a.x.length, tile.rows) : a.x.length;
  const int outputs = IsTransposed ? a.out.length : min(a.out.length, tile.rows);
  if (output_tile * kTileThreads >= outputs) return;
  const auto tokens =
      tokens_of<T, IsAligned>(a.group, tile, a.x, IsTransposed ? tile.first_row : 0, inputs);
  const u8* stored = a.weights.of(tile);
  Sums<T> sums[2];
  if constexpr (IsTransposed) {
    add_across_rows<Decoder>(sums, shared, tokens, stored, a.weights.to_next_row, outputs,
                             output_tile);
  } else {
    const Strides strides = {0, a.weights.to_next_row, 0};
    const auto side = [&](int shift) {
      const int first = output_tile * kTileThreads + first_of_warp() + shift;
      using Own = typename AlongRows<Decoder>::Type;
      return Side<Own>(stored, strides, first, outputs, [](int) { return 0.f; });
    };
    sum_along_rows(sums, shared.stages, tokens, side(0), side(kSideRows));
  }
  if (a.low.length) {
    const auto low = tokens_of<T, false>(a.group, tile, a.low, 0, a.low.length);
    add_across_rows<FactorDecoder>(sums, shared, low, a.factor.of(tile), a.factor.to_next_row,
                                   outputs, output_tile);
  }
  write_sums(sums, tile.count, output_tile, outputs, [&](int place) {
    const int pair = a.group.pair(tile, place), shift = IsTransposed ? 0 : tile.first_row;
    const float scale = a.routing ? a.scale * __ldg(a.routing + pair) : a.scale;
    const i64 start = pair / a.out.pairs_in_row * a.out.stride + shift;
    return [&a, &tile, scale, start](int output, float sum) {
      if (a.bias >= 0) sum += read_one(tile.address + a.bias, a.bias_dtype, output);
      if (a.adds) atomicAdd(static_cast<float*>(a.out.values) + start + output, scale * sum);
      else static_cast<T*>(a.out.values)[start + output] = from_float<T>(scale * sum);
    };
  });
}

struct GroupedOuter {
  Group group; // Each tile has all of an expert's pairs.
  Operand left, right;
  Stack out; // of float32, with a row for each column of `left`
  int row_tiles, column_tiles;
};

// Adds the product of two slabs whose rows are pairs. Its tokens are left's columns from `shift`.
template <class T>
DEVICE void add_outer(Sums<T> (&sums)[2], Slab<T>& left, Slab<T>& right, int shift, int count) {
  if constexpr (sizeof(T) == 4) {
#pragma unroll 4
    for (int row = 0; row < kSlabRows; ++row)
      right.add_row(sums, row, [&](int token) { return left.value(row, shift + token); });
  } else {
    u32 pairs[2][2][4];
    right.read_turned(pairs);
#pragma unroll
    for (int n = 0; n < kTileTokens<T> / kFragment; ++n) {
      if (n && n * kFragment >= count) break;
      u32 x[4];
      load_four_matrices<true>(x, &left.at(threadIdx.x % kWarp, n));
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        multiply_add<kIsBf16<T>>(sums[side].sums[n], pairs[side][0], x[0], x[1]);
        multiply_add<kIsBf16<T>>(sums[side].sums[n], pairs[side][1], x[2], x[3]);
      }
    }
  }
}

// Adds left's transpose times right, over each expert's pairs, to that expert's matrix. One block
// has each element, so the sums do not vary by run.
template <class T, class Left, class Right> DEVICE void grouped_outer(const GroupedOuter& a) {
  __shared__ Slab<T> slabs[2];
  const int in_tile = blockIdx.x % (a.row_tiles * a.column_tiles);
  const GroupTile tile = a.group.tiles[blockIdx.x / (a.row_tiles * a.column_tiles)];
  const int first = in_tile / a.column_tiles * kTileTokens<T>, columns = in_tile % a.column_tiles;
  const int rows = min(a.left.length, tile.rows), count = min(kTileTokens<T>, rows - first);
  if (count <= 0) return;
  const int left_piece = min(first / kPiece + piece_in_step(), Left::pieces(rows) - 1);
  const int right_piece = min(4 * columns + piece_in_step(), Right::pieces(a.right.length) - 1);
  Left left;
  Right right;
  const auto load = [&](int start) {
    const int pair = a.group.pair(tile, min(start + row_in_slab(), tile.count - 1));
    left.load(reinterpret_cast<const u8*>(a.left.row<T>(pair) + tile.first_row), left_piece, rows);
    right.load(reinterpret_cast<const u8*>(a.right.row<T>(pair)), right_piece, a.right.length);
  };
  Sums<T> sums[2];
  load(0);
#pragma unroll 1
  for (int start = 0; start < tile.count; start += kSlabRows) {
    const bool is_there = start + row_in_slab() < tile.count;
    if (start) __syncthreads();
    slabs[0].fill(left, is_there), slabs[1].fill(right, is_there);
    if (start + kSlabRows < tile.count) load(start + kSlabRows);
    __syncthreads();
    add_outer(sums, slabs[0], slabs[1], first % kPiece, count);
  }
  write_sums(sums, count, columns, a.right.length, [&](int own) {
    float* row = reinterpret_cast<float*>(a.out.of(tile) + (first + own) * a.out.to_next_row);
    return [=](int column, float sum) { row[column] += sum; };
  });
}

struct GroupedGate {
  Group group;
  const void* products; // the first matmul's, by pair
  void* inner;
  // The rest serves only backward.
  void* for_products;
  Operand gradient; // of the layer's result
  const float* routing;
  float* for_routing;
  i64 down_bias;
  int width, blocks_in_tile;
  Dtype bias_dtype;
  Gate gate;
};

// Gives each warp a pair, and calls `use(tile, pair, each_neuron)`. That takes a function of a
// neuron's place in `inner`, and those of its gate and up in `products`.
template <class Use> DEVICE void for_pair(const GroupedGate& a, Use use) {
  const GroupTile tile = a.group.tiles[blockIdx.x / a.blocks_in_tile];
  const int place = (blockIdx.x % a.blocks_in_tile * kTileThreads + threadIdx.x) / kWarp;
  if (place >= tile.count) return;
  const int pair = a.group.pair(tile, place), step = a.gate.interleaved ? 2 : 1;
  const int to_up = a.gate.interleaved ? 1 : a.gate.has_up * a.width;
  const i64 first = i64(pair) * a.width;
  use(tile, pair, [&](auto visit) {
    for (int neuron = threadIdx.x % kWarp; neuron < a.width; neuron += kWarp) {
      const i64 gate = first * (1 + a.gate.has_up) + neuron * step;
      visit(first + neuron, gate, gate + to_up);
    }
  });
}

template <class T> DEVICE void grouped_gate(const GroupedGate& a) {
  const T* products = static_cast<const T*>(a.products);
  for_pair(a, [&](const GroupTile&, int, auto each_neuron) {
    each_neuron([&](i64 neuron, i64 gate, i64 up) {
      const float value = a.gate.apply(to_float(products[gate]), to_float(products[up]));
      static_cast<T*>(a.inner)[neuron] = from_float<T>(value);
    });
  });
}

// `inner` comes with its gradient for a routing weight of one, and leaves with its values times the
// routing weight, which is what the gradients of the second matmul's weights need.
template <class T> DEVICE void grouped_gate_backward(const GroupedGate& a) {
  const T* products = static_cast<const T*>(a.products);
  T *inner = static_cast<T*>(a.inner), *for_products = static_cast<T*>(a.for_products);
  for_pair(a, [&](const GroupTile& tile, int pair, auto each_neuron) {
    const float weight = __ldg(a.routing + pair);
    float total = 0;
    each_neuron([&](i64 neuron, i64 gate_place, i64 up_place) {
      const float gate = to_float(products[gate_place]), up = to_float(products[up_place]);
      const float active = a.gate.activation(gate), given = to_float(inner[neuron]);
      const float factor = a.gate.has_up ? a.gate.up_factor(up) : 1, scaled = weight * given;
      total += given * active * factor;
      inner[neuron] = from_float<T>(weight * active * factor);
      for_products[gate_place] = from_float<T>(scaled * factor * a.gate.activation_slope(gate));
      if (a.gate.has_up)
        for_products[up_place] = from_float<T>(scaled * active * a.gate.up_slope(up));
    });
    if (a.down_bias >= 0)
      for (int n = threadIdx.x % kWarp; n < a.gradient.length; n += kWarp)
        total += to_float(a.gradient.row<T>(pair)[n]) *
                 read_one(tile.address + a.down_bias, a.bias_dtype, n);
    total = warp_sum(total);
    if (threadIdx.x % kWarp == 0) a.for_routing[pair] = total;
  });
}
