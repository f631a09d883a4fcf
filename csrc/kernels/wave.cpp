#include "wave.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "parallel.h"

namespace offload {
namespace {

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
    jobs[place->second].pairs.push_back(pair);
  }
  const auto is_idle = [](const Job& job) { return job.tokens.empty(); };
  jobs.erase(std::remove_if(jobs.begin(), jobs.end(), is_idle), jobs.end());
  return jobs;
}

} // namespace

void run_in_waves(const Routing& routing, const std::vector<const Expert*>& experts,
                  const WaveRunner& run) {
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
    run(std::move(wave), rows);
  }
}

void rotate(const Rotation& rotation, float* values, Index count, bool undoes) {
  const float scale = 1 / std::sqrt(float(rotation.block));
  const bool flips = !rotation.signs.empty();
  const auto flip = [&] {
    for (Index i = 0; i < count; ++i) values[i] *= flips ? scale * rotation.signs[i] : scale;
  };
  if (!undoes) flip();
  for (Index half = 1; half < rotation.block; half *= 2) {
    for (float* low = values; low < values + count; low += 2 * half) {
      for (Index i = 0; i < half; ++i) {
        const float first = low[i], second = low[half + i];
        low[i] = first + second;
        low[half + i] = first - second;
      }
    }
  }
  if (undoes) flip();
}

void apply_gate(const Kernels& kernels, const ExpertShape& shape, const float* products,
                float* target) {
  kernels.activate(shape.gate, products, target, shape.width);
  if (shape.rotation.block) rotate(shape.rotation, target, shape.width);
}

Adder::Adder(const Kernels& kernels, Format bias_format, const char* bias, Index first, Index end)
    : first_(first), count_(std::min(kSummedColumns, end - first)) {
  const FormatKernels& format = kernels.formats[int(bias_format)];
  if (bias) format.widen(bias + format.bytes(first), bias_, count_);
  else std::fill_n(bias_, count_, 0.f);
}

Wave::Wave(const Kernels& kernels, int threads, const ExpertShape& shape, const Routing& routing,
           std::vector<const Job*> jobs, Index rows)
    : kernels_(kernels), threads_(threads), shape_(shape), routing_(routing),
      training_(routing.training), jobs_(std::move(jobs)), rows_(rows), up_width_(up_width(shape)) {
}

void Wave::queue(const Job& job, ExpertMatrix matrix, const Operands& operands) {
  if (training_ && training_->read) {
    Matmul matmul(kernels_, threads_, operands);
    return training_->read(matrix, matmul);
  }
  const Expert& expert = *job.expert;
  operands_.push_back(operands);
  weights_.push_back(matrix == ExpertMatrix::gate ? &expert.gate
                     : matrix == ExpertMatrix::up ? &expert.up
                                                  : &expert.down);
}

void Wave::multiply_queued() {
  if (operands_.empty()) return;
  const Index count = operands_.size();
  const int threads = threads_for(rows_ * shape_.hidden * shape_.width / 8);
  std::vector<std::unique_ptr<Matmul>> matmuls(count);
  // Each of a few matmuls prepares its activations with all the threads.
  const bool are_few = count < 2 * threads;
  const auto prepare = [&](Index n) {
    matmuls[n].reset(new Matmul(kernels_, are_few ? threads_ : 1, operands_[n]));
  };
  if (are_few)
    for (Index n = 0; n < count; ++n) prepare(n);
  else parallel_for(count, threads, prepare);
  multiply_together(matmuls, weights_, ceil_div(threads_, count), threads);
  operands_.clear();
  weights_.clear();
}

void Wave::for_rows(const std::function<void(const RowTask&)>& action) const {
  std::vector<RowTask> tasks;
  for (const Job* job : jobs_)
    for (Index first = 0; first < job->rows(); first += kTaskRows)
      tasks.push_back({job, first, std::min(kTaskRows, job->rows() - first)});
  parallel_for(tasks.size(), threads_for(rows_ * up_width_), [&](Index n) { action(tasks[n]); });
}

// The work is divided by columns, since two experts may add to the same token.
void Wave::add_up(const float* values, bool is_output) const {
  const Index hidden = shape_.hidden;
  const int threads = threads_for(rows_ * hidden / 2);
  const Index step = round_up(ceil_div(hidden, threads), kMaxLanes);
  parallel_for(ceil_div(hidden, step), threads, [&](Index task) {
    const Index first = task * step, end = std::min(first + step, hidden);
    std::vector<Adder> adders;
    for (const Job* job : jobs_) {
      const char* bias = is_output ? job->expert->down_bias : nullptr;
      adders.clear();
      for (Index column = first; column < end; column += kSummedColumns)
        adders.emplace_back(kernels_, shape_.bias_format, bias, column, end);
      for (Index row = 0; row < job->rows(); ++row) {
        const float weight = is_output ? routing_.weights[job->pairs[row]] : 1.f;
        const double* next =
            routing_.sums + job->tokens[std::min(row + 1, job->rows() - 1)] * hidden;
        for (const Adder& adder : adders) {
          adder.prefetch(next);
          adder.add(values + (job->first_row + row) * hidden, weight,
                    routing_.sums + job->tokens[row] * hidden);
        }
      }
    }
  });
}

std::vector<float*> Wave::rows_in(float* buffer, Index width) const {
  std::vector<float*> rows(rows_);
  for (Index row = 0; row < rows_; ++row) rows[row] = buffer + row * width;
  return rows;
}

std::vector<float*> Wave::rows_by_token(float* buffer) const {
  std::vector<float*> rows;
  for (const Job* job : jobs_)
    for (const Index token : job->tokens) rows.push_back(buffer + token * shape_.hidden);
  return rows;
}

} // namespace offload
