// Multiplies many tokens by a weight as it is stored, a tile at a time.
//
// A block takes up to `kTileTokens` tokens, and each of its warps two sides of 16 stored rows. A
// step covers 128 columns. The tokens' columns are staged in shared memory, but the weights go from
// VRAM to registers: lane 4g + t decodes piece t of rows g and g + 8. A tensor core does not care
// in which order a row's columns come, so long as the lane reads the same columns of x.
#pragma once

#include <decoders.cuh>
#include <ptx_tensor_cores.cuh>

constexpr int kTileThreads = 128, kSideRows = 16, kStep = 4 * kPiece;
constexpr int kFragment = 8; // the tokens of one instruction

template <class T> constexpr int kTileTokens = sizeof(T) == 4 ? 16 : 64;
template <class T> constexpr int kVector = sizeof(uint4) / sizeof(T);
template <class T> constexpr bool kIsBf16 = false;
template <> constexpr bool kIsBf16<bf16> = true;

DEVICE int row_in_side() { return threadIdx.x % kWarp / 4; }
DEVICE int piece_in_step() { return threadIdx.x % 4; }

// Where a matrix's weights lie: the offset of the first, and the bytes to the next each way.
struct Strides {
  i64 offset, to_next_output, to_next_input;
};

// A decoder for plain weights that are stored [inputs, outputs].
template <class Stored> struct Transposed : Plain<false, Stored> {};

template <class Decoder>
DEVICE void load_piece(Decoder& decoder, const u8* row, int piece, int inputs, int) {
  decoder.load(row, piece, inputs);
}

template <class Stored>
DEVICE void load_piece(Transposed<Stored>& decoder, const u8* row, int piece, int inputs,
                       int stride) {
  u32* words = decoder.bits.words;
  const u8* first = row + i64(piece * kPiece) * stride;
#pragma unroll
  for (int n = 0; n < kPiece; ++n) {
    const u8* next = first + n * stride;
    const bool is_there = piece * kPiece + n < inputs;
    if constexpr (sizeof(Stored) == 4) {
      words[n] = is_there ? __ldg(reinterpret_cast<const u32*>(next)) : 0;
    } else {
      const u32 value = is_there ? __ldg(reinterpret_cast<const u16*>(next)) : 0;
      words[n / 2] = n % 2 ? words[n / 2] | value << 16 : value;
    }
  }
}

// A lane's two rows of one side. Those past the last output repeat it, and are not written.
template <class Decoder> struct Side {
  const u8* rows[2];
  int to_next_input;
  Decoder loaded[2];
  float biases[2];

  template <class BiasOf>
  DEVICE Side(const u8* stored, const Strides& strides, int first_output, int outputs,
              BiasOf bias_of)
      : to_next_input(strides.to_next_input) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int output = min(first_output + row_in_side() + 8 * half, outputs - 1);
      rows[half] = stored + strides.offset + output * strides.to_next_output;
      biases[half] = bias_of(output);
    }
  }

  // A piece past the last repeats it, and meets zeros.
  DEVICE void load(int step, int inputs) {
    const int piece = min(4 * step + piece_in_step(), Decoder::pieces(inputs) - 1);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      load_piece(loaded[half], rows[half], piece, inputs, to_next_input);
  }

  DEVICE void decode(int run, float (&weights)[2][kRun]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Run decoded = loaded[half].decode(run);
#pragma unroll
      for (int n = 0; n < kRun; ++n) weights[half][n] = weight_of<Decoder>(decoded, n);
    }
  }
};

// One step's columns of the tile's tokens. The vectors are shuffled so that the lanes of a read
// meet different banks, wherever a decoder has its runs.
template <class T> struct Stage {
  static constexpr int kVectors = kStep / kVector<T>;
  uint4 vectors[kTileTokens<T>][kVectors];

  DEVICE uint4& at(int token, int n) {
    if constexpr (sizeof(T) == 4) return vectors[token][n ^ n >> 3];
    else return vectors[token][n ^ (n >> 3) * 6 ^ (token & 1)];
  }
};

