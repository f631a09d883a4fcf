// Multiplies a few tokens, which are rounded to bytes, straight from the stored rows.
//
// A chunk is decoded into eight parts of 32 codes. An order says which weights each part has, and
// the activations are put in that order once, for all the rows.
#pragma once

#include <utility>

#include "byte_chunks.h"
#include "chunks.h"

namespace offload {
namespace {

// The order in which a type gives its own codes. Other orders replace some of these members.
template <class F> struct StoredOrder {
  // In a run of so many parts, a lane stays within one group. Their products add up as integers,
  // and are scaled once.
  static constexpr int run = 1;
  static constexpr int top = F::top; // no code is above it
  // Where a byte holds so many neighbours, the weights are counted as their fields lie: the first
  // field of each of four bytes, then the second, and so on.
  static constexpr int fields = 1;
  // Returns which four weights of the chunk a lane of the i-th part has.
  static constexpr int word_at(int i, int lane) { return 8 * i + lane; }
  // Returns the group whose scale and minimum are at a place in `scales`.
  static constexpr int group_at(int place) { return place; }
  // Fields that are masked where they lie come out too large by these powers of two.
  static constexpr int code_unit(int /* group */) { return 1; }
  static constexpr int scale_unit = 1, minimum_unit = 1;

  // `step` multiplies all of a chunk's scales. Without factors, each of those is 1.
  static constexpr bool has_factors = true;
  static Floats step(const uint8_t*) { return Floats{} + 1; }
  static Scales scales(const uint8_t* p) { return F::scales(p); }
  template <class Prepared> static Bytes codes(const Prepared& prepared, int i) {
    return F::codes(prepared, i);
  }
  // A type with signs also gives its codes as magnitudes, and a way to put their signs on bytes.
  template <class Prepared> static Bytes magnitudes(const Prepared& prepared, int i) {
    return F::entries(prepared, i);
  }
  template <class Prepared> static Bytes with_signs(Bytes values, const Prepared& prepared, int i) {
    return F::with_signs(values, prepared, i);
  }
};

// An ISA specializes this for the types that it decodes faster in another order.
template <class F> struct Order : StoredOrder<F> {};

// Tiles are as fast for more tokens than this. Longer runs make each token cheaper.
template <class F> constexpr Index kByteDotTokens = 4 + (Order<F>::run < 4 ? Order<F>::run : 4);

// What follows from an order, as tables.
template <class F> struct Places {
  uint8_t words[kChunk / 4] = {};
  uint8_t of_lane[8][8] = {}; // the place of each lane's scale, in each part

  constexpr Places() {
    uint8_t of_group[kChunk / F::group] = {};
    for (int place = 0; place < kChunk / F::group; ++place)
      of_group[Order<F>::group_at(place)] = place;
    for (int n = 0; n < kChunk / 4; ++n) {
      words[n] = Order<F>::word_at(n / 8, n % 8);
      of_lane[n / 8][n % 8] = of_group[words[n] * 4 / F::group];
    }
  }
  // Returns whether the places in every part, counted from its first, are these.
  constexpr bool all_are(const int (&pattern)[8]) const {
    for (const auto& places : of_lane)
      for (int lane = 0; lane < 8; ++lane)
        if (places[lane] != places[0] + pattern[lane]) return false;
    return true;
  }
};
template <class F> constexpr Places<F> kPlaces;

template <int Fields, size_t... N> inline Bytes by_field(Bytes codes, std::index_sequence<N...>) {
  return Bytes{codes[N / (4 * Fields) * 4 * Fields + N % 4 * Fields + N / 4 % Fields]...};
}

// Rounds activations and puts them in order. Their scales and offsets take every constant factor,
// and the offsets are negated, so that their products are added.
template <class B, class F> void round_in_order(const float* source, float* words, Index count) {
  using O = Order<F>;
  constexpr float offset_factor =
      F::has_minimum ? -1.f / O::minimum_unit : -float(F::zero) / O::scale_unit;
  round_to_bytes<B, F::group>(source, words, count);
  for (; count > 0; count -= kChunk, words += kChunkWords) {
    ByteChunk &chunk = *reinterpret_cast<ByteChunk*>(words), stored = chunk;
    if constexpr (O::fields > 1) {
      UNROLL for (int at = 0; at < kChunk; at += 32) {
        const Bytes codes = read<Bytes>(stored.codes + at);
        write(stored.codes + at, by_field<O::fields>(codes, std::make_index_sequence<32>()));
      }
    }
    if constexpr (O::run > 1) {
      UNROLL for (int n = 0; n < kChunk / 4; ++n) {
        std::memcpy(chunk.codes + 4 * n, stored.codes + 4 * kPlaces<F>.words[n], 4);
      }
    }
    UNROLL for (int place = 0; place < kChunk / F::group; ++place) {
      const int group = O::group_at(place);
      chunk.scales[place] = stored.scales[group] * (1.f / (O::scale_unit * O::code_unit(group)));
      chunk.offsets[place] = stored.offsets[group] * offset_factor;
    }
  }
}

// The products of a chunk's scales and a token's.
template <class B, class F> struct BothScales {
  // A load fills the lanes of these patterns, and leaves the ports for shuffles free.
  static constexpr bool are_equal = kPlaces<F>.all_are({0, 0, 0, 0, 0, 0, 0, 0}),
                        are_spread = kPlaces<F>.all_are({0, 0, 0, 0, 1, 1, 1, 1}),
                        are_repeated = kPlaces<F>.all_are({0, 1, 2, 3, 0, 1, 2, 3});
  Floats products[32 / F::group];
  const ByteChunk& x;

  BothScales(const Scales& scales, const ByteChunk& token) : x(token) {
    UNROLL for (int half = 0; half < 32 / F::group; ++half) {
      products[half] = scales.scale[half] * read<Floats>(x.scales + 8 * half);
    }
    if (are_equal || are_spread) keep_in_memory(products);
  }
  // Returns the scale of each lane in the i-th part.
  Floats of_part(int i) const {
    const float* all = Order<F>::has_factors ? reinterpret_cast<const float*>(products) : x.scales;
    const uint8_t* places = kPlaces<F>.of_lane[i];
    if constexpr (are_equal) return B::splat(all[places[0]]);
    if constexpr (are_spread) return B::spread(all + places[0]);
    if constexpr (are_repeated) return (Floats)B::twice(all + places[0]);
    const Floats eight = products[places[0] / 8];
    const auto at = [&](int lane) { return eight[places[lane] % 8]; };
    return Floats{at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)};
  }
};

// Returns a chunk times a token, in steps. `pairs_of(i, values)` multiplies the i-th part, whose
// codes are at most `Top`. `rest` is the number of weights that the row has left.
template <class B, class F, int Top, bool HasOffset, class PairsOf>
inline Floats dot_chunk(const Scales& scales, PairsOf pairs_of, const ByteChunk& x, Index rest) {
  using P = typename B::Products;
  constexpr int run = Order<F>::run, narrow_run = run_of(Top, run);
  const BothScales<B, F> both(scales, x);
  Floats sum = -Floats{}; // adding to a negative zero costs nothing
  UNROLL for (int half = 0; half < HasOffset * 32 / F::group; ++half) {
    const Floats offsets = F::has_minimum ? offsets_of<P, F>(scales, half) : scales.scale[half];
    sum += offsets * read<Floats>(x.offsets + 8 * half);
  }
  EACH_PART for (int first = 0; first < 8; first += run) {
    if (F::block < kChunk && first && first % 2 == 0 && 32 * first >= rest) break;
    Ints narrow = {}, wide = {};
    UNROLL for (int k = 0; k < run; ++k) {
      const Ints pairs = pairs_of(first + k, read<Ints>(x.codes + 32 * (first + k)));
      narrow = k % narrow_run ? P::add_pairs(narrow, pairs) : pairs;
      if ((k + 1) % narrow_run) continue;
      wide = k < narrow_run ? P::widen(narrow) : P::add_words(wide, P::widen(narrow));
    }
    sum += __builtin_convertvector(wide, Floats) * both.of_part(first);
  }
  return sum;
}

// Returns a chunk times one token, in steps. Each part is multiplied as soon as it is decoded.
template <class B, class F, class Prepared>
inline Floats dot_one(const uint8_t* p, const Prepared& prepared, const ByteChunk& x, Index rest) {
  using P = typename B::Products;
  using O = Order<F>;
  if constexpr (F::has_signs) { // The activations take the signs, so that nothing is offset.
    const auto pairs_of = [&](int i, Ints values) {
      return P::pairs((Ints)O::magnitudes(prepared, i),
                      (Ints)O::with_signs((Bytes)values, prepared, i));
    };
    return dot_chunk<B, F, F::zero, false>(O::scales(p), pairs_of, x, rest);
  } else {
    const auto pairs_of = [&](int i, Ints values) {
      return narrow_products<P, F::top>((Ints)codes_for<P, F>(O::codes(prepared, i)), values);
    };
    return dot_chunk<B, F, O::top, kHasOffset<P, F>>(O::scales(p), pairs_of, x, rest);
  }
}

// Decodes a chunk once, and adds its product with each token to that token's sum.
template <class B, class F, class Prepared>
inline void dot_each(const uint8_t* p, const Prepared& prepared, const float* x, Index x_stride,
                     Index tokens, Index rest, Floats* sums) {
  using P = typename B::Products;
  using O = Order<F>;
  const Floats step = O::step(p);
  const Scales scales = O::scales(p);
  Ints codes[8];
  EACH_PART for (int i = 0; i < 8; ++i) codes[i] = (Ints)codes_for<P, F>(O::codes(prepared, i));
  const auto pairs_of = [&](int i, Ints values) {
    return narrow_products<P, F::top>(codes[i], values);
  };
  const Floats* end = sums + tokens;
  do {
    const ByteChunk& token = *reinterpret_cast<const ByteChunk*>(x);
    *sums += step * dot_chunk<B, F, O::top, kHasOffset<P, F>>(scales, pairs_of, token, rest);
    x += x_stride;
  } while (++sums < end);
}

// Hides where an address comes from, or the compiler keeps a register for each line that is
// fetched.
inline const uint8_t* opaque(const uint8_t* p) {
  asm("" : "+r"(p));
  return p;
}

template <class B, class F>
__attribute__((noinline)) FLATTEN void dot_one_token(Rows w, const ByteChunk* x, float* out) {
  const Index unpadded = rows_with_more<F>(w);
  for (Index r = 0; r < w.count; ++r) {
    Floats sum = {};
    for_each_prepared<F>(
        w.data + r * w.stride, w.length,
        [&](const uint8_t* p, const auto& prepared, Index index) {
          prefetch_after<F>(opaque(p), w.way);
          const Index rest = w.length - index * kChunk;
          sum += Order<F>::step(p) * dot_one<B, F>(p, prepared, x[index], rest);
        },
        r < unpadded);
    out[r] = B::sum(sum);
  }
}

// Several long tokens would not stay in the L1 cache, so a few rows take a span of them in turn.
template <class B, class F>
__attribute__((noinline)) FLATTEN void dot_tokens(Rows w, const float* x, Index x_stride,
                                                  Index tokens, float* out, Index out_stride) {
  constexpr Index span = 8 * kChunk, most_rows = 8;
  const Index unpadded = rows_with_more<F>(w), together = w.length > span ? most_rows : 1;
  Floats sums[most_rows][kByteDotTokens<F>] = {};
  for (Index first = 0; first < w.count; first += together) {
    const Index count = w.count - first < together ? w.count - first : together;
    // Whatever the order of the arithmetic, the weights are asked for in the order in which they
    // lie.
    auto ahead = reinterpret_cast<const uint8_t*>(w.data) + (first + together - 1) * w.stride;
    for (Index start = 0; start < w.length; start += span) {
      const Index length = w.length - start < span ? w.length - start : span;
      const float* spanned = x + start / kChunk * kChunkWords;
      ROLLED for (Index r = 0; r < count; ++r) {
        for_each_prepared<F>(
            w.data + (first + r) * w.stride + start / kChunk * F::chunk_bytes, length,
            [&](const uint8_t* p, const auto& prepared, Index index) {
              prefetch_after<F>(opaque(ahead), w.way);
              ahead += F::chunk_bytes;
              dot_each<B, F>(p, prepared, spanned + index * kChunkWords, x_stride, tokens,
                             length - index * kChunk, sums[r]);
            },
            first + r < unpadded);
      }
    }
    ROLLED for (Index r = 0; r < count; ++r) ROLLED for (Index t = 0; t < tokens; ++t) {
      out[t * out_stride + first + r] = B::sum(sums[r][t]);
      sums[r][t] = Floats{};
    }
  }
}

template <class B, class F>
void dot_bytes(Rows w, const float* x, Index x_stride, Index tokens, float* out, Index out_stride) {
  if (tokens == 1) dot_one_token<B, F>(w, reinterpret_cast<const ByteChunk*>(x), out);
  else if (tokens) dot_tokens<B, F>(w, x, x_stride, tokens, out, out_stride);
}

template <class B, class F>
FLATTEN void listed_dot_bytes(const Listed& w, const float* x, float* out) {
  const ByteChunk* token = reinterpret_cast<const ByteChunk*>(x);
  for (Index first = 0; first < w.count; first += kListedTogether) {
    Floats sums[kListedTogether] = {};
    for_each_listed_chunk<F>(w.rows + first, w, [&](int r, const uint8_t* p, Index index) {
      const Index rest = w.length - index * kChunk;
      sums[r] += Order<F>::step(p) * dot_one<B, F>(p, p, token[index], rest);
    });
    UNROLL for (int r = 0; r < kListedTogether; ++r) out[first + r] = B::sum(sums[r]);
  }
}

template <class B, class F> void set_byte_dot(FormatKernels& kernels) {
  kernels.round_for_dot = round_in_order<B, F>;
  kernels.rounded_dot = dot_bytes<B, F>;
  if constexpr (kHasListedDot<F>) kernels.listed_rounded_dot = listed_dot_bytes<B, F>;
  kernels.rounded_dot_tokens = kByteDotTokens<F>;
}

} // namespace
} // namespace offload
