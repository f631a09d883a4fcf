#pragma once

#include <atomic>
#include <vector>

#include "table.h"

#ifdef _OPENMP
extern "C" int omp_get_thread_num(); // Apple's compiler knows the pragmas, but has no omp.h
#endif

namespace offload {

constexpr Index kSerialWork = 1 << 16; // multiplications that are not worth waking a thread for

inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
inline Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Runs task(0) .. task(count - 1) on torch's OpenMP threads. Each thread walks a contiguous share,
// which keeps its prefetches useful, and then takes what slower threads have left of theirs.
template <class Task> void parallel_for(Index count, [[maybe_unused]] int threads, Task task) {
#ifdef _OPENMP
  if (threads > 1 && count > 1) {
    struct alignas(64) Share {
      std::atomic<Index> next;
      Index end;
    };
    std::vector<Share> shares(threads);
    for (int i = 0; i < threads; ++i) {
      shares[i].next.store(count * i / threads, std::memory_order_relaxed);
      shares[i].end = count * (i + 1) / threads;
    }
#pragma omp parallel num_threads(threads)
    for (int i = 0; i < threads; ++i) {
      Share& share = shares[(omp_get_thread_num() + i) % threads];
      for (Index n; (n = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;) task(n);
    }
    return;
  }
#endif
  for (Index n = 0; n < count; ++n) task(n);
}

// Runs the action on every one of those threads.
template <class Action> void on_all_threads(Action action) {
#ifdef _OPENMP
#pragma omp parallel
#endif
  action();
}

} // namespace offload