// The rows of x that a thread copies a vector of at each step. They are aligned if each starts and
// ends at a multiple of 16 bytes.
template <class T, bool IsAligned> struct Tokens {
  static constexpr int kAtOnce = kTileThreads / Stage<T>::kVectors;
  const T* x;
  i64 stride;
  int count, inputs;
  int rows[kTileTokens<T> / kAtOnce];

  template <class RowOf>
  DEVICE Tokens(const void* x, i64 stride, int count, int inputs, RowOf row_of)
      : x(static_cast<const T*>(x)), stride(stride), count(count), inputs(inputs) {
#pragma unroll
    for (int n = 0; n < kTileTokens<T> / kAtOnce; ++n) rows[n] = row_of(min(token(n), count - 1));
  }

  static DEVICE int token(int n) { return n * kAtOnce + threadIdx.x / Stage<T>::kVectors; }

  DEVICE void start_staging(Stage<T>& stage, int step) const {
    const int vector = threadIdx.x % Stage<T>::kVectors;
    const int column = step * kStep + vector * kVector<T>;
#pragma unroll
    for (int n = 0; n < kTileTokens<T> / kAtOnce; ++n) {
      if (token(n) >= count) continue;
      uint4* target = &stage.at(token(n), vector);
      const T* source = x + rows[n] * stride + column;
      if constexpr (IsAligned) {
        if (column < inputs) start_copy(target, source);
        else *target = {};
      } else {
        for (int place = 0; place < kVector<T>; ++place)
          reinterpret_cast<T*>(target)[place] = column + place < inputs ? source[place] : T();
      }
    }
    end_copy_group();
  }
};

// One side's sums, on tensor cores. `at(n, half, odd)` is of row g + 8 half and token 8n + 2t +
// odd.
template <class T> struct Sums {
  float sums[kTileTokens<T> / kFragment][4] = {};
  u32 pairs[kRun / 4][4];

  DEVICE void take(const float (&weights)[2][kRun]) {
#pragma unroll
    for (int n = 0; n < kRun; ++n) {
      const float* two = weights[n % 2] + n / 2 * 2;
      pairs[n / 4][n % 4] = pair_of<kIsBf16<T>>(two[0], two[1]);
    }
  }

  // Each fragment's x is read while the one before is multiplied.
  DEVICE void add(Stage<T>& stage, int column, int count) {
    constexpr int kFragments = kTileTokens<T> / kFragment;
    const auto x_at = [&](int n, int vector) {
      return stage.at(n * kFragment + row_in_side(), column / kVector<T> + vector);
    };
    uint4 next[2] = {x_at(0, 0), x_at(0, 1)};
#pragma unroll
    for (int n = 0; n < kFragments; ++n) {
      if (n && n * kFragment >= count) break;
      const uint4 x[2] = {next[0], next[1]};
      if (n + 1 < kFragments) next[0] = x_at(n + 1, 0), next[1] = x_at(n + 1, 1);
#pragma unroll
      for (int vector = 0; vector < 2; ++vector) {
        multiply_add<kIsBf16<T>>(sums[n], pairs[2 * vector], x[vector].x, x[vector].y);
        multiply_add<kIsBf16<T>>(sums[n], pairs[2 * vector + 1], x[vector].z, x[vector].w);
      }
    }
  }

  DEVICE void finish(int) {}
  DEVICE float& at(int n, int half, int odd) { return sums[n][2 * half + odd]; }
};

// In float32 a lane sums its own columns for every token, and a row's four lanes join at the end.
template <> struct Sums<float> {
  float partial[kTileTokens<float>][2] = {}, own[kTileTokens<float> / kFragment][2][2] = {};
  float weights[2][kRun];

  DEVICE void take(const float (&decoded)[2][kRun]) {
#pragma unroll
    for (int n = 0; n < 2 * kRun; ++n) weights[n / kRun][n % kRun] = decoded[n / kRun][n % kRun];
  }

  DEVICE void add(Stage<float>& stage, int column, int count) {
#pragma unroll
    for (int token = 0; token < kTileTokens<float>; ++token) {
      if (token >= count) break;
#pragma unroll
      for (int first = 0; first < kRun; first += 4) {
        const uint4 x = stage.at(token, (column + first) / 4);
        const u32 words[4] = {x.x, x.y, x.z, x.w};
#pragma unroll
        for (int n = 0; n < 8; ++n)
          partial[token][n % 2] = fmaf(weights[n % 2][first + n / 2], __uint_as_float(words[n / 2]),
                                       partial[token][n % 2]);
      }
    }
  }

  DEVICE void finish(int count) {
#pragma unroll
    for (int token = 0; token < kTileTokens<float>; ++token) {
      if (token >= count) break;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float total = warp_sum<4>(partial[token][half]);
        if (token % kFragment / 2 == piece_in_step())
          own[token / kFragment][half][token % 2] = total;
      }
    }
  }

  DEVICE float& at(int n, int half, int odd) { return own[n][half][odd]; }
};

