// The steps that work along a dimension: norms, routing and small matmuls are made of them.
#include <cmath>
#include <cstring>

#include "program.h"
#include "walk.h"

namespace offload {
namespace {

constexpr Index kShortRow = 16;

Index place_at(Run places, Index element, Index count) {
  const int64_t place = integer_at(places, element);
  if (uint64_t(place) >= uint64_t(count)) throw std::out_of_range("an index is out of range");
  return place;
}

class AlongStep : public Step {
public:
  AlongStep(Along kind, const std::vector<View>& views)
      : Step(small), kind_(kind), walk_(views, false) {
    for (size_t v = 0; v < views.size(); ++v) lengths_[v] = views[v].shape.back();
  }

protected:
  const Along kind_;
  const Walk walk_;
  Index lengths_[kMostViews] = {};
};

class FloatsStep : public AlongStep {
public:
  using AlongStep::AlongStep;

  void run(const Kernels& kernels, int) override {
    thread_local std::vector<float> room;
    const Index longest = *std::max_element(lengths_, lengths_ + kMostViews);
    if (Index(room.size()) < 3 * longest) room.resize(3 * longest);
    walk_.each_row([&](const Run* runs) {
      const auto read = [&](int v, int place) {
        return read_floats(kernels, runs[v], lengths_[v], &room[place * longest]);
      };
      float* out = room.data();
      const Index count = lengths_[1];
      switch (kind_) {
      case Along::sum:
        *out = kernels.sum(read(1, 1), count, 0);
        break;
      case Along::mean:
        *out = kernels.sum(read(1, 1), count, 0) / count;
        break;
      case Along::amax:
        *out = highest(read(1, 1), count);
        break;
      case Along::softmax:
        softmax(kernels, read(1, 1), count, out);
        break;
      case Along::topk:
      case Along::unsorted_topk:
        top(read(2, 2), lengths_[2], count, out, out + longest);
        write_floats(kernels, out + longest, count, runs[1]);
        break;
      case Along::dot:
        kernels.map(Function::mul, read(1, 1), read(2, 2), out, out, count);
        *out = kernels.sum(out, count, 0);
        break;
      case Along::scatter_add: {
        copy_floats(kernels, runs[0], lengths_[0], out);
        const float* source = read(2, 2);
        for (Index i = 0; i < count; ++i) out[place_at(runs[1], i, lengths_[0])] += source[i];
        break;
      }
      default:
        throw std::invalid_argument("this step does not take floats");
      }
      write_floats(kernels, out, lengths_[0], runs[0]);
    });
  }

private:
  static bool is_above(float a, float b) { return (std::isnan(a) && !std::isnan(b)) || a > b; }

  static float highest(const float* values, Index count) {
    return *std::min_element(values, values + count, is_above);
  }

  static void softmax(const Kernels& kernels, const float* values, Index count, float* out) {
    const float most = highest(values, count);
    for (Index i = 0; i < count; ++i) out[i] = values[i] - most;
    kernels.map(Function::exp, out, out, out, out, count);
    const float share = 1 / kernels.sum(out, count, 0);
    for (Index i = 0; i < count; ++i) out[i] *= share;
  }

  // Scores in 16 bits often tie. Selecting in torch's two ways gives the winners that it gives.
  void top(const float* values, Index count, Index k, float* best, float* places) const {
    thread_local std::vector<std::pair<float, Index>> all;
    all.resize(count);
    for (Index i = 0; i < count; ++i) all[i] = {values[i], i};
    const auto before = [](const auto& a, const auto& b) { return is_above(a.first, b.first); };
    if (64 * k <= count) std::partial_sort(all.begin(), all.begin() + k, all.end(), before);
    else {
      std::nth_element(all.begin(), all.begin() + k - 1, all.end(), before);
      if (kind_ == Along::topk) std::sort(all.begin(), all.begin() + k - 1, before);
    }
    for (Index i = 0; i < k; ++i) best[i] = all[i].first, places[i] = all[i].second;
  }
};

// Gathers or scatters elements of any type, as they are.
class MoveStep : public AlongStep {
public:
  using AlongStep::AlongStep;

  void run(const Kernels&, int) override {
    with_width(walk_.type(0), [&](auto element) {
      const auto move = [](Run target, Run source) {
        std::memcpy(target.data, source.data, sizeof(element));
      };
      const Index outputs = lengths_[0], inputs = lengths_[1];
      walk_.each_row([&](const Run* runs) {
        const Run out = runs[0], first = runs[1], second = runs[2];
        if (kind_ == Along::gather)
          for (Index i = 0; i < outputs; ++i)
            move(from(out, i), from(first, place_at(second, i, inputs)));
        else
          for (Index i = 0; i < inputs; ++i)
            move(from(out, place_at(first, i, outputs)), from(second, i));
      });
    });
  }
};

// Keeps a running sum or maximum of integers.
class ScanStep : public AlongStep {
public:
  using AlongStep::AlongStep;

