// What the files of bindings share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "kernels/matmul.h"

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

void bind_steps(nb::module_& module);

} // namespace offload
