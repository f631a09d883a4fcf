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

} // namespace

Made matmuls_step(std::vector<Factor> factors) {
  return step_of(Step::matmuls,
                 [factors = std::move(factors)](const Kernels& kernels, int threads) {
                   if (factors.empty()) return; // its matmul has joined an earlier one
                   std::vector<std::unique_ptr<Matmul>> matmuls;
                   std::vector<const std::vector<Block>*> blocks;
                   Index work = 0;
                   for (const auto& [op, own] : factors) {
                     matmuls.emplace_back(new Matmul(kernels, threads, op));
                     blocks.push_back(&own);
                     work += op.tokens * op.inputs * op.outputs;
                   }
                   if (work < kSerialWork) threads = 1;
                   multiply_together(matmuls, blocks, threads, threads);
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
      for (const Block& block : factor.blocks) {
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

Made experts_step(const ExpertShape& shape, std::vector<Expert> experts, View x, View chosen,
                  View weights, View out, int64_t* log) {
  return step_of(Step::experts, [=, experts = std::move(experts)](const Kernels& kernels,
                                                                  int threads) {
    const Index tokens = chosen.shape[0], top_k = chosen.shape[1], count = tokens * shape.hidden;
    std::copy_n(reinterpret_cast<int64_t*>(chosen.data), tokens * top_k, log);
    std::vector<const Expert*> needed;
    for (Index pair = 0; pair < tokens * top_k; ++pair)
      if (uint64_t(log[pair]) < experts.size()) needed.push_back(&experts[log[pair]]);
    std::sort(needed.begin(), needed.end());
    needed.erase(std::unique(needed.begin(), needed.end()), needed.end());
    std::vector<double> sums(count);
    run_experts(kernels, threads, shape,
                {x.data, Format(x.type), tokens, top_k, log, reinterpret_cast<float*>(weights.data),
                 sums.data()},
                needed);
    const std::vector<float> narrow(sums.begin(), sums.end());
    write_floats(kernels, narrow.data(), count, {out.data, out.type, out.strides[1]});
  });
}

} // namespace offload
