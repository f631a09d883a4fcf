// Keeps torch's OpenMP threads together over many loops, with no barrier between the loops.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <vector>

#include "table.h"

namespace offload {

// The leader offers each loop to the others, and ends it once its tasks are done. So it waits only
// for a thread that is inside a task, and never for one that the system has not been running.
class Team {
public:
  using Task = void (*)(const void* context, Index n);

  // Runs `lead` on this thread, with up to `threads - 1` others to help with its loops.
  static void gather(int threads, const std::function<void()>& lead);
  // Counts this thread's outermost calls of `gather`. With several threads, each is a barrier.
  static long barriers();
  // Returns the team that this thread leads, or null. It is also null within a task.
  static Team* current();
  // Runs `wait`, which may block or throw. The others of this thread's team, if it leads one, soon
  // leave their cores, and sleep until its next loop.
  static void rest(const std::function<void()>& wait);

  // Runs task(context, 0) .. task(context, count - 1) on the first `threads` members.
  void run(Index count, int threads, Task task, const void* context);

private:
  struct alignas(64) Share {
    std::atomic<Index> next;
    Index end;
  };

  explicit Team(int threads) : shares_(threads) {}
  void help(int member);
  void take_tasks(int member) noexcept;
  void sleep();
  void wake();

  std::vector<Share> shares_;
  int sharers_ = 0;
  Task task_ = nullptr;
  const void* context_ = nullptr;
  // The number of the latest loop, which is odd while it is open, or kDismissed.
  alignas(64) std::atomic<long> loop_ = 0;
  alignas(64) std::atomic<int> helping_ = 0;
  alignas(64) std::atomic<bool> is_resting_ = false;
  std::mutex mutex_;
  std::condition_variable woken_;
};

} // namespace offload
