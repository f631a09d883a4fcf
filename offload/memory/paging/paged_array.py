"""A matrix that changes, as pages of whole rows, and the work that waits for each page's use."""

import itertools
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import NamedTuple

import torch

from offload.base import tracing
from offload.devices.interface import CPU
from offload.kernels.adamw import add_up, sum_of_squares
from offload.memory.paging import pager as pages
from offload.memory.paging.page import Access, Page, Role
from offload.memory.paging.pager import Pager
from offload.memory.use_order import Ordered

_ACCESSES_AHEAD = 24


class DeferredUpdate(NamedTuple):
    """Work on each page of an array, such as an optimizer's, that waits for the page's next use."""

    run: Callable[["PagedArray", int], None]  # takes the array that has it, and the page's index
    others: Sequence["PagedArray"]  # whose page it reads too
    small: Sequence["PagedArray"] = ()  # of which it may read any page


class PageAccess(Ordered):
    """One operation's use of some pages of an array, or of its gradient."""

    def __init__(self, array: "PagedArray", indices: range, reads_gradient: bool) -> None:
        super().__init__()
        self._array, self._indices = weakref.ref(array), indices
        self._reads_gradient = reads_gradient

    def pages(self) -> list[Page]:
        array = self._array()
        if array and self._reads_gradient:
            array = array.gradient()
        return array.pages_for(self._indices) if array else []

    def pages_onward(self, skipped: int = 0) -> Iterator[Page]:
        """Yields the pages of this use and of the next ones, without the first `skipped` uses."""
        for each in itertools.islice(self.onward(), skipped, _ACCESSES_AHEAD):
            yield from each.pages()


