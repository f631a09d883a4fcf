"""The order of use, learned for reading ahead: each use remembers the one that followed it last."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self, TypeVar

Item = TypeVar("Item")


class Ordered:
    """A use that recurs in every pass, such as a matmul's read of its weight."""

    __slots__ = ("successor",)

    def __init__(self) -> None:
        self.successor: Self | None = None

    def onward(self) -> Iterator[Self]:
        """Yields this use and those that will follow if the order repeats, perhaps for ever."""
        use: Self | None = self
        while use is not None:
            yield use
            use = use.successor

    def upcoming(self, needs_of: Callable[[Self], Sequence[Item] | None]) -> Iterator[Item]:
        """Yields what those uses need. It ends where `needs_of` cannot tell and returns None, or
        after a whole cycle that needs nothing."""
        idle: set[Self] = set()
        use: Self | None = self
        while use is not None and use not in idle and (needs := needs_of(use)) is not None:
            if needs:
                idle.clear()
                yield from needs
            else:
                idle.add(use)
            use = use.successor


class UseOrder:
    """Learns the successors of one kind of use."""

    def __init__(self) -> None:
        self._last: Ordered | None = None

    def note(self, use: Ordered) -> bool:
        """Records a use. Returns False if another one was expected."""
        last, self._last = self._last, use
        if last is None or last.successor is use:
            return True
        last.successor = use
        return False


def assume_order(uses: Iterable[Ordered]) -> None:
    """Links the uses in this order, which holds until a `UseOrder` sees another."""
    for use, successor in itertools.pairwise(uses):
        use.successor = successor
