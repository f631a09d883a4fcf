"""Results within a block, kept in pages so that recomputing the block need not repeat them.

A restored result has the same bits as a recomputed one, so saving changes only time and memory.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from offload.memory.paging.page import Role
from offload.memory.paging.paged_array import PagedArray
from offload.memory.paging.pager import Pager


class _Kept:
    """A tensor in pages, which comes back with the order of axes that it had."""

    def __init__(self, pager: Pager, tensor: torch.Tensor) -> None:
        self._order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])
        self._shape, self._device = tensor.shape, tensor.device
        shape, step = (tensor.numel(), 1), pager.page_bytes // tensor.itemsize
        self.array = PagedArray(pager, shape, Role.ACTIVATIONS, tensor.dtype, step=step)
        self.array.write(0, tensor.permute(self._order).reshape(-1))

    def load(self) -> torch.Tensor:
        flat = self.array.read(0, self._shape.numel(), self.array.dtype, self._device)
        stored = flat.view([self._shape[axis] for axis in self._order])
        # Not a view, so that the caller may change it in place.
        return stored.permute([*map(self._order.index, range(len(self._order)))]).detach()


class SavedActivations:
    """Saves the results of a block's first run. Each `rewind` starts a run that restores them."""

    def __init__(self, pager: Pager) -> None:
        self._pager = pager
        self._entries: list[list[Any]] = []
        self._next: int | None = None

    def rewind(self) -> None:
        self._next = 0

    def matmul(self, multiply: Callable[[], torch.Tensor]) -> torch.Tensor:
        return self.results(lambda: [multiply()])[0]

    def results(self, compute: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        if self._next is None:
            found = compute()
            self._entries.append([_Kept(self._pager, e) if _is_large(e) else e for e in found])
            return found
        entry, self._next = self._entries[self._next], self._next + 1
        found = tuple(each.load() if isinstance(each, _Kept) else each for each in entry)
        rest = self._entries[self._next :]
        later = [each for own in rest for each in own if isinstance(each, _Kept)]
        with self._pager.working():
            self._pager.expect(page for each in later for page in each.array.pages)
        return found


def _is_large(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 0
