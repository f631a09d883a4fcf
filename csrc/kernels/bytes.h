// Vectors of 32 bytes, in which quantized weights are decoded, and the operations on them that
// the compiler's vector extensions lack. These run on any CPU; x86_bytes.h has faster twins.
#pragma once

#include <cstring>

#include "table.h"

// A loop over the parts of a chunk. Without wide registers, unrolling it only slows the compiler.
#ifdef __AVX2__
#define EACH_PART UNROLL
#else
#define EACH_PART ROLLED
#endif

namespace offload {
namespace {

typedef uint8_t Bytes __attribute__((vector_size(32)));
typedef int8_t SignedBytes __attribute__((vector_size(32)));
typedef uint16_t Shorts __attribute__((vector_size(32)));
typedef int32_t Ints __attribute__((vector_size(32)));
typedef uint32_t Unsigneds __attribute__((vector_size(32)));
typedef uint64_t Longs __attribute__((vector_size(32)));
typedef float Floats __attribute__((vector_size(32)));

constexpr uint64_t kEachByte = 0x0101010101010101;
constexpr uint64_t kEachBit = 0x8040201008040201; // the k-th byte has the k-th bit

template <class T> inline T read(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class T> inline void write(void* target, T value) {
  std::memcpy(target, &value, sizeof value);
}

// Later reads then cost a load each, instead of a shuffle that competes with the arithmetic.
template <class T> inline void keep_in_memory(T& value) { asm("" : "+m"(value)); }

// Sums of products of bytes, four to each 32-bit word. A narrow kind adds pairs in 16 bits first.
template <class W, class Signed, class Unsigned> struct PortableProducts {
  using Words = W;
  static constexpr bool is_narrow = true;

  static Signed low(Words v) { return (Signed)((Unsigned)v << 8) >> 8; }
  static Signed high(Words v) { return (Signed)v >> 8; }
  static Words pairs(Words w, Words x) {
    return (Words)((Signed)((Unsigned)w & 255) * low(x) + (Signed)((Unsigned)w >> 8) * high(x));
  }
  static Words signed_pairs(Words w, Words x) {
    return (Words)(low(w) * low(x) + high(w) * high(x));
  }
  static Words add_pairs(Words a, Words b) { return (Words)((Signed)a + (Signed)b); }
  static Words add_words(Words a, Words b) { return a + b; }
  static Words widen(Words pairs) { return ((pairs & 0xffff) ^ 0x8000) - 0x8000 + (pairs >> 16); }
};

typedef int32_t FourWords __attribute__((vector_size(16)));
typedef int16_t EightSigned __attribute__((vector_size(16)));
typedef uint16_t EightUnsigned __attribute__((vector_size(16)));
typedef int16_t SignedShorts __attribute__((vector_size(32)));
using FourLaneProducts = PortableProducts<FourWords, EightSigned, EightUnsigned>;

struct PortableBytes {
  using Products = PortableProducts<Ints, SignedShorts, Shorts>;

  // Loads sixteen bytes into both halves.
  static Bytes twice(const void* source) {
    const uint64_t first = read<uint64_t>(source);
    const uint64_t second = read<uint64_t>(static_cast<const char*>(source) + 8);
    return (Bytes)Longs{first, second, first, second};
  }
  // Looks each byte, which is below 16, up in its own half of the table.
  static Bytes look_up(Bytes table, Bytes indices) {
    uint8_t entries[32], found[32];
    write(entries, table);
    write(found, indices);
    ROLLED for (int i = 0; i < 32; ++i) found[i] = entries[(i & 16) + found[i]];
    return read<Bytes>(found);
  }
  // Takes the bytes that the first eight `places` name from each 16 of 64 bytes.
  static Bytes first_eights(const uint8_t* source, Bytes places) {
    uint8_t found[32];
    ROLLED for (int i = 0; i < 32; ++i) found[i] = source[i / 8 * 16 + places[i % 8]];
    return read<Bytes>(found);
  }
  // Joins the entries of a table, each of `Width` bytes.
  template <int Width> static Bytes entries(const uint8_t* table, const uint16_t* indices) {
    uint8_t found[32];
    UNROLL for (int i = 0; i < 32 / Width; ++i) {
      std::memcpy(found + i * Width, table + indices[i] * Width, Width);
    }
    return read<Bytes>(found);
  }
  // Repeats each of four bytes eight times.
  static Bytes eight_times(const uint8_t* four) {
    return (Bytes)Longs{four[0] * kEachByte, four[1] * kEachByte, four[2] * kEachByte,
                        four[3] * kEachByte};
  }
  // Negates the bytes whose bits are set, among 32.
  static Bytes with_signs(Bytes values, const uint8_t* bits) {
    const Longs tops = (((Longs)eight_times(bits) & kEachBit) + 127 * kEachByte) & 128 * kEachByte;
    const Bytes ones = (Bytes)(tops >> 7);
    return (values ^ -ones) + ones;
  }
  static Ints ints(const uint8_t* source) {
    typedef uint8_t Eight __attribute__((vector_size(8)));
    return __builtin_convertvector(read<Eight>(source), Ints);
  }
  static Shorts shorts(const uint8_t* source) {
    typedef uint8_t Sixteen __attribute__((vector_size(16)));
    return __builtin_convertvector(read<Sixteen>(source), Shorts);
  }
  static Floats floats(uint64_t signed_bytes) {
    typedef int8_t Eight __attribute__((vector_size(8)));
    return __builtin_convertvector(__builtin_convertvector(read<Eight>(&signed_bytes), Ints),
                                   Floats);
  }
  static uint64_t low_bytes(Ints values) {
    uint64_t bytes = 0;
    for (int i = 0; i < 8; ++i) bytes |= uint64_t(uint8_t(values[i])) << 8 * i;
    return bytes;
  }
  // Looks each code up in a table of sixteen floats.
  static Floats pick(const float* table, uint64_t indices) {
    float found[8];
    ROLLED for (int i = 0; i < 8; ++i) found[i] = table[uint8_t(indices >> 8 * i)];
    return read<Floats>(found);
  }
  static Floats splat(float value) { return value - Floats{}; }
  static float widen_half(uint16_t half) {
    const uint32_t exponent = half >> 10 & 31, fraction = half & 1023;
    const uint32_t bits = (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
    const float magnitude = exponent ? read<float>(&bits) : fraction * 0x1p-24f;
    return half >> 15 ? -magnitude : magnitude;
  }
  static Floats half(const uint8_t* source) { return splat(widen_half(read<uint16_t>(source))); }
  template <int Stride> static Floats halves(const uint8_t* source) {
    float found[8];
    ROLLED for (int i = 0; i < 8; ++i) found[i] = widen_half(read<uint16_t>(source + i * Stride));
    return read<Floats>(found);
  }
  // Fills each half of the vector with one of two values.
  static Floats spread(const float* two) {
    return Floats{two[0], two[0], two[0], two[0], two[1], two[1], two[1], two[1]};
  }
  static float sum(Floats v) {
    return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
  }
  static int32_t largest(Ints v) {
    int32_t most = v[0];
    for (int i = 1; i < 8; ++i) most = v[i] > most ? v[i] : most;
    return most;
  }
};

} // namespace
} // namespace offload
