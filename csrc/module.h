// What the files of bindings share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "kernels/mixture.h"
#include "kernels/view.h"

namespace nb = nanobind;

namespace offload {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
using ListedBlocks = std::vector<std::tuple<uintptr_t, Index, Index>>;

inline char* at(uintptr_t address) { return reinterpret_cast<char*>(address); }

inline std::vector<Block> blocks_of(const ListedBlocks& listed) {
  std::vector<Block> blocks;
  for (const auto& [address, first_row, rows] : listed)
    blocks.push_back({at(address), first_row, rows});
  return blocks;
}

using ListedView = std::tuple<uintptr_t, int, std::vector<Index>, std::vector<Index>>;
using ListedViews = std::vector<ListedView>;

inline View view_of(const ListedView& listed) {
  const auto& [address, type, shape, strides] = listed;
  return {at(address), Type(type), shape, strides};
}

inline std::vector<View> views_of(const ListedViews& listed) {
  std::vector<View> views;
  for (const ListedView& each : listed) views.push_back(view_of(each));
  return views;
}

// x's address and format, the tokens, top_k, and the addresses of the choices, weights and sums.
using ListedRouting = std::tuple<uintptr_t, int, Index, Index, uintptr_t, uintptr_t, uintptr_t>;

template <class T> T* array_at(uintptr_t address) { return reinterpret_cast<T*>(address); }

// The adapters of the two stacks, and the address of the tokens' AdapterRows.
using ListedLora = std::optional<std::tuple<const Lora*, const Lora*, uintptr_t>>;

inline ExpertsLora lora_of(const ListedLora& listed) {
  if (!listed) return {};
  const auto& [up, down, adapters] = *listed;
  return {up, down, array_at<int32_t>(adapters)};
}

inline Routing routing_of(const ListedRouting& listed, const ListedLora& lora = {}) {
  const auto& [x, format, tokens, top_k, chosen, weights, sums] = listed;
  return {at(x),
          Format(format),
          tokens,
          top_k,
          array_at<int64_t>(chosen),
          array_at<float>(weights),
          array_at<double>(sums),
          lora_of(lora)};
}

void bind_attention(nb::module_& module);
void bind_experts(nb::module_& module);
void bind_reads(nb::module_& module);
void bind_recurrent(nb::module_& module);
void bind_steps(nb::module_& module);

} // namespace offload
