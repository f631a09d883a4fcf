#include <algorithm>
#include <cmath>

#include "parallel.h"
#include "wave.h"

namespace offload {
namespace {

constexpr Index kGradientColumns = 1024; // of one factor's gradient, in one task

// Gives the gradient of a row of gate and up products from that of the gate's result. As in torch,
// a value that lies exactly on a limit passes its gradient on.
template <Index Step>
void gate_backward(const Kernels& kernels, const Gate gate, const float* __restrict products,
                   const float* __restrict gradient, float* __restrict target, Index width) {
  constexpr Index kPart = 256;
  const Index up_at = Step == 2 ? 1 : width;
  for (Index first = 0; first < width; first += kPart) {
    const Index count = std::min(kPart, width - first);
    const float *from = products + first * Step, *given = gradient + first;
    float *to = target + first * Step, limited[kPart], value[kPart], slope[kPart];
    for (Index i = 0; i < count; ++i) limited[i] = std::min(from[i * Step], gate.limit);
    if (gate.relu_power) {
      const bool is_square = gate.relu_power == 2;
      for (Index i = 0; i < count; ++i) {
        const float positive = std::max(limited[i], 0.f);
        value[i] = is_square ? positive * positive : positive;
        slope[i] = is_square ? 2 * positive : float(positive > 0);
      }
    } else {
      for (Index i = 0; i < count; ++i)
        value[i] = limited[i] * (gate.linear + gate.cubic * limited[i] * limited[i]);
      kernels.map(Function::sigmoid, value, value, value, value, count);
      for (Index i = 0; i < count; ++i) {
        const float g = limited[i], s = value[i];
        slope[i] = s + g * s * (1 - s) * (gate.linear + 3 * gate.cubic * g * g);
        value[i] = g * s;
      }
    }
    for (Index i = 0; i < count; ++i) {
      const float passed = given[i] * slope[i], uncapped = value[i] > gate.cap ? 0.f : passed;
      slope[i] = from[i * Step] > gate.limit ? 0.f : uncapped;
    }
    if (gate.has_up) {
      for (Index i = 0; i < count; ++i) {
        const float up = from[up_at + i * Step], most = gate.up_limit, cap = gate.cap;
        const float for_up = given[i] * (value[i] > cap ? cap : value[i]);
        const float below = up > most ? most : up;
        slope[i] *= (below < -most ? -most : below) + gate.up_offset;
        value[i] = std::fabs(up) > most ? 0.f : for_up;
      }
      for (Index i = 0; i < count; ++i) to[up_at + i * Step] = value[i];
    }
    for (Index i = 0; i < count; ++i) to[i * Step] = slope[i];
  }
}

// Takes the gradient back through `down`, the gate and `up`, from the products that were saved.
class BackwardWave : Wave {
public:
  BackwardWave(const Kernels& kernels, int threads, const ExpertShape& shape,
               const Routing& routing, std::vector<const Job*> jobs, Index rows)
      : Wave(kernels, threads, shape, routing, std::move(jobs), rows),
        is_apart_(!jobs_[0]->expert->gate.empty()), activated_(new float[rows * shape.width]),
        for_activated_(new float[rows * shape.width]), for_products_(new float[rows * up_width_]),
        for_x_(new float[rows * shape.hidden * (1 + is_apart_)]),
        narrowed_(takes_pairs() ? new char[2 * rows * up_width_] : nullptr),
        down_(training_->down, rows_in(activated_.get(), shape.width),
              rows_in(for_activated_.get(), shape.width), rows_by_token(training_->gradient.wide),
              shape.width, shape.hidden),
        up_(training_->up, rows_by_token(training_->wide_x), rows_in(for_x_.get(), shape.hidden),
            rows_in(for_products_.get(), up_width_), shape.hidden, up_width_) {}

  void run() {
    multiply_down();
    training_->gate ? pass_foreign_gate() : for_rows([&](const RowTask& task) { pass_gate(task); });
    multiply_up();
    if (up_.lora.rank) for_rows([&](const RowTask& task) { pass_lora(up_, task, false); });
    add_up(for_x_.get(), false);
    if (is_apart_) add_up(for_x_.get() + rows_ * shape_.hidden, false);
    write_factors_gradients();
  }

private:
  // The rows on both sides of one of the two matmuls, and what its LoRA makes of them.
  struct Side {
    Side(const TrainedLora& lora, std::vector<float*> x, std::vector<float*> for_x,
         std::vector<float*> for_out, Index inputs, Index outputs)
        : lora(lora), x(std::move(x)), for_x(std::move(for_x)), for_out(std::move(for_out)),
          inputs(inputs), outputs(outputs), low(this->x.size() * lora.rank), for_low(low.size()) {}

