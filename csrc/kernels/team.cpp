#include "team.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <thread>
#include <utility>

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "cores.h"

#ifdef _OPENMP
extern "C" int omp_get_thread_num(); // Apple's compiler knows the pragmas, but has no omp.h
#endif

namespace offload {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto relaxed = std::memory_order_relaxed;
constexpr auto acquire = std::memory_order_acquire;
constexpr auto release = std::memory_order_release;

constexpr uint64_t kDismissed = ~uint64_t(1);
constexpr int kCountBits = 32; // of a tally, under its loop's number
// A wait that lasts longer is for a thread that is not running, which may need this core.
constexpr auto kLongestSpin = std::chrono::microseconds(50);
// Shorter than the system's time slice. A helper that shares its core gives it up this often,
// between tasks, or else it would lose it within one and hold the leader up.
constexpr auto kLongestTurn = std::chrono::microseconds(500);

thread_local Team* led = nullptr;
thread_local bool in_task = false, helps = false;
thread_local long depth = 0;
thread_local Team::Counts counted = {};

struct Gathering {
  Gathering() { counted.barriers += depth++ == 0; }
  ~Gathering() { --depth; }
};

// Returns the tally as it stands in this loop. One of a later loop is more than any count.
uint64_t count_in(uint64_t loop, uint64_t tally) {
  return std::max(tally, loop << kCountBits) - (loop << kCountBits);
}

uint64_t one_more(uint64_t loop, uint64_t tally) { return std::max(tally, loop << kCountBits) + 1; }

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

template <class Condition, class Idle> void wait_until(Condition is_met, Idle idle) {
  if (is_met()) return;
  for (const auto start = Clock::now(); !is_met();) {
    if (Clock::now() - start < kLongestSpin) relax();
    else idle();
  }
}

// No lock is taken, since the leader could then wait for a sleeper. A sleep may end early.
#ifdef __linux__
void sleep_if_set(std::atomic<int>& flag) { syscall(SYS_futex, &flag, FUTEX_WAIT_PRIVATE, 1, 0L); }
void wake_two(std::atomic<int>& flag) { syscall(SYS_futex, &flag, FUTEX_WAKE_PRIVATE, 2); }
#else
void sleep_if_set(std::atomic<int>&) { std::this_thread::sleep_for(2 * kLongestSpin); }
void wake_two(std::atomic<int>&) {}
#endif

} // namespace

void Team::gather([[maybe_unused]] int threads, const std::function<void()>& lead,
                  [[maybe_unused]] bool is_brief) {
  const Gathering gathering;
#ifdef _OPENMP
  if (threads > 1 && !led && !in_task) {
    Team team(threads);
    const Seating seating(is_brief ? 0 : threads);
    std::exception_ptr failure; // None may leave a parallel region.
#pragma omp parallel num_threads(threads)
    {
      const int member = omp_get_thread_num();
      const Seat seat(seating, member);
      if (member) team.help(member);
      else {
        led = &team;
        try {
          lead();
        } catch (...) {
          failure = std::current_exception();
        }
        led = nullptr;
        team.number_.store(kDismissed, release);
        team.wake();
      }
    }
    for (const Member& member : team.members_) counted.atomics += member.atomics;
    if (failure) std::rethrow_exception(failure);
    return;
  }
#endif
  lead();
}

Team::Counts Team::counts() { return counted; }

Team* Team::current() { return in_task ? nullptr : led; }

bool Team::is_helper() { return helps; }

void Team::rest(const std::function<void()>& wait) {
  if (Team* team = current()) {
    team->do_chore();
    team->is_resting_.store(1, relaxed);
  }
  wait();
}

void Team::overlap(const std::function<void()>& chore, const std::function<void()>& work) {
  Team* team = current();
  if (!team) return chore(), work();
  team->chore_ = &chore;
  try {
    work();
  } catch (...) {
    team->chore_ = nullptr;
    throw;
  }
  team->do_chore();
}

