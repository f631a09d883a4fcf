#include <cmath>

#include "recurrent.h"
#include "recurrent_operands.h"
#include "scratch.h"

namespace offload {
namespace {

constexpr Index kTaskChannels = 512;
constexpr Index kTokensAhead = 4; // how far a prefetch runs ahead

// Takes some channels through every sequence in turn, so that their weights' sums have one order.
class ConvolvedChannels {
public:
  ConvolvedChannels(const Kernels& kernels, const RecurrentCall& call,
                    const RecurrentGradients& gradients, Index first, Index width)
      : kernels_(kernels), call_(call), gradients_(gradients.inputs), first_(first), width_(width) {
    const View& bias = call.inputs[2];
    if (bias.data) copy_floats(kernels, along(bias, first), width, biases_);
    for (Index i = 0; i < width; ++i)
      for (Index tap = 0; tap < taps_; ++tap)
        weights_[tap * width + i] = flipped_[(taps_ - 1 - tap) * width + i] =
            element(kernels, call.inputs[1], first + i, tap);
  }

  void run() {
    const Index tokens = call_.out.shape[1];
    for (Index batch = 0; batch < call_.out.shape[0]; ++batch)
      for (Index begin = 0, end = 1; begin < tokens; begin = end++) {
        while (end < tokens && !starts_sequence(kernels_, call_, batch, end)) ++end;
        reverse_sequence(batch, begin, end);
      }
    if (gradients_[2].data)
      write_floats(kernels_, bias_sums_, width_, along(gradients_[2], first_));
    if (!gradients_[1].data) return;
    for (Index tap = 0; tap < taps_; ++tap) {
      Run column = along(gradients_[1], first_, tap);
      column.stride = gradients_[1].strides[0];
      write_floats(kernels_, weight_sums_ + tap * width_, width_, column);
    }
  }

private:
  // An input's gradient is the convolution, with the weights flipped, of the later sums' gradients.
  void reverse_sequence(Index batch, Index begin, Index end) {
    const float *inputs[kMostTaps], *sums[kMostTaps];
    std::fill_n(inputs, taps_, zeros_);
    std::fill_n(sums, taps_, zeros_);
    for (Index token = begin; token < end + taps_ - 1; ++token) {
      std::copy(sums + 1, sums + taps_, sums);
      sums[taps_ - 1] = token < end ? reverse_token(batch, token, inputs) : zeros_;
      const Index finished = token - (taps_ - 1);
      if (finished < begin || !gradients_[0].data) continue;
      kernels_.recurrent.convolve(sums, flipped_, taps_, zeros_, row_, width_);
      write_floats(kernels_, row_, width_, along(gradients_[0], batch, finished, first_));
    }
  }

  // Shifts the token into the inputs, and returns the gradient of its sum, before any SiLU.
  const float* reverse_token(Index batch, Index token, const float** inputs) {
    const RecurrentBackwardKernels& loops = kernels_.recurrent_backward;
    const View& x = call_.inputs[0];
    if (token + 2 < x.shape[1])
      for (const View* each : {&x, &call_.out, &gradients_[0]})
        if (each->data) prefetch(along(*each, batch, token + 2, first_), width_);
    const Index slot = token % taps_ * width_;
    std::copy(inputs + 1, inputs + taps_, inputs);
    inputs[taps_ - 1] =
        read_floats(kernels_, along(x, batch, token, first_), width_, input_ring_ + slot);
    float* own = sum_ring_ + slot;
    const float* sum = read_floats(kernels_, along(call_.out, batch, token, first_), width_, own);
    if (call_.settings[0]) {
      kernels_.recurrent.convolve(inputs, weights_, taps_, biases_, row_, width_);
      loops.reverse_silu(row_, sum, own, width_);
      sum = own;
    }
    if (gradients_[1].data)
      for (Index tap = 0; tap < taps_; ++tap)
        loops.add_products(inputs[tap], sum, weight_sums_ + tap * width_, width_);
    if (gradients_[2].data) loops.combine(1, bias_sums_, 1, sum, bias_sums_, width_);
    return sum;
  }

