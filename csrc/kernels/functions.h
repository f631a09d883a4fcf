#pragma once

namespace offload {

// A function of up to three elements. offload/graph/steps.py has the same list.
enum class Function : int {
  copy,
  add,
  sub,
  mul,
  div,
  pow,
  maximum,
  minimum,
  eq,
  ne,
  lt,
  le,
  gt,
  ge,
  where,
  abs,
  floor,
  sqrt,
  rsqrt,
  exp,
  log,
  cos,
  sin,
  tanh,
  sigmoid,
  silu,
  gelu,
  gelu_tanh,
  softplus,
  log1p,
  expm1,
  sign,
  // These are only for integers.
  remainder,
  floor_divide,
  bitwise_and,
  bitwise_or,
  bitwise_xor
};

} // namespace offload