    const TrainedLora& lora;
    const std::vector<float*> x, for_x, for_out;
    const Index inputs, outputs;
    std::vector<float> low, for_low; // [rows][rank], each with the scale
  };

  static char* bytes(float* floats) { return reinterpret_cast<char*>(floats); }

  // The routing's weights are applied afterwards, since their own gradients need the result.
  void multiply_down() {
    for (const Job* job : jobs_)
      queue(*job, ExpertMatrix::down,
            {training_->gradient.data, nullptr, bytes(down_.for_x[job->first_row]), job->rows(),
             shape_.hidden, shape_.width, routing_.x_format, shape_.down_format, Format::f32,
             !shape_.down_transposed, job->tokens.data(), shape_.rounds});
    multiply_queued();
  }

  // Whether `up` is multiplied in pairs of bf16, if it is given that.
  bool takes_pairs() const {
    const bool is_packed = int(shape_.up_format) >= kPlainFormats;
    const bool is_narrow = is_packed ? !shape_.rounds : shape_.up_format == Format::bf16;
    return is_narrow && routing_.x_format == Format::bf16 && kernels_.pair_tile[0];
  }

  // Where the gate's rows lie apart, each half of a row counts as a row of its own.
  void multiply_up() {
    const Format format = narrowed_ ? Format::bf16 : Format::f32;
    const char* x = narrowed_ ? narrowed_.get() : bytes(for_products_.get());
    std::vector<Index> halves(is_apart_ ? rows_ : 0);
    for (size_t row = 0; row < halves.size(); ++row) halves[row] = 2 * row;
    for (const Job* job : jobs_) {
      const auto queue_part = [&](ExpertMatrix matrix, Format weight_format, Index half) {
        const Index first = job->first_row * up_width_ + half * shape_.width;
        queue(*job, matrix,
              {x + kernels_.formats[int(format)].bytes(first), nullptr,
               bytes(up_.for_x[job->first_row] + half * rows_ * shape_.hidden), job->rows(),
               up_width_ >> is_apart_, shape_.hidden, format, weight_format, Format::f32,
               !shape_.up_transposed, is_apart_ ? halves.data() : nullptr, shape_.rounds});
      };
      if (is_apart_) queue_part(ExpertMatrix::gate, shape_.gate_format, 0);
      queue_part(ExpertMatrix::up, shape_.up_format, is_apart_);
    }
    multiply_queued();
  }

  // Adds LoRA's share to the input's gradient, and keeps what the factors' gradients are made of.
  void pass_lora(Side& side, const RowTask& task, bool is_weighted) const {
    const TrainedLora& lora = side.lora;
    const FloatRows a = of_expert(lora.a.rows, lora, *task.job);
    float *low = &side.low[task.row(0) * lora.rank], *back = &side.for_low[task.row(0) * lora.rank];
    kernels_.rank.dots(listed(side.x, task), a, side.inputs, low);
    kernels_.rank.dots(listed(side.for_out, task), of_expert(lora.b.rows, lora, *task.job),
                       side.outputs, back);
    for (Index i = 0; i < task.count * lora.rank; ++i) low[i] *= lora.scale, back[i] *= lora.scale;
    kernels_.rank.combine(listed(side.for_x, task), {back, lora.rank, 1}, a, 0, side.inputs, true);
    for (Index i = 0; is_weighted && i < task.count * lora.rank; ++i) {
      const float weight = routing_.weights[task.job->pairs[task.first + i / lora.rank]];
      low[i] *= weight, back[i] *= weight;
    }
  }

  void load_products(const RowTask& task, Index n, float* target) const {
    const FormatKernels& saved = kernels_.formats[int(training_->products_format)];
    const Index pair = task.job->pairs[task.first + n];
    saved.widen(training_->products + saved.bytes(pair * up_width_), target, up_width_);
  }

