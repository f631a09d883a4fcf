#include "recurrent.h"

#include <cmath>

#include "recurrent_operands.h"
#include "scratch.h"

namespace offload {
namespace {

constexpr Index kTaskChannels = 512;
constexpr Index kTaskElements = 1 << 14; // of a norm

int threads_for(Index work, int threads) { return work < kSerialWork ? 1 : threads; }

void convolve_channels(const Kernels& kernels, const RecurrentCall& call, Index batch, Index first,
                       Index width) {
  const View &x = call.inputs[0], &weight = call.inputs[1], &bias = call.inputs[2];
  const Index tokens = x.shape[1], taps = weight.shape[1], size = width * taps;
  Scratch scratch(4 * size + 4 * width);
  const float* weights = read_floats(kernels, onward(weight, first), size, scratch.take(size));
  float *biases = scratch.take(width, 0), *sums = scratch.take(width);
  if (bias.data) copy_floats(kernels, along(bias, first), width, biases);
  const Run state = call.state.data ? onward(call.state, batch, first) : Run{};
  float* history = state.is_floats() ? reinterpret_cast<float*>(state.data) : scratch.take(size, 0);
  if (state.data) copy_floats(kernels, state, size, history);
  const auto finish = [&](Index token) {
    if (call.settings[0]) kernels.map(Function::silu, sums, sums, sums, sums, width);
    write_floats(kernels, sums, width, along(call.out, batch, token, first));
  };

  if (tokens == 1) {
    const float* row = read_floats(kernels, along(x, batch, 0, first), width, scratch.take(width));
    kernels.recurrent.convolve_step(history, weights, taps, row, biases, sums, width);
    finish(0);
  } else {
    float *by_tap = scratch.take(size), *ring = scratch.take(size);
    const float *rows[kMostTaps], *zeros = scratch.take(width, 0);
    for (Index tap = 0; tap < taps; ++tap) {
      rows[tap] = ring + tap * width;
      for (Index i = 0; i < width; ++i) {
        by_tap[tap * width + i] = weights[i * taps + tap];
        ring[tap * width + i] = history[i * taps + tap];
      }
    }
    for (Index token = 0; token < tokens; ++token) {
      if (token + 2 < tokens) {
        prefetch(along(x, batch, token + 2, first), width);
        prefetch(along(call.out, batch, token + 2, first), width);
      }
      std::copy(rows + 1, rows + taps, rows);
      if (starts_sequence(kernels, call, batch, token)) std::fill_n(rows, taps, zeros);
      float* room = ring + token % taps * width;
      rows[taps - 1] = read_floats(kernels, along(x, batch, token, first), width, room);
      kernels.recurrent.convolve(rows, by_tap, taps, biases, sums, width);
      finish(token);
    }
    for (Index tap = 0; tap < taps; ++tap)
      for (Index i = 0; i < width; ++i) history[i * taps + tap] = rows[tap][i];
  }
  if (state.data) write_floats(kernels, history, size, state);
}

void run_convolution(const Kernels& kernels, int threads, const RecurrentCall& call) {
  const std::vector<Index>& shape = call.out.shape;
  const Index channels = shape[2], parts = ceil_div(channels, kTaskChannels);
  const Index work = 16 * shape[0] * shape[1] * channels; // SiLU costs more than the taps
  parallel_for(shape[0] * parts, threads_for(work, threads), [&](Index n) {
    const Index first = n % parts * kTaskChannels;
    convolve_channels(kernels, call, n / parts, first, std::min(kTaskChannels, channels - first));
  });
}

// A head's state as the cache holds it, which for Mamba-2 is the transpose of what the loops take.
struct StoredState {
  float* data; // null for zeros that are not kept
  Index rows, columns;
  bool is_transposed;

