// The steps that work on each element by itself: rotations, activations and hashes are made of
// them.
#include <cstdlib>
#include <cstring>

#include "../kernels/parallel.h"
#include "program.h"
#include "walk.h"

namespace offload {
namespace {

class MapStep : public Step {
public:
  MapStep(Function function, const std::vector<View>& views, char* const* base)
      : Step(small), function_(function), base_(base), walk_(views, true) {}

  void run(const Kernels& kernels, int) override {
    alignas(64) float rooms[kMostViews][kRunFloats];
    const char* held[kMostViews] = {}; // the element that a room is full of
    if (base_) walk_.move_first(*base_);
    walk_.each_row([&](const Run* runs) {
      for (Index first = 0; first < walk_.length(); first += kRunFloats) {
        const Index count = std::min(kRunFloats, walk_.length() - first);
        const float* in[kMostViews] = {rooms[0], rooms[0], rooms[0], rooms[0]};
        for (int v = 1; v < walk_.count(); ++v) {
          const Run run = from(runs[v], first);
          if (run.is_floats()) in[v] = reinterpret_cast<float*>(run.data);
          else if (held[v] == run.data && !run.stride) in[v] = rooms[v];
          else in[v] = read_floats(kernels, run, count, rooms[v]), held[v] = run.data;
        }
        const Run out = from(runs[0], first);
        if (out.is_floats()) {
          kernels.map(function_, in[1], in[2], in[3], reinterpret_cast<float*>(out.data), count);
          continue;
        }
        if (function_ != Function::copy)
          kernels.map(function_, in[1], in[2], in[3], rooms[0], count);
        write_floats(kernels, in[function_ == Function::copy], count, out);
      }
    });
  }

private:
  const Function function_;
  char* const* const base_;
  Walk walk_;
};

// One core cannot draw all that RAM gives, so the threads share a long run, such as a state.
void move_bytes(char* target, const char* source, Index count, int threads) {
  constexpr Index kTaskBytes = 1 << 16, kLeastShared = 1 << 19;
  const Index apart = std::abs(intptr_t(target) - intptr_t(source));
  if (count < kLeastShared || apart < count) {
    std::memmove(target, source, count);
    return;
  }
  parallel_for(ceil_div(count, kTaskBytes), threads, [=](Index task) {
    const Index first = task * kTaskBytes;
    std::memcpy(target + first, source + first, std::min(kTaskBytes, count - first));
  });
}

// Copies elements that keep their type.
class CopyStep : public Step {
public:
  CopyStep(const std::vector<View>& views, char* const* base)
      : Step(small), base_(base), walk_(views, true) {}

  void run(const Kernels&, int threads) override {
    if (base_) walk_.move_first(*base_);
    with_width(walk_.type(0), [&](auto element) {
      constexpr Index width = sizeof(element);
      const Index count = walk_.length();
      walk_.each_row([&](const Run* runs) {
        const Run target = runs[0], source = runs[1];
        if (count > 1 && target.stride == width && source.stride == width) {
          move_bytes(target.data, source.data, count * width, threads);
          return;
        }
        for (Index i = 0; i < count; ++i)
          std::memmove(target.data + i * target.stride, source.data + i * source.stride, width);
      });
    });
  }

private:
  char* const* const base_;
  Walk walk_;
};

// Rounds down, as Python does. Dividing the least number by -1 would trap.
int64_t floor_divide(int64_t a, int64_t b) {
  if (!b) throw std::domain_error("an integer is divided by zero");
  return b == -1 ? -uint64_t(a) : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// What overflows wraps around, as in torch.
int64_t on_integers(Function function, int64_t a, int64_t b, int64_t c) {
#define CASE(name, result)                                                                         \
  case Function::name:                                                                             \
    return result
  switch (function) {
    CASE(copy, a);
    CASE(add, uint64_t(a) + b);
    CASE(sub, uint64_t(a) - b);
    CASE(mul, uint64_t(a) * b);
    CASE(maximum, std::max(a, b));
    CASE(minimum, std::min(a, b));
    CASE(eq, a == b);
    CASE(ne, a != b);
    CASE(lt, a < b);
    CASE(le, a <= b);
    CASE(gt, a > b);
    CASE(ge, a >= b);
    CASE(where, a ? b : c);
    CASE(remainder, a - uint64_t(floor_divide(a, b)) * b);
    CASE(floor_divide, floor_divide(a, b));
    CASE(bitwise_and, a & b);
    CASE(bitwise_or, a | b);
    CASE(bitwise_xor, a ^ b);
  default:
    throw std::invalid_argument("this function does not take integers");
  }
#undef CASE
}

// Computes in 64 bits, since a float holds neither a hash nor a row's index in a large table.
class IntegerStep : public Step {
public:
  IntegerStep(Function function, const std::vector<View>& views)
      : Step(small), function_(function), walk_(views, true) {}

  void run(const Kernels&, int) override {
    walk_.each_row([&](const Run* runs) {
      for (Index i = 0; i < walk_.length(); ++i) {
        int64_t in[kMostViews] = {};
        for (int v = 1; v < walk_.count(); ++v) in[v] = integer_at(runs[v], i);
        set_integer(runs[0], i, on_integers(function_, in[1], in[2], in[3]));
      }
    });
  }

private:
  const Function function_;
  const Walk walk_;
};

} // namespace

Made map_step(Function function, const std::vector<View>& views, char* const* base) {
  if (function == Function::copy && views.at(0).type == views.at(1).type)
    return std::make_unique<CopyStep>(views, base);
  const auto has_integers = [](const View& view) { return is_integral(view.type); };
  if (!base && std::all_of(views.begin(), views.end(), has_integers))
    return std::make_unique<IntegerStep>(function, views);
  return std::make_unique<MapStep>(function, views, base);
}

} // namespace offload
