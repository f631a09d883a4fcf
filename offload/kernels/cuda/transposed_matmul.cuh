// Multiplies many tokens by a weight whose stored rows are the inputs, as a backward pass does.
//
// A block takes up to `kTileTokens` tokens and 128 columns, and has its sums where matmul.cuh has
// them. Packed weights can be decoded only along their rows, so they pass through shared memory, a
// slab of 32 rows at a time, from which the tensor cores read them transposed.
#pragma once

#include <matmul.cuh>

constexpr int kSlabRows = kTileThreads / 4, kSlabsInStep = kStep / kSlabRows;

DEVICE int row_in_slab() { return threadIdx.x / 4; }
// Returns the first of the 32 columns that this warp has of the block's 128.
DEVICE int first_of_warp() { return threadIdx.x / kWarp * 2 * kSideRows; }

// Decoded rows. Each thread fills in one piece. The vectors are shuffled as a Stage's are.
template <class T> struct Slab {
  uint4 vectors[kSlabRows][kStep / kVector<T>];

  DEVICE uint4& at(int row, int n) {
    if constexpr (sizeof(T) == 4) return vectors[row][n ^ n >> 3 ^ (row & 1) * 4];
    else return vectors[row][n ^ (n >> 3) * 6 ^ (row & 7)];
  }

  DEVICE float value(int row, int column) {
    return reinterpret_cast<const float*>(&at(row, column / 4))[column % 4];
  }

  template <class Decoder> DEVICE void fill(const Decoder& loaded, bool is_there = true) {
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const Run decoded = loaded.decode(run);
      const auto word = [&](int n) -> u32 {
        if (!is_there) return 0;
        if constexpr (sizeof(T) == 4) return __float_as_uint(weight_of<Decoder>(decoded, n));
        else
          return pair_of<kIsBf16<T>>(weight_of<Decoder>(decoded, 2 * n),
                                     weight_of<Decoder>(decoded, 2 * n + 1));
      };
      const int first = Decoder::column(piece_in_step(), run) / kVector<T>;
#pragma unroll
      for (int n = 0; n < kRun / kVector<T>; ++n)
        at(row_in_slab(), first + n) = {word(4 * n), word(4 * n + 1), word(4 * n + 2),
                                        word(4 * n + 3)};
    }
  }

  // Reads the warp's columns as `multiply_add` takes them, by side and by each half of the rows.
  DEVICE void read_turned(u32 (&pairs)[2][2][4]) {
    const int matrix = threadIdx.x % kWarp / 8, row = matrix / 2 * 8 + threadIdx.x % 8;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const int vector = first_of_warp() / 8 + n / 2 * 2 + matrix % 2;
      load_four_matrices<true>(pairs[n / 2][n % 2], &at(n % 2 * 16 + row, vector));
    }
  }

  // In float32, adds one row times `x_of(token)` to the lane's sums.
  template <class XOf> DEVICE void add_row(Sums<float> (&sums)[2], int row, XOf x_of) {
    float weights[4];
#pragma unroll
    for (int n = 0; n < 4; ++n) weights[n] = value(row, first_of_warp() + 8 * n + row_in_side());
#pragma unroll
    for (int own = 0; own < 2 * kTileTokens<float> / kFragment; ++own) {
      const float x = x_of(own / 2 * kFragment + 2 * piece_in_step() + own % 2);
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        float& sum = sums[n / 2].at(own / 2, n % 2, own % 2);
        sum = fmaf(weights[n], x, sum);
      }
    }
  }
};

template <class T> struct SharedTiles {
  Stage<T> stages[2];
  Slab<T> slabs[2];
};

// In 16 bits, a slab has eight of each 32 rows of a step, so that a lane finds all the x that it
// needs in one vector. This is how far apart the first rows of a step's slabs are.
template <class T> constexpr int kSlabShift = sizeof(T) == 4 ? kSlabRows : 8;

// Returns the stored row that this thread decodes for a slab.
template <class T> DEVICE int row_for_slab(int slab) {
  const int own = row_in_slab(), first = slab / kSlabsInStep * kStep;
  const int place = sizeof(T) == 4 ? own : own % 8 / 2 * 32 + own / 8 * 2 + own % 2;
  return first + slab % kSlabsInStep * kSlabShift<T> + place;
}

