"""LoRA's arithmetic for a pass whose tokens have different adapters, in torch and for the core."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from offload.base import native
from offload.formats.native_table import format_number

NO_ADAPTER = 0  # The adapters are numbered from 1.


class Factors(NamedTuple):
    """One adapter's factors. For a stack, the experts are one more leading dimension."""

    a: torch.Tensor  # [rank, inputs]
    b: torch.Tensor  # [rank, outputs]
    scale: float

    @classmethod
    def of_stack(
        cls, lora_a: torch.Tensor, lora_b: torch.Tensor, rank: int, scale: float, is_reversed: bool
    ) -> "Factors":
        """Returns views of PEFT's two matrices. If `is_reversed`, lora_B meets the inputs."""
        # lora_A has each expert's ranks together, and lora_B each rank's experts.
        a, b = lora_a.unflatten(0, (-1, rank)), lora_b.t().unflatten(0, (rank, -1)).transpose(0, 1)
        return cls(b, a, scale) if is_reversed else cls(a, b, scale)

    def of_expert(self, index: int) -> "Factors":
        return Factors(self.a[index], self.b[index], self.scale)

    def apply(self, x: torch.Tensor) -> torch.Tensor:
        """Returns what they add to the products of these rows."""
        return (x @ self.a.to(x).t()).mul_(self.scale) @ self.b.to(x)


@dataclass(frozen=True, eq=False)
class Lora:
    """What the adapters add to one matrix, or to each of a stack."""

    inputs: int
    outputs: int
    by_adapter: Sequence[Factors | None]

    @cached_property
    def core(self) -> Any:
        """The same for the native core. It points into the factors, which must be in RAM and have
        contiguous rows."""
        listed = [
            (_placed(e.a), _placed(e.b), format_number(e.a.dtype), e.a.shape[-2], e.scale)
            if e
            else ((0, 0, 0), (0, 0, 0), 0, 0, 0.0)
            for e in self.by_adapter
        ]
        return native.core.Lora(self.inputs, self.outputs, listed)


def _placed(factor: torch.Tensor) -> tuple[int, int, int]:
    """Returns the LoraFactor of csrc/kernels/lora.h."""
    return (
        factor.data_ptr(),
        factor.stride(0) * factor.itemsize,
        factor.stride(-2) * factor.itemsize,
    )


@dataclass(frozen=True, eq=False)
class AdapterRows:
    """The number of each row's adapter. A single number is for any count of rows."""

    numbers: tuple[int, ...]

    @classmethod
    def of(cls, numbers: Sequence[int]) -> "AdapterRows":
        return cls(tuple(numbers if len(set(numbers)) > 1 else numbers[:1]) or (NO_ADAPTER,))

    @property
    def is_mixed(self) -> bool:
        return len(self.numbers) > 1

    @cached_property
    def used(self) -> frozenset[int]:
        return frozenset(self.numbers)

    @cached_property
    def table(self) -> torch.Tensor:
        """The AdapterRows of csrc/kernels/lora.h."""
        return torch.tensor((len(self.numbers), *self.numbers), dtype=torch.int32, device="cpu")

    @cached_property
    def runs(self) -> list[tuple[int, slice]]:
        """Each run of neighbouring rows that have one adapter, after the adapter's number."""
        numbers = self.numbers
        starts = [n for n in range(len(numbers)) if not n or numbers[n] != numbers[n - 1]]
        ends = [*starts[1:], None]
        return [(numbers[n], slice(n, end)) for n, end in zip(starts, ends, strict=True)]

    def narrow(self, start: int, count: int) -> "AdapterRows":
        return AdapterRows.of(self.numbers[start : start + count]) if self.is_mixed else self

    def uses(self, lora: Lora) -> bool:
        return any(lora.by_adapter[number] for number in self.used)


class ExpertsLora(NamedTuple):
    """What the adapters add to a layer's two stacks, for some tokens."""

    up: Lora
    down: Lora
    rows: AdapterRows

    def listed(self) -> tuple[Any, Any, int]:
        """Returns it as the core takes it. The core points into it."""
        return self.up.core, self.down.core, self.rows.table.data_ptr()

    def narrow(self, start: int, count: int) -> "ExpertsLora":
        return self._replace(rows=self.rows.narrow(start, count))

    def add(
        self, stack: Lora, expert: int, tokens: torch.Tensor, x: torch.Tensor, out: torch.Tensor
    ) -> None:
        """Adds to one expert's products. `x` and `out` have a row for each of `tokens`."""
        for number, own in self._split(tokens):
            if factors := stack.by_adapter[number]:
                out[own] += factors.of_expert(expert).apply(x[own])

    def _split(self, tokens: torch.Tensor) -> Iterator[tuple[int, Any]]:
        rows = self.rows
        for number in rows.used:
            yield number, rows.table[1:][tokens] == number if rows.is_mixed else slice(None)
