// Stresses the team alone, so that ThreadSanitizer can check it after a build of a few seconds.
// It prints the first promise that is broken, and fails.
#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <numeric>
#include <random>
#include <stdexcept>
#include <thread>

#include "kernels/cores.h"
#include "kernels/parallel.h"

using namespace offload;
using namespace std::chrono_literals;

namespace {

void require(bool holds, const char* promise) {
  if (holds) return;
  std::printf("broken: %s\n", promise);
  std::fflush(stdout);
  std::_Exit(1);
}

// Returns once action(n) has run on each of the team's threads, with n from 0 to `threads` - 1.
template <class Action> void on_every_member(int threads, Action action) {
  std::atomic<int> arrived = 0;
  parallel_for(threads, threads, [&](Index n) {
    action(n);
    for (++arrived; arrived < threads;) std::this_thread::yield();
  });
}

// The values are plain, so the sanitizer sees any hand-over that the team fails to order.
void run_random_loops(int threads, int loops) {
  std::mt19937 random(threads);
  Arrivals arrivals;
  Team::gather(threads, [&] {
    for (int loop = 0; loop < loops; ++loop) {
      const Index count = 1 + random() % (3 * threads), slow = random() % (4 * count);
      std::vector<int> runs(count, loop);
      long total = -1;
      parallel_for(count, 1 + random() % (threads + 1), [&](Index n) {
        if (n == slow || n == 0) std::this_thread::yield();
        runs[n] += 1;
        if (arrivals.is_last_of(count)) total = std::accumulate(runs.begin(), runs.end(), 0L);
      });
      require(runs == std::vector<int>(count, loop + 1), "each task runs once");
      require(total == count * (loop + 1), "the last to arrive sees the others' results");
      if (random() % 32 == 0) Team::rest([] { std::this_thread::sleep_for(200us); });
    }
  });
}

std::atomic<int> stopped = 0;
std::atomic<bool> may_go_on = false;

// A signal's handler holds every helper, as the system might.
void run_without_helpers(int threads) {
  stopped = 0, may_go_on = false;
  signal(SIGUSR1, [](int) {
    for (++stopped; !may_go_on;) usleep(1000);
  });
  Team::gather(threads, [&] {
    std::vector<pthread_t> members(threads);
    on_every_member(threads, [&](Index n) { members[n] = pthread_self(); });
    for (const pthread_t member : members)
      if (!pthread_equal(member, pthread_self())) pthread_kill(member, SIGUSR1);
    while (stopped < threads - 1) std::this_thread::yield();
    Index runs = 0;
    for (int loop = 0; loop < 10; ++loop) parallel_for(100, threads, [&](Index) { ++runs; });
    require(runs == 1000, "the leader does the work of threads that are not running");
    may_go_on = true;
    on_every_member(threads, [](Index) {});
  });
}

void rest_and_throw(int threads) {
  bool was_thrown = false;
  try {
    Team::gather(threads, [&] {
      on_every_member(threads, [](Index) {});
      Team::rest([] {
        std::this_thread::sleep_for(30ms);
        const std::clock_t start = std::clock();
        std::this_thread::sleep_for(50ms);
        require(std::clock() - start < CLOCKS_PER_SEC / 100, "a resting team takes no CPU time");
      });
      on_every_member(threads, [](Index) {}); // It would never end if one slept on.
      Team::rest([] {
        std::this_thread::sleep_for(10ms);
        throw std::runtime_error("a read failed");
      });
    });
  } catch (const std::runtime_error&) {
    was_thrown = true;
  }
  require(was_thrown, "an exception leaves a resting team");
}

// Each claim that fails is for one that has won, and only a few threads try each share.
void count_atomics(int threads) {
  const long before = Team::counts().atomics;
  Team::gather(threads, [&] {
    for (int loop = 0; loop < 20; ++loop) on_every_member(threads, [](Index) {});
  });
  const long atomics = Team::counts().atomics - before;
  require(20 * threads <= atomics && atomics <= 40 * threads, "a task takes about one atomic");
}

Core own_cpus() {
  cpu_set_t set;
  sched_getaffinity(0, sizeof set, &set);
  Core cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu)
    if (CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
  return cpus;
}

std::vector<Core> cpus_of_members(int threads, bool is_brief) {
  std::vector<Core> found(threads);
  const auto look = [&] { on_every_member(threads, [&](Index n) { found[n] = own_cpus(); }); };
  Team::gather(threads, look, is_brief);
  std::sort(found.begin(), found.end());
  return found;
}

void bind_to_cores() {
  const Core all = own_cpus();
  if (all.size() < 2) return;
  const std::vector<Core> cores = {{all[0]}, {all[1]}};
  use_cores(cores);
  require(cpus_of_members(2, false) == cores, "each member has a core of its own");
  require(cpus_of_members(2, true) == std::vector(2, all), "the binding ends with the team");
  require(cpus_of_members(3, false) == std::vector(3, all), "a team of another size is not bound");
  use_cores({{CPU_SETSIZE - 1}, {CPU_SETSIZE}});
  require(cpus_of_members(2, false) == std::vector(2, all), "no thread goes where it may not");
  use_cores({});
}

} // namespace

int main(int, char** arguments) {
  alarm(100); // A promise about waiting is broken by never ending.
  bind_to_cores();
  for (const int threads : {2, 3, 16, 64}) {
    run_random_loops(threads, std::atoi(arguments[1]) / threads);
    run_without_helpers(threads);
    rest_and_throw(threads);
    count_atomics(threads);
  }
  std::puts("kept");
}
