// The bindings of programs.
#include <nanobind/stl/function.h>

#include "kernels/isa.h"
#include "module.h"
#include "steps/mailbox.h"

namespace offload {
namespace {

void bind_packed_steps(nb::class_<Program>& program) {
  program
      .def("packed_append",
           [](Program& self, Index place, const ListedViews& views, bool is_values,
              uintptr_t stretches, uintptr_t caches) {
             self.set(place, packed_append_step(view_of(views.at(0)), view_of(views.at(1)),
                                                is_values, array_at<Stretch>(stretches),
                                                array_at<CacheEntry>(caches)));
           })
      .def("packed_attention",
           [](Program& self, Index place, const Attention& attention, Index window,
              uintptr_t stretches, uintptr_t caches) {
             self.set(place, packed_attention_step(attention, window, array_at<Stretch>(stretches),
                                                   array_at<CacheEntry>(caches)));
           })
      .def("packed_recurrent",
           [](Program& self, Index place, RecurrentCall call, Index by_token, uintptr_t spare,
              Index state_bytes, uintptr_t stretches, uintptr_t states) {
             self.set(place,
                      packed_recurrent_step(std::move(call), by_token, at(spare), state_bytes,
                                            array_at<Stretch>(stretches), array_at<char*>(states)));
           })
      .def("packed_count", [](Program& self, Index place, const ListedView& counter, Index amount,
                              uintptr_t stretches, uintptr_t states) {
        self.set(place, packed_count_step(view_of(counter), amount, array_at<Stretch>(stretches),
                                          array_at<char*>(states)));
      });
}

void bind_program(nb::module_& module) {
  nb::class_<Program> program(module, "Program");
  bind_packed_steps(program);
  program
      .def("__init__",
           [](Program* self, int isa, Index length) {
             new (self) Program(supported_kernels().at(isa), length);
           })
      .def("run", &Program::run, WithoutGil())
      .def("has_step", &Program::has_step)
      .def("take_seconds", &Program::take_seconds)
      .def("clear", [](Program& self, Index place) { self.set(place, nullptr); })
      .def("map",
           [](Program& self, Index place, int function, const ListedViews& views, uintptr_t base) {
             self.set(place, map_step(Function(function), views_of(views),
                                      reinterpret_cast<char**>(base)));
           })
      .def("along",
           [](Program& self, Index place, int kind, const ListedViews& views) {
             self.set(place, along_step(Along(kind), views_of(views)));
           })
      .def(
          "matmuls",
          [](Program& self, Index place, std::vector<Factor> factors, WeightRing* ring) {
            self.set(place, matmuls_step(std::move(factors), ring));
          },
          nb::arg(), nb::arg(), nb::arg().none())
      .def(
          "neurons",
          [](Program& self, Index place, const Neurons& neurons, const ListedViews& views,
             const std::vector<std::tuple<ListedBlocks, std::vector<Index>>>& listed,
             WeightRing* ring) {
            std::vector<Placed> parts;
            for (const auto& [blocks, units] : listed) parts.push_back({blocks_of(blocks), units});
            self.set(place, neurons_step(neurons, view_of(views.at(0)), view_of(views.at(1)),
                                         std::move(parts), ring));
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("by_head",
           [](Program& self, Index place, Factor factor, Index heads, Index head_rows,
              Index first_row) {
             self.set(place, by_head_step(std::move(factor), heads, head_rows, first_row));
           })
      .def("look_up",
           [](Program& self, Index place, const ListedViews& views, int format,
              const ListedBlocks& blocks) {
             self.set(place, look_up_step(view_of(views.at(0)), view_of(views.at(1)),
                                          Format(format), blocks_of(blocks)));
           })
      .def(
          "experts",
          [](Program& self, Index place, ExpertCache& cache, Index layer, const ListedViews& listed,
             const std::vector<std::tuple<Program*, Index, uintptr_t, Index>>& later,
             const ListedLora& lora) {
            const std::vector<View> v = views_of(listed);
            std::vector<Lookahead> lookaheads;
            for (const auto& [program, number, indices, count] : later)
              lookaheads.push_back({program, number, reinterpret_cast<int64_t*>(indices), count});
            self.set(place, experts_step(cache, layer, v.at(0), v.at(1), v.at(2), v.at(3),
                                         std::move(lookaheads), lora_of(lora)));
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("lora",
           [](Program& self, Index place,
              const std::vector<std::tuple<const Lora*, uintptr_t, ListedViews>>& listed) {
             std::vector<LoraSum> sums;
             for (const auto& [lora, adapters, views] : listed) {
               const std::vector<View> v = views_of(views);
               sums.push_back({lora, array_at<int32_t>(adapters), v.at(0), v.at(1), v.at(2)});
             }
             self.set(place, lora_step(std::move(sums)));
           })
      .def("extend_group",
           [](Program& self, Index place, const ListedViews& listed, uintptr_t entry) {
             const std::vector<View> v = views_of(listed);
             self.set(place, extend_group_step(v.at(0), v.at(1), v.at(2),
                                               reinterpret_cast<IndexEntry*>(entry)));
           })
      .def("select_keys",
           [](Program& self, Index place, const ListedViews& listed, uintptr_t entry, Index budget,
              Index group_size, bool has_tail) {
             const std::vector<View> v = views_of(listed);
             const Selection selection = {v.at(1), v.at(2),    v.at(4),  v.at(3), {},
                                          budget,  group_size, has_tail, false};
             self.set(place,
                      select_keys_step(v.at(0), selection, reinterpret_cast<IndexEntry*>(entry)));
           })
      .def("recurrent",
           [](Program& self, Index place, RecurrentCall call) {
             self.set(place, recurrent_step(std::move(call)));
           })
      .def("attention", [](Program& self, Index place, const Attention& attention, uintptr_t cache,
                           uintptr_t mask, Index window) {
        self.set(place, attention_step(attention, reinterpret_cast<CacheEntry*>(cache),
                                       reinterpret_cast<MaskEntry*>(mask), window));
      });
}

void bind_mailbox(nb::module_& module) {
  nb::class_<Mailbox>(module, "Mailbox")
      .def("__init__",
           [](Mailbox* self, int isa, uintptr_t posted, uintptr_t answered) {
             new (self) Mailbox(supported_kernels().at(isa), array_at<Mailbox::Flag>(posted),
                                array_at<Mailbox::Flag>(answered));
           })
      .def("serve", &Mailbox::serve, WithoutGil())
      .def("look_up",
           [](Mailbox& self, Index place, const ListedViews& views, int format,
              const ListedBlocks& blocks) {
             self.add(place, look_up_step(view_of(views.at(0)), view_of(views.at(1)),
                                          Format(format), blocks_of(blocks)));
           })
      .def("experts",
           [](Mailbox& self, Index place, ExpertCache& cache, Index layer, Index first,
              uintptr_t is_in_vram, const ListedRouting& routing, Index hidden, uintptr_t out,
              const std::vector<std::tuple<Index, uintptr_t, Index>>& later) {
             std::vector<Predicted> predictions;
             for (const auto& [number, indices, count] : later)
               predictions.push_back({number, array_at<int64_t>(indices), count});
             self.add(place, missed_experts_step(cache, layer, first, array_at<bool>(is_in_vram),
                                                 routing_of(routing), hidden, array_at<float>(out),
                                                 std::move(predictions)));
           });
}

} // namespace

void bind_steps(nb::module_& module) {
  nb::class_<Factor>(module, "Factor")
      .def("__init__", [](Factor* self, uintptr_t x, uintptr_t bias, uintptr_t out, Index tokens,
                          Index inputs, Index outputs, int x_format, int weight_format,
                          int out_format, bool transposed, bool rounds, const ListedBlocks& blocks,
                          std::vector<Index> units) {
        new (self) Factor{{at(x), at(bias), at(out), tokens, inputs, outputs, Format(x_format),
                           Format(weight_format), Format(out_format), transposed, nullptr, rounds},
                          {blocks_of(blocks), std::move(units)}};
      });
  bind_program(module);
  bind_mailbox(module);
}

} // namespace offload