  const Kernels& kernels_;
  const RecurrentCall& call_;
  const std::vector<View>& gradients_;
  const Index first_, width_, taps_ = call_.inputs[1].shape[1], size_ = taps_ * width_;
  Scratch scratch_{5 * size_ + 4 * width_};
  float *weights_ = scratch_.take(size_), *flipped_ = scratch_.take(size_); // [taps][width]
  float *input_ring_ = scratch_.take(size_), *sum_ring_ = scratch_.take(size_);
  float *weight_sums_ = scratch_.take(size_, 0), *bias_sums_ = scratch_.take(width_, 0);
  float *biases_ = scratch_.take(width_, 0), *row_ = scratch_.take(width_);
  const float* zeros_ = scratch_.take(width_, 0);
};

void reverse_convolution(const Kernels& kernels, int threads, const RecurrentCall& call,
                         const RecurrentGradients& gradients) {
  const Index channels = call.out.shape[2];
  parallel_for(ceil_div(channels, kTaskChannels), threads, [&](Index task) {
    const Index first = task * kTaskChannels, width = std::min(kTaskChannels, channels - first);
    ConvolvedChannels(kernels, call, gradients, first, width).run();
  });
}

float inverse_length(const Kernels& kernels, const float* x, Index count) {
  return 1 / std::sqrt(kernels.recurrent_backward.dot_product(x, x, count) + kLengthEpsilon);
}

// Takes a bundle of heads, which share their queries and keys, through the tokens. Each head runs
// forward, keeping its state before each chunk, and then backward.
class ScannedBundle {
public:
  ScannedBundle(const Kernels& kernels, const RecurrentCall& call,
                const RecurrentGradients& gradients, Index batch, Index bundle)
      : kernels_(kernels), call_(call), gradients_(gradients), batch_(batch), bundle_(bundle) {}

  void run() {
    [[maybe_unused]] const SubnormalsAsZero flushing;
    const Index heads = call_.out.shape[2], count = heads / gradients_.partial.shape[1];
    const Index key_head = bundle_ * count / (heads / call_.inputs[1].shape[2]);
    fetch_scaled(call_.inputs[0], key_head, query_scale(call_), queries_);
    fetch_scaled(call_.inputs[1], key_head, 1, keys_);
    for (Index side : {0, 1}) std::fill_n(partial(side, 0), padded_ * depth_, 0.f);
    for (Index head = bundle_ * count; head < (bundle_ + 1) * count; ++head) {
      fetch_state(call_.state, head, states_);
      for (Index first = 0; first < tokens_; first += T) replay(head, first);
      fetch_state(gradients_.state, head, state_gradient_);
      for (Index first = padded_ - T; first >= 0; first -= T) reverse(head, first);
      for (Index row = 0; row < rows_; ++row)
        write_floats(kernels_, state_gradient_ + row * stride_, width_,
                     along(gradients_.state, batch_, head, row));
    }
  }

private:
  static constexpr Index T = kChunkTokens;

  float* partial(Index side, Index token) const {
    return reinterpret_cast<float*>(along(gradients_.partial, batch_, bundle_, side, token).data);
  }

  // Copies a head's tokens into rows that are padded with zeros, as are the tokens past the last.
  void fetch(const View& view, Index head, Index first, Index count, float* target, Index stride) {
    for (Index token = first; token < first + count; ++token, target += stride) {
      const Index size = token < tokens_ ? view.shape[3] : 0;
      if (token + kTokensAhead < tokens_)
        prefetch(along(view, batch_, token + kTokensAhead, head), size);
      if (size) copy_floats(kernels_, along(view, batch_, token, head), size, target);
      std::fill(target + size, target + stride, 0.f);
    }
  }

  void fetch_scaled(const View& view, Index key_head, float scale, float* target) {
    fetch(view, key_head, 0, padded_, target, depth_);
    for (float* row = target; row < target + tokens_ * depth_; row += depth_) {
      const float factor = normalizes(call_) ? inverse_length(kernels_, row, depth_) : 1;
      loops_.combine(scale * factor, row, 0, row, row, depth_);
    }
  }

  void fetch_state(const View& view, Index head, float* target) {
    std::fill_n(target, state_size_, 0.f);
    for (Index row = 0; view.data && row < rows_; ++row)
      copy_floats(kernels_, along(view, batch_, head, row), width_, target + row * stride_);
  }

