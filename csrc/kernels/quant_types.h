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
  static constexpr bool has_minimum = HasMinimum, is_integer = true, has_codebook = false,
                        has_signs = false;
  static constexpr int chunk_bytes = kChunk / Block * BlockBytes;

  // What `codes` takes. A type may work out first what all of a chunk's codes need.
  static const uint8_t* prepare(const uint8_t* p) { return p; }

  // The block of the i-th 32 weights, and their place in it.
  static const uint8_t* block_of(const uint8_t* p, int i) {
    return p + i * 32 / Block * BlockBytes;
  }
  static int place_of(int i) { return i * 32 % Block; }
  template <class T> static Floats for_each_group(const uint8_t* p) {
    const auto at = [&](int i) { return float(read<T>(block_of(p, i))); };
    return Floats{at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)};
  }
  template <class B> static Floats half_for_each_group(const uint8_t* p) {
    uint16_t halves[8];
    UNROLL for (int i = 0; i < 8; ++i) halves[i] = read<uint16_t>(block_of(p, i));
    return B::template halves<2>(reinterpret_cast<const uint8_t*>(halves));
  }
};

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

// Spreads 32 bits over 32 bytes, each as `value` or 0.
template <class B> inline Bytes spread_bits(const uint8_t* p, uint8_t value) {
  const Bytes bit = (Bytes)(Longs{} + kEachBit);
  return (Bytes)((B::eight_times(p) & bit) == bit) & value;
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
    return split_nibbles<B>(nibbles) | (Bits == 5 ? spread_bits<B>(nibbles - 4, 16) : Bytes{});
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

// From -127 to 113, counted from 128.
constexpr uint8_t kUnevenLevels[] = {1,   24,  45,  63,  79,  93,  106, 118,
                                     129, 141, 153, 166, 181, 197, 217, 241};

template <class B> inline Bytes uneven_levels(const uint8_t* nibbles) {
  return B::look_up(B::twice(kUnevenLevels), split_nibbles<B>(nibbles));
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

template <class B> struct Q1_0 : QuantType<128, 18, 32, 2, 1> {
  static Scales scales(const uint8_t* p) { return {{half_for_each_group<B>(p)}, {}}; }
  static Bytes codes(const uint8_t* p, int i) {
    return spread_bits<B>(block_of(p, i) + 2 + place_of(i) / 8, 2);
  }
};

template <class B> struct Q2_0 : QuantType<64, 18, 32, 3, 1> {
  static Scales scales(const uint8_t* p) { return {{half_for_each_group<B>(p)}, {}}; }
  static Bytes codes(const uint8_t* p, int i) {
    const Ints each = B::ints(block_of(p, i) + 2 + place_of(i) / 4), twice = each | each << 12;
    return (Bytes)(twice | twice << 6) & 3;
  }
};

template <class B> struct TQ2_0 : QuantType<256, 66, 32, 3, 1> {
  static Scales scales(const uint8_t* p) { return {{B::half(p + 64)}, {}}; }
  static Bytes codes(const uint8_t* p, int i) {
    return field(read<Bytes>(p + i / 4 * 32), i % 4 * 2, 2);
  }
};

// A byte is a fraction of 256, whose digits in base three are codes. Tripling it drops the first.
// The bytes lie in runs of 32, 16 and 4, and a run gives all of its first digits first.
template <class B> struct TQ1_0 : QuantType<256, 54, 32, 2, 1> {
  static Scales scales(const uint8_t* p) { return {{B::half(p + 52)}, {}}; }
  // Returns bytes whose first digits are the i-th 32 codes.
  static Bytes fractions(const uint8_t* p, int i) {
    const auto tripled = [](Bytes bytes) { return bytes + bytes + bytes; };
    const auto times = [](Bytes bytes, Shorts factors) {
      return (Bytes)(((Shorts)bytes * factors & 255) | ((Shorts)bytes & 0xff00) * factors);
    };
    Bytes bytes = i < 5 ? read<Bytes>(p) : B::twice(p + 32);
    if (i < 5) {
      UNROLL for (int digit = 0; digit < 4; ++digit) bytes = digit < i ? tripled(bytes) : bytes;
    } else if (i < 7) {
      bytes = times(bytes, Shorts{1, 1, 1, 1, 1, 1, 1, 1, 3, 3, 3, 3, 3, 3, 3, 3});
      if (i == 6) bytes = tripled(tripled(bytes));
    } else {
      const Ints is_last = {0, 0, 0, 0, -1, -1, -1, -1};
      bytes = (Bytes)(((Ints)bytes & ~is_last) | (read<int32_t>(p + 48) & is_last));
      bytes = times(bytes, Shorts{81, 81, 81, 81, 81, 81, 81, 81, 1, 1, 3, 3, 9, 9, 27, 27});
    }
    return bytes;
  }
  static Bytes codes(const uint8_t* p, int i) {
    const SignedBytes centred = (SignedBytes)(fractions(p, i) ^ 128);
    return -(Bytes)((centred > int8_t(85 - 128)) + (centred > int8_t(170 - 128)));
  }
};

// E2M1's levels are doubled, which makes them whole, and their scales are halved.
constexpr uint8_t kDoubledE2M1[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// Returns 2^(exponent - 128), for one byte or a vector of them.
template <class T> inline T halved_power_bits(T exponent) {
  return exponent < 2 ? (exponent + 1) << 21 : ((exponent - 1) & 255) << 23;
}

template <class B, bool IsPaired> struct Mxfp4 : QuantType<32, 17, 32, 24, 12> {
  static Scales scales(const uint8_t* p) {
    const Ints exponent = {p[0], p[17], p[34], p[51], p[68], p[85], p[102], p[119]};
    return {{(Floats)halved_power_bits(exponent)}, {}};
  }
  static Bytes codes(const uint8_t* p, int i) {
    const uint8_t* nibbles = p + 17 * i + 1;
    return B::look_up(B::twice(kDoubledE2M1),
                      IsPaired ? paired_nibbles<B>(nibbles) : split_nibbles<B>(nibbles));
  }
};

// Widens NVFP4's sixteen factors. They are E4M3 without a sign, and their NaN counts as zero.
template <class B> inline Scales e4m3_scales(const void* factors, float scale) {
  const Shorts codes = B::shorts(static_cast<const uint8_t*>(factors)) & 127;
  const Shorts halves = codes << 7 & ~(Shorts)(codes == 127);
  const uint8_t* bytes = reinterpret_cast<const uint8_t*>(&halves);
  const Floats step = B::splat(scale * 128);
  return {{B::template halves<2>(bytes) * step, B::template halves<2>(bytes + 16) * step}, {}};
}

// GGUF's blocks: four factors, and eight bytes for each group. With `IsScaled`, a tensor's scale
// has been put before each four of them.
template <class B, bool IsScaled>
struct Nvfp4 : QuantType<IsScaled ? 256 : 64, IsScaled ? 148 : 36, 16, 24, 12> {
  static Scales scales(const uint8_t* p) {
    const auto at = [&](int block) { return read<int32_t>(p + 4 * IsScaled + 36 * block); };
    const FourWords factors = {at(0), at(1), at(2), at(3)};
    return e4m3_scales<B>(&factors, IsScaled ? read<float>(p) : 1);
  }
  static const uint8_t* nibbles_of(const uint8_t* p, int i) {
    return p + 4 * IsScaled + i / 2 * 36 + 4 + i % 2 * 16;
  }
  static Bytes codes(const uint8_t* p, int i) {
    constexpr uint64_t first = 0x0706050403020100, second = first + 8 * kEachByte;
    const Bytes doubled =
        B::look_up(B::twice(nibbles_of(p, i)), (Bytes)Longs{first, first, second, second});
    return B::look_up(B::twice(kDoubledE2M1), (Bytes)((Longs)doubled >> Longs{0, 4, 0, 4}) & 15);
  }
};

// What follows has no such layout in any file: scales are put beside their weights after a read.

template <class B> struct PairedNvfp4 : QuantType<256, 148, 16, 24, 12> {
  static Scales scales(const uint8_t* p) { return e4m3_scales<B>(p + 4, read<float>(p)); }
  static Bytes codes(const uint8_t* p, int i) {
    return B::look_up(B::twice(kDoubledE2M1), paired_nibbles<B>(p + 20 + 16 * i));
  }
};

template <class B> struct SymmetricInt4 : QuantType<32, 18, 32, 15, 8> {
  static Scales scales(const uint8_t* p) {
    const auto at = [&](int i) { return uint32_t(read<uint16_t>(p + 18 * i)); };
    return {{(Floats)(Unsigneds{at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)} << 16)},
            {}};
  }
  static Bytes codes(const uint8_t* p, int i) { return paired_nibbles<B>(p + 18 * i + 2); }
};

// A scale, a zero point and the codes. Whole bytes count from 128, so that they fit a signed one.
template <class B, int Bits, int Block,
          class P =
              QuantType<Block, 5 + Block * Bits / 8, 32, (1 << Bits) - 1, Bits / 8 * 128, true>>
struct WithZeroPoint : P {
  static Scales scales(const uint8_t* p) {
    const Floats scale = P::template for_each_group<float>(p);
    return {{scale}, {scale * (P::template for_each_group<uint8_t>(p + 4) - float(P::zero))}};
  }
  static Bytes codes(const uint8_t* p, int i) {
    const uint8_t* start = P::block_of(p, i) + 5 + P::place_of(i) * Bits / 8;
    return Bits == 8 ? read<Bytes>(start) : paired_nibbles<B>(start);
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
// The scale is a float, or if it has one byte, an exponent.
template <class B, int Block, int ScaleBytes = 4,
          class P = QuantType<Block, ScaleBytes + Block, 32, 255, 0>>
struct Float8 : P {
  static constexpr bool is_integer = false;
  static void values(const uint8_t* p, int i, Floats* out) {
    const uint8_t* block = P::block_of(p, i);
    const int32_t power = halved_power_bits<int32_t>(*block);
    const Floats scale =
        B::splat(ScaleBytes == 1 ? read<float>(&power) * 512 : read<float>(block) * 256);
    UNROLL for (int k = 0; k < 2; ++k) {
      const Shorts codes = B::shorts(block + ScaleBytes + P::place_of(i) + 16 * k);
      const Shorts halves = (codes + (codes & 128)) << 7 | (Shorts)((codes & 127) == 127);
      const uint8_t* bytes = reinterpret_cast<const uint8_t*>(&halves);
      out[2 * k] = B::template halves<2>(bytes) * scale;
      out[2 * k + 1] = B::template halves<2>(bytes + 16) * scale;
    }
  }
};

} // namespace
} // namespace offload
