#include "program.h"

#include <algorithm>
#include <chrono>

#include "../kernels/team.h"

namespace offload {
namespace {

constexpr Index kStepsAhead = 3, kStepBytes = 448;

// Since the last token, the weights have pushed the steps out of the caches.
void prefetch(const Step* step) {
  for (Index byte = 0; step && byte < kStepBytes; byte += 64)
    __builtin_prefetch(reinterpret_cast<const char*>(step) + byte);
}

} // namespace

Index Program::run(Index place, int threads, double most_seconds) {
  const int team = has_several_large_steps(place) ? threads : 1;
  Team::gather(team, [&] { place = run_steps(place, threads, most_seconds); });
  return place;
}

// Looks up to the host's next step. With fewer than two, a shared team would save no barrier.
bool Program::has_several_large_steps(Index place) const {
  int count = 0;
  for (; count < 2 && has_step(place); ++place) count += steps_[place]->clock != Step::small;
  return count == 2;
}

Index Program::run_steps(Index place, int threads, double most_seconds) {
  const auto now = std::chrono::steady_clock::now;
  for (auto start = now(); has_step(place);) {
    const Step::Clock clock = steps_[place]->clock;
    for (; has_step(place) && steps_[place]->clock == clock; ++place) {
      if (place + kStepsAhead < Index(steps_.size())) prefetch(steps_[place + kStepsAhead].get());
      steps_[place]->run(kernels_, threads);
    }
    const auto end = now();
    const double seconds = std::chrono::duration<double>(end - start).count();
    seconds_[clock] += seconds;
    if ((most_seconds -= seconds) <= 0) break;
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
