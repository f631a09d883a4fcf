"""A parameter as an update sees it: pieces of its rows, whether it is paged or not."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, cast

import torch

from offload.hybrid.paged_matmul import Rows
from offload.memory.paging.page import Access
from offload.memory.paging.paged_array import DeferredUpdate, PagedArray
from offload.tensor.offloaded import OffloadedTensor
from offload.training.optimizers.split import UpdateSplit

# Takes the number of the piece's first element, its weights, and its parts of the other tensors.
Change = Callable[..., object]


class Target:
    """One parameter in one step, with its state and its gradient."""

    def __init__(
        self, parameter: torch.Tensor, state: dict[str, Any], split: UpdateSplit | None
    ) -> None:
        self.parameter, self.state, self._split = parameter, state, split
        self.step = int(state["step"])

    @property
    def gradient(self) -> torch.Tensor:
        gradient = cast(torch.Tensor, self.parameter.grad)
        if isinstance(self.parameter, OffloadedTensor):
            return gradient
        return dense(gradient).to(self.state.get("master", self.parameter).dtype)

    @property
    def gradient_factor(self) -> float:
        """The factor by which the pieces of the gradient have yet to be multiplied."""
        return _pages(self.gradient).factor if isinstance(self.parameter, OffloadedTensor) else 1.0

    def gradient_rows(self, first: int, count: int) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yields pieces of these stored rows with their places. Each is valid until the next."""
        if not isinstance(self.parameter, OffloadedTensor):
            yield slice(0, count), self.gradient.flatten(0, -2)[first : first + count]
            return
        array = _pages(self.gradient)
        rows = Rows(array, first, count)
        with array.pager.working():
            array.pager.expect(array.pages_for(rows.indices))
            for index, in_page, among in rows.parts():
                with array.lease_as_is(index, Access.READ, self.parameter.device) as page:
                    yield among, page[in_page]

    def apply(
        self,
        change: Change,
        read: Sequence[torch.Tensor] = (),
        updated: Sequence[torch.Tensor] = (),
        small: Sequence[torch.Tensor] = (),
    ) -> None:
        """Applies `change` now, or to each page before its next use. It gets its parts of the
        tensors that are `read` and `updated`, and reads the `small` ones itself."""
        if not isinstance(self.parameter, OffloadedTensor):
            master = self.state.get("master", self.parameter)
            change(0, master, *read, *updated)
            self.parameter.copy_(master)  # which autograd notices, as it must
            return
        others = [(_pages(each), Access.READ) for each in read]
        others += [(_pages(each), Access.UPDATE) for each in updated]
        if split := self._split:
            split.divide([(self.parameter.paged(), Access.UPDATE), *others])

        def change_page(weights: PagedArray, index: int) -> None:
            uses = [(weights, Access.UPDATE), *others]
            device = split.begin(weights, index) if split else None
            device = device or uses[-1][0].device_of(index)
            with ExitStack() as held:
                pages = [held.enter_context(e.lease_as_is(index, how, device)) for e, how in uses]
                timing = split.timing(pages[0]) if split else nullcontext()
                with timing, weights.span("update", pages[0]):
                    change(index * weights.step * weights.row_length, *pages)

        arrays = [array for array, _ in others]
        self.parameter.paged().defer(DeferredUpdate(change_page, arrays, [*map(_pages, small)]))


def dense(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.to_dense() if gradient.is_sparse else gradient


def _pages(tensor: torch.Tensor) -> PagedArray:
    return cast(OffloadedTensor, tensor).paged()