// The next step's weights are asked for as soon as this step's are decoded.
template <class T, class Decoder>
DEVICE void multiply_side(Sums<T>& sums, Side<Decoder>& side, Stage<T>& stage, int step, int count,
                          int inputs) {
#pragma unroll
  for (int run = 0; run < 2; ++run) {
    float weights[2][kRun];
    side.decode(run, weights);
    sums.take(weights);
    if (run && (step + 1) * kStep < inputs) side.load(step + 1, inputs);
    sums.add(stage, Decoder::column(piece_in_step(), run), count);
  }
}

// Multiplies the tokens by both sides, into sums that start at zero.
template <class T, bool IsAligned, class First, class Second>
DEVICE void sum_along_rows(Sums<T> (&sums)[2], Stage<T> (&stages)[2],
                           const Tokens<T, IsAligned>& tokens, Side<First> first,
                           Side<Second> second) {
  const int count = tokens.count, inputs = tokens.inputs;
  tokens.start_staging(stages[0], 0);
  first.load(0, inputs), second.load(0, inputs);
#pragma unroll 1
  for (int step = 0; step * kStep < inputs; ++step) {
    await_copy_groups<0>();
    __syncthreads(); // This step's stage is whole, and no warp still reads the other.
    if ((step + 1) * kStep < inputs) tokens.start_staging(stages[(step + 1) % 2], step + 1);
    multiply_side(sums[0], first, stages[step % 2], step, count, inputs);
    multiply_side(sums[1], second, stages[step % 2], step, count, inputs);
  }
  sums[0].finish(count), sums[1].finish(count);
}

// Multiplies the tokens by both sides. Then it calls `writer(token)(values)` for each of the lane's
// tokens, where `values[side][half]` belongs to row `row_in_side() + 8 * half` of that side. The
// whole warp calls `writer` together, also for a few tokens past the last.
template <class T, bool IsAligned, class First, class Second, class Writer>
DEVICE void multiply_tile(const Tokens<T, IsAligned>& tokens, Side<First> first,
                          Side<Second> second, Writer writer) {
  __shared__ Stage<T> stages[2];
  const int count = tokens.count;
  Sums<T> sums[2];
  sum_along_rows(sums, stages, tokens, first, second);
#pragma unroll
  for (int n = 0; n < 2 * kTileTokens<T> / kFragment; ++n) {
    if (n / 2 * kFragment >= count) break;
    const int token = n / 2 * kFragment + 2 * piece_in_step() + n % 2;
    float values[2][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      values[0][half] = sums[0].at(n / 2, half, n % 2) + first.biases[half];
      values[1][half] = sums[1].at(n / 2, half, n % 2) + second.biases[half];
    }
    const auto write = writer(token);
    if (token < count) write(values);
  }
}

// Multiplies by 128 outputs of one matrix, and calls `writer(token)(output, sum)` for each.
template <class Decoder, class TileTokens, class BiasOf, class Writer>
DEVICE void multiply_outputs(const TileTokens& tokens, const u8* stored, const Strides& strides,
                             int tile, int outputs, BiasOf bias_of, Writer writer) {
  const int first = tile * kTileThreads + threadIdx.x / kWarp * 2 * kSideRows;
  const Side<Decoder> upper(stored, strides, first, outputs, bias_of);
  const Side<Decoder> lower(stored, strides, first + kSideRows, outputs, bias_of);
  multiply_tile(tokens, upper, lower, [&](int token) {
    return [=, write = writer(token)](const float (&values)[2][2]) {
#pragma unroll
      for (int n = 0; n < 4; ++n)
        if (const int output = first + 8 * n + row_in_side(); output < outputs)
          write(output, values[n / 2][n % 2]);
    };
  });
}

struct Matmul {
  const void* x;
  const u8* stored;
  void* out;
  i64 x_stride, out_stride;
  Strides strides;
  int tokens, inputs, outputs, tile_tokens, output_tiles;
};

// Blocks that run together share their tokens, which are more bytes than their packed weights.
template <class T, bool IsAligned, class Decoder> DEVICE void matmul(const Matmul& a) {
  const int first = blockIdx.x / a.output_tiles * a.tile_tokens;
  const Tokens<T, IsAligned> tokens(a.x, a.x_stride, min(a.tile_tokens, a.tokens - first), a.inputs,
                                    [&](int token) { return first + token; });
  const int tile = blockIdx.x % a.output_tiles;
  const auto no_bias = [](int) { return 0.f; };
  multiply_outputs<Decoder>(tokens, a.stored, a.strides, tile, a.outputs, no_bias, [&](int token) {
    T* row = static_cast<T*>(a.out) + (first + token) * a.out_stride;
    return [=](int output, float sum) { row[output] = from_float<T>(sum); };
  });
}
