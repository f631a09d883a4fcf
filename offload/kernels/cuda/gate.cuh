// The activation between the two matmuls of an expert or of a feed-forward block.
#pragma once

#include <common.cuh>

// As in csrc/kernels/format_kernels.h.
struct Gate {
  int has_up, interleaved, relu_power;
  float linear, cubic, limit, cap, up_limit, up_offset;

  // These comparisons pass a NaN on, as torch's clamp does.
  static DEVICE float at_most(float value, float most) { return value > most ? most : value; }
  static DEVICE float at_least(float value, float least) { return value < least ? least : value; }

  DEVICE float activation(float gate) const {
    gate = at_most(gate, limit);
    if (relu_power) gate = at_least(gate, 0) * (relu_power == 2 ? at_least(gate, 0) : 1);
    else gate *= sigmoid((gate * gate * cubic + linear) * gate);
    return at_most(gate, cap);
  }

  DEVICE float up_factor(float up) const {
    return at_least(at_most(up, up_limit), -up_limit) + up_offset;
  }

  // The derivatives of those two. At a limit they are those from within it, as in torch.
  DEVICE float activation_slope(float gate) const {
    if (gate > limit) return 0;
    float value, slope;
    if (relu_power) {
      const float positive = at_least(gate, 0);
      value = relu_power == 2 ? positive * positive : positive;
      slope = relu_power == 2 ? 2 * positive : gate > 0;
    } else {
      const float share = sigmoid((gate * gate * cubic + linear) * gate);
      value = gate * share;
      slope = share + value * (1 - share) * (3 * gate * gate * cubic + linear);
    }
    return value > cap ? 0 : slope;
  }

  DEVICE float up_slope(float up) const { return fabsf(up) > up_limit ? 0 : 1; }

  DEVICE float apply(float gate, float up) const {
    return has_up ? activation(gate) * up_factor(up) : activation(gate);
  }
};
