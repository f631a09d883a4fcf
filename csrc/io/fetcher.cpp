#include "fetcher.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "../kernels/parallel.h"

namespace offload {
namespace {

// Most waits within a token are shorter than this. Waking from a sleep would add a tenth to them.
constexpr auto kLongestPoll = std::chrono::milliseconds(1);
constexpr double kSignalCheckSeconds = 0.1;
// A prompt's layer can read for many seconds, with no wait as long as that.
constexpr auto kLongestUnchecked = std::chrono::milliseconds(250);

std::array<int64_t, 3> version_of(int fd) {
  struct stat now;
  if (fstat(fd, &now)) return {-1, 0, 0};
#ifdef __APPLE__
  return {now.st_size, now.st_mtimespec.tv_sec, now.st_mtimespec.tv_nsec};
#else
  return {now.st_size, now.st_mtim.tv_sec, now.st_mtim.tv_nsec};
#endif
}

} // namespace

Fetcher::Fetcher(ReadQueue& queue, std::vector<std::vector<FileCopy>> files,
                 std::vector<bool> needs_host, std::vector<double> drive_rates,
                 std::vector<Range> ranges, std::vector<int64_t> firsts, Host host)
    : queue_(queue), files_(std::move(files)), needs_host_(std::move(needs_host)),
      drive_rates_(std::move(drive_rates)), ranges_(std::move(ranges)), firsts_(std::move(firsts)),
      host_(std::move(host)), process_(getpid()), drive_seconds_(drive_rates_.size()),
      trusted_(files_.size()) {}

ReadQueue& Fetcher::queue() {
  if (getpid() != process_) host_.check();
  return queue_;
}

std::vector<int64_t> Fetcher::start(const std::vector<std::pair<int64_t, char*>>& requests,
                                    int priority) {
  if (requests.empty()) return {};
  std::vector<std::vector<Read>> batches;
  for (const auto& [request, address] : requests) {
    std::vector<Read>& reads = batches.emplace_back();
    for (int64_t n = firsts_.at(request); n < firsts_.at(request + 1); ++n) {
      const Range& range = ranges_.at(n);
      reads.push_back({choose_copy(range), range.offset, range.length, range.required,
                       address + range.target, false});
    }
  }
  return queue().submit_all(batches, priority);
}

// Each read goes to the drive that would finish it first.
int Fetcher::choose_copy(const Range& range) {
  const std::vector<FileCopy>& copies = files_.at(range.file);
  if (copies.size() == 1) return copies[0].fd;
  const auto end_on = [&](const FileCopy& copy) {
    return drive_seconds_.at(copy.drive) + range.length / drive_rates_[copy.drive];
  };
  const auto is_sooner = [&](const FileCopy& a, const FileCopy& b) {
    return end_on(a) < end_on(b);
  };
  const FileCopy& chosen = *std::min_element(copies.begin(), copies.end(), is_sooner);
  drive_seconds_[chosen.drive] = end_on(chosen);
  return chosen.fd;
}

void Fetcher::finish(int64_t request, char* address, int64_t ticket) {
  if (const Clock::time_point now = Clock::now(); now - checked_ > kLongestUnchecked)
    checked_ = now, host_.check();
  if (!queue().ends_within(ticket, 0)) await(ticket);
  const int status = queue_.wait(ticket, 0).value_or(ECANCELED);
  bool is_usable = status == 0;
  for (int64_t n = firsts_[request]; n < firsts_[request + 1]; ++n) {
    const int64_t file = ranges_[n].file;
    if (n == firsts_[request] || file != ranges_[n - 1].file)
      is_usable &= !needs_host_[file] && is_unchanged(file);
  }
  if (is_usable) return;
  try {
    host_.conclude(request, address, status);
  } catch (...) {
    for (std::vector<Version>& versions : trusted_) versions.clear();
    throw;
  }
}

// A version that differs is noted at once, and forgotten again unless the host accepts it.
bool Fetcher::is_unchanged(int64_t file) {
  std::vector<Version> now;
  for (const FileCopy& copy : files_[file]) now.push_back(version_of(copy.fd));
  return std::exchange(trusted_[file], now) == now;
}

void Fetcher::await(int64_t ticket) {
  const Clock::time_point start = Clock::now();
  queue_.promote(ticket);
  // The other compute threads sleep. Left spinning, they would take cores from the reads.
  if (Team::current()) {
    Team::rest([&] {
      while (Clock::now() - start < kLongestPoll && !queue_.ends_within(ticket, 0))
        std::this_thread::yield();
      while (!queue_.ends_within(ticket, kSignalCheckSeconds)) host_.check();
    });
  } else {
    const auto sleep = [&] { queue_.ends_within(ticket, kSignalCheckSeconds); };
    for (on_all_threads(sleep); !queue_.ends_within(ticket, 0); on_all_threads(sleep))
      host_.check();
  }
  const Clock::time_point end = Clock::now();
  stall_seconds += std::chrono::duration<double>(end - start).count();
  if (waits_) waits_->emplace_back(start, end);
}

std::vector<std::pair<double, double>> Fetcher::take_waits(bool goes_on) {
  const auto age = [now = Clock::now()](Clock::time_point then) {
    return std::chrono::duration<double>(now - then).count();
  };
  std::vector<std::pair<double, double>> taken;
  if (waits_)
    for (const auto& [start, end] : *waits_) taken.emplace_back(age(start), age(end));
  waits_.reset();
  if (goes_on) waits_.emplace();
  return taken;
}

} // namespace offload
