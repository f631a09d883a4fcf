// The inner loops that a weight format has, and the sizes that they share with their callers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace offload {

using Index = std::ptrdiff_t;

#define UNROLL _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")
#define FLATTEN __attribute__((flatten)) // or a large file's limit on inlining would decide

// An index into an ISA's table. The quant types follow these.
enum class Format : int { f32, bf16, f16 };
constexpr int kPlainFormats = 3, kFormatCount = 43;

constexpr Index kChunk = 256;     // weights that are unpacked together; a multiple of every block
constexpr Index kChunkWords = 96; // 32-bit words that they take as bytes, with their scales

constexpr Index kDotTokens = 8;                  // larger batches are multiplied in tiles
constexpr Index kMostRoundedDotTokens = 28;      // the same for bytes, on any ISA
constexpr Index kPanelDepth = 256;               // 32-bit words of a weight row in one panel
constexpr Index kPanelStride = kPanelDepth + 16; // padded, so that rows use different cache sets
constexpr Index kCacheLine = 64;
constexpr Index kMaxLanes = 16;
constexpr Index kMaxTileRows = 12;

// Each loop over weights has this many ways to fetch them. They give the same sums, bit for
// bit, and fetching.h chooses among them.
constexpr int kFetchWays = 4;

// Weights as stored. `data` need not be aligned, not even to an element.
struct Rows {
  const char* data;
  Index stride; // bytes
  Index count;
  Index length; // elements
  int way = 0;  // which of the kFetchWays to use
};

constexpr int kListedTogether = 4;                  // Listed rows are taken this many at a time,
constexpr int kListedPadding = 2 * kListedTogether; // so a list has this many more valid addresses.

// Rows that lie anywhere.
struct Listed {
  const char* const* rows;
  Index count;
  Index length; // elements
  int way;
};

// The weights of the next panel, which a tile asks for a little at a time. Asked for at once, they
// would hold the arithmetic up until most had come.
struct Ahead {
  const char* data = nullptr;
  Index stride = 0, bytes = 0; // of each of `tile_rows` rows
};

// sums[row][token] += panel[row] . x[..][token], for `tile_rows` rows and two vectors of tokens.
using Tile = void (*)(const float* panel, const float* x, Index depth, float* sums,
                      const Ahead& ahead);
using RowKernel = void (*)(Rows w, const float* x, Index x_stride, Index tokens, float* out,
                           Index out_stride);
using ListedKernel = void (*)(const Listed& w, const float* x, float* out);
using Decoder = void (*)(const char* source, float* target, Index count);
using Rounder = void (*)(const float* source, float* words, Index count);
// Writes one word of each of kChunk columns of a transposed panel, from the decoded rows that the
// word holds. Rows that are rounded to bytes also get a scale each.
using Filler = void (*)(const float* rows, float* words, float* scales);

// One format's kernels. Those that it lacks are null.
struct FormatKernels {
  const char* name;
  Index block, block_bytes; // a row's last block may be partly used
  Decoder widen;
  // out[t][r] = x[t] . w[r]. Rows of x are padded with zeros to a multiple of kChunk.
  RowKernel dot;
  // out[t] += sum over r of x[t][r] * w[r], for weights that are stored transposed.
  RowKernel axpy = nullptr;
  // With activations that are rounded to bytes, kChunkWords for each chunk.
  Rounder round = nullptr, round_for_dot = nullptr; // each in the order that its loops read
  RowKernel rounded_dot = nullptr;
  Index rounded_dot_tokens = 0; // it takes no more, and tiles are faster for more
  Decoder unpack = nullptr;     // to a panel of `byte_tile`
  Tile byte_tile[2] = {};
  RowKernel spaced_dot = nullptr; // `dot`, for a few rows that have other data between them
  // `dot` and `axpy` for one token. Whatever has a value for each row is padded to kListedTogether,
  // and whatever has one for each element to kChunk. Both kinds of x are padded with zeros.
  ListedKernel listed_dot = nullptr, listed_axpy = nullptr;
  ListedKernel listed_rounded_dot = nullptr; // the same for `rounded_dot`
  Filler fill_with_bytes = nullptr;          // from four rows of `unpack`

  Index bytes(Index count) const { return (count + block - 1) / block * block_bytes; }
};

// What lies between an expert's two matmuls. With g = min(gate, limit), the gate's activation is
// g * sigmoid(linear * g + cubic * g^3), or max(g, 0)^relu_power; it is at most `cap`. That is
// multiplied by clamp(up, -up_limit, up_limit) + up_offset.
struct Gate {
  bool has_up, interleaved;
  int relu_power; // 0, 1 or 2
  float linear, cubic, limit, cap, up_limit, up_offset;
};

} // namespace offload
