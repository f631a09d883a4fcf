"""The kinds of tensor that an optimizer keeps for a parameter. Offloaded ones are paged."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from offload.memory.paging.page import Role
from offload.memory.paging.paged_array import PagedArray
from offload.tensor.offloaded import OffloadedTensor
from offload.tensor.storage import Layout, OffloadedStorage


class Like:
    """State that has an element for each of the parameter's."""

    def elements(self, parameter: torch.Tensor) -> int:
        return parameter.numel()

    def make(self, parameter: torch.Tensor) -> torch.Tensor:
        if isinstance(parameter, OffloadedTensor):
            return parameter.zeros(Role.MOMENTS, torch.float32)
        return parameter.new_zeros(parameter.shape, dtype=_wide(parameter))


@dataclass(frozen=True)
class Packed:
    """State of opaque float32 words, with a page for each of the parameter's."""

    words: Callable[[int], int]  # the words for a number of the parameter's elements

    def elements(self, parameter: torch.Tensor) -> int:
        return self.words(parameter.numel())

    def make(self, parameter: torch.Tensor) -> torch.Tensor:
        if not isinstance(parameter, OffloadedTensor):
            return parameter.new_zeros(self.elements(parameter), dtype=torch.float32)
        pages = parameter.paged().beside(Role.MOMENTS, self.words)
        return _offloaded(parameter, pages, Layout.contiguous((pages.rows,)))


@dataclass(frozen=True)
class Shaped:
    """State that has a shape of its own."""

    shape: tuple[int, ...]

    def elements(self, parameter: torch.Tensor) -> int:
        return math.prod(self.shape)

    def make(self, parameter: torch.Tensor) -> torch.Tensor:
        if not isinstance(parameter, OffloadedTensor) or len(self.shape) == 1:
            return torch.zeros(self.shape, dtype=_wide(parameter), device=parameter.device)
        rows = math.prod(self.shape[:-1]), self.shape[-1]
        pages = PagedArray(parameter.paged().pager, rows, Role.MOMENTS)
        return _offloaded(parameter, pages, Layout.contiguous(self.shape))


Kind = Like | Packed | Shaped


def master_of(parameter: torch.Tensor, old: torch.Tensor | None) -> torch.Tensor:
    """Returns the float32 values of a narrower parameter."""
    if isinstance(parameter, OffloadedTensor):
        return _offloaded(parameter, parameter.paged(), parameter.view_of)
    wide = parameter.detach().float()
    # The parameter may have been set since the last step.
    return wide if old is None else torch.where(old.to(parameter.dtype) == parameter, old, wide)


def _offloaded(parameter: OffloadedTensor, pages: PagedArray, layout: Layout) -> OffloadedTensor:
    context = parameter.offloaded_storage.context
    storage = OffloadedStorage(context, None, torch.float32, parameter.device, pages=pages)
    return OffloadedTensor(storage, layout)


def _wide(parameter: torch.Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)
