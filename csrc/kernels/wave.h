// A wave is some experts that are computed together, in one parallel loop for each step. This is
// what the forward and the backward pass of a wave share.
#pragma once

#include "mixture_training.h"

namespace offload {

constexpr Index kSummedColumns = 256;
constexpr Index kSerialElements = 1 << 14; // not worth waking a thread for

inline Index up_width(const ExpertShape& shape) { return shape.width * (1 + shape.gate.has_up); }

// An expert, and the tokens that chose it.
struct Job {
  const Expert* expert;
  std::vector<Index> tokens, pairs; // A pair is a place among the routing's choices.
  Index first_row;                  // in its wave's buffers

  Index rows() const { return tokens.size(); }
};

using WaveRunner = std::function<void(std::vector<const Job*> jobs, Index rows)>;

// Runs those of the experts that a token chose, in waves that take no more memory than one expert
// that every token chose.
void run_in_waves(const Routing& routing, const std::vector<const Expert*>& experts,
                  const WaveRunner& run);

// Applies the rotation, or with `undoes` its inverse, which is also its transpose.
void rotate(const Rotation& rotation, float* values, Index count, bool undoes = false);

// Turns one row of gate and up products into what `down` takes.
void apply_gate(const Kernels& kernels, const ExpertShape& shape, const float* products,
                float* target);

// Adds up to kSummedColumns of an expert's outputs, and its bias if any, to the sums of its tokens.
class Adder {
public:
  Adder(const Kernels& kernels, Format bias_format, const char* bias, Index first, Index end);

  void prefetch(const double* sums) const {
    for (Index i = 0; i < count_; i += kCacheLine / sizeof(double))
      __builtin_prefetch(sums + first_ + i, 1, 2);
  }

  void add(const float* products, float weight, double* sums) const {
    for (Index i = 0; i < count_; ++i)
      sums[first_ + i] += weight * (products[first_ + i] + bias_[i]);
  }

private:
  const Index first_, count_;
  float bias_[kSummedColumns];
};

class Wave {
protected:
  static constexpr Index kTaskRows = 32;

  // Some neighbouring rows of a job.
  struct RowTask {
    const Job* job;
    Index first, count;

    Index row(Index n) const { return job->first_row + first + n; }
  };

  Wave(const Kernels& kernels, int threads, const ExpertShape& shape, const Routing& routing,
       std::vector<const Job*> jobs, Index rows);

  int threads_for(Index elements) const { return elements < kSerialElements ? 1 : threads_; }

  void queue(const Job& job, ExpertMatrix matrix, const Operands& operands);
  void multiply_queued();
  // Calls the action for every job's rows, at most kTaskRows at a time, in parallel.
  void for_rows(const std::function<void(const RowTask&)>& action) const;
  // Adds `values`, [rows][hidden], to the sums. An expert's output also gets its bias and weight.
  void add_up(const float* values, bool is_output) const;

  // Each returns the address of every row of the wave: in a buffer of its own, or in one that has a
  // row for each token.
  std::vector<float*> rows_in(float* buffer, Index width) const;
  std::vector<float*> rows_by_token(float* buffer) const;

  static FloatRows listed(const std::vector<float*>& rows, const RowTask& task) {
    return {&rows[task.row(0)], task.count};
  }
  static FloatRows of_expert(float* const* table, const TrainedLora& lora, const Job& job) {
    return {table + job.expert->index * lora.rank, lora.rank};
  }

  const Kernels& kernels_;
  const int threads_;
  const ExpertShape& shape_;
  const Routing& routing_;
  const Training* const training_; // or null
  const std::vector<const Job*> jobs_;
  const Index rows_, up_width_;

private:
  std::vector<Operands> operands_;
  std::vector<const std::vector<Block>*> weights_;
};

} // namespace offload
