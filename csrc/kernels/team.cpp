#include "team.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <thread>

#ifdef _OPENMP
extern "C" int omp_get_thread_num(); // Apple's compiler knows the pragmas, but has no omp.h
#endif

namespace offload {
namespace {

using Clock = std::chrono::steady_clock;

constexpr long kDismissed = -2;
// A wait that lasts longer is for a thread that is not running, which may need this core.
constexpr auto kLongestSpin = std::chrono::microseconds(50);
// Shorter than the system's time slice. A helper that shares its core gives it up this often,
// between tasks, or else it would lose it within one and hold the leader up.
constexpr auto kLongestTurn = std::chrono::microseconds(500);

thread_local Team* led = nullptr;
thread_local bool in_task = false;
thread_local long gatherings = 0, depth = 0;

struct Gathering {
  Gathering() { gatherings += depth++ == 0; }
  ~Gathering() { --depth; }
};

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

} // namespace

void Team::gather([[maybe_unused]] int threads, const std::function<void()>& lead) {
  const Gathering counted;
#ifdef _OPENMP
  if (threads > 1 && !led && !in_task) {
    Team team(threads);
    std::exception_ptr failure; // None may leave a parallel region.
#pragma omp parallel num_threads(threads)
    if (const int member = omp_get_thread_num()) team.help(member);
    else {
      led = &team;
      try {
        lead();
      } catch (...) {
        failure = std::current_exception();
      }
      led = nullptr;
      team.loop_.store(kDismissed);
      team.wake();
    }
    if (failure) std::rethrow_exception(failure);
    return;
  }
#endif
  lead();
}

long Team::barriers() { return gatherings; }

Team* Team::current() { return in_task ? nullptr : led; }

void Team::rest(const std::function<void()>& wait) {
  if (Team* team = current()) team->is_resting_.store(true, std::memory_order_relaxed);
  wait();
}

void Team::sleep() {
  if (!is_resting_.load(std::memory_order_relaxed)) return std::this_thread::yield();
  std::unique_lock lock(mutex_);
  woken_.wait(lock, [&] { return !is_resting_.load(std::memory_order_relaxed); });
}

void Team::wake() {
  if (!is_resting_.load(std::memory_order_relaxed)) return;
  std::unique_lock lock(mutex_);
  is_resting_.store(false, std::memory_order_relaxed);
  lock.unlock();
  woken_.notify_all();
}

void Team::run(Index count, int threads, Task task, const void* context) {
  sharers_ = std::min(threads, int(shares_.size()));
  for (int i = 0; i < sharers_; ++i) {
    shares_[i].next.store(count * i / sharers_, std::memory_order_relaxed);
    shares_[i].end = count * (i + 1) / sharers_;
  }
  task_ = task;
  context_ = context;
  ++loop_;
  wake();
  take_tasks(0);
  ++loop_;
  wait_until([&] { return helping_.load() == 0; }, std::this_thread::yield);
}

void Team::help(int member) {
  auto turn_start = Clock::now();
  for (long last = 0, loop = 0;; last = loop) {
    wait_until([&] { return (loop = loop_.load()) == kDismissed || (loop % 2 && loop != last); },
               [&] { sleep(); });
    if (loop == kDismissed) return;
    // Either the leader sees this count after it has closed the loop, or this sees it closed.
    ++helping_;
    if (loop_.load() == loop && member < sharers_) take_tasks(member);
    --helping_;
    if (Clock::now() - turn_start > kLongestTurn) {
      std::this_thread::yield();
      turn_start = Clock::now();
    }
  }
}

// Each member walks a contiguous share, which keeps its prefetches useful, and then takes what the
// others have left of theirs.
void Team::take_tasks(int member) noexcept {
  in_task = true;
  for (int i = 0; i < sharers_; ++i) {
    Share& share = shares_[(member + i) % sharers_];
    for (Index n; (n = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;)
      task_(context_, n);
  }
  in_task = false;
}

} // namespace offload
