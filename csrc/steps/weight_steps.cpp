// The steps that read weights.
#include <algorithm>
#include <string>

#include "../kernels/isa.h"
#include "../kernels/parallel.h"
#include "../kernels/scratch.h"
#include "program.h"
#include "walk.h"

namespace offload {
namespace {

constexpr Index kWidenedRows = 8;

// out += x . rows, for any format.
void add_rows(const Kernels& kernels, const Operands& op, const std::vector<Block>& blocks) {
  const FormatKernels &format = kernels_of(kernels, op.weight_format), &floats = kernels.formats[0];
  const Index stride = format.bytes(op.outputs);
  float* out = reinterpret_cast<float*>(op.out);
  std::fill_n(out, op.tokens * op.outputs, 0.f);
  thread_local std::vector<float> wide;
  wide.resize(kWidenedRows * op.outputs);
  for (const Block& block : blocks) {
    const float* x = reinterpret_cast<const float*>(op.x) + block.first_row;
    if (format.axpy) {
      format.axpy({block.data, stride, block.rows, op.outputs}, x, op.inputs, op.tokens, out,
                  op.outputs);
      continue;
    }
    for (Index first = 0; first < block.rows; first += kWidenedRows) {
      const Index rows = std::min(kWidenedRows, block.rows - first);
      for (Index i = 0; i < rows; ++i)
        format.widen(block.data + (first + i) * stride, &wide[i * op.outputs], op.outputs);
      floats.axpy({reinterpret_cast<char*>(wide.data()), 4 * op.outputs, rows, op.outputs},
                  x + first, op.inputs, op.tokens, out, op.outputs);
    }
  }
}

// Passes on the blocks in their order, on which the sums of a transposed weight depend.
template <class Multiply> void in_order(const Placed& rows, WeightRing* ring, Multiply multiply) {
  if (rows.units.empty()) return multiply(rows.blocks);
  std::vector<Block> kept;
  for (size_t i = 0; i < rows.blocks.size(); ++i) {
    const Block& block = rows.blocks[i];
    if (rows.units[i] == kNone) {
      kept.push_back(block);
      continue;
    }
    if (!kept.empty()) multiply(kept);
    kept.clear();
    const char* data = ring->take(rows.units[i]) + reinterpret_cast<uintptr_t>(block.data);
    multiply({{data, block.first_row, block.rows}});
    ring->release();
  }
  if (!kept.empty()) multiply(kept);
}

} // namespace

Made matmuls_step(std::vector<Factor> factors, WeightRing* ring) {
  return step_of(
      Step::matmuls, [ring, factors = std::move(factors)](const Kernels& kernels, int threads) {
        std::vector<std::unique_ptr<Matmul>> matmuls;
        std::vector<const std::vector<Block>*> blocks;
        Index work = 0;
        for (const auto& [op, rows] : factors) {
          if (!rows.units.empty()) continue;
          matmuls.emplace_back(new Matmul(kernels, threads, op));
          blocks.push_back(&rows.blocks);
          work += op.tokens * op.inputs * op.outputs;
        }
        const int sharers = work < kSerialWork ? 1 : threads;
        if (!matmuls.empty()) multiply_together(matmuls, blocks, sharers, sharers);
        for (const auto& [op, rows] : factors) {
          if (rows.units.empty()) continue;
          Matmul matmul(kernels, threads, op);
          in_order(rows, ring, [&](const std::vector<Block>& some) { matmul.multiply(some); });
        }
      });
}

Made neurons_step(Neurons neurons, View x, View out, std::vector<Placed> parts, WeightRing* ring) {
  return step_of(Step::matmuls, [=, parts = std::move(parts)](const Kernels& kernels, int threads) {
    SparseBlock block(kernels, threads, neurons, x.data, out.data, Format(x.type));
    for (const Neurons::Part part : {Neurons::kGate, Neurons::kUp, Neurons::kDown})
      in_order(parts.at(part), ring,
               [&](const std::vector<Block>& some) { block.multiply(part, some); });
    block.finish();
  });
}

Made by_head_step(Factor factor, Index heads, Index head_rows, Index first_row) {
  return step_of(Step::matmuls, [=](const Kernels& kernels, int threads) {
    parallel_for(heads, threads, [&](Index head) {
      Operands op = factor.operands;
      op.x += 4 * head * op.tokens * op.inputs, op.out += 4 * head * op.tokens * op.outputs;
      const Index first = head * head_rows + first_row;
      const Index end = first + (op.transposed ? op.inputs : op.outputs);
      const Index stride =
          kernels_of(kernels, op.weight_format).bytes(op.transposed ? op.outputs : op.inputs);
      std::vector<Block> own;
      for (const Block& block : factor.rows.blocks) {
        const Index low = std::max(first, block.first_row);
        const Index high = std::min(end, block.first_row + block.rows);
        if (low < high)
          own.push_back({block.data + (low - block.first_row) * stride, low - first, high - low});
      }
      op.transposed ? add_rows(kernels, op, own) : Matmul(kernels, 1, op).multiply(own);
    });
  });
}

Made look_up_step(View indices, View out, Format format, std::vector<Block> blocks) {
  return step_of(Step::small, [=, blocks = std::move(blocks)](const Kernels& kernels, int) {
    const FormatKernels& table = kernels_of(kernels, format);
    const Index length = out.shape[1];
    float* wide = Scratch(length).take(length);
    for (Index i = 0; i < indices.shape[0]; ++i) {
      const int64_t row = integer_at({indices.data, indices.type, indices.strides[0]}, i);
      const auto is_before = [&](const Block& each) { return each.first_row + each.rows <= row; };
      const auto block = std::partition_point(blocks.begin(), blocks.end(), is_before);
      if (row < 0 || block == blocks.end())
        throw std::out_of_range(
            "index " + std::to_string(row) + " is out of range for a table of " +
            std::to_string(blocks.back().first_row + blocks.back().rows) + " rows");
      table.widen(block->data + (row - block->first_row) * table.bytes(length), wide, length);
      write_floats(kernels, wide, length,
                   {out.data + i * out.strides[0], out.type, out.strides[1]});
    }
  });
}

Made experts_step(ExpertCache& cache, Index layer, View x, View chosen, View weights, View out,
                  std::vector<Lookahead> lookaheads, ExpertsLora lora) {
  const Index tokens = chosen.shape[0], count = tokens * x.shape[1];
  return step_of(Step::experts, [=, &cache](const Kernels& kernels, int threads) {
    // All the layers share these, so they stay in the processor's cache.
    thread_local std::vector<double> sums;
    thread_local std::vector<float> narrow;
    sums.assign(count, 0);
    const Routing routing{x.data,
                          Format(x.type),
                          tokens,
                          chosen.shape[1],
                          reinterpret_cast<int64_t*>(chosen.data),
                          reinterpret_cast<float*>(weights.data),
                          sums.data(),
                          lora};
    cache.run_layer(kernels, threads, layer, routing, [&] {
      for (int depth = 0; depth < std::min<int>(cache.depth(), lookaheads.size()); ++depth) {
        const Lookahead& later = lookaheads[depth];
        later.program->run(0, 1);
        cache.predict(depth, later.layer, later.indices, later.count);
      }
    });
    narrow.assign(sums.begin(), sums.end());
    write_floats(kernels, narrow.data(), count, {out.data, out.type, out.strides[1]});
  });
}

} // namespace offload
