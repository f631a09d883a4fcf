"""The contract between a budget and everything that grows and shrinks with it."""

from offload.memory.resident_sets import Demand


class Client:
    """Holds as much of a tier as it is allowed. Sizes are in bytes, and the defaults hold nothing.

    Its methods run under the governor's lock. An exception, Ctrl-C included, may leave it in any
    state, so the governor calls `recover` before it is used again.
    """

    least = 0  # the allowance without which it cannot work

    @property
    def total(self) -> int:
        """The size of all the weights that it could keep."""
        return 0

    @property
    def held_bytes(self) -> int:
        """What it holds now, `far_bytes` included."""
        return 0

    @property
    def far_bytes(self) -> int:
        return 0

    @property
    def taken(self) -> tuple[int, int]:
        """The bytes of its own tier and of the far tier that later clients must not be offered."""
        return self.held_bytes - self.far_bytes, self.far_bytes

    def ready_bytes(self) -> int:
        """Returns the held bytes that have been written, which the system counts as used."""
        return self.held_bytes

    def bytes_within(self, allowance: int) -> int:
        """Returns the most that it would keep with this allowance."""
        return max(0, min(allowance, self.total))

    def dense_share(self, allowance: int, dense: Demand) -> int:
        """Returns what it leaves to the dense weights of an allowance that it shares with them."""
        return allowance

    def resize(self, near: int, far: int = 0, spare: int = 0) -> None:
        """From now on it holds at most `near` bytes of its own tier, and `far` of the far tier.
        `spare` is what would be left of them if every weight were resident."""

    def hold(self, is_holding: bool) -> None:
        """Lets go of what it holds for a block. With `is_holding`, it then holds what is used until
        the next call, since several passes will use that in turn."""

    def recover(self) -> None:
        """Becomes consistent again, wherever its work was cut short."""

    def close(self) -> None:
        """Frees all that it holds."""


NO_CACHE = Client()
