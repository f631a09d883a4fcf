"""Runs an embedding model over the texts that wait, many in each pass."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from offload.base.errors import BudgetError
from offload.decoding.batching.batcher import Batcher
from offload.decoding.batching.request import Request
from offload.decoding.batching.reuse import ReuseSettings
from offload.decoding.batching.scheduling import MOST_SEQUENCES
from offload.hybrid.planning.pass_seconds import PassSeconds

_CANDIDATES = 1024  # A pass chooses among this many texts at the front of the queue.
_MOST_PADDED = 1.5  # A pass may hold this many times its texts' own tokens.


@dataclass(eq=False)
class EmbeddingRequest(Request):
    """A text to embed. Its answerer is only told when it has ended."""

    vector: torch.Tensor | None = None


class Embedder(Batcher):
    """A batch whose requests each need one pass, and no cache."""

    def __init__(
        self,
        model: Any,
        costs: PassSeconds,
        pool: Callable[[torch.Tensor], torch.Tensor],
        batch_size: int | None = None,
    ) -> None:
        super().__init__(model, costs, None, batch_size, reusing=ReuseSettings(limit_bytes=0))
        self._pool, self._most_texts = pool, batch_size or MOST_SEQUENCES

    def _run_passes(self) -> None:
        if not (group := self._choose()):
            return
        while True:
            try:
                vectors = self._embed(group)
                break
            except Exception as error:
                if len(group) > 1:  # Fewer may fit, and a text that fails must fail alone.
                    group = group[: len(group) // 2]
                elif not (isinstance(error, BudgetError) and self.memory.release_spare()):
                    return self._roster.end(group[0], "error", error)
        self.counts.passes += 1
        self.counts.prompt_tokens += sum(len(each.ids) for each in group)
        self.counts.largest_batch = max(self.counts.largest_batch, len(group))
        for request, vector in zip(group, vectors, strict=True):
            assert isinstance(request, EmbeddingRequest)
            request.vector = vector
            self._roster.end(request, "stop")
        return None

    def _choose(self) -> list[Request]:
        """Returns the oldest text, and those nearest to it in length that fit in a chunk."""
        waiting = list(itertools.islice(self.waiting.copy(), _CANDIDATES))
        first = len(waiting[0].ids) if waiting else 0
        waiting.sort(key=lambda each: abs(len(each.ids) - first))
        group, longest, tokens = list[Request](), 0, 0
        for request in waiting[: self._most_texts]:
            longest, tokens = max(longest, len(request.ids)), tokens + len(request.ids)
            padded = longest * (len(group) + 1)
            if group and padded > min(self._scheduler.chunk, _MOST_PADDED * tokens):
                break
            group.append(request)
        return group

    def _embed(self, group: list[Request]) -> list[torch.Tensor]:
        lengths = [len(each.ids) for each in group]
        longest, pad = max(lengths), getattr(self._model.config, "pad_token_id", None) or 0
        given = {
            "input_ids": torch.tensor([e.ids + [pad] * (longest - len(e.ids)) for e in group]),
            "attention_mask": (torch.arange(longest) < torch.tensor(lengths)[:, None]).long(),
            "use_cache": False,
            "return_dict": True,
        }
        states = self._model(**self._runner.accepted(given)).last_hidden_state
        vectors = [self._pool(row[:length]) for row, length in zip(states, lengths, strict=True)]
        if not all(each.isfinite().all() for each in vectors):
            raise ArithmeticError("The model's states are not numbers. Try --dtype float32.")
        return vectors
