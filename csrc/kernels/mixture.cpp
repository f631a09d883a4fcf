#include "mixture.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "parallel.h"

namespace offload {
namespace {

constexpr Index kSummedColumns = 256;
constexpr Index kSerialElements = 1 << 14; // not worth waking a thread for

// An expert, and the tokens that chose it.
struct Job {
  const Expert* expert;
  std::vector<Index> tokens;
  std::vector<float> weights;
  Index first_row; // in its wave's buffers

  Index rows() const { return tokens.size(); }
};

std::vector<Job> group_by_expert(const Routing& routing,
                                 const std::vector<const Expert*>& experts) {
  std::vector<Job> jobs;
  std::unordered_map<int64_t, Index> places;
  for (const Expert* expert : experts) {
    places[expert->index] = jobs.size();
    jobs.push_back({expert, {}, {}, 0});
  }
  for (Index pair = 0; pair < routing.tokens * routing.top_k; ++pair) {
    const auto place = places.find(routing.chosen[pair]);
    if (place == places.end()) continue;
    jobs[place->second].tokens.push_back(pair / routing.top_k);
    jobs[place->second].weights.push_back(routing.weights[pair]);
  }
  const auto is_idle = [](const Job& job) { return job.tokens.empty(); };
  jobs.erase(std::remove_if(jobs.begin(), jobs.end(), is_idle), jobs.end());
  return jobs;
}

void rotate(const Rotation& rotation, float* values, Index count) {
  const float scale = 1 / std::sqrt(float(rotation.block));
  const bool flips = !rotation.signs.empty();
  for (Index i = 0; i < count; ++i) values[i] *= flips ? scale * rotation.signs[i] : scale;
  for (Index half = 1; half < rotation.block; half *= 2) {
    for (float* low = values; low < values + count; low += 2 * half) {
      for (Index i = 0; i < half; ++i) {
        const float first = low[i], second = low[half + i];
        low[i] = first + second;
        low[half + i] = first - second;
      }
    }
  }
}

// A wave of experts is computed together, in one parallel loop for each of the four steps.
class Wave {
public:
  Wave(const Kernels& kernels, int threads, const ExpertShape& shape, const Routing& routing,
       std::vector<const Job*> jobs, Index rows)
      : kernels_(kernels), threads_(threads), shape_(shape), routing_(routing),
        jobs_(std::move(jobs)), rows_(rows), up_width_(shape.width * (1 + shape.gate.has_up)),
        narrows_(kernels.pair_tile[0] && routing.x_format == Format::bf16 &&
                 shape.down_format == Format::bf16 && routing.tokens > kDotTokens),
        products_(new float[rows * std::max(up_width_, shape.hidden)]),
        activated_(new float[rows * shape.width]) {}

  void run(const ExpertHook& before_down) {
    for (const Job* job : jobs_) {
      const auto queue_part = [&](const std::vector<Block>& blocks, Format format, Index first) {
        queue(blocks, {routing_.x, nullptr, out(*job, up_width_) + first * sizeof(float),
                       job->rows(), shape_.hidden, up_width_, routing_.x_format, format,
                       Format::f32, shape_.up_transposed, job->tokens.data(), shape_.rounds});
      };
      const Expert& expert = *job->expert;
      if (!expert.gate.empty()) queue_part(expert.gate, shape_.gate_format, 0);
      queue_part(expert.up, shape_.up_format, expert.gate.empty() ? 0 : shape_.width);
    }
    multiply_queued();
    activate();
    for (const Job* job : jobs_) {
      if (before_down) before_down(*job->expert);
      queue(job->expert->down,
            {activated(job->first_row), nullptr, out(*job, shape_.hidden), job->rows(),
             shape_.width, shape_.hidden, narrows_ ? Format::bf16 : Format::f32, shape_.down_format,
             Format::f32, shape_.down_transposed, nullptr, shape_.rounds});
    }
    multiply_queued();
    add_up();
  }

private:
  char* out(const Job& job, Index width) const {
    return reinterpret_cast<char*>(products_.get() + job.first_row * width);
  }

