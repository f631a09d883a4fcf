"""Matmuls with a paged matrix, and their gradients, a page at a time. No copy of it is made."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import NamedTuple

import torch

from offload.kernels import widening
from offload.memory.paging.page import Access
from offload.memory.paging.paged_array import PagedArray


class Rows(NamedTuple):
    """Some of an array's rows, as a matrix."""

    array: PagedArray
    first: int
    length: int

    @property
    def indices(self) -> range:
        return self.array.indices_of(self.first, self.length)

    def parts(self) -> Iterator[tuple[int, slice, slice]]:
        """Yields each page's index, and where the shared rows are in it and among these."""
        for index in self.indices:
            page = self.array.rows_of(index)
            start, stop = max(page.start, self.first), min(page.stop, self.first + self.length)
            in_page, among = (slice(start - at, stop - at) for at in (page.start, self.first))
            yield index, in_page, among


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def multiply(x: torch.Tensor, rows: Rows, transposed: bool) -> torch.Tensor:
    """Returns x @ rows if they are `transposed`, and else x @ rows.T."""
    array, flat = rows.array, x.reshape(-1, x.shape[-1])
    width = array.row_length if transposed else rows.length
    # Partial sums are not rounded to 16 bits.
    is_wide = transposed and len(rows.indices) > 1 and x.itemsize < 4
    out = flat.new_empty((len(flat), width), dtype=torch.float32 if is_wide else x.dtype)
    with array.pager.working(), _without_autocast(x):
        array.apply_factor()
        array.announce(rows.indices, (is_in_backward(), transposed))
        for index, in_page, among in rows.parts():
            with array.lease(index, Access.READ, x.device) as page, array.span("product", page):
                weight = page[in_page].to(x.dtype)
                if transposed:
                    add_matmul(out, flat[:, among], weight, is_first=among.start == 0)
                elif widening.is_emulated(x.dtype, x.device):
                    widening.add_matmul(out[:, among], flat, weight.t(), is_first=True)
                elif x.is_cpu and len(weight) < width:  # oneDNN takes only a contiguous result.
                    out[:, among] = torch.mm(flat, weight.t())
                else:
                    torch.mm(flat, weight.t(), out=out[:, among])
    return out.to(x.dtype).view(*x.shape[:-1], width)


def add_outer(gradient: Rows, left: torch.Tensor, right: torch.Tensor) -> None:
    """Adds left.T @ right to the gradient."""
    array = gradient.array
    with _without_autocast(left):
        for index, in_page, among in gradient.parts():
            is_whole = in_page.stop - in_page.start == len(array.rows_of(index))
            is_first = is_whole and array.is_blank(index)
            access = Access.OVERWRITE if is_first else Access.UPDATE
            # A part of a page in VRAM is not brought to the CPU, which would copy all of it.
            device = left.device if is_whole or not left.is_cpu else None
            with array.lease(index, access, device) as page, array.span("gradient", page):
                add_matmul(page[in_page], left[:, among].t(), right, is_first)
                if in_page.stop == len(page):
                    array.note_squares(index, page)


def add_values(gradient: PagedArray, values: torch.Tensor) -> None:
    """Adds a whole matrix to the gradient, where the values lie."""
    for index, part in enumerate(values.view(gradient.rows, -1).split(gradient.step)):
        with gradient.lease(index, Access.UPDATE, values.device) as page:
            gradient.note_squares(index, page.add_(part))


def look_up(table: Rows, indices: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns a row for each of the flat `indices`, which are on the CPU. The result is on the GPU
    if any of those rows are."""
    array, parts = table.array, list[tuple[torch.Tensor, torch.Tensor]]()
    out = torch.empty((len(indices), array.row_length), dtype=dtype, device="cpu")
    with array.pager.working():
        array.apply_factor()
        array.announce(table.indices, "look up")
        for index, wanted in _by_page(table, indices):
            with array.lease(index, Access.READ) as page:
                places, rows = wanted.on(page.device)
                found = page.index_select(0, rows).to(dtype)
            if found.is_cpu:
                out.index_copy_(0, places, found)
            else:
                parts.append((places, found))
    for places, found in parts:
        out = out.to(found.device).index_copy_(0, places, found)
    return out


def add_rows(gradient: Rows, indices: torch.Tensor, values: torch.Tensor) -> None:
    """Adds the values to these rows of the gradient, in the same order every time. They cross to
    the CPU once if it has any of the pages, which is less than those pages would take."""
    array, values_on = gradient.array, cache(values.to)
    for index, wanted in _by_page(gradient, indices):
        with array.lease(index, Access.UPDATE) as page:
            places, rows = wanted.on(page.device)
            added = values_on(page.device).index_select(0, places).to(page.dtype)
            if page.is_cpu:
                page.index_add_(0, rows, added)
            else:
                page.index_put_((rows,), added, accumulate=True)
            array.note_squares(index, page)


class _Wanted(NamedTuple):
    """A page's columns of a table that all pages share, so that it crosses to the GPU once."""

    table_on: Callable[[torch.device], torch.Tensor]
    columns: slice

    def on(self, device: torch.device) -> Sequence[torch.Tensor]:
        """Returns the places of the indices that name the page's rows, and those rows."""
        return self.table_on(device)[:, self.columns].unbind()


def _without_autocast(x: torch.Tensor) -> AbstractContextManager[object]:
    kind = x.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


def _by_page(rows: Rows, indices: torch.Tensor) -> Iterator[tuple[int, _Wanted]]:
    """Yields the index of each page that is needed, and what is wanted of it."""
    stored, step = indices.long() + rows.first, rows.array.step
    pages, order = torch.sort(stored // step, stable=True)
    found, counts = pages.unique_consecutive(return_counts=True)
    table_on = cache(torch.stack([order, stored[order] % step]).to)
    edges = itertools.pairwise([0, *counts.cumsum(0).tolist()])
    for index, (start, stop) in zip(found.tolist(), edges, strict=True):
        yield index, _Wanted(table_on, slice(start, stop))


def add_matmul(out: torch.Tensor, left: torch.Tensor, right: torch.Tensor, is_first: bool) -> None:
    """Adds left @ right to `out`, of any dtype and device, or sets it if `is_first`."""
    if widening.is_emulated(left.dtype, left.device):
        widening.add_matmul(out, left, right, is_first)
    elif (out.dtype, out.device) == (left.dtype, left.device):
        out.addmm_(left, right, beta=0 if is_first else 1)
    elif is_first:
        out.copy_(torch.mm(left, right).to(out.device))
    else:
        out.add_(torch.mm(left, right).to(out.device))
