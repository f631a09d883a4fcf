#include "mixture.h"

#include <algorithm>

#include "parallel.h"
#include "wave.h"

namespace offload {
namespace {

void add_up_bias(const Kernels& kernels, const ExpertShape& shape, const Expert& expert,
                 float* products) {
  const FormatKernels& format = kernels.formats[int(shape.bias_format)];
  for (Index first = 0; expert.up_bias && first < up_width(shape); first += kSummedColumns) {
    const Index count = std::min(kSummedColumns, up_width(shape) - first);
    float bias[kSummedColumns];
    format.widen(expert.up_bias + format.bytes(first), bias, count);
    for (Index i = 0; i < count; ++i) products[first + i] += bias[i];
  }
}

// Returns the factors that a token has for one of the two stacks, or null.
const Factors* factors_of(const Routing& routing, const Lora* lora, Index token) {
  return lora ? lora->of_row(routing.lora.adapters, token, routing.tokens) : nullptr;
}

class ForwardWave : Wave {
public:
  ForwardWave(const Kernels& kernels, int threads, const ExpertShape& shape, const Routing& routing,
              std::vector<const Job*> jobs, Index rows)
      : Wave(kernels, threads, shape, routing, std::move(jobs), rows),
        narrows_(kernels.pair_tile[0] && routing.x_format == Format::bf16 &&
                 shape.down_format == Format::bf16 && routing.tokens > kDotTokens),
        products_(new float[rows * std::max(up_width_, shape.hidden)]),
        activated_(new float[rows * shape.width]),
        narrowed_(narrows_ ? new uint16_t[rows * shape.width] : nullptr) {}

  void run(const ExpertHook& before_down) {
    for (const Job* job : jobs_) {
      const auto queue_part = [&](ExpertMatrix matrix, Format format, Index first) {
        queue(*job, matrix,
              {routing_.x, nullptr, out(*job, up_width_) + first * sizeof(float), job->rows(),
               shape_.hidden, up_width_, routing_.x_format, format, Format::f32,
               shape_.up_transposed, job->tokens.data(), shape_.rounds});
      };
      const bool is_apart = !job->expert->gate.empty();
      if (is_apart) queue_part(ExpertMatrix::gate, shape_.gate_format, 0);
      queue_part(ExpertMatrix::up, shape_.up_format, is_apart ? shape_.width : 0);
    }
    multiply_queued();
    add_adapters(routing_.lora.up, false);
    if (training_ && training_->up.rank)
      add_trained(training_->up, rows_by_token(training_->wide_x), shape_.hidden, up_width_);
    activate();
    for (const Job* job : jobs_) {
      if (before_down) before_down(*job->expert);
      queue(*job, ExpertMatrix::down,
            {activated(job->first_row), nullptr, out(*job, shape_.hidden), job->rows(),
             shape_.width, shape_.hidden, narrows_ ? Format::bf16 : Format::f32, shape_.down_format,
             Format::f32, shape_.down_transposed, nullptr, shape_.rounds});
    }
    multiply_queued();
    add_adapters(routing_.lora.down, true);
    if (training_ && training_->down.rank)
      add_trained(training_->down, rows_in(activated_.get(), shape_.width), shape_.width,
                  shape_.hidden);
    add_up(products_.get(), true);
  }

private:
  char* out(const Job& job, Index width) const {
    return reinterpret_cast<char*>(products_.get() + job.first_row * width);
  }

  // Returns a row as `down` takes it.
  char* activated(Index row) const {
    return narrows_ ? reinterpret_cast<char*>(&narrowed_[row * shape_.width])
                    : reinterpret_cast<char*>(&activated_[row * shape_.width]);
  }

