// Keeps each member of a team on a core of its own, for as long as the team lasts.
#pragma once

#include <vector>

#ifdef __linux__
#include <sched.h>
#endif

namespace offload {

using Core = std::vector<int>; // the numbers of its logical CPUs

// Gives the cores for this thread's later teams. A team is bound only if it has a member for each.
void use_cores(std::vector<Core> cores);
// Returns the CPUs over which OpenMP binds its threads, or none if the user has not asked it to.
std::vector<int> openmp_cpus();

// The core of each member. The leader, which makes this, keeps the one that it is on.
class Seating {
public:
  explicit Seating(int members);
  const Core* core_of(int member) const; // or null, if the team is not bound

private:
  const Core* cores_ = nullptr;
  int leaders_ = 0;
};

// Narrows this thread's affinity to its core, and restores it at the end. It never widens it.
class Seat {
public:
  Seat(const Seating& seating, int member);
  Seat(const Seat&) = delete;
  ~Seat();

#ifdef __linux__
private:
  bool is_bound_ = false;
  cpu_set_t before_;
#endif
};

} // namespace offload
