"""What is kept of a sequence, so that another that begins alike can start from there."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from offload.kv_cache import blocks
from offload.kv_cache.blocks import Run
from offload.kv_cache.saved_index import SavedRows, SavedTails
from offload.kv_cache.saved_states import SavedStates

LEAST_TOKENS = 32  # Fewer are computed again as quickly as they are restored.
_MOST_CHUNK_ENDS = 2

Mark = dict[int, SavedStates | SavedTails]  # the states that cannot be cut back, by layer


class Match(NamedTuple):
    """How much of a prompt has been computed before."""

    shared: int = 0  # the longest start that some sequence had
    usable: int = 0  # how many tokens of that can be restored


@dataclass(eq=False)
class Prefix:
    """What has been kept of one sequence."""

    runs: dict[int, list[Run]] = field(default_factory=dict)  # by layer, from its first token
    # A recurrent state cannot be cut back, so it is of use only at the length where it was saved.
    marks: dict[int, Mark] = field(default_factory=dict)
    rows: dict[tuple[int, str], SavedRows] = field(default_factory=dict)  # of indexers, by layer
    windows: tuple[int | None, ...] = ()  # of each layer that the cache had
    chunk_ends: set[int] = field(default_factory=set)  # the marks that lie at no boundary

    def cut(self, length: int) -> "Prefix":
        runs = {index: blocks.first_tokens(each, length) for index, each in self.runs.items()}
        marks = {place: each for place, each in self.marks.items() if place <= length}
        rows = {key: each.cut(length) for key, each in self.rows.items()}
        return Prefix(runs, marks, rows, self.windows, self.chunk_ends & marks.keys())

    def thin_marks(self, most: int) -> None:
        """Keeps at most so many marks, and of those at the ends of chunks only the last."""
        self.chunk_ends -= (old := set(sorted(self.chunk_ends)[:-_MOST_CHUNK_ENDS]))
        self.marks = {each: self.marks[each] for each in thinned(self.marks.keys() - old, most)}
        self.chunk_ends &= self.marks.keys()


def thinned(places: set[int], most: int) -> list[int]:
    """Returns the first and the last place, and others up to `most` in all. They lie closer towards
    the end, so that the way back to one stays a small part of what must be computed anyway."""
    kept = sorted(places)

    def loss(index: int) -> float:
        return (kept[index] - kept[index - 1]) / (kept[-1] - kept[index - 1])

    while len(kept) > max(2, most):
        del kept[min(range(1, len(kept) - 1), key=loss)]
    return kept


def shared_length(one: Sequence[int] | np.ndarray, other: Sequence[int] | np.ndarray) -> int:
    """Returns the length of the longest common prefix."""
    length = min(len(one), len(other))
    differs = np.flatnonzero(np.asarray(one[:length]) != np.asarray(other[:length]))
    return int(differs[0]) if len(differs) else length