  void add_trained(const TrainedLora& lora, const std::vector<float*>& x, Index inputs,
                   Index outputs) const {
    const std::vector<float*> products = rows_in(products_.get(), outputs);
    for_rows([&](const RowTask& task) {
      thread_local std::vector<float> low;
      low.resize(task.count * lora.rank);
      kernels_.rank.dots(listed(x, task), of_expert(lora.a.rows, lora, *task.job), inputs,
                         low.data());
      for (float& each : low) each *= lora.scale;
      kernels_.rank.combine(listed(products, task), {low.data(), lora.rank, 1},
                            of_expert(lora.b.rows, lora, *task.job), 0, outputs, true);
    });
  }

  // Each task has a few neighbouring rows of one expert and one adapter.
  void add_adapters(const Lora* lora, bool is_down) {
    struct Task {
      const Job* job;
      const Factors* factors;
      Index first, rows;
    };
    if (!lora) return;
    std::vector<Task> tasks;
    for (const Job* job : jobs_) {
      const auto of_row = [&](Index row) { return factors_of(routing_, lora, job->tokens[row]); };
      for (Index first = 0, end; first < job->rows(); first = end) {
        const Index last = std::min(first + kDotTokens, job->rows());
        for (end = first + 1; end < last && of_row(end) == of_row(first);) ++end;
        if (of_row(first)) tasks.push_back({job, of_row(first), first, end - first});
      }
    }
    if (tasks.empty()) return;
    parallel_for(tasks.size(), threads_, [&](Index n) {
      const auto& [job, factors, first, rows] = tasks[n];
      const LoraProduct product(kernels_, *lora, *factors, job->expert->index);
      float* target = products_.get() + (job->first_row + first) * lora->outputs;
      if (is_down)
        product.add(activated(job->first_row + first), narrows_ ? Format::bf16 : Format::f32,
                    nullptr, rows, target);
      else product.add(routing_.x, routing_.x_format, &job->tokens[first], rows, target);
    });
  }

  void activate() {
    const bool is_foreign = training_ && training_->gate;
    const auto starts_after = [](Index row, const Job* job) { return row < job->first_row; };
    parallel_for(rows_, threads_for(rows_ * up_width_), [&](Index row) {
      const Job* job = *(std::upper_bound(jobs_.begin(), jobs_.end(), row, starts_after) - 1);
      float *products = &products_[row * up_width_], *target = &activated_[row * shape_.width];
      add_up_bias(kernels_, shape_, *job->expert, products);
      if (training_ && training_->products) save(products, job->pairs[row - job->first_row]);
      if (is_foreign) return;
      apply_gate(kernels_, shape_, products, target);
      if (narrows_) kernels_.narrow_to_bf16(target, activated(row), shape_.width);
    });
    if (!is_foreign) return;
    training_->gate(products_.get(), activated_.get(), rows_, false);
    if (narrows_) kernels_.narrow_to_bf16(activated_.get(), activated(0), rows_ * shape_.width);
  }

  void save(const float* products, Index pair) const {
    const Format format = training_->products_format;
    char* target = training_->products + kernels_.formats[int(format)].bytes(pair * up_width_);
    if (format == Format::bf16) kernels_.narrow_to_bf16(products, target, up_width_);
    else std::copy_n(products, up_width_, reinterpret_cast<float*>(target));
  }

  const bool narrows_; // `down` takes bf16, which the tiles multiply in pairs
  const std::unique_ptr<float[]> products_, activated_;
  const std::unique_ptr<uint16_t[]> narrowed_;
};

// One token's experts take two loops, of which each task is some outputs of one expert. The thread
// that ends an expert's last task in the first activates it. In the second, the thread that is last
// with some outputs adds them up over the experts, always in the same order.
class Token {
public:
  struct Choice {
    const Expert* expert;
    float weight;
  };

  // What is kept from call to call, so that none allocates.
  struct Memory {
    std::vector<Choice> choices;
    std::vector<float> floats;
    std::vector<Arrivals> arrivals;
  };

