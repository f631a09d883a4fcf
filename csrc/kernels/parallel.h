#pragma once

#include <vector>

#include "table.h"
#include "team.h"

namespace offload {

constexpr Index kSerialWork = 1 << 16; // multiplications that are not worth waking a thread for

inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
inline Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Runs task(0) .. task(count - 1) on torch's OpenMP threads. Within a task, it runs them in turn.
template <class Task> void parallel_for(Index count, int threads, Task task) {
  if (count < 2) threads = 1;
  const auto lead = [&] {
    if (Team* team = threads > 1 ? Team::current() : nullptr) {
      const Team::Task run = [](const void* own, Index n) { (*static_cast<const Task*>(own))(n); };
      return team->run(count, threads, run, &task);
    }
    for (Index n = 0; n < count; ++n) task(n);
  };
  Team::gather(threads, std::cref(lead), true); // A copy of `lead` would be allocated.
}

// Runs the action on every one of those threads.
template <class Action> void on_all_threads(Action action) {
#ifdef _OPENMP
#pragma omp parallel
#endif
  action();
}

} // namespace offload
