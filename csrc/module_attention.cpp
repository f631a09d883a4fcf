// The bindings of attention and of its indexers.
#include "kernels/attention.h"
#include "kernels/indexer.h"
#include "kernels/isa.h"
#include "module.h"

namespace offload {
namespace {

TokenCounts counts_at(uintptr_t address, Index tokens) {
  return {reinterpret_cast<int64_t*>(address), tokens + 1, tokens};
}

} // namespace

void bind_attention(nb::module_& module) {
  nb::class_<Attention>(module, "Attention")
      .def("__init__",
           [](Attention* self, const ListedViews& listed, bool is_additive, bool is_causal,
              float scale, float softcap, Index lead, Index window) {
             const std::vector<View> v = views_of(listed);
             new (self)
                 Attention{v.at(0),     v.at(1),   v.at(2), v.at(3), v.at(4), v.at(5), v.at(6),
                           is_additive, is_causal, scale,   softcap, lead,    window,  v.at(7)};
             if (v.size() > 8) self->statistics = v[8];
             if (v.size() > 9) self->selected = v[9];
           })
      .def(
          "run",
          [](const Attention& self, int isa, int threads) {
            attend(supported_kernels().at(isa), threads, self);
          },
          WithoutGil())
      .def(
          "run_backward",
          [](const Attention& self, int isa, int threads, const ListedViews& listed) {
            const std::vector<View> v = views_of(listed);
            attend_backward(supported_kernels().at(isa), threads, self,
                            {v.at(0), v.at(1), v.at(2), v.at(3)});
          },
          WithoutGil())
      .def(
          "run_sequences",
          [](const Attention& self, int isa, int threads,
             const std::vector<std::tuple<uintptr_t, uintptr_t, Index, Index>>& listed) {
            std::vector<Sequence> sequences;
            for (const auto& [keys, values, first, place] : listed)
              sequences.push_back(
                  {reinterpret_cast<char*>(keys), reinterpret_cast<char*>(values), first, place});
            attend_sequences(supported_kernels().at(isa), threads, self, sequences);
          },
          WithoutGil());
  module.def(
      "select_keys",
      [](int isa, int threads, const ListedViews& listed, uintptr_t counts, Index tokens,
         Index budget, Index group_size, bool has_tail, bool gives_groups) {
        const std::vector<View> v = views_of(listed);
        select_keys(supported_kernels().at(isa), threads,
                    {v.at(0), v.at(1), v.at(2), v.at(3), counts_at(counts, tokens), budget,
                     group_size, has_tail, gives_groups});
      },
      WithoutGil());
  module.def("extend_group", [](int isa, const ListedViews& listed, uintptr_t counts,
                                Index tokens) {
    const std::vector<View> v = views_of(listed);
    extend_group(supported_kernels().at(isa), v.at(0), v.at(1), v.at(2), counts_at(counts, tokens));
  });
}

} // namespace offload
