// The IQ1, IQ2 and IQ3 types, in which each four or eight weights are an entry of a codebook. A
// type gives `indices`, sixteen at a time, and most give `signs`, a bit for each weight of a block.
// `Indexed` makes a quant type, as in quant_types.h, of that.
#pragma once

#include <utility>

#include "codebooks.h"
#include "quant_types.h"

namespace offload {
namespace {

constexpr Ints kOrder = {0, 1, 2, 3, 4, 5, 6, 7};

template <Book Which> struct OfBook {
  static constexpr BookShape shape = kBookShapes[int(Which)];
  static const Codebook& book() { return codebooks[int(Which)]; }
};

// The codebook has magnitudes, and the weights have signs of their own.
template <Book Which, int BlockBytes, int Group, int Most = kBookShapes[int(Which)].most>
struct SignedEntries : QuantType<256, BlockBytes, Group, 2 * Most, Most>, OfBook<Which> {
  static constexpr bool has_signs = true, has_steps = false;
};

// Returns step * (2 * factor + 1).
inline Floats odd_multiples(Floats step, Ints factors) {
  return __builtin_convertvector(factors, Floats) * (step + step) + step;
}

inline Ints eight_nibbles(const uint8_t* p) {
  return (Ints{} + read<int32_t>(p)) >> 4 * kOrder & 15;
}

template <class B> inline Scales scales_by_sixteen(const uint8_t* p, const uint8_t* nibbles) {
  const Floats step = B::half(p) * 0.125f;
  return {{odd_multiples(step, eight_nibbles(nibbles)),
           odd_multiples(step, eight_nibbles(nibbles + 4))},
          {}};
}

// Sets the top bit of each byte, so that an even number of its bits are set.
template <class B> inline Bytes with_parity(Bytes sevens) {
  const Bytes parities =
      (Bytes)Longs{0x8000008000808000, 0x0080800080000080, 0x8000008000808000, 0x0080800080000080};
  return sevens | B::look_up(parities, (sevens ^ (Bytes)((Shorts)sevens >> 4)) & 15);
}

// Each word has four times seven bits of signs, and then a factor.
template <class B> inline Bytes signs_in(Ints words) {
  const Unsigneds pairs = ((Unsigneds)words & 0x3fff) | ((Unsigneds)words << 2 & 0x3fff0000);
  return with_parity<B>((Bytes)(pairs + (pairs & 0x3f803f80)));
}

inline Ints factors_in(Ints words) { return (Ints)((Unsigneds)words >> 28); }

template <class Vector, class Each, size_t... N>
constexpr Vector shorts_by(Each each, std::index_sequence<N...>) {
  return Vector{uint16_t(each(N))...};
}

// Returns the vector whose n-th 16 bits are each(n).
template <class Vector = Shorts, class Each> constexpr Vector shorts_by(Each each) {
  return shorts_by<Vector>(each, std::make_index_sequence<sizeof(Vector) / 2>());
}

// Returns sixteen indices: a byte of `low`, under the first `Used` bits of a field of `high`.
template <class B, int Width, int Used = Width>
inline Shorts split_indices(const uint8_t* low, const uint8_t* high) {
  constexpr Shorts owners = shorts_by([](int n) { return n * Width / 8 * 0x101; });
  constexpr Shorts raisers = shorts_by([](int n) { return 256 >> n * Width % 8; });
  const Shorts bytes = (Shorts)B::look_up((Bytes)(Longs{} + read<uint64_t>(high)), (Bytes)owners);
  return B::shorts(low) | (bytes * raisers & uint16_t(((1 << Used) - 1) << 8));
}

// Each group is four indices and then a word of signs.
template <class B> struct IQ2_XXS : SignedEntries<Book::iq2_xxs, 66, 32> {
  static Ints words(const uint8_t* p) {
    return (Ints)B::first_eights(p + 2, (Bytes)(Longs{} + 0x0f0e0d0c07060504));
  }
  static Scales scales(const uint8_t* p) {
    return {{odd_multiples(B::half(p) * 0.125f, factors_in(words(p)))}, {}};
  }
  static Shorts indices(const uint8_t* p, int k) {
    constexpr Shorts owners = shorts_by([](int n) { return n % 8 / 4 * 8 + n % 4; });
    return (Shorts)B::look_up(read<Bytes>(p + 2 + 32 * k), (Bytes)owners) & 255;
  }
  static Bytes signs(const uint8_t* p) { return signs_in<B>(words(p)); }
};

// Each 16 bits are an index of nine and signs of seven.
template <class B> struct IQ2_XS : SignedEntries<Book::iq2_xs, 74, 16> {
  static Scales scales(const uint8_t* p) { return scales_by_sixteen<B>(p, p + 66); }
  static Shorts indices(const uint8_t* p, int k) { return read<Shorts>(p + 2 + 32 * k) & 511; }
  static Bytes signs(const uint8_t* p) {
    const Bytes tops = B::first_eights(p + 2, (Bytes)(Longs{} + 0x0f0d0b0907050301));
    return with_parity<B>(field(tops, 1, 7));
  }
};

template <class B> struct IQ2_S : SignedEntries<Book::iq2_s, 82, 16> {
  static Scales scales(const uint8_t* p) { return scales_by_sixteen<B>(p, p + 74); }
  static Shorts indices(const uint8_t* p, int k) {
    return split_indices<B, 2>(p + 2 + 16 * k, p + 66 + 4 * k);
  }
  static Bytes signs(const uint8_t* p) { return read<Bytes>(p + 34); }
};

template <class B> struct IQ3_XXS : SignedEntries<Book::iq3_xxs, 98, 32> {
  static Scales scales(const uint8_t* p) {
    return {{odd_multiples(B::half(p) * 0.25f, factors_in(read<Ints>(p + 66)))}, {}};
  }
  static Shorts indices(const uint8_t* p, int k) { return B::shorts(p + 2 + 16 * k); }
  static Bytes signs(const uint8_t* p) { return signs_in<B>(read<Ints>(p + 66)); }
};

template <class B> struct IQ3_S : SignedEntries<Book::iq3_s, 110, 32> {
  static Scales scales(const uint8_t* p) {
    return {{odd_multiples(B::half(p), eight_nibbles(p + 106))}, {}};
  }
  static Shorts indices(const uint8_t* p, int k) {
    return split_indices<B, 1>(p + 2 + 16 * k, p + 66 + 2 * k);
  }
  static Bytes signs(const uint8_t* p) { return read<Bytes>(p + 74); }
};

// The weights are -1, 0 or 1, and a group's are all moved up or down by an eighth. Each group has
// 16 bits: the tops of its four indices, its factor, and whether it is moved down.
template <class B> struct IQ1_S : QuantType<256, 50, 32, 2, 0, true>, OfBook<Book::iq1_s> {
  static constexpr bool has_steps = false;

  static Scales scales(const uint8_t* p) {
    constexpr Shorts owners = shorts_by([](int n) { return n / 2 * 0x202 + 0x100; });
    const Unsigneds twice = (Unsigneds)B::look_up(B::twice(p + 34), (Bytes)owners);
    const Floats scale = odd_multiples(B::half(p), (Ints)(twice >> 12 & 7));
    const Floats move = (Floats)((Unsigneds)B::splat(0.125f) | (twice & 0x80000000));
    return {{scale}, {scale * (1 - move)}};
  }
  static Shorts indices(const uint8_t* p, int k) {
    constexpr Shorts owners = shorts_by([](int n) { return n / 4 * 0x202 + 0x100; });
    constexpr Shorts raisers = shorts_by([](int n) { return 512 >> n % 4 * 3; });
    const Bytes four = (Bytes)(Longs{} + read<uint64_t>(p + 34 + 8 * k));
    const Shorts tops = (Shorts)B::look_up(four, (Bytes)owners) * raisers >> 1 & 0x700;
    return B::shorts(p + 2 + 16 * k) | tops;
  }
};

// Here each entry is moved by itself, so the codes count eighths. The block's scale lies in the
// top nibbles of the four words that hold the factors.
template <class B> struct IQ1_M : QuantType<256, 56, 16, 18, 9>, OfBook<Book::iq1_m> {
  static constexpr bool has_steps = true;

  static Scales scales(const uint8_t* p) {
    const uint64_t tops = read<uint64_t>(p + 48) >> 12 & 0x000f000f000f000f;
    const uint16_t half = tops * 0x0001001001001000 >> 48;
    const Floats step = B::half(reinterpret_cast<const uint8_t*>(&half)) * 0.125f;
    const auto eight = [&](int at) {
      const Ints shifts = {0, 3, 6, 9, 16, 19, 22, 25};
      return odd_multiples(step, (Ints{} + read<int32_t>(p + at)) >> shifts & 7);
    };
    return {{eight(48), eight(52)}, {}};
  }
  static Shorts indices(const uint8_t* p, int k) {
    return split_indices<B, 4, 3>(p + 16 * k, p + 32 + 8 * k);
  }
  // What is added to each entry: 2 if it is moved up, and else 0.
  static Bytes steps(const uint8_t* p) { return field(~paired_nibbles<B>(p + 32), 3, 1, 1); }
};

template <class B, template <class> class Type, class F = Type<B>> struct Indexed : F {
  static constexpr int width = F::shape.width;
  static constexpr bool has_codebook = true;

  struct Prepared {
    uint16_t indices[kChunk / width];
    uint8_t by_eight[32]; // the signs or the steps
  };

  static Prepared prepare(const uint8_t* p) {
    Prepared block;
    UNROLL for (int k = 0; k < 16 / width; ++k) write(block.indices + 16 * k, F::indices(p, k));
    if constexpr (F::has_signs) write(block.by_eight, F::signs(p));
    if constexpr (F::has_steps) write(block.by_eight, F::steps(p));
    return block;
  }
  static Bytes entries(const Prepared& block, int i) {
    return B::template entries<width>(F::book().values, block.indices + 32 / width * i);
  }
  static Bytes with_signs(Bytes values, const Prepared& block, int i) {
    return B::with_signs(values, block.by_eight + 4 * i);
  }
  static Bytes codes(const Prepared& block, int i) {
    const Bytes values = entries(block, i);
    if (F::has_signs) return with_signs(values, block, i) + uint8_t(F::zero);
    if (F::has_steps) return values + B::eight_times(block.by_eight + 4 * i);
    return values;
  }
};

} // namespace
} // namespace offload
