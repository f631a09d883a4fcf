"""A matrix or a stack that is described by which rows and columns it takes from another."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True, eq=False)
class Selection:
    """Takes a tensor's place while the converter's changes are made, so that none of it is read.

    It has the few methods of a tensor that those changes use on matrices. What it ends up as then
    serves for the weights, a few rows at a time, and for an adapter's factors.

    Attributes:
        rows: For each matrix, its rows of the source. They are counted through a whole stack.
        columns: The columns of the source, which are the same for all matrices.
        is_transposed: Whether each matrix has those rows as its columns.
    """

    rows: torch.Tensor
    columns: torch.Tensor
    is_transposed: bool = False
    factor: float = 1.0

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Selection":
        rows = torch.arange(math.prod(shape[:-1]), dtype=torch.int32).view(shape[:-1])
        return cls(rows, torch.arange(shape[-1], dtype=torch.int32))

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, rows = self.rows.shape
        sides = rows, len(self.columns)
        return (*stack, *(reversed(sides) if self.is_transposed else sides))

    @property
    def ndim(self) -> int:
        return self.rows.ndim + 1

    def __len__(self) -> int:
        return self.shape[0]

    def __mul__(self, factor: float) -> "Selection":
        return replace(self, factor=self.factor * factor)

    @property
    def mT(self) -> "Selection":
        return replace(self, is_transposed=not self.is_transposed)

    def index_select(self, axis: int, index: torch.Tensor) -> "Selection":
        if axis == self.ndim - (2 if self.is_transposed else 1):
            return replace(self, columns=self.columns[index])
        return replace(self, rows=self.rows.index_select(min(axis, self.rows.ndim - 1), index))

    def unflatten(self, axis: int, sizes: tuple[int, ...]) -> "Selection":
        assert not self.is_transposed
        return replace(self, rows=self.rows.unflatten(axis, sizes))

    def matrices(self) -> Iterator["Selection"]:
        return (replace(self, rows=each) for each in self.rows.reshape(-1, self.rows.shape[-1]))
