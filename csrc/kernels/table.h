// The contract between the threaded drivers and each instruction set's inner loops.
#pragma once

#include <cstddef>
#include <cstdint>

namespace offload {

using Index = std::ptrdiff_t;

enum class Format { f32, bf16, f16 };
constexpr int kFormatCount = 3;

constexpr Index kDotTokens = 8;                  // larger batches are multiplied in tiles
constexpr Index kPanelDepth = 256;               // 32-bit words of a weight row in one panel
constexpr Index kPanelStride = kPanelDepth + 16; // padded, so that rows use different cache sets
constexpr Index kMaxLanes = 16;
constexpr Index kMaxTileRows = 12;

// How weights are best drawn from RAM. AMD's cores are fastest on few rows, prefetched in address
// order with the non-temporal hint; Intel's on eight rows at once, prefetched into L2.
bool prefers_one_stream();

// Weights as stored. `data` need not be aligned, not even to an element.
struct Rows {
  const char* data;
  Index stride; // bytes
  Index count;
  Index length; // elements
};

struct FormatKernels {
  Index element_size;
  void (*widen)(const char* source, float* target, Index count);
  // out[t][r] = x[t] . w[r]. Rows of x are padded with zeros to a multiple of kMaxLanes.
  void (*dot)(Rows w, const float* x, Index x_stride, Index tokens, float* out, Index out_stride);
  // out[t] += sum over r of x[t][r] * w[r], for weights that are stored transposed.
  void (*axpy)(Rows w, const float* x, Index x_stride, Index tokens, float* out, Index out_stride);
};

// What lies between an expert's two products. With g = min(gate, limit), the gate's activation is
// g * sigmoid(linear * g + cubic * g^3), or max(g, 0)^relu_power; it is at most `cap`. That is
// multiplied by clamp(up, -up_limit, up_limit) + up_offset.
struct Gate {
  bool has_up, interleaved;
  int relu_power; // 0, 1 or 2
  float linear, cubic, limit, cap, up_limit, up_offset;
};

// sums[row][token] += panel[row] . x[..][token], for `tile_rows` rows and two vectors of tokens.
using Tile = void (*)(const float* panel, const float* x, Index depth, float* sums);

struct Kernels {
  const char* name;
  Index lanes;
  Index tile_rows;
  FormatKernels formats[kFormatCount];
  Tile tile[2];      // indexed by the number of token vectors in use, less one
  Tile pair_tile[2]; // the same on words of two bf16; null without native bf16
  void (*narrow_to_bf16)(const float* source, char* target, Index count);
  void (*activate)(const Gate& gate, const float* source, float* target, Index width);
  // Both sizes are multiples of `lanes`.
  void (*transpose)(const float* source, Index source_stride, float* target, Index target_stride,
                    Index rows, Index columns);
  float (*sum)(const float* source, Index count);
};

Kernels portable_kernels();
Kernels avx2_kernels();
Kernels avx512_kernels();
Kernels avx512_bf16_kernels();
Kernels neon_kernels();

} // namespace offload
