"""What paged_stacks.py does, in offload's kernels on the GPU, with one launch for a group of pages.

A group is one page that passes through the link, or all those that stay in VRAM. The kernels read
the float32 pages as they are, and round them to the activations' dtype.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from offload.devices.interface import CPU, Gpu
from offload.hybrid.paged_matmul import is_in_backward
from offload.hybrid.paged_stacks import Piece, pieces_of
from offload.kernels.cuda import matmul, trust
from offload.kernels.cuda.training import check, grouped
from offload.kernels.cuda.training.grouped import Group, Members, Operand, Stack
from offload.kernels.matmul import Matrix
from offload.memory.gpu.exchange import Exchange
from offload.memory.paging.page import Access
from offload.memory.paging.paged_array import PagedArray

_MOST_TOKENS = 128  # for an average matrix; with more, cuBLAS gains more than its launches cost

_Leased = tuple[int, Tensor, list[Piece]]  # a page's index, its rows, and its pieces


class GpuStacks(NamedTuple):
    """Has the two functions of paged_stacks.py."""

    gpu: Gpu
    exchange: Exchange

    @classmethod
    def for_tokens(
        cls, x: Tensor, counts: Sequence[int], exchange: Exchange | None
    ) -> "GpuStacks | None":
        """Returns None unless the kernels pay for these tokens, and have passed their self-test."""
        if x.is_cpu or exchange is None or sum(counts) > _MOST_TOKENS * numpy.count_nonzero(counts):
            return None
        gpu, pages = exchange.gpu, Matrix(torch.float32, 0, 0, transposed=False)
        if not matmul.can_multiply(gpu, x.dtype, pages):
            return None
        failure = trust.failure_of(gpu, check.path_of(torch.float32, x.dtype))
        return None if failure else cls(gpu, exchange)

    def multiply(
        self, x: Tensor, array: PagedArray, counts: Sequence[int], transposed: bool
    ) -> Tensor:
        x, outputs = x.contiguous(), array.row_length if transposed else array.rows // len(counts)
        stack = Stack.by_members(Matrix(torch.float32, x.shape[1], outputs, transposed))
        if transposed:  # The pieces of a matrix add up.
            out = x.new_zeros((len(x), outputs), dtype=torch.float32)
        else:
            out = x.new_empty((len(x), outputs))

        def run(pages: list[_Leased]) -> None:
            group = self._group(pages, x.dtype)
            launch = grouped.product(group, Operand(x), stack, Operand(out), adds=transposed)
            with self.gpu.span("product", sum(page.nbytes for _, page, _ in pages)):
                self.gpu.launch([launch])

        with array.pager.working():
            array.apply_factor()
            array.announce(array.indices, (is_in_backward(), transposed))
            self._for_each_group(array, counts, Access.READ, run)
        return out.to(x.dtype)

    def add_outer(
        self, gradient: PagedArray, counts: Sequence[int], left: Tensor, right: Tensor
    ) -> None:
        sides = Operand(left.contiguous()), Operand(right.contiguous())
        stack = Stack.by_members(Matrix(torch.float32, right.shape[1], left.shape[1], False))

        def run(pages: list[_Leased]) -> None:
            group = self._group(pages, left.dtype)
            with self.gpu.span("gradient", sum(page.nbytes for _, page, _ in pages)):
                self.gpu.launch([grouped.add_outer(group, *sides, stack)])
            for index, page, _ in pages:
                gradient.note_squares(index, page)

        self._for_each_group(gradient, counts, Access.UPDATE, run)

    def _for_each_group(
        self,
        array: PagedArray,
        counts: Sequence[int],
        access: Access,
        run: Callable[[list[_Leased]], None],
    ) -> None:
        staying: list[_Leased] = []
        with ExitStack() as held:
            for index, pieces in pieces_of(array, counts):
                array.apply_updates(index)  # which may take the last room in VRAM
                lease = array.lease(index, access, self.gpu.device)
                if array.device_of(index) != CPU and not array.perturbation:
                    staying.append((index, held.enter_context(lease), pieces))
                    continue
                with lease as page:
                    run([(index, page, pieces)])
            if staying:
                run(staying)

    def _group(self, pages: list[_Leased], dtype: torch.dtype) -> Group:
        members, pairs = [], []
        for _, page, pieces in pages:
            for tokens, in_page, among in pieces:
                address = page.data_ptr() + in_page.start * page.stride(0) * page.itemsize
                rows, count = among.stop - among.start, tokens.stop - tokens.start
                members.append((address, 0, count, among.start, rows))
                pairs.append(numpy.arange(tokens.start, tokens.stop))
        listed = Members(*numpy.array(members).T)
        return Group.of(listed, numpy.concatenate(pairs), dtype, self.exchange.upload)
