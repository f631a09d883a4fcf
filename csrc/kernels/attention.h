#pragma once

#include "view.h"

namespace offload {

// Each view is [batch][heads][tokens][size], and contiguous in its last dimension. One that is not
// used has no data.
struct Attention {
  View query, keys, values, out;
  View extra_keys;  // they continue `keys`, as the rotary part of latent attention does
  View mask;        // [batch][heads][queries][keys], with any strides
  View sinks;       // [heads]: a score for each, that takes its share and has no value
  bool is_additive; // the mask is added to the scores; otherwise its zeros hide keys
  bool is_causal;   // query i sees the keys up to i + lead
  float scale, softcap;
  Index lead = 0;
  Index window = 0; // if causal, a query sees only this many of the latest keys
  // For keys that come in parts, in the place of `out`: floats for each query that these keys are
  // added to. They are the weighted sum of the values, the highest score, and the weights' total.
  View running = {};
  View statistics = {}; // beside `out`: those last two figures, which the gradient needs
  // In the place of a mask and of causality, int32 [batch][queries][any]: the keys that each query
  // sees, in rising order, and then -1.
  View selected = {};
};

// The keys that one query has selected.
struct SelectedKeys {
  const int32_t *begin, *end;

  SelectedKeys(const View& selected, Index batch, Index query);
};

// out = softmax(scores) . values, a block of keys at a time. The threads do not change the result.
void attend(const Kernels& kernels, int threads, const Attention& attention);

// The gradients of the keys and the values are float32, and are added to.
struct AttentionGradients {
  View out, query, keys, values;
};

// Computes the gradients from that of `out`, after `attend`. There must be no sinks, cap or
// extra keys, and no head larger than kPanelDepth. The threads do not change the result.
void attend_backward(const Kernels& kernels, int threads, const Attention& attention,
                     const AttentionGradients& gradients);

// The cache of one sequence, which lies token after token.
struct Sequence {
  char *keys, *values;
  Index first, place; // the first token that is seen, and the new one
};

// Each row of the batch is one new token of a sequence. Its key and value are put in their place,
// and its query attends to the sequence.
void attend_sequences(const Kernels& kernels, int threads, const Attention& attention,
                      const std::vector<Sequence>& sequences);

} // namespace offload