  char* activated(Index row) const {
    return reinterpret_cast<char*>(activated_.get()) + row * shape_.width * (narrows_ ? 2 : 4);
  }

  int threads_for(Index elements) const { return elements < kSerialElements ? 1 : threads_; }

  void queue(const std::vector<Block>& blocks, const Operands& operands) {
    matmuls_.emplace_back(new Matmul(kernels_, threads_, operands));
    weights_.push_back(&blocks);
  }

  void multiply_queued() {
    multiply_together(matmuls_, weights_, ceil_div(threads_, matmuls_.size()),
                      threads_for(rows_ * shape_.hidden * shape_.width / 8));
    matmuls_.clear();
    weights_.clear();
  }

  void activate() {
    const auto starts_after = [](Index row, const Job* job) { return row < job->first_row; };
    parallel_for(rows_, threads_for(rows_ * up_width_), [&](Index row) {
      const Job* job = *(std::upper_bound(jobs_.begin(), jobs_.end(), row, starts_after) - 1);
      float* values = products_.get() + row * up_width_;
      thread_local std::vector<float> scratch;
      scratch.resize(up_width_);
      if (job->expert->up_bias) {
        bias_format().widen(job->expert->up_bias, scratch.data(), up_width_);
        for (Index i = 0; i < up_width_; ++i) values[i] += scratch[i];
      }
      float* target = narrows_ ? scratch.data() : reinterpret_cast<float*>(activated(row));
      kernels_.activate(shape_.gate, values, target, shape_.width);
      if (shape_.rotation.block) rotate(shape_.rotation, target, shape_.width);
      if (narrows_) kernels_.narrow_to_bf16(target, activated(row), shape_.width);
    });
  }

  // The work is divided by columns, since two experts may add to the same token.
  void add_up() {
    const Index hidden = shape_.hidden, tasks = (hidden + kSummedColumns - 1) / kSummedColumns;
    parallel_for(tasks, threads_for(rows_ * hidden / 2), [&](Index task) {
      const Index first = task * kSummedColumns, count = std::min(kSummedColumns, hidden - first);
      float bias[kSummedColumns] = {};
      for (const Job* job : jobs_) {
        if (const char* stored = job->expert->down_bias)
          bias_format().widen(stored + bias_format().bytes(first), bias, count);
        for (Index row = 0; row < job->rows(); ++row) {
          const float* values = products_.get() + (job->first_row + row) * hidden + first;
          double* sums = routing_.sums + job->tokens[row] * hidden + first;
          const float weight = job->weights[row];
          for (Index i = 0; i < count; ++i) sums[i] += weight * (values[i] + bias[i]);
        }
      }
    });
  }

  const FormatKernels& bias_format() const { return kernels_.formats[int(shape_.bias_format)]; }

  const Kernels& kernels_;
  const int threads_;
  const ExpertShape& shape_;
  const Routing& routing_;
  const std::vector<const Job*> jobs_;
  const Index rows_, up_width_;
  const bool narrows_; // `down` takes bf16, which the tiles multiply in pairs
  const std::unique_ptr<float[]> products_, activated_;
  std::vector<std::unique_ptr<Matmul>> matmuls_;
  std::vector<const std::vector<Block>*> weights_;
};

} // namespace

void run_experts(const Kernels& kernels, int threads, const ExpertShape& shape,
                 const Routing& routing, const std::vector<const Expert*>& experts,
                 const ExpertHook& before_down) {
  // A wave takes no more memory than one expert that every token chose.
  const Index most_rows = std::max(routing.tokens, routing.top_k);
  std::vector<Job> jobs = group_by_expert(routing, experts);
  for (auto job = jobs.begin(); job != jobs.end();) {
    std::vector<const Job*> wave;
    Index rows = 0;
    for (; job != jobs.end() && (!rows || rows + job->rows() <= most_rows); ++job) {
      job->first_row = rows;
      rows += job->rows();
      wave.push_back(&*job);
    }
    Wave(kernels, threads, shape, routing, std::move(wave), rows).run(before_down);
  }
}

} // namespace offload
