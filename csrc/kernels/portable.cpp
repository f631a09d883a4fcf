// Compiler vector extensions only, so this builds for any CPU.
#include "loops.h"
#include "packed_loops.h"

namespace offload {
namespace {

struct Portable {
  typedef float Vector __attribute__((vector_size(16)));
  typedef uint32_t Words __attribute__((vector_size(16)));
  typedef uint16_t Halves __attribute__((vector_size(8)));
  using Unpacker = PortableBytes;
  using Products = FourLaneProducts;
  static constexpr int lanes = 4, tile_rows = 4, accumulators = 8;

  static Vector splat(float value) { return Vector{value, value, value, value}; }
  static Vector fma(Vector a, Vector b, Vector c) { return a * b + c; }
  static float sum(Vector v) { return (v[0] + v[2]) + (v[1] + v[3]); }
  static void store(float* target, Vector v) { std::memcpy(target, &v, sizeof v); }
  static Vector load(const void* source) {
    Vector v;
    std::memcpy(&v, source, sizeof v);
    return v;
  }
  static Words load_halves(const void* source) {
    Halves halves;
    std::memcpy(&halves, source, sizeof halves);
    return __builtin_convertvector(halves, Words);
  }
  static Vector load_bf16(const void* source) { return (Vector)(load_halves(source) << 16); }
  static Vector load_f16(const void* source) {
    const Words half = load_halves(source), exponent = half & 0x7c00;
    const Words subnormal = (Words)(exponent == 0), infinite = (Words)(exponent == 0x7c00);
    const Words rebiased = ((half & 0x7fff) << 13) + (112u << 23);
    // A subnormal is given an implicit one, which is then subtracted.
    const Words small = (Words)((Vector)(rebiased + (1u << 23)) - splat(0x1p-14f));
    const Words magnitude = (small & subnormal) | (rebiased & ~subnormal) | (infinite & 0x7f800000);
    return (Vector)(magnitude | (half & 0x8000) << 16);
  }
  static Vector splat_f16(const void* source) {
    return splat(Unpacker::widen_half(read<uint16_t>(source)));
  }
  static Vector load_i8(const void* source) {
    const int8_t* bytes = static_cast<const int8_t*>(source);
    return Vector{float(bytes[0]), float(bytes[1]), float(bytes[2]), float(bytes[3])};
  }
  static void zip(Vector a, Vector b, Vector& low, Vector& high) {
    low = Vector{a[0], b[0], a[1], b[1]};
    high = Vector{a[2], b[2], a[3], b[3]};
  }
};

} // namespace

Kernels portable_kernels() {
  return with_quant_types<Portable>(make_kernels<Portable>("portable"));
}

} // namespace offload
