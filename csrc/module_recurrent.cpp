// The bindings of the recurrent layers' kernels.
#include "kernels/isa.h"
#include "kernels/recurrent.h"
#include "module.h"

namespace offload {

void bind_recurrent(nb::module_& module) {
  module.attr("MOST_TAPS") = kMostTaps;
  module.attr("CHUNK_TOKENS") = kChunkTokens;
  nb::class_<RecurrentCall>(module, "RecurrentCall")
      .def("__init__",
           [](RecurrentCall* self, int kind, const ListedViews& inputs, const ListedView& state,
              const ListedView& out, const std::vector<float>& settings) {
             new (self) RecurrentCall{Recurrent(kind), views_of(inputs), view_of(state),
                                      view_of(out), settings};
           })
      .def(
          "run",
          [](const RecurrentCall& self, int isa, int threads) {
            run_recurrent(supported_kernels().at(isa), threads, self);
          },
          WithoutGil())
      .def(
          "reverse",
          [](const RecurrentCall& self, int isa, int threads, const ListedViews& inputs,
             const ListedView& state, const ListedView& partial) {
            reverse_recurrent(supported_kernels().at(isa), threads, self,
                              {views_of(inputs), view_of(state), view_of(partial)});
          },
          WithoutGil());
}

} // namespace offload