  // The tokens that pad the last chunk neither decay the state nor write to it.
  Chunk chunk_at(Index head, Index first) {
    const View& log_decays = call_.inputs[3];
    if (is_by_row_) {
      fetch(log_decays, head, first, T, decays_, depth_);
      kernels_.map(Function::exp, decays_, decays_, decays_, decays_, T * depth_);
    }
    for (Index slot = 0, token = first; slot < T; ++slot, ++token) {
      const auto number = [&](const View& view) {
        return token < tokens_ ? element(kernels_, view, batch_, token, head) : 0.f;
      };
      strengths_[slot] = number(call_.inputs[4]);
      if (!is_by_row_) std::fill_n(decays_ + slot * depth_, depth_, std::exp(number(log_decays)));
    }
    return {depth_,
            columns_,
            stride_,
            states_ + first / T * state_size_,
            queries_ + first * depth_,
            keys_ + first * depth_,
            decays_,
            strengths_,
            errors_ + first * columns_,
            overlaps_ + first * 2 * T,
            room_,
            kernels_.transpose};
  }

  void replay(Index head, Index first) {
    const Chunk chunk = chunk_at(head, first);
    fetch(call_.inputs[2], head, first, T, chunk.errors, columns_);
    float* next = first + T < tokens_ ? states_ + (first / T + 1) * state_size_ : nullptr;
    loops_.replay[is_delta_](chunk, next);
  }

  void reverse(Index head, Index first) {
    const std::vector<View>& targets = gradients_.inputs;
    const Index count = std::min(T, tokens_ - first);
    fetch(call_.out, head, first, T, out_gradients_, columns_);
    for (Index token = first; token < first + count; ++token) {
      prefetch(along(targets[2], batch_, token, head), width_);
      if (first) prefetch(along(call_.out, batch_, token - T, head), width_);
    }
    float strengths[T];
    loops_.reverse[is_delta_](chunk_at(head, first),
                              {state_gradient_, out_gradients_, partial(0, first),
                               partial(1, first), decay_gradients_, strengths});
    for (Index slot = 0; slot < count; ++slot) {
      const auto write = [&](const View& view, const float* source, Index size) {
        write_floats(kernels_, source, size, along(view, batch_, first + slot, head));
      };
      write(targets[2], out_gradients_ + (T + slot) * columns_, width_);
      float* decays = decay_gradients_ + slot * depth_;
      if (!is_by_row_) *decays = loops_.dot_product(decays, ones_, depth_);
      write(targets[3], decays, targets[3].shape[3]);
      write(targets[4], strengths + slot, 1);
    }
  }