// Adds a slab, which is this `part` of the stage's step.
template <class T>
DEVICE void add_slab(Sums<T> (&sums)[2], Slab<T>& slab, Stage<T>& stage, int part, int count) {
  if constexpr (sizeof(T) == 4) {
#pragma unroll 4
    for (int row = 0; row < kSlabRows; ++row)
      slab.add_row(sums, row, [&](int token) {
        const uint4& x = stage.at(token, (part * kSlabRows + row) / 4);
        return reinterpret_cast<const float*>(&x)[row % 4];
      });
  } else {
    u32 pairs[2][2][4];
    slab.read_turned(pairs);
#pragma unroll
    for (int n = 0; n < kTileTokens<T> / kFragment; ++n) {
      if (n && n * kFragment >= count) break;
      const uint4 x = stage.at(n * kFragment + row_in_side(), 4 * piece_in_step() + part);
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        multiply_add<kIsBf16<T>>(sums[side].sums[n], pairs[side][0], x.x, x.y);
        multiply_add<kIsBf16<T>>(sums[side].sums[n], pairs[side][1], x.z, x.w);
      }
    }
  }
}

// Adds the tokens times the `tile`th 128 columns of stored rows, of which there is one for each
// input. Rows and pieces past the last repeat it: the first meet zeros, and the second are dropped.
template <class Decoder, class T, bool IsAligned>
DEVICE void add_across_rows(Sums<T> (&sums)[2], SharedTiles<T>& shared,
                            const Tokens<T, IsAligned>& tokens, const u8* stored, i64 row_bytes,
                            int length, int tile) {
  const int inputs = tokens.inputs, in_last = (inputs % kStep + kSlabShift<T> - 1) / kSlabShift<T>;
  const int slabs = inputs / kStep * kSlabsInStep + min(in_last, kSlabsInStep);
  const int piece = min(4 * tile + piece_in_step(), Decoder::pieces(length) - 1);
  Decoder loaded;
  const auto load = [&](int slab) {
    loaded.load(stored + min(row_for_slab<T>(slab), inputs - 1) * row_bytes, piece, length);
  };
  load(0);
  __syncthreads(); // An earlier product may still be reading the shared memory.
  tokens.start_staging(shared.stages[0], 0);
#pragma unroll 1
  for (int slab = 0; slab < slabs; ++slab) {
    const int step = slab / kSlabsInStep, part = slab % kSlabsInStep;
    shared.slabs[slab % 2].fill(loaded);
    if (slab + 1 < slabs) load(slab + 1);
    if (!part) await_copy_groups<0>();
    __syncthreads(); // This slab and its stage are whole, and no warp still reads the others.
    if (!part && (step + 1) * kStep < inputs)
      tokens.start_staging(shared.stages[(step + 1) % 2], step + 1);
    add_slab(sums, shared.slabs[slab % 2], shared.stages[step % 2], part, tokens.count);
  }
}

// Calls `writer(token)(output, sum)` for the lane's sums, which are of the `tile`th 128 outputs.
template <class T, class Writer>
DEVICE void write_sums(Sums<T> (&sums)[2], int count, int tile, int outputs, Writer writer) {
  const int first = tile * kTileThreads + first_of_warp() + row_in_side();
#pragma unroll
  for (int own = 0; own < 2 * kTileTokens<T> / kFragment; ++own) {
    const int token = own / 2 * kFragment + 2 * piece_in_step() + own % 2;
    if (token >= count) break;
    const auto write = writer(token);
#pragma unroll
    for (int n = 0; n < 4; ++n)
      if (first + 8 * n < outputs) write(first + 8 * n, sums[n / 2].at(own / 2, n % 2, own % 2));
  }
}

// Adds to a result in float32, since a weight may come in several blocks of rows.
template <class T, bool IsAligned, class Decoder> DEVICE void transposed_matmul(const Matmul& a) {
  __shared__ SharedTiles<T> shared;
  const int first = blockIdx.x / a.output_tiles * a.tile_tokens, tile = blockIdx.x % a.output_tiles;
  const Tokens<T, IsAligned> tokens(a.x, a.x_stride, min(a.tile_tokens, a.tokens - first), a.inputs,
                                    [&](int token) { return first + token; });
  Sums<T> sums[2];
  add_across_rows<Decoder>(sums, shared, tokens, a.stored, a.strides.to_next_input, a.outputs,
                           tile);
  write_sums(sums, tokens.count, tile, a.outputs, [&](int token) {
    float* row = static_cast<float*>(a.out) + (first + token) * a.out_stride;
    return [=](int output, float sum) { row[output] += sum; };
  });
}
