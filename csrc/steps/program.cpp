#include "program.h"

#include <algorithm>
#include <chrono>

namespace offload {

Index Program::run(Index place, int threads) {
  const auto now = std::chrono::steady_clock::now;
  const auto has_step = [&] { return place < Index(steps_.size()) && steps_[place]; };
  for (auto start = now(); has_step();) {
    const Step::Clock clock = steps_[place]->clock;
    for (; has_step() && steps_[place]->clock == clock; ++place)
      steps_[place]->run(kernels_, threads);
    const auto end = now();
    seconds_[clock] += std::chrono::duration<double>(end - start).count();
    start = end;
  }
  return place;
}

std::vector<double> Program::take_seconds() {
  const std::vector<double> taken(seconds_, seconds_ + Step::kClocks);
  std::fill_n(seconds_, Step::kClocks, 0.0);
  return taken;
}

} // namespace offload
