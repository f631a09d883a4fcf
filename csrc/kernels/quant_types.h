// The quant types. Each decodes a chunk of 256 weights, which is one block or several:
// `codes` gives 32 of them as unsigned bytes, and `scales` gives a scale and a minimum for each
// group. A weight is scale * (code - zero) - minimum. offload/formats/layouts.py is their twin.
#pragma once

#include "bytes.h"

namespace offload {
namespace {

struct Scales {
  Floats scale[2], minimum[2]; // the second of each is for groups of 16
};

template <int Block, int BlockBytes, int Group, int Top, int Zero, bool HasMinimum = false>
struct QuantType {
  static constexpr int block = Block, block_bytes = BlockBytes, group = Group;
  static constexpr int top = Top, zero = Zero; // no code is above `top`
  static constexpr bool has_minimum = HasMinimum, is_integer = true;
  static constexpr int chunk_bytes = kChunk / Block * BlockBytes;

  // The block of the i-th 32 weights, and their place in it.
  static const uint8_t* block_of(const uint8_t* p, int i) {
    return p + i * 32 / Block * BlockBytes;
  }
  static int place_of(int i) { return i * 32 % Block; }
  template <class T> static Floats for_each_group(const uint8_t* p) {
    const auto at = [&](int i) { return float(read<T>(block_of(p, i))); };
    return Floats{at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)};
  }
};

constexpr uint64_t kEachByte = 0x0101010101010101;

// Moves the field of `width` bits at `from` in each byte to `to`.
inline Bytes field(Bytes bytes, int from, int width, int to = 0) {
  const Shorts moved = from >= to ? (Shorts)bytes >> (from - to) : (Shorts)bytes << (to - from);
  const uint8_t mask = ((1 << width) - 1) << to;
  return (Bytes)moved & mask;
}

// Returns every low nibble of 16 bytes, and then every high one.
template <class B> inline Bytes split_nibbles(const uint8_t* p) {
  return (Bytes)((Longs)B::twice(p) >> Longs{0, 0, 4, 4}) & 15;
}

// Returns the low and then the high nibble of each of 16 bytes, or the other way round.
template <class B, bool LowFirst = true> inline Bytes paired_nibbles(const uint8_t* p) {
  const Shorts each = B::shorts(p);
  return (Bytes)(LowFirst ? each | each << 4 : each >> 4 | each << 8) & 15;
}

// Spreads 32 bits over 32 bytes, each as 16 or 0.
template <class B> inline Bytes fifth_bits(const uint8_t* p) {
  const Bytes owners = (Bytes)Longs{0, kEachByte, 2 * kEachByte, 3 * kEachByte};
  const Bytes bit = (Bytes)(Longs{} + 0x8040201008040201);
  return (Bytes)((B::look_up((Bytes)(Ints{} + read<int32_t>(p)), owners) & bit) == bit) & 16;
}

template <class B> struct Q8_0 : QuantType<32, 34, 32, 255, 128> {
  static Scales scales(const uint8_t* p) { return {{B::template halves<34>(p)}, {}}; }
  static Bytes codes(const uint8_t* p, int i) { return read<Bytes>(p + 34 * i + 2) ^ 128; }
};

// Q4_0, Q4_1, Q5_0 and Q5_1: a scale, any offset, any fifth bits, and the nibbles.
template <class B, int Bits, bool HasOffset, int Size = 2 + 2 * HasOffset + 4 * Bits>
struct Simple
    : QuantType<32, Size, 32, (1 << Bits) - 1, HasOffset ? 0 : 1 << (Bits - 1), HasOffset> {
  static Scales scales(const uint8_t* p) {
    return {{B::template halves<Size>(p)},
            {HasOffset ? -B::template halves<Size>(p + 2) : Floats{}}};
  }
  static Bytes codes(const uint8_t* p, int i) {
    const uint8_t* nibbles = p + Size * (i + 1) - 16;
    return split_nibbles<B>(nibbles) | (Bits == 5 ? fifth_bits<B>(nibbles - 4) : Bytes{});
  }
};

template <class B> struct Q2_K : QuantType<256, 84, 16, 3, 0, true> {
  static Scales scales(const uint8_t* p) {
    const auto nibbles = [&](int at, int shift) {
      return B::floats(read<uint64_t>(p + at) >> shift & 15 * kEachByte);
    };
    const Floats scale = B::half(p + 80), minimum = B::half(p + 82);
    return {{scale * nibbles(0, 0), scale * nibbles(8, 0)},
            {minimum * nibbles(0, 4), minimum * nibbles(8, 4)}};
  }
  static Bytes codes(const uint8_t* p, int i) {
    return field(read<Bytes>(p + 16 + i / 4 * 32), i % 4 * 2, 2);
  }
};

template <class B> struct Q3_K : QuantType<256, 110, 16, 7, 4> {
  static Scales scales(const uint8_t* p) {
    const uint64_t low = read<uint64_t>(p + 96), high = read<uint32_t>(p + 104);
    const auto eight = [&](int shift) {
      const uint64_t upper = (high | high >> 2 << 32) >> shift & 3 * kEachByte;
      return B::half(p + 108) * (B::floats((low >> shift & 15 * kEachByte) | upper << 4) - 32);
    };
    return {{eight(0), eight(4)}, {}};
  }
  static Bytes codes(const uint8_t* p, int i) {
    return field(read<Bytes>(p + 32 + i / 4 * 32), i % 4 * 2, 2) | field(read<Bytes>(p), i, 1, 2);
  }
};

// Q4_K and Q5_K: eight scales and eight minimums of six bits, any fifth bits, and the nibbles.
template <class B, int Bits, int Size = 16 + 32 * Bits>
struct SixBitScaled : QuantType<256, Size, 32, (1 << Bits) - 1, 0, true> {
  static Scales scales(const uint8_t* p) {
    const auto eight = [&](int at, int shift) {
      const uint32_t first = read<uint32_t>(p + at), nibbles = read<uint32_t>(p + 12) >> shift;
      const uint64_t last = (nibbles & 0x0f0f0f0f) | (first >> 2 & 0x30303030);
      return B::floats((first & 0x3f3f3f3f) | last << 32);
    };
    return {{B::half(p) * eight(4, 0)}, {B::half(p + 2) * eight(8, 4)}};
  }
  static Bytes codes(const uint8_t* p, int i) {
    const Bytes nibbles = field(read<Bytes>(p + Size - 128 + i / 2 * 32), i % 2 * 4, 4);
    return Bits == 5 ? nibbles | field(read<Bytes>(p + 16), i, 1, 4) : nibbles;
  }
};

template <class B> struct Q6_K : QuantType<256, 210, 16, 63, 32> {
  static Scales scales(const uint8_t* p) {
    const auto eight = [&](int at) { return B::half(p + 208) * B::floats(read<uint64_t>(p + at)); };
    return {{eight(192), eight(200)}, {}};
  }
  static Bytes codes(const uint8_t* p, int i) {
    return field(read<Bytes>(p + i / 4 * 64 + i % 2 * 32), i % 4 / 2 * 4, 4) |
           field(read<Bytes>(p + 128 + i / 4 * 32), i % 4 * 2, 2, 4);
  }
};

template <class B> inline Bytes uneven_levels(const uint8_t* nibbles) {
  static constexpr int8_t levels[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};
  return B::look_up(B::twice(levels), split_nibbles<B>(nibbles)) ^ 128;
}

template <class B> struct IQ4_NL : QuantType<32, 18, 32, 255, 128> {
  static Scales scales(const uint8_t* p) { return {{B::template halves<18>(p)}, {}}; }
  static Bytes codes(const uint8_t* p, int i) { return uneven_levels<B>(p + 18 * i + 2); }
};

template <class B> struct IQ4_XS : QuantType<256, 136, 32, 255, 128> {
  static Scales scales(const uint8_t* p) {
    const Ints order = {0, 1, 2, 3, 4, 5, 6, 7};
    const Ints low = (Ints{} + read<int32_t>(p + 4)) >> 4 * order & 15;
    const Ints high = (Ints{} + read<uint16_t>(p + 2)) >> 2 * order & 3;
    return {{B::half(p) * __builtin_convertvector((low | high << 4) - 32, Floats)}, {}};
  }
  static Bytes codes(const uint8_t* p, int i) { return uneven_levels<B>(p + 8 + 16 * i); }
};

// The levels are doubled, which makes them whole, and the scale is halved.
template <class B, bool IsPaired> struct Mxfp4 : QuantType<32, 17, 32, 24, 12> {
  static Scales scales(const uint8_t* p) {
    const Ints exponent = {p[0], p[17], p[34], p[51], p[68], p[85], p[102], p[119]};
    const Ints is_tiny = exponent < 2, tiny = (exponent + 1) << 21;
    return {{(Floats)((is_tiny & tiny) | (~is_tiny & ((exponent - 1) & 255) << 23))}, {}};
  }
  static Bytes codes(const uint8_t* p, int i) {
    static constexpr uint8_t levels[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    const uint8_t* nibbles = p + 17 * i + 1;
    return B::look_up(B::twice(levels),
                      IsPaired ? paired_nibbles<B>(nibbles) : split_nibbles<B>(nibbles));
  }
};

// What follows has no such layout in any file: scales are put beside their weights after a read.

template <class B, int Block, class P = QuantType<Block, 5 + Block / 2, 32, 15, 0, true>>
struct Int4 : P {
  static Scales scales(const uint8_t* p) {
    const Floats scale = P::template for_each_group<float>(p);
    return {{scale}, {scale * P::template for_each_group<uint8_t>(p + 4)}};
  }
  static Bytes codes(const uint8_t* p, int i) {
    return paired_nibbles<B>(P::block_of(p, i) + 5 + P::place_of(i) / 2);
  }
};

struct Int8 : QuantType<128, 132, 32, 255, 128> {
  static Scales scales(const uint8_t* p) { return {{for_each_group<float>(p)}, {}}; }
  static Bytes codes(const uint8_t* p, int i) {
    return read<Bytes>(block_of(p, i) + 4 + place_of(i)) ^ 128;
  }
};

// The levels of the rest are no multiples of one step, so they give floats instead: 32 at a time.

constexpr float kNormalLevels[] = {-1.f,         -0.696192801f, -0.525073051f,  -0.394917488f,
                                   -0.28444138f, -0.18477343f,  -0.0910500363f, 0.f,
                                   0.0795803f,   0.160930201f,  0.246112302f,   0.337915242f,
                                   0.440709829f, 0.562617004f,  0.722956836f,   1.f};
constexpr float kFloat4Levels[] = {
    0.f, 0.0625f / 12,  8.f / 12,  1.f,  4.f / 12,  0.5f,  2.f / 12,  0.25f,
    0.f, -0.0625f / 12, -8.f / 12, -1.f, -4.f / 12, -0.5f, -2.f / 12, -0.25f};

template <class B, const float* Levels> struct Levelled : QuantType<64, 36, 32, 15, 0> {
  static constexpr bool is_integer = false;
  static void values(const uint8_t* p, int i, Floats* out) {
    const Longs codes = (Longs)paired_nibbles<B, false>(block_of(p, i) + 4 + place_of(i) / 2);
    const Floats scale = B::splat(read<float>(block_of(p, i)));
    UNROLL for (int k = 0; k < 4; ++k) out[k] = B::pick(Levels, codes[k]) * scale;
  }
};

// E4M3 is the top of a float16 whose exponent is eight too small. Its largest code is NaN.
template <class B, int Block, class P = QuantType<Block, 4 + Block, 32, 255, 0>> struct Float8 : P {
  static constexpr bool is_integer = false;
  static void values(const uint8_t* p, int i, Floats* out) {
    const Floats scale = B::splat(read<float>(P::block_of(p, i)) * 256);
    UNROLL for (int k = 0; k < 2; ++k) {
      const Shorts codes = B::shorts(P::block_of(p, i) + 4 + P::place_of(i) + 16 * k);
      const Shorts halves = (codes + (codes & 128)) << 7 | (Shorts)((codes & 127) == 127);
      const uint8_t* bytes = reinterpret_cast<const uint8_t*>(&halves);
      out[2 * k] = B::template halves<2>(bytes) * scale;
      out[2 * k + 1] = B::template halves<2>(bytes + 16) * scale;
    }
  }
};

} // namespace
} // namespace offload