  void run(const Kernels&, int) override {
    walk_.each_row([&](const Run* runs) {
      const Run x = runs[walk_.count() - 1];
      uint64_t sum = 0;
      for (Index i = 0, best = 0; i < lengths_[0]; ++i) {
        if (kind_ == Along::cumsum) {
          set_integer(runs[0], i, sum += integer_at(x, i));
          continue;
        }
        if (integer_at(x, i) >= integer_at(x, best)) best = i;
        set_integer(runs[0], i, integer_at(x, best));
        set_integer(runs[1], i, best);
      }
    });
  }
};

std::vector<View> without_last(std::vector<View> views) {
  for (View& view : views) view.shape.pop_back(), view.strides.pop_back();
  return views;
}

bool is_packed(Type type, Index stride) {
  return !is_integral(type) && stride == (type == Type::bf16 ? 2 : 4);
}

// Makes many sums side by side, where their terms are few or lie far apart.
class ColumnsStep : public Step {
public:
  ColumnsStep(Along kind, const std::vector<View>& views)
      : Step(small), kind_(kind), walk_(without_last(views), true), terms_(views[1].shape.back()),
        strides_{views[1].strides.back(), views.back().strides.back()} {}

  static bool suits(const std::vector<View>& views) {
    const View& x = views.back();
    const bool is_long_run = x.shape.back() >= kShortRow && is_packed(x.type, x.strides.back());
    return !is_long_run && Walk(without_last(views), true).length() >= kShortRow;
  }

  void run(const Kernels& kernels, int) override {
    alignas(64) float sums[kRunFloats];
    walk_.each_row([&](const Run* runs) {
      for (Index first = 0; first < walk_.length(); first += kRunFloats) {
        const Index count = std::min(kRunFloats, walk_.length() - first);
        std::fill_n(sums, count, 0.f);
        const Run x = from(runs[1], first), last = from(runs[walk_.count() - 1], first);
        const bool has_one_factor = kind_ != Along::dot || !x.stride;
        if (has_one_factor && is_packed(last.type, last.stride) && terms_ <= kRunFloats)
          add_rows(kernels, x, last, count, sums);
        else add_terms(kernels, x, last, count, sums);
        if (kind_ == Along::mean)
          for (Index i = 0; i < count; ++i) sums[i] /= terms_;
        write_floats(kernels, sums, count, from(runs[0], first));
      }
    });
  }

private:
  // Each term is a run of `rows`, times one element of `x` if this is a matmul.
  void add_rows(const Kernels& kernels, Run x, Run rows, Index count, float* sums) const {
    alignas(64) float factors[kRunFloats];
    if (kind_ == Along::dot) copy_floats(kernels, {x.data, x.type, strides_[0]}, terms_, factors);
    else std::fill_n(factors, terms_, 1.f);
    kernels.formats[int(rows.type)].axpy({rows.data, strides_[1], terms_, count}, factors, terms_,
                                         1, sums, count);
  }

  void add_terms(const Kernels& kernels, Run x, Run y, Index count, float* sums) const {
    alignas(64) float rooms[2][kRunFloats];
    for (Index term = 0; term < terms_; ++term, x.data += strides_[0], y.data += strides_[1]) {
      const float* terms = read_floats(kernels, x, count, rooms[0]);
      if (kind_ == Along::dot) {
        kernels.map(Function::mul, terms, read_floats(kernels, y, count, rooms[1]), terms, rooms[0],
                    count);
        terms = rooms[0];
      }
      kernels.map(Function::add, sums, terms, terms, sums, count);
    }
  }

  const Along kind_;
  const Walk walk_;
  const Index terms_, strides_[2];
};

} // namespace

Made along_step(Along kind, const std::vector<View>& views) {
  if (kind == Along::gather || kind == Along::scatter)
    return std::make_unique<MoveStep>(kind, views);
  if (kind == Along::cumsum || kind == Along::cummax)
    return std::make_unique<ScanStep>(kind, views);
  const bool adds_up = kind == Along::sum || kind == Along::mean || kind == Along::dot;
  if (adds_up && ColumnsStep::suits(views)) return std::make_unique<ColumnsStep>(kind, views);
  return std::make_unique<FloatsStep>(kind, views);
}

} // namespace offload
