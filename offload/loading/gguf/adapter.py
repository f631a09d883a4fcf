"""Reads a LoRA in llama.cpp's format, as factors for a model's own matrices."""

import math
from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

import torch

from offload.base.errors import CheckpointError
from offload.loading.gguf.placing import Piece, Placement
from offload.loading.gguf.tensors import read_rows
from offload.loading.gguf.unadapted import is_adapted_by_llama_cpp
from offload.storage.checkpoint import Checkpoint
from offload.storage.files import StoredTensor

# The others describe the adapter, or tell its user how to prompt.
_FOLLOWED_KEYS = ("adapter.type", "adapter.lora.alpha")
_INERT_KEYS = ("adapter.lora.task_name", "adapter.lora.prompt_prefix")


class _Pair(NamedTuple):
    """The two factors of one of the base's tensors, and one piece of the model that lies in it."""

    piece: Piece
    a: StoredTensor  # [..., rank, columns]
    b: StoredTensor  # [..., rows, rank]

    @property
    def rank(self) -> int:
        return self.b.shape[-1]


def require_lora(adapter: Checkpoint) -> None:
    name, keys = adapter.files[0].name, adapter.metadata
    if (str(keys.get("general.type")), str(keys.get("adapter.type"))) != ("adapter", "lora"):
        raise CheckpointError(f"{name} is a GGUF, but not that of a LoRA.")
    for key in keys:
        if key.startswith("adapter.") and key not in (*_FOLLOWED_KEYS, *_INERT_KEYS):
            raise CheckpointError(f"{name} has the key {key[:80]!r}, which offload cannot follow.")
    alpha = keys.get("adapter.lora.alpha", 0.0)
    if type(alpha) is not float or not math.isfinite(alpha):
        raise CheckpointError(f"The adapter.lora.alpha of {name} is not a number.")


class PlacedAdapter:
    """An adapter's file that has been checked against its base's."""

    def __init__(self, adapter: Checkpoint, placement: Placement) -> None:
        self._name, self._alpha = adapter.files[0].name, adapter.metadata.get("adapter.lora.alpha")
        self._placement, self._pairs = placement, defaultdict[str, list[_Pair]](list)
        if (own := str(adapter.metadata.get("general.architecture"))) != placement.architecture:
            raise CheckpointError(
                f"{self._name} is for a {own[:40]} model, and the base is a "
                f"{placement.architecture} model."
            )
        left = dict(adapter.tensors)
        for name, pieces in placement.pieces.items():
            if left.keys() >= {f"{name}.lora_a", f"{name}.lora_b"}:
                a, b = left.pop(f"{name}.lora_a"), left.pop(f"{name}.lora_b")
                self._require_fit(name, a, b)
                for piece in pieces:
                    self._pairs[piece.name].append(_Pair(piece, a, b))
        if left or not self._pairs:
            what = (
                f"{next(iter(left))!r}, for which the base has no place" if left else "no factors"
            )
            raise CheckpointError(f"{self._name} has {what}.")

    @cached_property
    def ranks(self) -> dict[str, int]:
        """The rank of each of the model's tensors that it adapts."""
        return {name: sum(e[0].rank for e in groups) for name, groups in self._groups.items()}

    def factors(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns [matrices, rank, rows] and [matrices, rank, columns] for a tensor, scaled."""
        *stack, rows, columns = self._pairs[name][0].piece.wanted.target.shape
        left, right = (torch.zeros(math.prod(stack), self.ranks[name], n) for n in (rows, columns))
        used = 0
        for group in self._groups[name]:
            ranks = slice(used, used := used + group[0].rank)
            for pair in group:
                self._fill(pair, left[:, ranks], right[:, ranks])
        if not (left.isfinite().all() and right.isfinite().all()):
            raise CheckpointError(f"{self._name} has values for {name} that are not finite.")
        return left, right

    @cached_property
    def _groups(self) -> dict[str, list[list[_Pair]]]:
        """The pairs of a group share their ranks. Those of experts' gate and up rows do if their
        A is the same, as it is where they were trained as one matrix."""
        groups = {name: [[each] for each in pairs] for name, pairs in self._pairs.items()}
        for name, (first, *others) in self._pairs.items():
            if others and all(_have_one_a(first, each) for each in others):
                groups[name] = [[first, *others]]
        return groups

    def _fill(self, pair: _Pair, left: torch.Tensor, right: torch.Tensor) -> None:
        scale, length = self._alpha / pair.rank if self._alpha else 1, left.shape[2]
        for first, matrix in pair.piece.matrices():
            number = first // pair.b.shape[-2]
            a = read_rows(pair.a, range(number * pair.rank, (number + 1) * pair.rank))
            b = read_rows(pair.b, range(first, first + len(matrix))).t() * (scale / matrix.factor)
            index = int(matrix.rows[0]) // length
            left[index][:, matrix.rows % length] = a if matrix.is_transposed else b
            right[index][:, matrix.columns] = b if matrix.is_transposed else a

    def _require_fit(self, name: str, a: StoredTensor, b: StoredTensor) -> None:
        placement = self._placement
        if not is_adapted_by_llama_cpp(placement.architecture, name):
            raise CheckpointError(f"{self._name} adapts {name}, which offload does not follow.")
        shape, rank = placement.shapes[name], b.shape[-1]
        *stack, rows, columns = shape if len(shape) > 1 else (1, *shape)
        if not rank or (a.shape, b.shape) != ((*stack, rank, columns), (*stack, rows, rank)):
            raise CheckpointError(f"{self._name} was made for another model: {name} does not fit.")


def _have_one_a(one: _Pair, other: _Pair) -> bool:
    first, second = one.piece.selection(), other.piece.selection()
    if first.is_transposed or second.is_transposed or one.a.shape != other.a.shape:
        return False
    count = math.prod(one.a.shape[:-1])
    runs = (range(start, start + one.rank) for start in range(0, count, one.rank))
    return torch.equal(first.columns, second.columns) and all(
        torch.equal(read_rows(one.a, each), read_rows(other.a, each)) for each in runs
    )
