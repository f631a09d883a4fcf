"""What a batch is asked for, and where it sends the answer."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from offload.decoding.batching.reservations import Reservation
from offload.engine.prefix_cache import Prefix


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    likeliest: tuple[tuple[int, float], ...] = ()
    finish_reason: str | None = None  # set if the generation config ends the answer with it


class Ending(NamedTuple):
    reason: str  # "stop", "length", "context", "budget", "cancelled" or "error"
    tokens: int
    cached_tokens: int
    error: Exception | None = None


class Answerer(Protocol):
    """Called on the batch's thread."""

    temperature: float

    def choose(self, ids: list[int], logits: torch.Tensor) -> Token: ...

    def accept(self, token: Token) -> bool:
        """False if the answer ends with it."""

    def end(self, ending: Ending) -> None: ...


@dataclass(eq=False)
class Request:
    """Any thread may set `is_cancelled`. The other fields are the batch's once it is submitted."""

    ids: list[int]  # the prompt, and then the answer
    most_tokens: int | None
    answerer: Answerer
    scope: Hashable = None  # Only requests of one scope share prefixes, or wait for one another's.
    memory: Reservation | None = None  # what it holds outside the passes
    is_cancelled: bool = False
    answered: int = 0
    cached_tokens: int | None = None  # known once it has been admitted
    expected_unread: int | None = None  # while it waits, by the prefixes kept when first asked
    cache: Any = None
    read: int = 0  # the tokens that the cache holds
    prefix: Prefix = field(default_factory=Prefix)
    stops: tuple[int, ...] = ()  # lengths at which its recurrent states are to be saved
    runs_alone: bool = False

    @property
    def unread(self) -> int:
        return len(self.ids) - self.read

    @property
    def is_decoding(self) -> bool:
        return self.unread == 1 and self.read > 0

    def drop_cache(self) -> None:
        self.cache, self.read, self.prefix = None, 0, Prefix()