  Token(const Kernels& kernels, int threads, const ExpertShape& shape, const Routing& routing,
        Memory& memory)
      : kernels_(kernels), shape_(shape), routing_(routing), choices_(memory.choices),
        arrivals_(memory.arrivals), count_(choices_.size()),
        up_factors_(factors_of(routing, routing.lora.up, 0)),
        down_factors_(factors_of(routing, routing.lora.down, 0)),
        threads_(count_ * shape.hidden * shape.width / 8 < kSerialElements ? 1 : threads) {
    const auto padded = [](Index floats) { return round_up(floats, kLineFloats); };
    const Index up = padded(first_matmul(shape.up_format, nullptr, nullptr).prepared_floats());
    const Index gate = padded(first_matmul(shape.gate_format, nullptr, nullptr).prepared_floats());
    activated_at_ = padded(std::max(up_width(shape), shape.hidden));
    prepared_at_ = activated_at_ + padded(shape.width);
    low_at_ = prepared_at_ + padded(down_matmul(nullptr, nullptr, nullptr).prepared_floats());
    stride_ = low_at_ + padded(down_factors_ ? down_factors_->rank : 0);
    const size_t floats = kLineFloats + up + gate + count_ * stride_;
    if (memory.floats.size() < floats) memory.floats.resize(floats);
    up_x_ = memory.floats.data();
    up_x_ += -reinterpret_cast<uintptr_t>(up_x_) / sizeof(float) % kLineFloats;
    gate_x_ = shape.gate_format == shape.up_format ? up_x_ : up_x_ + up;
    rows_ = up_x_ + up + gate;
  }

  void run(const ExpertHook& before_down) {
    multiply_up();
    for (Index n = 0; before_down && n < count_; ++n)
      if (!n || choices_[n].expert != choices_[n - 1].expert) before_down(*choices_[n].expert);
    multiply_down();
  }

private:
  static constexpr Index kLineFloats = 32; // in a pair of cache lines

  float* products(Index choice) const { return rows_ + choice * stride_; }

  Matmul first_matmul(Format format, float* prepared, float* out) const {
    const bool is_transposed = shape_.up_transposed && format == shape_.up_format;
    return {kernels_,
            1,
            {routing_.x, nullptr, reinterpret_cast<char*>(out), 1, shape_.hidden, up_width(shape_),
             routing_.x_format, format, Format::f32, is_transposed, nullptr, shape_.rounds},
            prepared};
  }

  Matmul down_matmul(const float* x, float* prepared, float* out) const {
    return {kernels_,
            1,
            {reinterpret_cast<const char*>(x), nullptr, reinterpret_cast<char*>(out), 1,
             shape_.width, shape_.hidden, Format::f32, shape_.down_format, Format::f32,
             shape_.down_transposed, nullptr, shape_.rounds},
            prepared};
  }

  Matmul down_matmul(Index choice) const {
    float* row = products(choice);
    return down_matmul(row + activated_at_, row + prepared_at_, row);
  }

  LoraProduct down_adapter(Index choice) const {
    return {kernels_, *routing_.lora.down, *down_factors_, choices_[choice].expert->index};
  }

