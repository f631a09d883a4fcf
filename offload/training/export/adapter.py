"""Writes a LoRA as the file that llama.cpp takes with `--lora`."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch
from gguf import GGUFValueType

from offload.base.errors import UsageError
from offload.loading.gguf.placing import Piece, Placement
from offload.loading.gguf.unadapted import is_adapted_by_llama_cpp
from offload.training.export.factors import PlacedLora, Update
from offload.training.export.writing import SLICE_BYTES, Entry, Key, encoded, write_gguf
from offload.training.lora_reading import StoredLora


class AdapterExport:
    """An adapter that llama.cpp would apply as PEFT does. Any other is refused."""

    def __init__(self, stored: StoredLora, placement: Placement) -> None:
        self._lora, self._architecture = PlacedLora(stored, placement), placement.architecture
        targets = self._lora.targets
        # llama.cpp scales each pair by alpha over its rank. Where PEFT does not, B makes up for it.
        alphas = Counter(each.scale * each.rank for each in stored.targets if each.scale)
        self._alpha = float(numpy.float32(alphas.most_common(1)[0][0] if alphas else 1))
        self._pairs = {
            name: _Pair(self._lora, adapted, placement.shapes[name], self._alpha)
            for name, pieces in placement.pieces.items()
            if (adapted := [each for each in pieces if each.name in targets])
        }
        ignored = []
        for name in [e for e in self._pairs if not is_adapted_by_llama_cpp(self._architecture, e)]:
            # A factor that training never reached, such as an indexer's, is still zero.
            pieces = self._pairs.pop(name).pieces
            ignored += [each.name for each in pieces if self._lora.changes(each.name)]
        if ignored:
            kinds = dict.fromkeys(re.sub(r"^.*?\.\d+\.|\.weight$", "", each) for each in ignored)
            raise UsageError(
                f"In a {self._architecture} model, llama.cpp would silently ignore what "
                f"{stored.files.name} adds to {', '.join(kinds)}. Merge it instead, with `offload "
                "merge --output NAME.gguf`, or train it without those."
            )

    @property
    def needed_bytes(self) -> int:
        return self._lora.held_bytes + SLICE_BYTES

    def write(self, path: Path, dtype: torch.dtype, is_private: bool) -> list[Entry]:
        keys = {
            "general.type": Key("adapter", GGUFValueType.STRING),
            "adapter.type": Key("lora", GGUFValueType.STRING),
            "adapter.lora.alpha": Key(self._alpha, GGUFValueType.FLOAT32),
        }
        entries = [e for name, pair in self._pairs.items() for e in pair.entries(name, dtype)]
        write_gguf(path, self._architecture, keys, entries, is_private)
        return entries


class _Pair:
    """The two factors for one tensor of the file. Where that joins several adapted matrices, as a
    fused attn_qkv does, each gets ranks of its own, and B is zero elsewhere."""

    def __init__(
        self, lora: PlacedLora, pieces: list[Piece], shape: tuple[int, ...], alpha: float
    ) -> None:
        self._lora, self.pieces, self._alpha = lora, pieces, alpha
        *self._stack, self._rows, self._columns = shape if len(shape) > 1 else (1, *shape)
        ranks = Counter[int]()
        for piece in pieces:
            for first, matrix in piece.matrices():
                if first % self._rows + len(matrix) > self._rows:
                    raise UsageError(f"llama.cpp has {piece.name} in groups, and cannot adapt it.")
                ranks[first // self._rows] += lora.targets[piece.name].rank
        self._rank = max(ranks.values())

    def entries(self, name: str, dtype: torch.dtype) -> Iterator[Entry]:
        for suffix, shape, make in (
            ("lora_a", (self._rank, self._columns), self._a),
            ("lora_b", (self._rows, self._rank), self._b),
        ):
            slices = partial(self._slices, name, make, dtype)
            yield Entry(f"{name}.{suffix}", (*self._stack, *shape), dtype, slices)

    def _slices(
        self, name: str, make: Callable[..., torch.Tensor], dtype: torch.dtype
    ) -> Iterator[numpy.ndarray[Any, Any]]:
        placed = (
            (first, update)
            for piece in self.pieces
            for (first, _), update in zip(piece.matrices(), self._lora.updates(piece), strict=True)
        )
        groups = itertools.groupby(placed, lambda each: each[0] // self._rows)
        adapted, group = next(groups)
        for index in range(math.prod(self._stack)):
            own = []
            if index == adapted:
                own = [(first % self._rows, update) for first, update in group]
                adapted, group = next(groups, (-1, group))
            yield encoded(name, make(own), dtype).numpy()

    def _a(self, updates: list[tuple[int, Update]]) -> torch.Tensor:
        found = [update.a for _, update in updates]
        return torch.cat([*found, torch.zeros(self._rank - sum(map(len, found)), self._columns)])

    def _b(self, updates: list[tuple[int, Update]]) -> torch.Tensor:
        out, used = torch.zeros(self._rows, self._rank), 0
        for first, (a, b, scale) in updates:
            out[first : first + len(b), used : used + len(a)] = b * (
                scale * self._rank / self._alpha
            )
            used += len(a)
        return out
