"""What a batch is asked for, and where it sends the answer."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from offload.decoding.batching.reservations import Reservation
from offload.engine.images.placed import PromptImages
from offload.integrations.vision import Features
from offload.kv_cache.prefix import Prefix
from offload.kv_cache.rollback import Rollback


class Token(NamedTuple):
    """A chosen token, with the log-probabilities that were asked for."""

    id: int
    logprob: float | None = None
    likeliest: tuple[tuple[int, float], ...] = ()
    finish_reason: str | None = None  # set if the generation config ends the answer with it


class Ending(NamedTuple):
    """Why an answer ended, and after how many tokens."""

    reason: str  # "stop", "length", "context", "budget", "cancelled" or "error"
    tokens: int
    cached_tokens: int
    error: Exception | None = None


class Answerer(Protocol):
    """Chooses and receives a request's tokens. It is called on the batch's thread."""

    temperature: float

    def choose(self, ids: list[int], logits: torch.Tensor) -> Token: ...

    def accept(self, token: Token) -> bool:
        """Takes a token, and returns False if the answer ends with it."""

    def count_allowed(self, draft: list[int]) -> int:
        """Returns how many of these tokens could come next without ending the answer. It changes
        nothing, and an error either way costs only time."""

    def end(self, ending: Ending) -> None: ...


@dataclass(eq=False)
class Request:
    """A prompt to answer. Once it is submitted, other threads may set only `is_cancelled`."""

    ids: list[int]  # the prompt, and then the answer
    most_tokens: int | None
    answerer: Answerer
    scope: Hashable = None  # Only requests of one scope share prefixes, or wait for one another's.
    memory: Reservation | None = None  # what it holds outside the passes
    # One for each token of the prompt, if a token's id does not say all that it stands for. An
    # image's placeholder has a negative 64-bit digest of the image, and any other token its id.
    prompt_keys: Sequence[int] = ()
    images: PromptImages | None = None
    is_cancelled: bool = False
    answered: int = 0
    first_token_time: float | None = None  # Both times are by `time.perf_counter`.
    last_token_time: float = 0
    cached_tokens: int | None = None  # known once it has been admitted
    expected_unread: int | None = None  # an estimate of `unread` while it waits
    cache: Any = None
    read: int = 0  # the tokens that the cache holds
    lacking: int = 0  # tokens of the answer that a rollback took from the cache, to be read again
    rollback: Rollback | None = None  # set while it has draft tokens now and then
    prefix: Prefix = field(default_factory=Prefix)
    stops: tuple[int, ...] = ()  # lengths at which its recurrent states are to be saved
    runs_alone: bool = False
    adapter: str | None = None  # the name of one of the model's, which its scope must tell apart
    # If set, it is given the prompt's tokens in order, with the logits that predict them.
    score: Callable[[list[int], torch.Tensor], object] | None = None
    next_scored: int = 1  # the place of the first token that `score` has not had
    features: Sequence[Features] = ()  # of the images that it is reading

    def __post_init__(self) -> None:
        if self.images:
            self.prompt_keys = self.images.keys

    @property
    def keys(self) -> list[int]:
        """What prefixes are compared by, one for each token."""
        return [*self.prompt_keys, *self.ids[len(self.prompt_keys) :]]

    @property
    def unread(self) -> int:
        return len(self.ids) - self.read

    @property
    def is_scoring(self) -> bool:
        """Whether it needs the logits of every token that it reads."""
        return bool(self.score) and not self.answered and self.next_scored < len(self.ids)

    @property
    def is_decoding(self) -> bool:
        return self.unread == 1 + self.lacking and self.read > 0

    def note_token(self) -> None:
        """Counts a token of the answer, and records when it was chosen."""
        self.last_token_time = time.perf_counter()
        self.first_token_time = self.first_token_time or self.last_token_time
        self.answered += 1

    def drop_cache(self) -> None:
        self.cache, self.rollback, self.prefix = None, None, Prefix()
        self.read, self.lacking, self.features = 0, 0, ()
