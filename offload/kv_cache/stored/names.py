"""Names the files of a sequence by digests of everything that their contents depend on."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from offload.kv_cache.stored.file_format import VERSION

SEGMENT_TOKENS = 256
SEGMENT, STATE = "kv", "state"  # the endings of the two kinds of file


class Name(NamedTuple):
    """A file that holds the keys and values of a segment's first tokens, or the states after."""

    parent: str  # the digest of all that precedes the segment
    tokens: int
    digest: str  # of that, and of these tokens
    kind: str

    def __str__(self) -> str:
        return f"{self.parent}-{self.tokens}-{self.digest}.{self.kind}"

    @classmethod
    def parse(cls, text: str) -> "Name":
        parent, tokens, digest, kind = text.replace(".", "-").split("-")
        return cls(parent, int(tokens), digest, kind)


class Chain:
    """A sequence's digests. The first covers the model and the scope, and each of the others the
    one before it and a segment's tokens."""

    def __init__(self, identity: str, scope: Hashable, ids: Sequence[int] | np.ndarray) -> None:
        self.ids = np.asarray(ids, dtype="<i8")
        self._parents = [_digest(ascii((VERSION, identity, _checked(scope))).encode())]
        for end in range(SEGMENT_TOKENS, len(ids), SEGMENT_TOKENS):
            self._parents.append(self.name(end, SEGMENT).digest)

    @property
    def segments(self) -> list[range]:
        length = len(self.ids)
        return [range(e, min(length, e + SEGMENT_TOKENS)) for e in range(0, length, SEGMENT_TOKENS)]

    def name(self, end: int, kind: str) -> Name:
        """Returns the name of the file that ends after so many tokens."""
        index = (end - 1) // SEGMENT_TOKENS
        parent, ids = self._parents[index], self.ids[index * SEGMENT_TOKENS : end]
        return Name(parent, len(ids), _digest(parent.encode() + ids.tobytes()), kind)

    def neighbours(self, files: Iterable[str]) -> Iterator[tuple[range, list[Name]]]:
        """Yields each segment, with the files that follow the same tokens as it does."""
        parents, found = set(self._parents), defaultdict(list)
        for each in files:
            if (parent := each.partition("-")[0]) in parents:
                found[parent].append(Name.parse(each))
        return zip(self.segments, (found[each] for each in self._parents), strict=False)

    def passes_through(self, segment: range, name: Name) -> bool:
        """Whether the sequence has all the tokens of this neighbour of the segment."""
        is_inside = 0 < name.tokens <= len(segment)
        return is_inside and self.name(segment.start + name.tokens, name.kind) == name


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _checked(scope: Hashable) -> Hashable:
    """Refuses a scope whose repr might not tell it from another in a later process."""
    if type(scope) is tuple:
        return tuple(map(_checked, scope))
    if scope is not None and type(scope) not in (str, bytes, int):
        raise TypeError(f"A {type(scope).__name__} cannot be part of a stored prefix's scope")
    return scope
