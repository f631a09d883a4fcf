"""What the prefix cache keeps of a layer's indexer, in KV blocks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from offload.kv_cache import blocks
from offload.kv_cache.blocks import Run
from offload.kv_cache.indexed import IndexedLayer
from offload.memory.paging.page import Role
from offload.memory.paging.pager import Pager


class SavedRows(NamedTuple):
    """The rows of one stream's complete groups, which never change. Prefixes share them."""

    group_size: int
    runs: Sequence[Run] = ()

    def cut(self, length: int) -> "SavedRows":
        return self._replace(runs=blocks.first_tokens(self.runs, length // self.group_size))

    def extended(self, pager: Pager, rows: torch.Tensor, length: int) -> "SavedRows":
        """Adds those that it lacks of a stream that has seen `length` tokens."""
        new = rows[:, blocks.tokens_of(self.runs) : length // self.group_size]
        return self._replace(runs=[*self.runs, *_seal(pager, new)])


class SavedTails(NamedTuple):
    """A snapshot of a layer's unfinished groups. Like a recurrent state, it cannot be cut back."""

    runs: dict[str, list[Run]]

    @classmethod
    def of(cls, layer: IndexedLayer, pager: Pager) -> "SavedTails":
        return cls({name: _seal(pager, each) for name, each in layer.compression_tails.items()})

    @property
    def nbytes(self) -> int:
        return sum(map(blocks.bytes_of, self.runs.values()))

    @property
    def fixed_bytes(self) -> int:
        return self.nbytes

    def restore(self, layer: IndexedLayer) -> None:
        layer.compression_tails.update({name: _read(each) for name, each in self.runs.items()})


def has_tails(layer: Any) -> bool:
    return isinstance(layer, IndexedLayer) and bool(layer.compression_tails)


def restore_rows(layer: IndexedLayer, name: str, saved: SavedRows) -> None:
    layer.group_sizes[name] = saved.group_size
    if saved.runs:
        layer.compressed_states[name] = _read(saved.runs)


def _seal(pager: Pager, rows: torch.Tensor) -> list[Run]:
    return blocks.seal(pager, (rows.transpose(0, 1),), Role.PREFIXES, is_rounded=False)


def _read(runs: Sequence[Run]) -> torch.Tensor:
    (form,) = runs[0].kv_block.forms
    rows = torch.empty((blocks.tokens_of(runs), *form.shape), dtype=form.dtype, device=form.device)
    blocks.copy_out(runs, 0, (rows,))
    return rows.transpose(0, 1)
