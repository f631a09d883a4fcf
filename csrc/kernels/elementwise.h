// Functions of single elements, in arithmetic that the compiler can vectorise. As in loops.h, all
// of it has internal linkage.
#pragma once

#include <cstring>

#include "table.h"

namespace offload {
namespace {

inline float at_most(float value, float most) { return value > most ? most : value; } // keeps NaN
inline float at_least(float value, float least) { return value < least ? least : value; }

// e^x to about one rounding. What would be subnormal is zero.
inline float exponential(float x) {
  constexpr float rounder = 12582912.f; // adding it leaves a whole number in the low bits
  const float power = at_least(at_most(x, 89.f), -86.f), shifted = power * 1.44269504f + rounder;
  const float twos = shifted - rounder, rest = power - twos * 0.693359375f + twos * 2.12194440e-4f;
  float series = 1.f / 5040;
  constexpr float terms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
  UNROLL for (const float term : terms) series = series * rest + term;
  uint32_t bits;
  std::memcpy(&bits, &shifted, 4);
  bits = (bits + 126) << 23; // half of the scale, whose exponent could be one too large
  float scale;
  std::memcpy(&scale, &bits, 4);
  return x < -86.f ? 0.f : series * scale * 2.f;
}

inline float sigmoid(float x) { return x < -80.f ? 0.f : 1.f / (1.f + exponential(-x)); }

inline float hyperbolic_tangent(float x) {
  const float square = x * x;
  float series = -1382.f / 155925;
  constexpr float terms[] = {62.f / 2835, -17.f / 315, 2.f / 15, -1.f / 3, 1.f};
  UNROLL for (const float term : terms) series = series * square + term;
  return square < 0.1f ? x * series : 1.f - 2.f / (exponential(2.f * x) + 1.f);
}

template <Index Step>
void activate_every(const Gate gate, const float* __restrict source, float* __restrict target,
                    Index width) {
  // A loop for each kind: GCC does not vectorise one that chooses between them.
  const auto apply = [&](auto function) {
    for (Index i = 0; i < width; ++i)
      target[i] = at_most(function(at_most(source[i * Step], gate.limit)), gate.cap);
  };
  if (gate.relu_power == 2) apply([](float g) { return at_least(g, 0.f) * at_least(g, 0.f); });
  else if (gate.relu_power) apply([](float g) { return at_least(g, 0.f); });
  else apply([&](float g) { return g * sigmoid(g * (gate.linear + gate.cubic * g * g)); });
  if (!gate.has_up) return;
  const float* up = source + (Step == 2 ? 1 : width);
  for (Index i = 0; i < width; ++i)
    target[i] *= at_least(at_most(up[i * Step], gate.up_limit), -gate.up_limit) + gate.up_offset;
}

inline void activate(const Gate& gate, const float* source, float* target, Index width) {
  (gate.interleaved ? activate_every<2> : activate_every<1>)(gate, source, target, width);
}

inline void map(Function function, const float* as, const float* bs, const float* cs, float* out,
                Index count) {
#define CASE(name, result)                                                                         \
  case Function::name:                                                                             \
    _Pragma("GCC ivdep") for (Index i = 0; i < count; ++i) {                                       \
      [[maybe_unused]] const float a = as[i], b = bs[i], c = cs[i];                                \
      out[i] = result;                                                                             \
    }                                                                                              \
    break
  switch (function) {
    CASE(copy, a);
    CASE(add, a + b);
    CASE(sub, a - b);
    CASE(mul, a * b);
    CASE(div, a / b);
    CASE(pow, __builtin_powf(a, b));
    CASE(maximum, b != b ? b : at_least(a, b));
    CASE(minimum, b != b ? b : at_most(a, b));
    CASE(eq, a == b ? 1.f : 0.f);
    CASE(ne, a != b ? 1.f : 0.f);
    CASE(lt, a < b ? 1.f : 0.f);
    CASE(le, a <= b ? 1.f : 0.f);
    CASE(gt, a > b ? 1.f : 0.f);
    CASE(ge, a >= b ? 1.f : 0.f);
    CASE(where, a != 0 ? b : c);
    CASE(abs, __builtin_fabsf(a));
    CASE(floor, __builtin_floorf(a));
    CASE(sqrt, __builtin_sqrtf(a));
    CASE(rsqrt, 1.f / __builtin_sqrtf(a));
    CASE(exp, exponential(a));
    CASE(log, __builtin_logf(a));
    CASE(cos, __builtin_cosf(a));
    CASE(sin, __builtin_sinf(a));
    CASE(tanh, hyperbolic_tangent(a));
    CASE(sigmoid, sigmoid(a));
    CASE(silu, a * sigmoid(a));
    CASE(gelu, 0.5f * a * (1.f + __builtin_erff(a * 0.70710678f)));
    CASE(gelu_tanh, a * sigmoid(1.59576912f * a * (1.f + 0.044715f * a * a)));
    CASE(softplus, a > 20.f ? a : __builtin_log1pf(exponential(a)));
    CASE(log1p, __builtin_log1pf(a));
    CASE(expm1, __builtin_expm1f(a));
    CASE(sign, a > 0.f ? 1.f : a < 0.f ? -1.f : 0.f);
  default:
    break;
  }
#undef CASE
}

template <int Width>
void raise_to_highest(const float* __restrict scores, Index rows, float* __restrict highest) {
  for (Index row = 0; row < rows; ++row, scores += Width)
    ROLLED for (int i = 0; i < Width; ++i) highest[i] = at_least(highest[i], scores[i]);
}

template <int Width>
void exponentiate(float* __restrict scores, Index rows, const float* __restrict highest,
                  float* __restrict totals) {
  for (Index row = 0; row < rows; ++row, scores += Width)
    ROLLED for (int i = 0; i < Width; ++i) totals[i] += scores[i] =
        exponential(scores[i] - highest[i]);
}

} // namespace
} // namespace offload
