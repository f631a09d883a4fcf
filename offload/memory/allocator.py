"""First-fit allocation of ranges."""

import bisect


class FreeList:
    """The free parts of `capacity` bytes. `allocate` returns an offset, or None without room."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._gaps = [(0, capacity)]  # (start, end), in order and never touching

    def allocate(self, nbytes: int) -> int | None:
        for index, (start, end) in enumerate(self._gaps):
            if end - start >= nbytes:
                rest = [(start + nbytes, end)] if end - start > nbytes else []
                self._gaps[index : index + 1] = rest
                return start
        return None

    def resize(self, capacity: int) -> None:
        """Changes the capacity. Whatever lies past the new one must be free."""
        if capacity > self.capacity:
            self.free(self.capacity, capacity - self.capacity)
        self._gaps = [(start, min(end, capacity)) for start, end in self._gaps if start < capacity]
        self.capacity = capacity

    def free(self, start: int, nbytes: int) -> None:
        end = start + nbytes
        first = last = bisect.bisect(self._gaps, (start, end))
        if first > 0 and self._gaps[first - 1][1] == start:
            first -= 1
            start = self._gaps[first][0]
        if last < len(self._gaps) and self._gaps[last][0] == end:
            end = self._gaps[last][1]
            last += 1
        self._gaps[first:last] = [(start, end)]
