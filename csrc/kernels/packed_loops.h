// Inner loops for quantized weights, written once over the types of quant_types.h. As in loops.h,
// everything has internal linkage.
//
// Unlike those of exact_loops.h, these multiply bytes: activations are rounded to 8 bits in the
// format's own groups, and both sides take the shape of a `ByteChunk`.
#pragma once

#include <stdexcept>

#include "codebook_types.h"
#include "exact_loops.h"
#include "float12.h"
#include "quant_types.h"

namespace offload {
namespace {

// `offsets` are the groups' sums for activations, and what is subtracted from each for weights.
struct __attribute__((may_alias)) ByteChunk {
  uint8_t codes[kChunk];
  float scales[16], offsets[16];
};
static_assert(sizeof(ByteChunk) == kChunkWords * 4);

// Weights that `unpack` has made a `ByteChunk` of, as a quant type. No code has its top bit set.
template <int Group> struct Unpacked : QuantType<kChunk, sizeof(ByteChunk), Group, 127, 0, true> {
  static Scales scales(const uint8_t* p) {
    const ByteChunk& chunk = *reinterpret_cast<const ByteChunk*>(p);
    return {{read<Floats>(chunk.scales), read<Floats>(chunk.scales + 8)},
            {read<Floats>(chunk.offsets), read<Floats>(chunk.offsets + 8)}};
  }
  static Bytes codes(const uint8_t* p, int i) { return read<Bytes>(p + 32 * i); }
};

// A group's largest value becomes 127. A NaN or an infinity passes into its scale.
template <class B, int Group> void round_to_bytes(const float* source, float* words, Index count) {
  constexpr float rounder = 12582912.f; // adding it leaves a whole number in the low bits
  for (ByteChunk* chunk = reinterpret_cast<ByteChunk*>(words); count > 0; ++chunk) {
    float padded[kChunk];
    if (count < kChunk) {
      std::memset(padded, 0, sizeof padded);
      source = static_cast<float*>(std::memcpy(padded, source, count * sizeof(float)));
    }
    for (int group = 0; group < kChunk / Group; ++group, source += Group) {
      Ints most = {};
      UNROLL for (int k = 0; k < Group; k += 8) {
        const Ints magnitude = read<Ints>(source + k) & 0x7fffffff;
        most = magnitude > most ? magnitude : most;
      }
      const int32_t bits = B::largest(most);
      const float largest = read<float>(&bits), inverse = largest > 1e-30f ? 127 / largest : 0;
      Floats sum = {};
      UNROLL for (int k = 0; k < Group; k += 8) {
        const Floats shifted = read<Floats>(source + k) * inverse + rounder;
        write(chunk->codes + group * Group + k, B::low_bytes((Ints)shifted));
        sum += shifted - rounder;
      }
      chunk->scales[group] = largest * (1.f / 127);
      chunk->offsets[group] = chunk->scales[group] * B::sum(sum);
    }
    count -= kChunk;
  }
}

// Two products of whole bytes would overflow a narrow sum, unless the weights are signed.
template <class P, int Top> constexpr bool kIsSigned = P::is_narrow && Top > 127;
template <class P, class F>
constexpr bool kHasOffset = F::has_minimum || (F::zero && !kIsSigned<P, F::top>);

template <class P, class F> inline Bytes codes_for(Bytes codes) {
  return kIsSigned<P, F::top> ? codes ^ 128 : codes;
}

template <class P, class F> inline Floats offsets_of(const Scales& scales, int half) {
  constexpr float zero = kIsSigned<P, F::top> ? 0 : F::zero;
  if (!F::has_minimum) return scales.scale[half] * zero;
  return zero ? scales.minimum[half] + scales.scale[half] * zero : scales.minimum[half];
}

template <class P, int Top, class Words> inline Words narrow_products(Words w, Words x) {
  return kIsSigned<P, Top> ? P::signed_pairs(w, x) : P::pairs(w, x);
}

// `rest` is the number of weights that the row has left.
template <class B, class F, class Prepared>
inline Floats dot_chunk(const uint8_t* p, const Prepared& prepared, const ByteChunk& x, Index rest,
                        Floats sum) {
  using P = typename B::Products;
  const Scales scales = F::scales(p);
  Floats sums[2] = {};
  float both[16];
  UNROLL for (int half = 0; half < 32 / F::group; ++half) {
    write(both + 8 * half, scales.scale[half] * read<Floats>(x.scales + 8 * half));
    if (kHasOffset<P, F> && !F::has_signs)
      sum -= offsets_of<P, F>(scales, half) * read<Floats>(x.offsets + 8 * half);
  }
  keep_in_memory(both);
  EACH_PART for (int i = 0; i < 8; ++i) {
    if (F::block < kChunk && i && i % 2 == 0 && 32 * i >= rest) break;
    Ints w, values = read<Ints>(x.codes + 32 * i);
    if constexpr (F::has_signs) { // The activations take the signs, so that nothing is offset.
      w = (Ints)F::entries(prepared, i);
      values = (Ints)F::with_signs((Bytes)values, prepared, i);
    } else {
      w = (Ints)codes_for<P, F>(F::codes(prepared, i));
    }
    const Ints products = P::widen(narrow_products<P, F::top>(w, values));
    const Floats scale = F::group == 32 ? B::splat(both[i]) : B::spread(both + 2 * i);
    const Floats wide = __builtin_convertvector(products, Floats);
    sums[i % 2] = i < 2 ? wide * scale : sums[i % 2] + wide * scale;
  }
  return sum + (sums[0] + sums[1]);
}

template <class B, class F>
FLATTEN void dot_bytes(Rows w, const float* x, Index x_stride, Index tokens, float* out,
                       Index out_stride) {
  const Index unpadded = rows_with_more<F>(w);
  for (Index r = 0; r < w.count; ++r) {
    for (Index t = 0; t < tokens; ++t) {
      const ByteChunk* chunks = reinterpret_cast<const ByteChunk*>(x + t * x_stride);
      Floats sum = {};
      for_each_prepared<F>(
          w.data + r * w.stride, w.length,
          [&](const uint8_t* p, const auto& prepared, Index index) {
            prefetch_after<F>(p, w.way);
            sum = dot_chunk<B, F>(p, prepared, chunks[index], w.length - index * kChunk, sum);
          },
          r < unpadded);
      out[t * out_stride + r] = B::sum(sum);
    }
  }
}

template <class P, class F> inline void unpack_scales(const uint8_t* p, ByteChunk& chunk) {
  const Scales scales = F::scales(p);
  UNROLL for (int half = 0; half < 32 / F::group; ++half) {
    write(chunk.scales + 8 * half, scales.scale[half]);
    write(chunk.offsets + 8 * half, offsets_of<P, F>(scales, half));
  }
}

template <class P, class F> FLATTEN void unpack(const char* source, float* words, Index count) {
  for_each_prepared<F>(source, count, [&](const uint8_t* p, const auto& prepared, Index index) {
    ByteChunk& chunk = reinterpret_cast<ByteChunk*>(words)[index];
    unpack_scales<P, F>(p, chunk);
    EACH_PART for (int i = 0; i < 8; ++i)
        write(chunk.codes + 32 * i, codes_for<P, F>(F::codes(prepared, i)));
  });
}

// How many words' products a narrow sum holds, as a power of two.
constexpr int run_of(int top, int words) {
  return words == 1 || words * 2 * 127 * top < 32768 ? words : run_of(top, words / 2);
}

// Multiplies one group of R rows. `panel` and `x` point at its codes.
template <class V, int Words, int Run, bool IsSigned, int R, int Vectors>
inline void add_group(const float* panel, const float* x,
                      typename V::Products::Words (&sums)[R][Vectors]) {
  using P = typename V::Products;
  using Lanes = typename P::Words;
  UNROLL for (int first = 0; first < Words; first += Run) {
    Lanes narrow[R][Vectors];
    UNROLL for (int word = first; word < first + Run; ++word) {
      Lanes tokens[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) {
        tokens[v] = (Lanes)V::load(x + (2 * word + v) * V::lanes);
      }
      UNROLL for (int r = 0; r < R; ++r) {
        const Lanes w = (Lanes)V::splat(panel[r * kPanelStride + word]);
        UNROLL for (int v = 0; v < Vectors; ++v) {
          if constexpr (P::is_narrow) {
            const Lanes pairs = narrow_products<P, IsSigned ? 255 : 0>(w, tokens[v]);
            narrow[r][v] = word == first ? pairs : P::add_pairs(narrow[r][v], pairs);
            if (word < first + Run - 1) continue;
            const Lanes wide = P::widen(narrow[r][v]);
            sums[r][v] = first ? P::add_words(sums[r][v], wide) : wide;
          } else {
            sums[r][v] = P::add_quads(word ? sums[r][v] : Lanes{}, w, tokens[v]);
          }
        }
      }
    }
  }
}

// As `tile` in loops.h, with four weights to a word.
template <class V, int Group, int Run, bool IsSigned, bool HasOffset, int Vectors>
void byte_tile(const float* panel, const float* x, Index depth, float* out, const Ahead& ahead) {
  using Vector = typename V::Vector;
  constexpr int words = Group / 4, width = 2 * V::lanes, scales = kChunk / 4, offsets = scales + 16;
  // Narrow sums beside wide ones take twice the registers.
  constexpr int R = V::Products::is_narrow && Run < words ? V::tile_rows / 2 : V::tile_rows;
  int asked = 0;
  for (int row = 0; row < V::tile_rows; row += R, panel += R * kPanelStride, out += R * width) {
    for (Index chunk = 0; chunk < depth; chunk += kChunkWords) {
      ROLLED for (int group = 0; group < kChunk / Group; ++group) {
        asm volatile("" ::: "memory"); // or `out` would be copied to the stack, and both updated
        if (asked < V::tile_rows) {
          const char* wanted = ahead.data + asked++ * ahead.stride;
          for (Index byte = 0; byte < ahead.bytes; byte += kCacheLine)
            __builtin_prefetch(wanted + byte, 0, 2);
        }
        const float *w = panel + chunk, *tokens = x + chunk * width;
        typename V::Products::Words sums[R][Vectors];
        add_group<V, words, Run, IsSigned>(w + group * words, tokens + group * words * width, sums);
        UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < Vectors; ++v) {
          const auto both = [&](int word, auto combine) {
            return combine(V::splat(w[r * kPanelStride + word + group]),
                           V::load(tokens + (word + group) * width + v * V::lanes));
          };
          float* total = out + r * width + v * V::lanes;
          const Vector scale = both(scales, [](Vector a, Vector b) { return a * b; });
          Vector sum = V::fma(__builtin_convertvector(sums[r][v], Vector), scale, V::load(total));
          if (HasOffset) sum = both(offsets, [&](Vector a, Vector b) { return sum - a * b; });
          V::store(total, sum);
        }
      }
    }
  }
}

template <class V, class F> void set_byte_tiles(FormatKernels& kernels) {
  using P = typename V::Products;
  constexpr bool is_signed = kIsSigned<P, F::top>, has_offset = kHasOffset<P, F>;
  constexpr int run = P::is_narrow ? run_of(F::top, F::group / 4) : F::group / 4;
  kernels.byte_tile[0] = byte_tile<V, F::group, run, is_signed, has_offset, 1>;
  kernels.byte_tile[1] = byte_tile<V, F::group, run, is_signed, has_offset, 2>;
}

// Sets the loops that multiply bytes.
template <class V, class F> void set_byte_loops(FormatKernels& kernels) {
  using B = typename V::Unpacker;
  kernels.round = kernels.round_for_dot = round_to_bytes<B, F::group>;
  kernels.rounded_dot = dot_bytes<B, F>;
  kernels.rounded_dot_tokens = 5; // it unpacks a row again for each token
  kernels.unpack = unpack<typename V::Products, F>;
  if constexpr (F::has_codebook) kernels.unpacked_dot = dot_bytes<B, Unpacked<F::group>>;
  set_byte_tiles<V, F>(kernels);
}

// Calls action(type, name, kernels) for each quant type but FP12, which is the table's last.
template <class B, class Action> void for_each_quant_type(Kernels& kernels, Action action) {
  FormatKernels* next = kernels.formats + kPlainFormats;
  const auto add = [&](auto type, const char* name) { action(type, name, *next++); };
  add(Q8_0<B>(), "Q8_0");
  add(Simple<B, 4, false>(), "Q4_0");
  add(Simple<B, 4, true>(), "Q4_1");
  add(Simple<B, 5, false>(), "Q5_0");
  add(Simple<B, 5, true>(), "Q5_1");
  add(Q1_0<B>(), "Q1_0");
  add(Q2_0<B>(), "Q2_0");
  add(Q2_K<B>(), "Q2_K");
  add(Q3_K<B>(), "Q3_K");
  add(SixBitScaled<B, 4>(), "Q4_K");
  add(SixBitScaled<B, 5>(), "Q5_K");
  add(Q6_K<B>(), "Q6_K");
  add(Indexed<B, IQ1_S>(), "IQ1_S");
  add(Indexed<B, IQ1_M>(), "IQ1_M");
  add(Indexed<B, IQ2_XXS>(), "IQ2_XXS");
  add(Indexed<B, IQ2_XS>(), "IQ2_XS");
  add(Indexed<B, IQ2_S>(), "IQ2_S");
  add(Indexed<B, IQ3_XXS>(), "IQ3_XXS");
  add(Indexed<B, IQ3_S>(), "IQ3_S");
  add(IQ4_NL<B>(), "IQ4_NL");
  add(IQ4_XS<B>(), "IQ4_XS");
  add(TQ1_0<B>(), "TQ1_0");
  add(TQ2_0<B>(), "TQ2_0");
  add(Mxfp4<B, false>(), "MXFP4");
  add(Mxfp4<B, true>(), "MXFP4/paired");
  add(Nvfp4<B, false>(), "NVFP4");
  add(Nvfp4<B, true>(), "NVFP4/scaled");
  add(PairedNvfp4<B>(), "NVFP4/paired");
  add(SymmetricInt4<B>(), "INT4/bf16");
  add(WithZeroPoint<B, 4, 32>(), "INT4/32");
  add(WithZeroPoint<B, 4, 128>(), "INT4/128");
  add(WithZeroPoint<B, 8, 32>(), "UINT8/32");
  add(WithZeroPoint<B, 8, 128>(), "UINT8/128");
  add(Int8(), "INT8");
  add(Levelled<B, kNormalLevels>(), "NF4");
  add(Levelled<B, kFloat4Levels>(), "FP4");
  add(Float8<B, 32>(), "FP8/32");
  add(Float8<B, 128>(), "FP8/128");
  add(Float8<B, 32, 1>(), "MXFP8");
  if (next != kernels.formats + kFormatCount - 1) throw std::logic_error("kFormatCount is wrong");
}

// Fills the table, after the plain formats.
template <class V> Kernels with_quant_types(Kernels kernels) {
  using B = typename V::Unpacker;
  for_each_quant_type<B>(kernels, [](auto type, const char* name, FormatKernels& format) {
    using F = decltype(type);
    format = {name, F::block, F::block_bytes, widen_packed<B, F>, dot_exact<B, F>};
    if constexpr (F::is_integer) set_byte_loops<V, F>(format);
  });
  kernels.formats[kFormatCount - 1] = float12_kernels<V>();
  return kernels;
}

} // namespace
} // namespace offload
