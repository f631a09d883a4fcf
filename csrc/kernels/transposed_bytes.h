// The loops of transposed_kernels.h on words of four bytes, in AVX-512 VNNI.
//
// A quant type's scales change along a stored row, so no integer sum can run across its rows as
// they are. Each row's chunk is therefore rounded again to 8 bits, with one scale, and that scale
// moves into the token's input for the row. A NaN or an infinity passes into a scale.
#pragma once

#include "avx512.h"
#include "byte_chunks.h"
#include "transposed_loops.h"

namespace offload {
namespace {

constexpr Index kQuads = kTransposedRows / 4;

// Returns the largest magnitude. Compared as integers, a NaN is larger than any number.
template <int Count> inline float largest_of(const __m512 (&values)[Count]) {
  __m512i most = _mm512_setzero_si512();
  UNROLL for (int i = 0; i < Count; ++i) {
    most = _mm512_max_epi32(most, (__m512i)_mm512_abs_ps(values[i]));
  }
  const int32_t bits = _mm512_reduce_max_epi32(most);
  return read<float>(&bits);
}

inline __m512 to_127(float largest) { return _mm512_set1_ps(largest > 1e-30f ? 127 / largest : 0); }

// A chunk's codes become bytes as the high byte of code * step + base, in 16 bits that wrap.
struct Rescaling {
  int32_t steps[16], bases[16]; // for each group, in both halves of a word
};

// Returns the scale of the bytes. It allows for any code, so that none need be looked at.
template <int Group, int Top> inline float find_rescaling(const ByteChunk& chunk, Rescaling& to) {
  constexpr __mmask16 groups = Group == 16 ? 0xffff : 0xff;
  constexpr int middle = (Top + 1) / 2; // The step's own rounding counts from this code.
  const __m512 scales = _mm512_maskz_loadu_ps(groups, chunk.scales);
  const __m512 offsets = _mm512_maskz_loadu_ps(groups, chunk.offsets);
  const float largest = largest_of({offsets, scales * float(Top) - offsets});
  const __m512 factor = to_127(largest) * 256.f;
  const auto twice = [](__m512i words) {
    return _mm512_mask_blend_epi16(0xaaaaaaaa, words, _mm512_slli_epi32(words, 16));
  };
  const __m512i steps = _mm512_cvtps_epi32(scales * factor);
  const __m512i centres =
      _mm512_cvtps_epi32((scales * float(middle) - offsets) * factor + 128.5f * 256);
  write(to.steps, twice(steps));
  write(to.bases,
        twice(_mm512_sub_epi32(centres, _mm512_mullo_epi32(steps, _mm512_set1_epi32(middle)))));
  return largest * (1.f / 127);
}

template <int Group, int Top> void fill_with_bytes(const float* rows, float* words, float* scales) {
  const auto chunk = [&](int r) -> const ByteChunk& {
    return *reinterpret_cast<const ByteChunk*>(rows + r * kChunk);
  };
  Rescaling rescalings[4];
  UNROLL for (int r = 0; r < 4; ++r) scales[r] =
      find_rescaling<Group, Top>(chunk(r), rescalings[r]);
  keep_in_memory(rescalings);
  const SixteenWords lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const SixteenWords order = lanes | (lanes + 32) << 16;
  UNROLL for (int part = 0; part < kChunk / 32; ++part) {
    const auto of_groups = [&](const int32_t* each) {
      const __m512i first = _mm512_set1_epi32(each[part * 32 / Group]);
      return Group == 32 ? first : _mm512_mask_set1_epi32(first, 0xff00, each[part * 2 % 16 + 1]);
    };
    const auto rescaled = [&](int r) {
      const __m512i codes = _mm512_cvtepu8_epi16(read<__m256i>(chunk(r).codes + 32 * part));
      return _mm512_add_epi16(_mm512_mullo_epi16(codes, of_groups(rescalings[r].steps)),
                              of_groups(rescalings[r].bases));
    };
    const auto pair = [&](int r) {
      return _mm512_mask_blend_epi8(0xaaaaaaaaaaaaaaaa, _mm512_srli_epi16(rescaled(r), 8),
                                    rescaled(r + 1));
    };
    const __m512i low = pair(0), high = pair(2);
    float* target = word_of_column<Avx512, kQuads>(words, 32 * part);
    write(target, _mm512_permutex2var_epi16(low, (__m512i)order, high));
    write(target + 16, _mm512_permutex2var_epi16(low, (__m512i)(order + 0x100010), high));
  }
}

inline void round_token(const float* x, const float* scales, RoundedToken* token) {
  __m512 values[kTransposedRows / 16];
  UNROLL for (int i = 0; i < kTransposedRows / 16; ++i) {
    values[i] = Avx512::load(x + 16 * i) * Avx512::load(scales + 16 * i);
  }
  const float largest = largest_of(values);
  const __m512 factor = to_127(largest);
  const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  __m512i sum = _mm512_setzero_si512();
  UNROLL for (int i = 0; i < kTransposedRows / 16; i += 4) {
    const auto whole = [&](int k) { return _mm512_cvtps_epi32(values[i + k] * factor); };
    const __m512i bytes = _mm512_packs_epi16(_mm512_packs_epi32(whole(0), whole(1)),
                                             _mm512_packs_epi32(whole(2), whole(3)));
    _mm512_storeu_si512(token->quads + 4 * i, _mm512_permutexvar_epi32(order, bytes));
    sum = _mm512_dpbusd_epi32(sum, _mm512_set1_epi8(char(128)), bytes);
  }
  token->start = -_mm512_reduce_add_epi32(sum);
  token->scale = largest * (1.f / 127);
}

template <int Tokens>
void transposed_byte_tile(const float* x, const float* words, Index depth, float* out) {
  const RoundedToken* tokens = reinterpret_cast<const RoundedToken*>(x);
  SixteenWords sums[Tokens][2];
  UNROLL for (int t = 0; t < Tokens; ++t) sums[t][0] = sums[t][1] =
      SixteenWords{} + tokens[t].start;
  for (Index i = 0; i < depth; ++i) {
    const __m512 weights[2] = {Avx512::load(words + i * 32), Avx512::load(words + i * 32 + 16)};
    UNROLL for (int t = 0; t < Tokens; ++t) {
      const __m512i quad = _mm512_set1_epi32(tokens[t].quads[i]);
      // From the intrinsic, GCC copies each sum between registers.
      UNROLL for (int v = 0; v < 2; ++v) {
        asm("vpdpbusd %2, %1, %0" : "+v"(sums[t][v]) : "v"(weights[v]), "v"(quad));
      }
    }
  }
  UNROLL for (int t = 0; t < Tokens; ++t) UNROLL for (int v = 0; v < 2; ++v) {
    float* target = out + t * 32 + v * 16;
    const __m512 sum = _mm512_cvtepi32_ps((__m512i)sums[t][v]);
    Avx512::store(target, Avx512::fma(sum, Avx512::splat(tokens[t].scale), Avx512::load(target)));
  }
}

template <int Tokens = Avx512::tile_rows> TransposedKernels transposed_byte_kernels() {
  if constexpr (Tokens == 0) {
    return {4, sizeof(RoundedToken) / 4, nullptr, round_token};
  } else {
    TransposedKernels kernels = transposed_byte_kernels<Tokens - 1>();
    kernels.tile[Tokens - 1] = transposed_byte_tile<Tokens>;
    return kernels;
  }
}

} // namespace
} // namespace offload
