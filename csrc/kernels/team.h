// Keeps torch's OpenMP threads together over many loops, with no barrier between the loops.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

#include "table.h"

namespace offload {

// The leader offers each loop to the others, and ends it once its tasks are done. So it waits only
// for a thread that is inside a task, and never for one that the system has not been running.
class Team {
public:
  using Task = void (*)(const void* context, Index n);

  // What the teams of one leader have done.
  struct Counts {
    long barriers; // outermost calls of `gather`; with several threads, each waits for them all
    long loops;    // that were offered to a team
    long tasks;    // of those loops
    long atomics;  // read-modify-writes, by any member
  };

  // Runs `lead` on this thread, with up to `threads - 1` others to help with its loops. Unless it
  // `is_brief`, they stay meanwhile on the cores that were given to `use_cores`.
  static void gather(int threads, const std::function<void()>& lead, bool is_brief = false);
  // Returns the counts of this thread's teams that have ended.
  static Counts counts();
  // Returns the team that this thread leads, or null. It is also null within a task.
  static Team* current();
  // Whether this thread is helping with another's loops.
  static bool is_helper();
  // Runs `wait`, which may block or throw. The others of this thread's team, if it leads one, soon
  // leave their cores, and sleep until its next loop.
  static void rest(const std::function<void()>& wait);
  // Runs `work`, and `chore` once on this thread alone: while the others of its team begin the
  // first loop of `work`, or before that rests. Either may throw.
  static void overlap(const std::function<void()>& chore, const std::function<void()>& work);

  // Runs task(context, 0) .. task(context, count - 1) on the first `threads` members.
  void run(Index count, int threads, Task task, const void* context);

private:
  struct Loop {
    uint64_t number;
    Index count;
    int sharers;
    Task task;
    const void* context;
  };

  // A count that stands for 0 in any later loop, so that the leader need not reset it.
  using Tally = std::atomic<uint64_t>;

  // Processors fetch cache lines in pairs.
  struct alignas(128) Member {
    Tally begun = 0; // of the tasks in its share, by anyone
    Tally done = 0;  // by this member, of any share
    long atomics = 0;
  };

  explicit Team(int threads) : members_(threads) {}
  void help(int member);
  void take_share(const Loop& loop, int owner, int member) noexcept;
  bool has_ended(const Loop& loop) const;
  void do_chore();
  void idle();
  void wake();

  std::vector<Member> members_;
  const std::function<void()>* chore_ = nullptr;
  // The latest loop. Its number is odd while the other fields change, and kDismissed at the end.
  alignas(128) std::atomic<uint64_t> number_ = 0;
  std::atomic<Index> count_ = 0;
  std::atomic<int> sharers_ = 0;
  std::atomic<Task> task_ = nullptr;
  std::atomic<const void*> context_ = nullptr;
  alignas(128) std::atomic<int> is_resting_ = 0;
};

// Tells the last of some tasks that it is, so that it can go on with their results. That saves the
// loop that would otherwise follow.
class alignas(128) Arrivals {
public:
  // Each of the tasks calls this once. After the last, the count starts again.
  bool is_last_of(Index tasks);

private:
  std::atomic<Index> count_ = 0;
};

} // namespace offload