void Team::do_chore() {
  struct Alone { // The chore's own loops are not offered.
    Alone() { in_task = true; }
    ~Alone() { in_task = false; }
  };
  if (const std::function<void()>* chore = std::exchange(chore_, nullptr)) {
    const Alone alone;
    (*chore)();
  }
}

// A wake takes microseconds, so the leader wakes only two, and each of those two more.
void Team::wake() {
  if (!is_resting_.load(relaxed)) return;
  is_resting_.store(0, relaxed);
  wake_two(is_resting_);
}

void Team::idle() {
  if (!is_resting_.load(relaxed)) return std::this_thread::yield();
  sleep_if_set(is_resting_);
  if (!is_resting_.load(relaxed)) wake_two(is_resting_);
}

void Team::run(Index count, int threads, Task task, const void* context) {
  const int sharers = std::min<Index>({threads, Index(members_.size()), count});
  const Loop loop{number_.load(relaxed) + 2, count, sharers, task, context};
  number_.store(loop.number - 1, relaxed);
  count_.store(count, release);
  sharers_.store(sharers, release);
  task_.store(task, release);
  context_.store(context, release);
  number_.store(loop.number, release);
  wake();
  std::exception_ptr failure; // It waits for the end of the loop.
  try {
    do_chore();
  } catch (...) {
    failure = std::current_exception();
  }
  // Only the leader looks at every share, so that none is left however few others are running.
  for (int owner = 0; owner < sharers; ++owner) take_share(loop, owner, 0);
  wait_until([&] { return has_ended(loop); }, std::this_thread::yield);
  ++counted.loops;
  counted.tasks += count;
  if (failure) std::rethrow_exception(failure);
}

bool Team::has_ended(const Loop& loop) const {
  Index done = 0;
  for (int member = 0; member < loop.sharers; ++member)
    done += count_in(loop.number, members_[member].done.load(acquire));
  return done == loop.count;
}

// Each member walks a contiguous share, which keeps its prefetches useful. It then takes what is
// left by the members 1, 2, 4, ... places further on.
void Team::help(int member) {
  const long atomics_before = counted.atomics;
  helps = true;
  auto turn_start = Clock::now();
  for (uint64_t last = 0, number = 0;; last = number) {
    wait_until([&] { return (number = number_.load(acquire)) != last && number % 2 == 0; },
               [&] { idle(); });
    if (number == kDismissed) break;
    const Loop loop{number, count_.load(acquire), sharers_.load(acquire), task_.load(acquire),
                    context_.load(acquire)};
    if (number_.load(relaxed) == number && member < loop.sharers)
      for (int distance = 0; distance < loop.sharers; distance += std::max(1, distance))
        take_share(loop, (member + distance) % loop.sharers, member);
    if (Clock::now() - turn_start > kLongestTurn) {
      std::this_thread::yield();
      turn_start = Clock::now();
    }
  }
  helps = false;
  members_[member].atomics = counted.atomics - atomics_before;
}

// An empty share costs only a load. A loop that has ended has no other kind, so a member that comes
// late never reaches its context.
void Team::take_share(const Loop& loop, int owner, int member) noexcept {
  const Index first = loop.count * owner / loop.sharers;
  const uint64_t size = loop.count * (owner + 1) / loop.sharers - first;
  Tally &begun = members_[owner].begun, &done = members_[member].done;
  for (uint64_t seen, n; (n = count_in(loop.number, seen = begun.load(relaxed))) < size;) {
    ++counted.atomics;
    if (!begun.compare_exchange_strong(seen, one_more(loop.number, seen), relaxed)) continue;
    in_task = true;
    loop.task(loop.context, first + n);
    in_task = false;
    done.store(one_more(loop.number, done.load(relaxed)), release);
  }
}

bool Arrivals::is_last_of(Index tasks) {
  ++counted.atomics;
  if (count_.fetch_add(1, std::memory_order_acq_rel) + 1 < tasks) return false;
  count_.store(0, relaxed);
  return true;
}

} // namespace offload
