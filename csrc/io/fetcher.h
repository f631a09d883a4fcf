// Reads of weights that were described in advance, so that they can be made without Python.
#pragma once

#include <array>
#include <functional>

#include "read_queue.h"

namespace offload {

// A file, or one of its copies on several drives.
struct FileCopy {
  int fd;
  int drive;
};

// An aligned range of a file. `target` counts from the address at which its request is read.
struct Range {
  int64_t file, offset, length, required, target;
};

class Fetcher {
public:
  // What only Python can do. Either may throw.
  struct Host {
    // Raises for a read that failed or whose file has changed, and else makes its bytes usable.
    std::function<void(int64_t request, char* address, int status)> conclude;
    // Raises for Ctrl-C, and in a forked process, which has no threads to read with.
    std::function<void()> check;
  };

  // Request n has the ranges from `firsts[n]` up to `firsts[n + 1]`. Those of a file that
  // `needs_host` are always concluded by the host.
  Fetcher(ReadQueue& queue, std::vector<std::vector<FileCopy>> files, std::vector<bool> needs_host,
          std::vector<double> drive_rates, std::vector<Range> ranges, std::vector<int64_t> firsts,
          Host host);

  int64_t request_count() const { return firsts_.size() - 1; }
  // Starts these requests in one call of the system, and returns their tickets.
  std::vector<int64_t> start(const std::vector<std::pair<int64_t, char*>>& requests, int priority);
  // Makes a request urgent, and returns when its bytes can be trusted. The ticket is then spent.
  void finish(int64_t request, char* address, int64_t ticket);

  // Returns the waits since the last call, as the seconds since each began and since it ended.
  // Further ones are recorded only if it `goes_on`.
  std::vector<std::pair<double, double>> take_waits(bool goes_on);

  // Throws in a forked process, where its reads would never end and its lock may be held.
  ReadQueue& queue();

  double stall_seconds = 0;

private:
  using Clock = std::chrono::steady_clock;
  using Version = std::array<int64_t, 3>; // a file's size and time of change

  int choose_copy(const Range& range);
  bool is_unchanged(int64_t file);
  void await(int64_t ticket);

  ReadQueue& queue_;
  const std::vector<std::vector<FileCopy>> files_;
  const std::vector<bool> needs_host_;
  const std::vector<double> drive_rates_;
  const std::vector<Range> ranges_;
  const std::vector<int64_t> firsts_;
  const Host host_;
  const int64_t process_;
  Clock::time_point checked_ = Clock::now();
  std::vector<double> drive_seconds_;         // that the reads given to each drive should take
  std::vector<std::vector<Version>> trusted_; // of each copy, as the host last accepted it
  std::optional<std::vector<std::pair<Clock::time_point, Clock::time_point>>> waits_;
};

} // namespace offload