  void multiply_up() {
    const auto has_gate = [](const Choice& choice) { return !choice.expert->gate.empty(); };
    const bool is_apart = std::any_of(choices_.begin(), choices_.end(), has_gate);
    Matmul shared = first_matmul(shape_.up_format, up_x_, nullptr);
    shared.widen_activations();
    if (is_apart && gate_x_ != up_x_)
      first_matmul(shape_.gate_format, gate_x_, nullptr).widen_activations();
    const Index step =
        shared.outputs_per_task(choices_[0].expert->up, ceil_div(threads_, count_ << is_apart));
    const Index outputs = up_width(shape_), parts = ceil_div(outputs, step);
    require_arrivals(count_);
    parallel_for(count_ * parts, threads_, [&](Index task) {
      const Index n = task / parts, first = task % parts * step;
      const Index count = std::min(step, outputs - first);
      const Expert& expert = *choices_[n].expert;
      const Index gates = expert.gate.empty() ? 0 : shape_.width;
      if (first < gates)
        first_matmul(shape_.gate_format, gate_x_, products(n))
            .multiply_outputs(expert.gate, first, count);
      first_matmul(shape_.up_format, up_x_, products(n) + gates)
          .multiply_outputs(expert.up, first - gates, count);
      if (!arrivals_[n].is_last_of(parts)) return;
      if (up_factors_)
        LoraProduct(kernels_, *routing_.lora.up, *up_factors_, expert.index)
            .add(routing_.x, routing_.x_format, nullptr, 1, products(n));
      add_up_bias(kernels_, shape_, expert, products(n));
      apply_gate(kernels_, shape_, products(n), products(n) + activated_at_);
      down_matmul(n).widen_activations();
      if (down_factors_)
        down_adapter(n).shrink(reinterpret_cast<char*>(products(n) + activated_at_), Format::f32,
                               nullptr, 1, products(n) + low_at_);
    });
  }

  void multiply_down() {
    const Index step =
        down_matmul(0).outputs_per_task(choices_[0].expert->down, ceil_div(threads_, count_));
    const Index parts = ceil_div(shape_.hidden, step);
    require_arrivals(parts);
    parallel_for(count_ * parts, threads_, [&](Index task) {
      const Index n = task / parts, part = task % parts;
      const Index first = part * step, end = std::min(first + step, shape_.hidden);
      down_matmul(n).multiply_outputs(choices_[n].expert->down, first, end - first);
      if (down_factors_) down_adapter(n).expand(products(n) + low_at_, 1, products(n), first, end);
      if (!arrivals_[part].is_last_of(count_)) return;
      for (Index column = first; column < end; column += kSummedColumns)
        for (Index each = 0; each < count_; ++each)
          Adder(kernels_, shape_.bias_format, choices_[each].expert->down_bias, column, end)
              .add(products(each), choices_[each].weight, routing_.sums);
    });
  }

  void require_arrivals(size_t count) {
    if (arrivals_.size() < count) arrivals_ = std::vector<Arrivals>(count);
  }

  const Kernels& kernels_;
  const ExpertShape& shape_;
  const Routing& routing_;
  const std::vector<Choice>& choices_;
  std::vector<Arrivals>& arrivals_;
  const Index count_;
  const Factors *const up_factors_, *const down_factors_; // of the token's adapter, or null
  const int threads_;
  // Each choice has a row: its products, what the gate makes of them, that as `down` takes it, and
  // its product with the adapter's first factor.
  Index activated_at_, prepared_at_, low_at_, stride_;
  float *up_x_, *gate_x_, *rows_;
};

void run_token(const Kernels& kernels, int threads, const ExpertShape& shape,
               const Routing& routing, const std::vector<const Expert*>& experts,
               const ExpertHook& before_down) {
  thread_local Token::Memory kept;
  Token::Memory memory = std::move(kept); // `before_down` may run other experts.
  memory.choices.clear();
  for (const Expert* expert : experts)
    for (Index i = 0; i < routing.top_k; ++i)
      if (routing.chosen[i] == expert->index)
        memory.choices.push_back({expert, routing.weights[i]});
  if (!memory.choices.empty()) Token(kernels, threads, shape, routing, memory).run(before_down);
  kept = std::move(memory);
}

} // namespace

void run_experts(const Kernels& kernels, int threads, const ExpertShape& shape,
                 const Routing& routing, const std::vector<const Expert*>& experts,
                 const ExpertHook& before_down) {
  if (routing.tokens == 1 && !routing.training)
    return run_token(kernels, threads, shape, routing, experts, before_down);
  run_in_waves(routing, experts, [&](std::vector<const Job*> jobs, Index rows) {
    ForwardWave(kernels, threads, shape, routing, std::move(jobs), rows).run(before_down);
  });
}

} // namespace offload
