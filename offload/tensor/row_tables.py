"""Gives a native kernel the rows of several matrices at once, and those of their gradients.

Pages are not adjacent, so a kernel gets a table with the address of each float32 row. A matrix
that does not lie in RAM as such rows is copied. No memory may be claimed while the tables are in
use, since a claim can move pages.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, cast

import torch

from offload.base.accumulating import is_accumulating
from offload.devices.interface import CPU
from offload.hybrid.paged_matmul import Rows, is_in_backward
from offload.memory.paging.page import Access
from offload.memory.paging.paged_array import PagedArray, lease_together
from offload.tensor.gradients import gradient_rows, trained_owner
from offload.tensor.offloaded import OffloadedTensor


class Factor(NamedTuple):
    """A matrix, whose rows a kernel reads, or whose columns it reads as rows."""

    parameter: torch.Tensor
    by_columns: bool = False

    def pages(self) -> PagedArray | None:
        """Returns its pages, if a kernel on the CPU can use them as they are."""
        matrix = self.parameter
        if not isinstance(matrix, OffloadedTensor) or not (found := matrix.paged_rows()):
            return None
        array, is_transposed = found[0].array, found[1]
        is_as_stored = matrix.is_whole and is_transposed == self.by_columns
        return array if is_as_stored and not (array.pager.link or array.perturbation) else None

    @property
    def version(self) -> int:
        """A number that changes when the matrix does."""
        matrix = self.parameter
        found = matrix.paged_rows() if isinstance(matrix, OffloadedTensor) else None
        return found[0].array.version if found else matrix._version

    def wants_gradient(self) -> bool:
        """Autograd drops a gradient that was not asked for, but does not see one go to pages."""
        matrix = self.parameter
        return is_accumulating(matrix) if trained_owner(matrix) is matrix else matrix.requires_grad

    def copy(self) -> torch.Tensor:
        matrix = self.parameter
        values = matrix.read(CPU) if isinstance(matrix, OffloadedTensor) else matrix.detach()
        return (values.t() if self.by_columns else values).to(CPU, torch.float32).contiguous()


class GradientRows(NamedTuple):
    """Where a kernel puts a factor's gradient."""

    addresses: torch.Tensor
    is_blank: bool  # If so, every row must be overwritten. Otherwise the kernel adds to the rows.
    factor: Factor
    plain: torch.Tensor | None  # the rows, unless they are pages of the parameter's `.grad`

    def for_autograd(self) -> torch.Tensor | None:
        """Returns what a function's `backward` should return for the parameter."""
        if self.plain is None:
            return None
        parameter, by_columns = self.factor
        return (self.plain.t() if by_columns else self.plain).to(parameter.device, parameter.dtype)


@contextmanager
def reading_rows(factors: Sequence[Factor]) -> Iterator[list[torch.Tensor]]:
    """Yields a table for each factor, as a tensor of int64."""
    with _tables(factors, [False] * len(factors)) as (tables, _):
        yield tables


@contextmanager
def rows_and_gradients(
    factors: Sequence[Factor],
) -> Iterator[tuple[list[torch.Tensor], list[GradientRows | None]]]:
    """Yields the tables, and the rows of the gradient of each factor that wants one."""
    with _tables(factors, [each.wants_gradient() for each in factors]) as found:
        yield found


@contextmanager
def _tables(
    factors: Sequence[Factor], are_trained: Sequence[bool]
) -> Iterator[tuple[list[torch.Tensor], list[GradientRows | None]]]:
    arrays = [each.pages() for each in factors]
    copies = [None if array else each.copy() for each, array in zip(factors, arrays, strict=True)]
    targets = [
        _gradient_pages(each.parameter) if array and is_trained else None
        for each, array, is_trained in zip(factors, arrays, are_trained, strict=True)
    ]
    blank = [each for each in targets if each and all(map(each.is_blank, each.indices))]
    uses = {each: Access.READ for each in arrays if each}
    uses |= {each: Access.OVERWRITE if each in blank else Access.UPDATE for each in targets if each}
    with lease_together(uses, (is_in_backward(), any(are_trained))) as leased:
        tables: list[torch.Tensor] = []
        gradients: list[GradientRows | None] = []
        for factor, array, copy, target, is_trained in zip(
            factors, arrays, copies, targets, are_trained, strict=True
        ):
            pieces = leased[array] if array else [cast(torch.Tensor, copy)]
            tables.append(_addresses(pieces))
            if target:
                rows = GradientRows(_addresses(leased[target]), target in blank, factor, None)
            elif is_trained:
                plain = pieces[0].new_empty((len(tables[-1]), pieces[0].shape[1]))
                rows = GradientRows(_addresses([plain]), True, factor, plain)
            gradients.append(rows if is_trained else None)
        yield tables, gradients
        for target in filter(None, targets):
            for index, page in enumerate(leased[target]):
                target.note_squares(index, page)


def _gradient_pages(parameter: torch.Tensor) -> PagedArray | None:
    """Returns the pages of `.grad`, unless autograd must see the gradient whole."""
    if trained_owner(parameter) is not parameter:
        return None
    assert isinstance(parameter, OffloadedTensor)
    array = parameter.paged()
    with array.pager.working():
        return gradient_rows(parameter, Rows(array, 0, array.rows)).array


def _addresses(pieces: Sequence[torch.Tensor]) -> torch.Tensor:
    def of(rows: torch.Tensor) -> torch.Tensor:
        start = rows.data_ptr()
        return torch.arange(start, start + rows.nbytes, rows[0].nbytes, device=CPU)

    return torch.cat([*map(of, pieces)])
