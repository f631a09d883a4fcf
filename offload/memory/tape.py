"""The products of a block, kept in pages so that recomputing the block need not repeat them."""

from collections.abc import Callable

import torch

from offload.base.device import CPU
from offload.memory.page import Role
from offload.memory.paged_array import PagedArray
from offload.memory.pages import Pager


class Tape:
    """Its first run records. Each `rewind` starts a run that replays."""

    def __init__(self, pager: Pager) -> None:
        self._pager = pager
        self._products: list[tuple[torch.Size, PagedArray]] = []
        self._next: int | None = None

    def rewind(self) -> None:
        self._next = 0

    def product(self, multiply: Callable[[], torch.Tensor]) -> torch.Tensor:
        if self._next is None:
            out = multiply()
            step = self._pager.page_bytes // out.itemsize
            pages = PagedArray(
                self._pager, (out.numel(), 1), Role.ACTIVATIONS, out.dtype, step=step
            )
            pages.write(0, out.reshape(-1))
            self._products.append((out.shape, pages))
            return out
        shape, pages = self._products[self._next]
        self._next += 1
        out = pages.read(0, shape.numel(), pages.dtype, CPU)
        with self._pager.working():
            later = self._products[self._next :]
            self._pager.expect(page for _, each in later for page in each.pages)
        return out.view(shape).detach()  # not a view, so that the caller may change it in place
