#include "cores.h"

#include <algorithm>

#if defined(__linux__) && defined(_OPENMP)
#include <omp.h>
#endif

namespace offload {
namespace {

thread_local std::vector<Core> given;

} // namespace

void use_cores(std::vector<Core> cores) { given = std::move(cores); }

std::vector<int> openmp_cpus() {
  std::vector<int> cpus;
#if defined(__linux__) && defined(_OPENMP)
  for (int place = 0; omp_get_proc_bind() && place < omp_get_num_places(); ++place) {
    const size_t known = cpus.size();
    cpus.resize(known + omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, cpus.data() + known);
  }
#endif
  return cpus;
}

const Core* Seating::core_of(int member) const {
  if (!cores_) return nullptr;
  return cores_ + (member == 0 ? leaders_ : member == leaders_ ? 0 : member);
}

#ifdef __linux__

Seating::Seating(int members) {
  if (!members || members != int(given.size())) return;
  cores_ = given.data();
  const int cpu = sched_getcpu();
  for (int i = 0; i < members; ++i)
    if (std::count(given[i].begin(), given[i].end(), cpu)) leaders_ = i;
}

// Where the system refuses, or the thread may not run on the core, it is left as it is.
Seat::Seat(const Seating& seating, int member) {
  const Core* core = seating.core_of(member);
  if (!core || sched_getaffinity(0, sizeof before_, &before_)) return;
  cpu_set_t own;
  CPU_ZERO(&own);
  for (const int cpu : *core)
    if (CPU_ISSET(cpu, &before_)) CPU_SET(cpu, &own);
  is_bound_ = CPU_COUNT(&own) && !sched_setaffinity(0, sizeof own, &own);
}

Seat::~Seat() {
  if (is_bound_) sched_setaffinity(0, sizeof before_, &before_);
}

#else

Seating::Seating(int) {}
Seat::Seat(const Seating&, int) {}
Seat::~Seat() = default;

#endif

} // namespace offload
