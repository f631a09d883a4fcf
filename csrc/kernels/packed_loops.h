// Inner loops for quantized weights, written once over the types of quant_types.h. As in loops.h,
// everything has internal linkage.
//
// Unlike those of exact_loops.h, these multiply bytes: activations are rounded to 8 bits in the
// format's own groups, and both sides take the shape of a `ByteChunk`.
#pragma once

#include <stdexcept>

#include "byte_dots.h"
#include "codebook_types.h"
#include "exact_loops.h"
#include "float12.h"
#include "listed_loops.h"
#include "quant_types.h"

#ifdef __AVX2__
#include "x86_orders.h"
#endif

namespace offload {
namespace {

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
  kernels.round = round_to_bytes<B, F::group>;
  set_byte_dot<B, F>(kernels);
  kernels.unpack = unpack<typename V::Products, F>;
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
  kernels.formats[kPlainFormats].listed_axpy = listed_q8_axpy<V>; // Q8_0 is the first.
  kernels.formats[kFormatCount - 1] = float12_kernels<V>();
  return kernels;
}

} // namespace
} // namespace offload