  const Kernels& kernels_;
  const RecurrentBackwardKernels& loops_ = kernels_.recurrent_backward;
  const RecurrentCall& call_;
  const RecurrentGradients& gradients_;
  const Index batch_, bundle_;
  const bool is_delta_ = call_.kind == Recurrent::delta_rule;
  const bool is_by_row_ = call_.inputs[3].shape[3] > 1;
  const Index tokens_ = call_.out.shape[1], padded_ = round_up(tokens_, T);
  const Index rows_ = call_.inputs[1].shape[3], depth_ = round_up(rows_, kMaxLanes);
  const Index width_ = call_.out.shape[3], columns_ = round_up(width_, kMaxLanes);
  // With this padding, the rows of a few columns use all the sets of the cache.
  const Index stride_ = columns_ | kMaxLanes, state_size_ = depth_ * stride_;
  Scratch scratch_{(padded_ / T + 1) * state_size_ + padded_ * (2 * depth_ + columns_ + 2 * T) +
                   T * (2 * depth_ + 2 * columns_ + 1) + depth_ + chunk_room(depth_, columns_)};
  float* states_ = scratch_.take(padded_ / T * state_size_);
  float* state_gradient_ = scratch_.take(state_size_);
  float *queries_ = scratch_.take(padded_ * depth_), *keys_ = scratch_.take(padded_ * depth_);
  float *errors_ = scratch_.take(padded_ * columns_), *overlaps_ = scratch_.take(padded_ * 2 * T);
  float *decays_ = scratch_.take(T * depth_), *decay_gradients_ = scratch_.take(T * depth_);
  float *out_gradients_ = scratch_.take(2 * T * columns_), *strengths_ = scratch_.take(T);
  float *ones_ = scratch_.take(depth_, 1), *room_ = scratch_.take(chunk_room(depth_, columns_));
};

// Adds up the bundles' gradients of one token's queries or keys, and undoes their scaling.
void finish_token(const Kernels& kernels, const RecurrentCall& call,
                  const RecurrentGradients& gradients, Index batch, Index token, Index side) {
  const RecurrentBackwardKernels& loops = kernels.recurrent_backward;
  const View& input = call.inputs[side];
  const Index rows = input.shape[3], bundles = gradients.partial.shape[1] / input.shape[2];
  const auto part = [&](Index bundle) {
    return reinterpret_cast<float*>(along(gradients.partial, batch, bundle, side, token).data);
  };
  float* room = Scratch(rows).take(rows);
  for (Index key_head = 0; key_head < input.shape[2]; ++key_head) {
    float* sum = part(key_head * bundles);
    for (Index n = 1; n < bundles; ++n)
      loops.combine(1, sum, 1, part(key_head * bundles + n), sum, rows);
    float scale = side ? 1 : query_scale(call), pull = 0;
    const float* own = sum;
    if (normalizes(call)) {
      own = read_floats(kernels, along(input, batch, token, key_head), rows, room);
      const float inverse = inverse_length(kernels, own, rows);
      scale *= inverse;
      pull = -scale * inverse * inverse * loops.dot_product(own, sum, rows);
    }
    loops.combine(scale, sum, pull, own, sum, rows);
    write_floats(kernels, sum, rows, along(gradients.inputs[side], batch, token, key_head));
  }
}

void reverse_scan(const Kernels& kernels, int threads, const RecurrentCall& call,
                  const RecurrentGradients& gradients) {
  const Index batch = call.out.shape[0], tokens = call.out.shape[1];
  const Index bundles = gradients.partial.shape[1], chunks = ceil_div(tokens, kChunkTokens);
  parallel_for(batch * bundles, threads, [&](Index task) {
    ScannedBundle(kernels, call, gradients, task / bundles, task % bundles).run();
  });
  parallel_for(batch * chunks, threads, [&](Index task) {
    const Index first = task % chunks * kChunkTokens;
    for (Index token = first; token < std::min(tokens, first + kChunkTokens); ++token)
      for (Index side : {0, 1}) finish_token(kernels, call, gradients, task / chunks, token, side);
  });
}

void reverse_gated_norm(const Kernels& kernels, int threads, const RecurrentCall& call,
                        const RecurrentGradients& gradients) {
  const View &x = call.inputs[0], &partial = gradients.partial;
  const Index rows = x.shape[0], groups = x.shape[1], size = x.shape[2], parts = partial.shape[0];
  const bool trains_weight = gradients.inputs[2].data;
  const auto sums = [&](Index part, Index group) {
    return reinterpret_cast<float*>(along(partial, part, group).data);
  };
  parallel_for(parts * groups, threads, [&](Index task) {
    const Index part = task / groups, group = task % groups;
    Scratch scratch(8 * size);
    float *own_x = scratch.take(size), *own_gate = scratch.take(size), *out = scratch.take(size);
    const float* weight =
        read_floats(kernels, along(call.inputs[2], group), size, scratch.take(size));
    NormRowGradients found = {nullptr, scratch.take(size), scratch.take(size),
                              trains_weight ? sums(part, group) : nullptr, scratch.take(2 * size)};
    if (trains_weight) std::fill_n(found.weight, size, 0.f);
    for (Index row = part * rows / parts; row < (part + 1) * rows / parts; ++row) {
      const auto read = [&](const View& view, float* room) {
        return read_floats(kernels, along(view, row, group), size, room);
      };
      found.out = read(call.out, out);
      kernels.recurrent_backward.reverse_gated_norm(
          gating_of(call), {read(x, own_x), read(call.inputs[1], own_gate), weight}, found, size);
      write_floats(kernels, found.x, size, along(gradients.inputs[0], row, group));
      write_floats(kernels, found.gate, size, along(gradients.inputs[1], row, group));
    }
  });
  for (Index group = 0; trains_weight && group < groups; ++group) {
    float* total = sums(0, group);
    for (Index part = 1; part < parts; ++part)
      kernels.recurrent_backward.combine(1, total, 1, sums(part, group), total, size);
    write_floats(kernels, total, size, along(gradients.inputs[2], group));
  }
}

} // namespace

void reverse_recurrent(const Kernels& kernels, int threads, const RecurrentCall& call,
                       const RecurrentGradients& gradients) {
  if (call.kind == Recurrent::convolution) reverse_convolution(kernels, threads, call, gradients);
  else if (call.kind == Recurrent::gated_norm)
    reverse_gated_norm(kernels, threads, call, gradients);
  else reverse_scan(kernels, threads, call, gradients);
}

} // namespace offload
