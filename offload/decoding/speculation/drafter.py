"""What the speculator asks of any source of draft tokens."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from offload.decoding.speculation.tree import Node, Odds
from offload.hybrid.planning.speculation import Sizer

ALL_ROWS = slice(None)  # A pass has only one text.


class TreeRequest(NamedTuple):
    """What a drafter needs to know to grow one tree."""

    odds: Odds
    sizer: Sizer
    most_depth: int
    is_chain: bool  # only the likeliest line will be checked
    temperature: float  # 0 if decoding is greedy


class Drafter(Protocol):
    """Follows a text token by token, and proposes how it goes on."""

    name: str

    def begin(self, prompt: list[int]) -> None: ...

    def append(self, token: int) -> None: ...

    def grow(self, root: Node, request: TreeRequest) -> None:
        """Adds draft tokens under the latest token."""

    def note_pass(self, nodes: Sequence[Node]) -> None:
        """Follows a pass of the target, whose last tokens were these. The first is the root."""

    def forget(self) -> None:
        """Frees what grows with the text. It may be called from a finalizer."""


class NetworkDrafter(Drafter, Protocol):
    """A drafter that runs a head or a small model, which several texts can share."""

    def fork(self) -> "NetworkDrafter":
        """Returns a drafter for one more text, which claims its own memory from the budget."""

    def listen(self, rows: slice | None) -> None:
        """Says which tokens of the target's next passes are those of its text, if any are."""
