// The bindings of experts and their cache.
#include "experts/cache.h"
#include "kernels/isa.h"
#include "module.h"

namespace offload {
namespace {

using ListedUsage = std::tuple<uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t>;

Usage usage_of(const ListedUsage& listed) {
  const auto& [scores, totals, is_in_vram, ready_slots, copies] = listed;
  return {array_at<double>(scores), array_at<double>(totals), array_at<bool>(is_in_vram),
          array_at<int64_t>(ready_slots), array_at<int32_t>(copies)};
}

void bind_kernel(nb::module_& module) {
  nb::class_<Gate>(module, "Gate")
      .def(nb::init<bool, bool, int, float, float, float, float, float, float>());
  nb::class_<ExpertShape>(module, "ExpertShape")
      .def("__init__",
           [](ExpertShape* self, Index hidden, Index width, int up_format, int down_format,
              int bias_format, bool up_transposed, bool down_transposed, Gate gate, bool rounds,
              Index rotated_block, const std::vector<float>& signs, int gate_format) {
             new (self) ExpertShape{hidden,
                                    width,
                                    Format(up_format),
                                    Format(down_format),
                                    Format(bias_format),
                                    up_transposed,
                                    down_transposed,
                                    gate,
                                    rounds,
                                    {rotated_block, signs},
                                    Format(gate_format)};
           });
  using Placed = std::tuple<uintptr_t, Index, Index>;
  using ListedFactors = std::tuple<Placed, Placed, int, Index, float>;
  nb::class_<Lora>(module, "Lora")
      .def("__init__",
           [](Lora* self, Index inputs, Index outputs, const std::vector<ListedFactors>& listed) {
             new (self) Lora{inputs, outputs, {}};
             const auto factor = [](const Placed& placed) {
               const auto& [address, matrix_stride, row_stride] = placed;
               return LoraFactor{at(address), matrix_stride, row_stride};
             };
             for (const auto& [a, b, format, rank, scale] : listed)
               self->by_adapter.push_back({factor(a), factor(b), Format(format), rank, scale});
           });
  nb::class_<Expert>(module, "Expert")
      .def("__init__",
           [](Expert* self, Index index, const ListedBlocks& up, const ListedBlocks& down,
              uintptr_t up_bias, uintptr_t down_bias, const ListedBlocks& gate) {
             new (self) Expert{index,       blocks_of(up), blocks_of(down),
                               at(up_bias), at(down_bias), blocks_of(gate)};
           });
  module.def(
      "run_experts",
      [](int isa, int threads, const ExpertShape& shape, const ListedRouting& routing,
         const std::vector<const Expert*>& experts) {
        run_experts(supported_kernels().at(isa), threads, shape, routing_of(routing), experts);
      },
      WithoutGil());
}

// The addresses of a factor's two tables, and whether its gradient is blank.
using ListedFactor = std::tuple<uintptr_t, uintptr_t, bool>;
using ListedTrainedLora = std::tuple<Index, float, ListedFactor, ListedFactor>;

TrainedLora trained_lora_of(const ListedTrainedLora& listed) {
  const auto factor_of = [](const ListedFactor& factor) {
    const auto& [rows, gradient, is_blank] = factor;
    return TrainedFactor{array_at<float*>(rows), array_at<float*>(gradient), is_blank};
  };
  const auto& [rank, scale, a, b] = listed;
  return {rank, scale, factor_of(a), factor_of(b)};
}

void bind_training(nb::module_& module) {
  nb::class_<Training>(module, "Training")
      .def("__init__", [](Training* self, uintptr_t products, int products_format, uintptr_t wide_x,
                          const ListedTrainedLora& up, const ListedTrainedLora& down,
                          uintptr_t gradient, uintptr_t wide_gradient, uintptr_t for_weights) {
        new (self)
            Training{at(products),
                     Format(products_format),
                     array_at<float>(wide_x),
                     trained_lora_of(up),
                     trained_lora_of(down),
                     {at(gradient), array_at<float>(wide_gradient), array_at<float>(for_weights)}};
      });
  module.def(
      "train_expert",
      [](int isa, int threads, const ExpertShape& shape, const ListedRouting& listed,
         Training training, const Expert& expert, nb::handle read, nb::handle gate) {
        training.read = [&](ExpertMatrix matrix, Matmul& matmul) {
          const nb::gil_scoped_acquire gil;
          read(int(matrix), nb::cast(&matmul, nb::rv_policy::reference));
        };
        if (!gate.is_none())
          training.gate = [&](float* products, float* activated, Index rows, bool is_backward) {
            const nb::gil_scoped_acquire gil;
            gate(uintptr_t(products), uintptr_t(activated), rows, is_backward);
          };
        Routing routing = routing_of(listed);
        routing.training = &training;
        const Kernels& kernels = supported_kernels().at(isa);
        if (training.is_backward())
          run_experts_backward(kernels, threads, shape, routing, {&expert});
        else run_experts(kernels, threads, shape, routing, {&expert});
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
      WithoutGil());
  module.def("clear_rows", [](uintptr_t table, Index count, Index length) {
    for (Index n = 0; n < count; ++n) std::fill_n(array_at<float*>(table)[n], length, 0.f);
  });
}

void bind_descriptions(nb::module_& module) {
  nb::class_<CachedLayer>(module, "CachedLayer").def(nb::init<Index, Index, bool>());
  nb::class_<CachedExpert>(module, "CachedExpert")
      .def(nb::init<Expert, int, int64_t, int64_t, Index, Index, Index>());
  nb::class_<ExpertCounts>(module, "ExpertCounts")
      .def_ro("uses", &ExpertCounts::uses)
      .def_ro("in_vram", &ExpertCounts::in_vram)
      .def_ro("in_ram", &ExpertCounts::in_ram)
      .def_ro("bytes_used", &ExpertCounts::bytes_used)
      .def_ro("bytes_missed", &ExpertCounts::bytes_missed)
      .def_ro("prefetches", &ExpertCounts::prefetches)
      .def_ro("right_prefetches", &ExpertCounts::right_prefetches)
      .def_ro("host_seconds", &ExpertCounts::host_seconds)
      .def_ro("chore_seconds", &ExpertCounts::chore_seconds)
      .def_rw("kernel_bytes", &ExpertCounts::kernel_bytes)
      .def_rw("kernel_seconds", &ExpertCounts::kernel_seconds);
  nb::class_<Mechanisms>(module, "Mechanisms")
      .def_rw("most_depth", &Mechanisms::most_depth)
      .def_rw("withdraws", &Mechanisms::withdraws)
      .def_rw("overlaps", &Mechanisms::overlaps)
      .def_rw("starts_early", &Mechanisms::starts_early)
      .def_rw("prompt_stall", &Mechanisms::prompt_stall);
  nb::class_<Odds>(module, "Odds")
      .def_rw("least_chance", &Odds::least_chance)
      .def_rw("most_chance", &Odds::most_chance);
}

void bind_cache(nb::module_& module) {
  using Cache = ExpertCache;
  const auto unless_none = [](Index n) { return n == kNone ? std::nullopt : std::optional(n); };
  nb::class_<Cache>(module, "ExpertCache")
      .def(
          "__init__",
          [](Cache* self, Fetcher& fetcher, uintptr_t memory, std::vector<int64_t> slot_offsets,
             Index window, ListedUsage usage, std::vector<CachedLayer> layers,
             std::vector<CachedExpert> experts, std::vector<int64_t> request_offsets,
             std::vector<ExpertShape> shapes) {
            new (self) Cache(fetcher, at(memory), std::move(slot_offsets), window, usage_of(usage),
                             std::move(layers), std::move(experts), std::move(request_offsets),
                             std::move(shapes));
          },
          nb::keep_alive<1, 2>())
      .def(
          "note",
          [](Cache& self, Index layer, uintptr_t chosen, Index tokens, Index top_k, int sweep) {
            return self.note(layer, array_at<int64_t>(chosen), tokens, top_k, Sweep(sweep));
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg() = 0)
      .def("count", &Cache::count)
      .def("request", &Cache::request, WithoutGil())
      .def(
          "predict",
          [](Cache& self, int depth, Index layer, const std::vector<int64_t>& indices) {
            self.predict(depth, layer, indices.data(), indices.size());
          },
          WithoutGil())
      .def("next", &Cache::next, WithoutGil())
      .def(
          "compute",
          [](Cache& self, int isa, int threads, const ListedRouting& routing,
             const ListedLora& lora, const std::vector<Index>& numbers) {
            self.compute(supported_kernels().at(isa), threads, routing_of(routing, lora), numbers);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), WithoutGil())
      .def(
          "run",
          [](Cache& self, int isa, int threads, const ListedRouting& routing,
             const ListedLora& lora) {
            self.run(supported_kernels().at(isa), threads, routing_of(routing, lora));
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), WithoutGil())
      .def(
          "train",
          [](Cache& self, int isa, int threads, const ListedRouting& listed,
             const Training& training, const std::optional<std::vector<Index>>& numbers) {
            Routing routing = routing_of(listed);
            routing.training = &training;
            if (numbers) self.compute(supported_kernels().at(isa), threads, routing, *numbers);
            else self.run(supported_kernels().at(isa), threads, routing);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), WithoutGil())
      .def("resize", &Cache::resize, WithoutGil())
      .def("load", &Cache::load, WithoutGil())
      .def("wait_for", &Cache::wait_for, WithoutGil())
      .def("recover", &Cache::recover)
      .def("owner", [=](Cache& self, Index slot) { return unless_none(self.slots().owner(slot)); })
      .def("slot_of", [=](Cache& self, Index n) { return unless_none(self.slots().slot_of(n)); })
      .def_prop_ro("depth", &Cache::depth)
      .def_prop_ro("slot_count", [](Cache& self) { return self.slots().count; })
      .def_ro("ready_length", &Cache::ready_length)
      .def_ro("ready_size", &Cache::ready_size)
      .def_rw("counts", &Cache::counts)
      .def_rw("mechanisms", &Cache::mechanisms)
      .def_rw("odds", &Cache::odds);
}

} // namespace

void bind_experts(nb::module_& module) {
  bind_kernel(module);
  bind_training(module);
  bind_descriptions(module);
  bind_cache(module);
}

} // namespace offload
