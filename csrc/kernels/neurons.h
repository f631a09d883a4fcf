// A feed-forward block that skips the neurons whose real activations are small.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "matmul.h"

namespace offload {

// What has run so far.
struct NeuronCounts {
  int64_t neurons, active, dense_bytes, used_bytes;
};

struct NeuronMatrix {
  Format format;
  bool transposed;  // as in Operands. The last matrix then has a row for each neuron.
  const char* bias; // in the format of x, or null
};

// A neuron's up row is skipped if its gate's activation is at most its `gate_limit`, and its output
// if its whole activation is at most its `limit`. The up matrix is never transposed.
struct Neurons {
  enum Part { kGate, kUp, kDown };

  Index hidden, width;
  Gate gate;
  NeuronMatrix matrices[3]; // by Part
  const float *gate_limits, *limits;
  bool rounds; // as in Operands
  NeuronCounts* counts;
};

// One token through such a block. Its result depends neither on the threads nor on how the rows are
// cut into blocks. It uses memory that its thread keeps, so a thread has one at a time.
class SparseBlock {
public:
  // x and out are in one format.
  SparseBlock(const Kernels& kernels, int threads, const Neurons& neurons, const char* x, char* out,
              Format format);
  // Takes all the rows of each part in turn, in their order.
  void multiply(Neurons::Part part, const std::vector<Block>& blocks);
  void finish();

private:
  Operands operands_of(Neurons::Part part) const;
  void prepare_for_up();
  Index run_up(const Block& rows) const;
  void multiply_up(const Block& rows, const Listed& listed, const int* places, float* dots) const;
  void start_down();
  void run_share(Index share, const std::vector<Block>& blocks) const;
  void add_shares() const;

  const Kernels& kernels_;
  const int threads_;
  const Neurons neurons_;
  const char* const x_;
  char* const out_;
  const Format format_;
  const Index padded_, share_rows_;
  float *gates_, *activations_; // [width]
  float *up_x_, *up_bias_;      // x as the up matrix's kernel takes it
  float* sums_;                 // [shares][padded]
  std::optional<Matmul> gate_, down_;
  bool has_started_down_ = false;
  Index up_rows_ = 0, active_ = 0;
};

} // namespace offload
