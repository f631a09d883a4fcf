// The bindings of reads and writes.
#include <nanobind/stl/function.h>
#include <nanobind/stl/pair.h>

#include "io/weight_ring.h"
#include "kernels/parallel.h"
#include "module.h"

namespace offload {
namespace {

void bind_queue(nb::module_& module) {
  using Listed = std::vector<std::tuple<int, int64_t, int64_t, int64_t, uintptr_t>>;
  nb::class_<ReadQueue>(module, "ReadQueue")
      .def(nb::init<int, int64_t, int64_t>())
      .def(
          "submit",
          [](ReadQueue& self, const Listed& listed, int priority, bool writes) {
            if (priority < 0 || priority >= kPriorities) throw std::out_of_range("priority");
            std::vector<Read> reads;
            for (const auto& [fd, offset, length, required, target] : listed)
              reads.push_back({fd, offset, length, required, at(target), writes});
            return self.submit(reads, priority);
          },
          WithoutGil())
      .def("promote", &ReadQueue::promote, WithoutGil())
      .def(
          "wait",
          [](ReadQueue& self, int64_t ticket, double seconds) {
            // The compute threads sleep too. Left idle they would spin, and take cores from the
            // reads.
            if (!self.ends_within(ticket, 0))
              on_all_threads([&] { self.ends_within(ticket, seconds); });
            return self.wait(ticket, 0);
          },
          WithoutGil())
      .def("withdraw", &ReadQueue::withdraw, WithoutGil())
      .def("cancel", &ReadQueue::cancel, WithoutGil())
      .def("cancel_all", &ReadQueue::cancel_all, WithoutGil())
      .def("stop", &ReadQueue::stop, WithoutGil())
      .def("bytes_read", &ReadQueue::bytes_read)
      .def("bytes_written", &ReadQueue::bytes_written)
      .def(
          "is_over", [](ReadQueue& self, int64_t ticket) { return self.ends_within(ticket, 0); },
          WithoutGil())
      .def("take_turns", &ReadQueue::take_turns)
      .def("busy_seconds", &ReadQueue::busy_seconds);
}

void bind_fetcher(nb::module_& module) {
  nb::class_<FileCopy>(module, "FileCopy").def(nb::init<int, int>());
  nb::class_<Fetcher>(module, "Fetcher")
      .def(
          "__init__",
          [](Fetcher* self, ReadQueue& queue, std::vector<std::vector<FileCopy>> files,
             std::vector<bool> needs_host, std::vector<double> drive_rates,
             const std::vector<int64_t>& numbers, std::vector<int64_t> firsts,
             std::function<void(int64_t, uintptr_t, int)> conclude, std::function<void()> check) {
            std::vector<Range> ranges;
            for (auto n = numbers.begin(); numbers.end() - n >= 5; n += 5)
              ranges.push_back({n[0], n[1], n[2], n[3], n[4]});
            const auto conclude_at = [=](int64_t request, char* address, int status) {
              conclude(request, reinterpret_cast<uintptr_t>(address), status);
            };
            // Python handles a pending signal as it enters `check`.
            new (self)
                Fetcher(queue, std::move(files), std::move(needs_host), std::move(drive_rates),
                        std::move(ranges), std::move(firsts), {conclude_at, std::move(check)});
          },
          nb::keep_alive<1, 2>())
      .def("take_waits", &Fetcher::take_waits)
      .def_rw("stall_seconds", &Fetcher::stall_seconds);
  nb::class_<WeightRing>(module, "WeightRing")
      .def(
          "__init__",
          [](WeightRing* self, Fetcher& fetcher, std::vector<int64_t> sizes, uintptr_t memory,
             int64_t capacity) {
            new (self) WeightRing(fetcher, std::move(sizes), at(memory), capacity);
          },
          nb::keep_alive<1, 2>())
      .def("stop", &WeightRing::stop, WithoutGil());
}

} // namespace

void bind_reads(nb::module_& module) {
  bind_queue(module);
  bind_fetcher(module);
}

} // namespace offload