def rows_per_page(row_length: int, itemsize: int = 4) -> int:
    """Returns a power of two, so that slices of such lengths cut no page."""
    return 1 << max(1, pages.PAGE_BYTES // (row_length * itemsize)).bit_length() - 1


class PagedArray:
    """A matrix in pages. It starts as zeros, or as what `source` gives for a range of elements."""

    def __init__(
        self,
        pager: Pager,
        shape: tuple[int, int],
        role: Role,
        dtype: torch.dtype = torch.float32,
        source: Callable[[int, int], torch.Tensor] | None = None,
        like: Sequence[Page] = (),
        step: int | None = None,  # rows in a page, if not the usual
    ) -> None:
        if shape[1] * dtype.itemsize > pages.PAGE_BYTES:
            shape = math.prod(shape), 1
        self.pager, self.dtype = pager, dtype
        self.rows, self.row_length = shape
        self.step = step or rows_per_page(self.row_length, dtype.itemsize)
        self.indices = range(-(-self.rows // self.step))
        lengths = [len(self.rows_of(i)) * self.row_length * dtype.itemsize for i in self.indices]
        with pager.working():
            self.pages: list[Page] = pager.new_pages(lengths, role, like)
        weakref.finalize(self, pager.forget, self.pages).atexit = False
        self._source, self.is_beside = source, bool(like)  # It matches another array.
        self._squares: dict[int, float | torch.Tensor] = {}
        self._deferred: dict[int, deque[DeferredUpdate]] = {}
        self._accesses: dict[object, PageAccess] = {}
        self._leader: Callable[[], PagedArray | None] = lambda: None  # whose updates use this
        self.gradient: Callable[[], PagedArray | None] = lambda: None
        self.factor = 1.0  # by which the elements have yet to be multiplied
        self.version = 0
        # What readers get in place of a page's rows. It takes the number of their first element.
        self.perturbation: Callable[[int, torch.Tensor], torch.Tensor] | None = None

    def another(self, role: Role) -> "PagedArray":
        """Returns an array of zeros, in pages that match these."""
        return PagedArray(self.pager, (self.rows, self.row_length), role, like=self.pages)

    def beside(self, role: Role, words: Callable[[int], int]) -> "PagedArray":
        """Returns zeros with a page for each of these, of `words(its elements)` elements."""
        lengths = [words(len(self.rows_of(index)) * self.row_length) for index in self.indices]
        return PagedArray(self.pager, (sum(lengths), 1), role, like=self.pages, step=lengths[0])

    def rows_of(self, index: int) -> range:
        return range(index * self.step, min(self.rows, (index + 1) * self.step))

    def indices_of(self, first_row: int, rows: int) -> range:
        return range(first_row // self.step, -(-(first_row + rows) // self.step))

    def is_blank(self, index: int) -> bool:
        return not (self.pages[index].has_data or self._source)

    def span(self, name: str, page: torch.Tensor) -> AbstractContextManager[None]:
        """Shows work on a leased page in a trace."""
        link = None if page.is_cpu else self.pager.link
        return link.gpu.span(name, page.nbytes) if link else tracing.span(name, bytes=page.nbytes)

    def device_of(self, index: int) -> torch.device:
        """Returns the device on which a lease would find the page."""
        link = self.pager.link
        return link.gpu.device if link and self.pager.is_for_gpu(self.pages[index]) else CPU

    def pages_for(self, indices: Sequence[int]) -> list[Page]:
        """Returns the pages that leases of these, and their deferred updates, would read."""
        found = []
        for index in indices:
            updates = self._deferred.get(index, ())
            found += [self.pages[index], *(o.pages[index] for c in updates for o in c.others)]
            found += [page for update in updates for each in update.small for page in each.pages]
        return found

    def announce(self, indices: range, kind: object, reads_gradient: bool = False) -> None:
        """Reads ahead for this use, and for those that followed its kind the last time."""
        key = indices, kind, reads_gradient
        if (access := self._accesses.get(key)) is None:
            access = self._accesses[key] = PageAccess(self, indices, reads_gradient)
        self.pager.order.note(access)
        self.pager.follow(access.pages_onward)

    def defer(self, update: DeferredUpdate, changes: bool = True) -> None:
        """Runs the update on each page just before the next use of it, or of one of `others`."""
        for index in self.indices:
            self._deferred.setdefault(index, deque()).append(update)
        if changes:
            self.version += 1
        for other in update.others:
            other._leader = weakref.ref(self)

    @property
    def has_deferred_updates(self) -> bool:
        return bool(self._deferred)

    def apply_updates(self, index: int) -> None:
        if leader := self._leader():
            leader.apply_updates(index)
        while updates := self._deferred.get(index):
            updates[0].run(self, index)
            updates.popleft()
        self._deferred.pop(index, None)

    @contextmanager
    def lease(
        self, index: int, access: Access, device: torch.device | None = None
    ) -> Iterator[torch.Tensor]:
        """Yields a page's rows, by default wherever they lie. It needs `pager.working`."""
        self.apply_updates(index)
        assert self.factor == 1, "apply_factor comes first"
        if access is not Access.READ:
            self.version += 1
        with self.lease_as_is(index, access, device) as rows:
            if self.perturbation and access is Access.READ:
                rows = self.perturbation(index * self.step * self.row_length, rows)
            yield rows

    @contextmanager
    def lease_as_is(
        self, index: int, access: Access, device: torch.device | None = None
    ) -> Iterator[torch.Tensor]:
        """Yields the rows without running deferred updates, for those updates themselves."""
        page = self.pages[index]
        if self._source and not page.has_data and access is not Access.OVERWRITE:
            rows = self.rows_of(index)
            values = self._source(rows.start * self.row_length, rows.stop * self.row_length)
            with self.pager.lease(page, Access.OVERWRITE) as memory:
                memory.view(self.dtype).copy_(values)
        if access is not Access.READ:
            self._squares.pop(index, None)
        with self.pager.lease(page, access, device not in (None, CPU)) as memory:
            own = memory.view(self.dtype).view(-1, self.row_length)
            moved = own if device is None else own.to(device)
            yield moved
            if moved is not own and access is not Access.READ:
                own.copy_(moved)

    def read(self, start: int, stop: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Returns a flat copy of these elements."""
        out = torch.empty(stop - start, dtype=dtype, device=device)
        for own, given in self._parts(start, out, Access.READ):
            given.copy_(own)
        return out

    def write(self, start: int, values: torch.Tensor) -> None:
        for own, given in self._parts(start, values.detach(), Access.UPDATE):
            own.copy_(given)

    def note_squares(self, index: int, rows: torch.Tensor) -> None:
        """Sums a page's squares as its lease ends, so that the norm needs no pass of its own."""
        self._squares[index] = sum_of_squares(rows)

    def sum_of_squares(self) -> float | torch.Tensor:
        """Returns a tensor if the GPU has summed any page, so that it is not waited for."""
        with self.pager.working():
            apply_all_updates([self._leader() or self])
            unknown = [i for i in self.indices if i not in self._squares and not self.is_blank(i)]
            if unknown:
                self.pager.expect(self.pages_for(unknown))
            for index in unknown:
                with self.lease_as_is(index, Access.READ) as rows:
                    self.note_squares(index, rows)
            return add_up(self._squares.values()) * self.factor**2

    def scale(self, factor: float) -> None:
        """Notes a factor, which is applied when the elements are next used."""
        self.factor *= factor

    def link_gradient(self, gradient: "PagedArray") -> None:
        self.gradient = weakref.ref(gradient)

    def apply_factor(self) -> None:
        factor, self.factor = self.factor, 1.0
        if factor != 1:
            with self.pager.working():
                self.pager.expect(self.pages_for(self.indices))
                for index in self.indices:
                    with self.lease(index, Access.UPDATE) as rows:
                        rows.mul_(factor)

    def _parts(
        self, start: int, flat: torch.Tensor, access: Access
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        size, stop = self.step * self.row_length, start + len(flat)
        indices = range(start // size, -(-stop // size)) if len(flat) else range(0)
        with self.pager.working():
            self.apply_factor()
            if len(indices) > 1:
                self.pager.expect(self.pages_for(indices) if access is Access.READ else ())
            for index in indices:
                rows = self.rows_of(index)
                first, end = rows.start * self.row_length, rows.stop * self.row_length
                is_whole = start <= first and end <= stop
                begin, end = max(start, first), min(stop, end)
                how = Access.OVERWRITE if is_whole and access is Access.UPDATE else access
                device = flat.device if is_whole and self.pager.link and not flat.is_cpu else None
                with self.lease(index, how, device) as own:
                    part = own.view(-1)[begin - first : end - first]
                    yield part, flat[begin - start : end - start]


@contextmanager
def lease_together(
    uses: Mapping[PagedArray, Access], kind: object
) -> Iterator[dict[PagedArray, list[torch.Tensor]]]:
    """Yields all the pages of these arrays at once, in RAM. Those that are only read are announced
    as uses of this `kind`."""
    if not uses:
        yield {}
        return
    pager = next(iter(uses)).pager
    read = [array for array, access in uses.items() if access is Access.READ]
    pages = [(page, access) for array, access in uses.items() for page in array.pages]
    with pager.working(), ExitStack() as held:
        pager.widen_ring(0, sum(page.size for page, _ in pages), "An adapter's factors")
        for count, array in enumerate(read, 1):
            array.announce(array.indices, kind)
            # Those that are updated already must not make room for the moments of the others.
            pager.expect(page for each in read[:count] for page in each.pages_for(each.indices))
            for index in array.indices:
                array.apply_updates(index)
        for array in uses:
            array.apply_factor()
        pager.gather(pages)
        leased = {
            array: [held.enter_context(array.lease(index, access)) for index in array.indices]
            for array, access in uses.items()
        }
        pager.expect(())  # The next uses are read while the caller works on these.
        yield leased


def apply_all_updates(arrays: Sequence[PagedArray]) -> None:
    waiting = [array for array in arrays if array.has_deferred_updates]
    for position, array in enumerate(waiting):
        with array.pager.working():
            soon = waiting[position : position + _ACCESSES_AHEAD]
            ahead = (page for each in soon for page in each.pages_for(sorted(each._deferred)))
            array.pager.expect(ahead)
            for index in array.indices:
                array.apply_updates(index)
