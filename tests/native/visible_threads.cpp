// All that the core asks of libgomp, on threads whose start and end ThreadSanitizer can see.
// libgomp itself is not instrumented, so its hand-overs would all be reported as races.
#include <atomic>
#include <thread>
#include <vector>

namespace {

constexpr unsigned kDefaultTeam = 3;
thread_local int place_in_team = 0;

} // namespace

extern "C" int omp_get_thread_num() { return place_in_team; }

extern "C" void GOMP_parallel(void (*body)(void*), void* data, unsigned asked, unsigned) {
  const unsigned size = asked ? asked : kDefaultTeam;
  std::atomic<unsigned> arrived = 0;
  const auto take_part = [&](int place) {
    place_in_team = place;
    // They start together, or the first would take every task. Relaxed, so this orders nothing.
    arrived.fetch_add(1, std::memory_order_relaxed);
    while (arrived.load(std::memory_order_relaxed) < size) std::this_thread::yield();
    body(data);
  };
  std::vector<std::thread> others;
  for (unsigned place = 1; place < size; ++place) others.emplace_back(take_part, place);
  take_part(0);
  for (std::thread& other : others) other.join();
}