  // Completes the gradient of what `down` took, and gives those of the routing's weights.
  void pass_weights(const RowTask& task) {
    if (down_.lora.rank) pass_lora(down_, task, true);
    float by_bias[kTaskRows] = {};
    if (const char* stored = task.job->expert->down_bias) {
      std::vector<float> bias(shape_.hidden);
      float* row = bias.data();
      kernels_.formats[int(shape_.bias_format)].widen(stored, row, shape_.hidden);
      kernels_.rank.dots(listed(down_.for_out, task), {&row, 1}, shape_.hidden, by_bias);
    }
    for (Index n = 0; n < task.count; ++n) {
      const Index pair = task.job->pairs[task.first + n], width = shape_.width;
      float *gradient = down_.for_x[task.row(n)], by_matmul;
      kernels_.rank.dots({&gradient, 1}, {&down_.x[task.row(n)], 1}, width, &by_matmul);
      training_->gradient.for_weights[pair] = by_matmul + by_bias[n];
      const float weight = routing_.weights[pair];
      for (Index i = 0; i < width; ++i) gradient[i] *= weight;
    }
  }

  void pass_gate(const RowTask& task) {
    thread_local std::vector<float> products;
    products.resize(up_width_);
    for (Index n = 0; n < task.count; ++n) {
      load_products(task, n, products.data());
      apply_gate(kernels_, shape_, products.data(), down_.x[task.row(n)]);
    }
    pass_weights(task);
    const auto backward = shape_.gate.interleaved ? gate_backward<2> : gate_backward<1>;
    for (Index n = 0; n < task.count; ++n) {
      const Index row = task.row(n);
      if (shape_.rotation.block) rotate(shape_.rotation, down_.for_x[row], shape_.width, true);
      load_products(task, n, products.data());
      backward(kernels_, shape_.gate, products.data(), down_.for_x[row], up_.for_out[row],
               shape_.width);
    }
    narrow(task);
  }

  void pass_foreign_gate() {
    for_rows([&](const RowTask& task) {
      for (Index n = 0; n < task.count; ++n) load_products(task, n, up_.for_out[task.row(n)]);
    });
    training_->gate(for_products_.get(), activated_.get(), rows_, false);
    for_rows([&](const RowTask& task) { pass_weights(task); });
    training_->gate(for_products_.get(), for_activated_.get(), rows_, true);
    for_rows([&](const RowTask& task) { narrow(task); });
  }

  void narrow(const RowTask& task) const {
    const Index first = task.row(0) * up_width_;
    if (narrowed_)
      kernels_.narrow_to_bf16(&for_products_[first], &narrowed_[2 * first], task.count * up_width_);
  }

  void write_factors_gradients() const {
    struct Task {
      FloatRows targets;
      Coefficients by;
      FloatRows sources;
      Index first, end;
      bool adds;
    };
    std::vector<Task> tasks;
    for (const Job* job : jobs_) {
      for (const Side* side : {&down_, &up_}) {
        const TrainedLora& lora = side->lora;
        const auto add = [&](const TrainedFactor& factor, const std::vector<float>& by,
                             const std::vector<float*>& rows, Index length) {
          for (Index first = 0; factor.gradient && first < length; first += kGradientColumns)
            tasks.push_back({of_expert(factor.gradient, lora, *job),
                             {&by[job->first_row * lora.rank], 1, lora.rank},
                             {&rows[job->first_row], job->rows()},
                             first,
                             std::min(first + kGradientColumns, length),
                             !factor.is_blank});
        };
        add(lora.a, side->for_low, side->x, side->inputs);
        add(lora.b, side->low, side->for_out, side->outputs);
      }
    }
    parallel_for(tasks.size(), threads_for(rows_ * up_width_), [&](Index n) {
      const auto& [targets, by, sources, first, end, adds] = tasks[n];
      kernels_.rank.combine(targets, by, sources, first, end, adds);
    });
  }

  const bool is_apart_; // whether the gate's rows are; `for_x_` then has the two halves' shares
  const std::unique_ptr<float[]> activated_, for_activated_, for_products_, for_x_;
  const std::unique_ptr<char[]> narrowed_; // `for_products_` in bf16, or null
  Side down_, up_;
};

} // namespace

void run_experts_backward(const Kernels& kernels, int threads, const ExpertShape& shape,
                          const Routing& routing, const std::vector<const Expert*>& experts) {
  run_in_waves(routing, experts, [&](std::vector<const Job*> jobs, Index rows) {
    BackwardWave(kernels, threads, shape, routing, std::move(jobs), rows).run();
  });
}

} // namespace offload
