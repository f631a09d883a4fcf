// The Python bindings. Memory crosses as addresses, so the module does not link against torch.
#include "module.h"

#include <numeric>

#include "kernels/adamw.h"
#include "kernels/codebooks.h"
#include "kernels/cores.h"
#include "kernels/fetching.h"
#include "kernels/isa.h"
#include "kernels/neurons.h"
#include "kernels/parallel.h"
#include "kernels/signs.h"

using namespace offload;

static void bind_kernels(nb::module_& module) {
  module.def("isas", [] {
    std::vector<std::string> names;
    for (const Kernels& kernels : supported_kernels()) names.push_back(kernels.name);
    return names;
  });
  module.attr("FETCH_WAYS") = kFetchWays;
  module.def("force_fetch", force_fetch);
  nb::class_<Team::Counts>(module, "TeamCounts")
      .def_ro("barriers", &Team::Counts::barriers)
      .def_ro("loops", &Team::Counts::loops)
      .def_ro("tasks", &Team::Counts::tasks)
      .def_ro("atomics", &Team::Counts::atomics);
  module.def("team_counts", Team::counts);
  module.def("use_cores", use_cores);
  module.def("openmp_cpus", openmp_cpus);
  // Follows a chain of addresses, so that each load must wait for the last.
  module.def("chase", [](uintptr_t address, Index hops) {
    for (; hops > 0; --hops) address = *reinterpret_cast<const uintptr_t*>(address);
    return address;
  });
  module.def(
      "sum",
      [](int isa, int threads, uintptr_t address, Index count) {
        const Kernels& kernels = supported_kernels().at(isa);
        static FetchChooser chooser;
        const Index step = 1 << 19;
        std::vector<float> sums((count + step - 1) / step);
        parallel_for(sums.size(), threads, [&](Index i) {
          const Index length = std::min(step, count - i * step);
          chooser.run(length * sizeof(float), [&](int way) {
            sums[i] = kernels.sum(reinterpret_cast<const float*>(address) + i * step, length, way);
          });
        });
        return std::accumulate(sums.begin(), sums.end(), 0.0);
      },
      WithoutGil());
  nb::class_<Matmul>(module, "Matmul")
      .def(
          "__init__",
          [](Matmul* self, int isa, int threads, uintptr_t x, uintptr_t bias, uintptr_t out,
             Index tokens, Index inputs, Index outputs, int x_format, int weight_format,
             int out_format, bool transposed, bool rounds) {
            new (self)
                Matmul(supported_kernels().at(isa), threads,
                       {at(x), at(bias), at(out), tokens, inputs, outputs, Format(x_format),
                        Format(weight_format), Format(out_format), transposed, nullptr, rounds});
          },
          WithoutGil())
      .def(
          "multiply",
          [](Matmul& self, const ListedBlocks& listed) { self.multiply(blocks_of(listed)); },
          WithoutGil());
}

static void bind_formats(nb::module_& module) {
  module.def("formats", [] {
    std::vector<std::string> names;
    for (const FormatKernels& format : supported_kernels()[0].formats) names.push_back(format.name);
    return names;
  });
  module.def("fill_codebook", [](const std::string& name, uintptr_t values, Index count) {
    fill_codebook(name, reinterpret_cast<const int8_t*>(values), count);
  });
  module.def(
      "widen",
      [](int isa, int threads, int number, uintptr_t source, uintptr_t target, Index rows,
         Index length) {
        const FormatKernels& format = kernels_of(supported_kernels().at(isa), Format(number));
        const Index step = 1 + (1 << 16) / length;
        parallel_for((rows + step - 1) / step, threads, [&](Index task) {
          for (Index row = task * step; row < std::min(rows, (task + 1) * step); ++row)
            format.widen(at(source) + row * format.bytes(length),
                         reinterpret_cast<float*>(target) + row * length, length);
        });
      },
      WithoutGil());
}

static void bind_neurons(nb::module_& module) {
  using ListedMatrix = std::tuple<int, bool, uintptr_t>;
  nb::class_<Neurons>(module, "Neurons")
      .def("__init__", [](Neurons* self, Index hidden, Index width, Gate gate,
                          const std::vector<ListedMatrix>& matrices, uintptr_t gate_limits,
                          uintptr_t limits, bool rounds, uintptr_t counts) {
        new (self) Neurons{hidden,
                           width,
                           gate,
                           {},
                           array_at<float>(gate_limits),
                           array_at<float>(limits),
                           rounds,
                           array_at<NeuronCounts>(counts)};
        for (int part = Neurons::kGate; part <= Neurons::kDown; ++part) {
          const auto [format, transposed, bias] = matrices.at(part);
          self->matrices[part] = {Format(format), transposed, at(bias)};
        }
      });
  nb::class_<SparseBlock>(module, "SparseBlock")
      .def("__init__",
           [](SparseBlock* self, int isa, int threads, const Neurons& neurons, uintptr_t x,
              uintptr_t out, int format) {
             new (self) SparseBlock(supported_kernels().at(isa), threads, neurons, at(x), at(out),
                                    Format(format));
           })
      .def(
          "multiply",
          [](SparseBlock& self, int part, const ListedBlocks& listed) {
            self.multiply(Neurons::Part(part), blocks_of(listed));
          },
          WithoutGil())
      .def("finish", &SparseBlock::finish, WithoutGil());
}

static void bind_training(nb::module_& module) {
  const auto floats = [](uintptr_t address) { return reinterpret_cast<float*>(address); };
  nb::class_<AdamStep>(module, "AdamStep")
      .def(nb::init<float, float, float, float, float, float, float, float>());
  module.def(
      "adamw",
      [=](int threads, const AdamStep& step, uintptr_t weight, uintptr_t gradient, uintptr_t first,
          uintptr_t second, Index count) {
        adamw(threads, step, floats(weight), floats(gradient), floats(first), floats(second),
              count);
      },
      WithoutGil());
  module.def(
      "add_signs",
      [=](int threads, uint64_t key, Index first, float factor, float distance, uintptr_t values,
          uintptr_t out, Index count) {
        add_signs(threads, key, first, factor, distance, floats(values), floats(out), count);
      },
      WithoutGil());
  module.def(
      "sum_of_squares",
      [=](int threads, uintptr_t values, Index count) {
        return sum_of_squares(threads, floats(values), count);
      },
      WithoutGil());
}

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false); // a model may well be open when the interpreter exits
  bind_kernels(module);
  bind_formats(module);
  bind_reads(module);
  bind_experts(module);
  bind_neurons(module);
  bind_attention(module);
  bind_recurrent(module);
  bind_steps(module);
  bind_training(module);
}