  float& at(Index row, Index column) const {
    return data[is_transposed ? column * rows + row : row * columns + column];
  }
};

StoredState stored_state(const RecurrentCall& call, Index batch, Index head, bool is_transposed) {
  char* data = call.state.data ? along(call.state, batch, head).data : nullptr;
  return {reinterpret_cast<float*>(data), call.inputs[1].shape[3], call.out.shape[3],
          is_transposed};
}

// Takes one head through all the tokens, a few at a time, while its state stays in the cache.
// `fill(head, slot, token)` writes a token's operands and returns its strength, and
// `finish(out, token)` takes its output.
template <class Fill, class Finish>
void scan_head(const Kernels& kernels, const RecurrentKernels::Advance (&advance)[2],
               StoredState stored, Index tokens, float scale, bool normalizes, Fill fill,
               Finish finish) {
  [[maybe_unused]] const SubnormalsAsZero flushing;
  const Index block = kernels.recurrent.block_tokens, rows = stored.rows;
  const Index depth = round_up(rows, kernels.lanes);
  const Index columns = round_up(stored.columns, kernels.lanes);
  const bool is_in_place =
      stored.data && !stored.is_transposed && columns == stored.columns && tokens <= 2 * block;
  // The copy is padded, so that the rows of a few columns use all the sets of the cache.
  const Index stride = is_in_place ? columns : columns + kMaxLanes;
  Scratch scratch(rows * stride + block * (4 * depth + columns + 1));
  float* state = is_in_place ? stored.data : scratch.take(rows * stride, 0);
  const auto for_each_element = [&](auto action) {
    if (is_in_place || !stored.data) return;
    for (Index row = 0; row < rows; ++row)
      for (Index column = 0; column < stored.columns; ++column)
        action(state[row * stride + column], stored.at(row, column));
  };
  for_each_element([](float& own, float kept) { own = kept; });

  const auto operand = [&](Index size) { return scratch.take(block * size, 0); };
  float* strengths = operand(1);
  const HeadTokens head = {state,          rows,           columns,          stride,
                           depth,          operand(depth), operand(depth),   operand(depth),
                           operand(depth), strengths,      operand(columns), scale,
                           normalizes};
  for (Index token = 0, count; token < tokens; token += count) {
    count = tokens - token >= block ? block : 1;
    for (Index slot = 0; slot < count; ++slot) strengths[slot] = fill(head, slot, token + slot);
    advance[count > 1](head);
    for (Index slot = 0; slot < count; ++slot) finish(head.values + slot * columns, token + slot);
  }
  for_each_element([](float own, float& kept) { kept = own; });
}

// Copies one token of a head, and asks for the one that the next turn but one will copy.
void fetch_token(const Kernels& kernels, const View& view, Index batch, Index token, Index head,
                 float* target) {
  copy_floats(kernels, along(view, batch, token, head), view.shape[3], target);
  const Index later = token + 2 * kernels.recurrent.block_tokens;
  if (later < view.shape[1]) prefetch(along(view, batch, later, head), view.shape[3]);
}

void delta_rule_head(const Kernels& kernels, const RecurrentCall& call, Index batch, Index head) {
  const View &queries = call.inputs[0], &keys = call.inputs[1], &values = call.inputs[2];
  const View &log_decays = call.inputs[3], &strengths = call.inputs[4];
  const Index rows = keys.shape[3], key_head = head / (values.shape[2] / keys.shape[2]);
  const auto fill = [&](const HeadTokens& own, Index slot, Index token) {
    fetch_token(kernels, queries, batch, token, key_head, own.queries + slot * own.depth);
    fetch_token(kernels, keys, batch, token, key_head, own.keys + slot * own.depth);
    fetch_token(kernels, values, batch, token, head, own.values + slot * own.columns);
    prefetch(along(call.out, batch, token, head), values.shape[3]);
    float* decays = own.decays + slot * own.depth;
    fetch_token(kernels, log_decays, batch, token, head, decays);
    if (log_decays.shape[3] == 1) std::fill_n(decays, rows, std::exp(*decays));
    else kernels.map(Function::exp, decays, decays, decays, decays, rows);
    return element(kernels, strengths, batch, token, head);
  };
  const auto finish = [&](const float* out, Index token) {
    write_floats(kernels, out, values.shape[3], along(call.out, batch, token, head));
  };
  const bool is_delta = call.kind == Recurrent::delta_rule;
  scan_head(kernels, is_delta ? kernels.recurrent.delta_rule : kernels.recurrent.linear_attention,
            stored_state(call, batch, head, false), values.shape[1], query_scale(call),
            normalizes(call), fill, finish);
}

// Mamba-2 is linear attention whose queries are C, whose keys are B and whose values are x.
void state_space_head(const Kernels& kernels, const RecurrentCall& call, Index batch, Index head) {
  const View &x = call.inputs[0], &b = call.inputs[1], &c = call.inputs[2], &steps = call.inputs[3];
  const Index tokens = x.shape[1], size = x.shape[3], length = b.shape[3];
  const Index group = head / (x.shape[2] / b.shape[2]);
  const float bias = element(kernels, call.inputs[4], head);
  const float rate = -std::exp(element(kernels, call.inputs[5], head));
  const float skip = element(kernels, call.inputs[6], head);
  const auto step_of = [&](Index token) {
    const float raw = element(kernels, steps, batch, token, head) + bias;
    const float softplus = raw > 20 ? raw : std::log1p(std::exp(raw));
    return std::min(std::max(softplus, call.settings[0]), call.settings[1]);
  };
  thread_local std::vector<float> room;
  room.resize(size);
  const auto finish = [&](float* out, Index token) {
    const float* own = read_floats(kernels, along(x, batch, token, head), size, room.data());
    for (Index i = 0; i < size; ++i) out[i] += skip * own[i];
    write_floats(kernels, out, size, along(call.out, batch, token, head));
  };

  const StoredState stored = stored_state(call, batch, head, true);
  // Transposing the state costs about as much as this many steps on it as it lies.
  if (stored.data && tokens <= 16 && length % kernels.lanes == 0) {
    [[maybe_unused]] const SubnormalsAsZero flushing;
    Scratch scratch(2 * (size + length));
    float *input = scratch.take(size), *out = scratch.take(size);
    float *own_b = scratch.take(length), *own_c = scratch.take(length);
    for (Index token = 0; token < tokens; ++token) {
      const float step = step_of(token);
      fetch_token(kernels, x, batch, token, head, input);
      fetch_token(kernels, b, batch, token, group, own_b);
      fetch_token(kernels, c, batch, token, group, own_c);
      for (Index i = 0; i < size; ++i) input[i] *= step;
      kernels.recurrent.state_space_step(stored.data, size, length, std::exp(rate * step), input,
                                         own_b, own_c, out);
      finish(out, token);
    }
    return;
  }
  const auto fill = [&](const HeadTokens& own, Index slot, Index token) {
    fetch_token(kernels, c, batch, token, group, own.queries + slot * own.depth);
    fetch_token(kernels, b, batch, token, group, own.keys + slot * own.depth);
    fetch_token(kernels, x, batch, token, head, own.values + slot * own.columns);
    prefetch(along(call.out, batch, token, head), size);
    const float step = step_of(token);
    std::fill_n(own.decays + slot * own.depth, length, std::exp(rate * step));
    return step;
  };
  scan_head(kernels, kernels.recurrent.linear_attention, stored, tokens, 1, false, fill, finish);
}

template <class Head>
void run_heads(const Kernels& kernels, int threads, const RecurrentCall& call, Head run_head) {
  const std::vector<Index>& shape = call.out.shape;
  const Index heads = shape[2], tasks = shape[0] * heads;
  const Index work = 3 * tasks * shape[1] * shape[3] * call.inputs[1].shape[3];
  parallel_for(tasks, threads_for(work, threads),
               [&](Index n) { run_head(kernels, call, n / heads, n % heads); });
}

void run_gated_norm(const Kernels& kernels, int threads, const RecurrentCall& call) {
  const View &x = call.inputs[0], &gate = call.inputs[1], &weight = call.inputs[2];
  const Index groups = x.shape[1], size = x.shape[2], count = x.shape[0] * groups;
  const Index each = ceil_div(kTaskElements, size);
  const NormGating gating = gating_of(call);
  parallel_for(ceil_div(count, each), threads, [&](Index task) {
    Scratch scratch(4 * size);
    float *own_x = scratch.take(size), *own_gate = scratch.take(size);
    float *own_weight = scratch.take(size), *out = scratch.take(size);
    for (Index n = task * each; n < std::min(count, (task + 1) * each); ++n) {
      const Index row = n / groups, group = n % groups;
      kernels.recurrent.gated_norm(gating, read_floats(kernels, along(x, row, group), size, own_x),
                                   read_floats(kernels, along(gate, row, group), size, own_gate),
                                   read_floats(kernels, along(weight, group), size, own_weight),
                                   out, size);
      write_floats(kernels, out, size, along(call.out, row, group));
    }
  });
}

} // namespace

void run_recurrent(const Kernels& kernels, int threads, const RecurrentCall& call) {
  switch (call.kind) {
  case Recurrent::convolution:
    return run_convolution(kernels, threads, call);
  case Recurrent::delta_rule:
  case Recurrent::linear_attention:
    return run_heads(kernels, threads, call, delta_rule_head);
  case Recurrent::state_space:
    return run_heads(kernels, threads, call, state_space_head);
  case Recurrent::gated_norm:
    return run_gated_norm(kernels, threads, call);
  }
}

} // namespace offload
