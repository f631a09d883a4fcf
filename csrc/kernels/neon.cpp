#include <arm_neon.h>

#include "loops.h"
#include "packed_loops.h"

namespace offload {
namespace {

struct NeonBytes : PortableBytes {
  static Bytes look_up(Bytes table, Bytes indices) {
    const uint8x16x2_t entries = read<uint8x16x2_t>(&table), at = read<uint8x16x2_t>(&indices);
    const uint8x16x2_t found = {
        {vqtbl1q_u8(entries.val[0], at.val[0]), vqtbl1q_u8(entries.val[1], at.val[1])}};
    return read<Bytes>(&found);
  }
};

struct Neon {
  using Vector = float32x4_t;
  using Unpacker = NeonBytes;
  using Products = FourLaneProducts;
  static constexpr int lanes = 4, tile_rows = 8, accumulators = 16;

  static Vector splat(float value) { return vdupq_n_f32(value); }
  static Vector fma(Vector a, Vector b, Vector c) { return vfmaq_f32(c, a, b); }
  static float sum(Vector v) { return vaddvq_f32(v); }
  static void store(float* target, Vector v) { vst1q_f32(target, v); }
  static Vector load(const void* source) {
    return vreinterpretq_f32_u8(vld1q_u8(static_cast<const uint8_t*>(source)));
  }
  static uint16x4_t load_halves(const void* source) {
    return vreinterpret_u16_u8(vld1_u8(static_cast<const uint8_t*>(source)));
  }
  static Vector load_bf16(const void* source) {
    return vreinterpretq_f32_u32(vshll_n_u16(load_halves(source), 16));
  }
  static Vector load_f16(const void* source) {
    return vcvt_f32_f16(vreinterpret_f16_u16(load_halves(source)));
  }
  static Vector splat_f16(const void* source) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(read<uint16_t>(source))));
  }
  static Vector load_i8(const void* source) {
    const int8x8_t bytes = vreinterpret_s8_u32(vdup_n_u32(read<uint32_t>(source)));
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
  }
  static void zip(Vector a, Vector b, Vector& low, Vector& high) {
    low = vzip1q_f32(a, b);
    high = vzip2q_f32(a, b);
  }
};

} // namespace

Kernels neon_kernels() { return with_quant_types<Neon>(make_kernels<Neon>("neon")); }

} // namespace offload
