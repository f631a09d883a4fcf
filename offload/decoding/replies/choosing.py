"""Chooses one sequence's next token, independently of the others in its batch."""

import time
from collections import Counter
from typing import Any

import torch

from offload.chat.sampling import GenerationSettings
from offload.decoding.batching.request import Token


class Sampler:
    """Samples the tokens of one answer, with its own random generator and logits processors."""

    def __init__(
        self, settings: GenerationSettings, seed: int | None, likeliest: int | None = None
    ) -> None:
        """With `likeliest`, tokens carry raw log-probabilities, and that many alternatives."""
        self._settings, self._likeliest = settings, likeliest
        self.temperature = settings.temperature
        self._counts = Counter[int]()
        self._is_seeded = seed is not None
        self._generator = torch.Generator()
        if seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(seed % 2**64)
        # These are set at the first token, so that a request holds nothing while it waits.
        self._processors: Any = None
        self._ids, self._start = torch.empty(0), 0.0

    def choose(self, ids: list[int], logits: torch.Tensor, allowed: torch.Tensor | None) -> Token:
        """Returns the token after `ids`, the prompt and answer so far, within a grammar's mask."""
        settings = self._settings
        if self._processors is None:
            self._ids, self._start = torch.tensor([ids]), time.monotonic()
            self._processors = settings.processors(self._ids)
        logits = logits.float()
        chosen = self._select(self._shifted(logits), allowed)
        self._counts[chosen] += 1
        if self._processors or settings.config.stop_strings:
            self._ids = torch.cat([self._ids, torch.tensor([[chosen]])], dim=1)
        token = Token(chosen)
        if settings.ends_with_stop_string(self._ids):
            token = token._replace(finish_reason="stop")
        elif settings.is_out_of_time(time.monotonic() - self._start):
            token = token._replace(finish_reason="length")
        return self.scored(token, logits)

    def scored(self, token: Token, logits: torch.Tensor) -> Token:
        """Returns the token with the log-probabilities that were asked for, if any."""
        if self._likeliest is None:
            return token
        logprobs = logits.float().log_softmax(-1)
        best, tokens = logprobs.topk(self._likeliest)
        pairs = zip(tokens.tolist(), best.tolist(), strict=True)
        return token._replace(logprob=logprobs[token.id].item(), likeliest=tuple(pairs))

    def _shifted(self, logits: torch.Tensor) -> torch.Tensor:
        """Applies the settings of OpenAI's that transformers does not have."""
        asked = self._settings.sampling
        shifts = dict(asked.logit_bias)
        if asked.presence_penalty or asked.frequency_penalty:
            for token, count in self._counts.items():
                penalty = (asked.presence_penalty or 0) + count * (asked.frequency_penalty or 0)
                shifts[token] = shifts.get(token, 0) - penalty
        if not shifts:
            return logits
        amounts = torch.tensor([*shifts.values()]).float()
        return logits.index_add(0, torch.tensor([*shifts]), amounts)

    def _select(self, scores: torch.Tensor, allowed: torch.Tensor | None) -> int:
        if allowed is not None:
            scores = scores.masked_fill(~allowed[: len(scores)], -torch.inf)
        processed = scores
        if self._processors:  # some of them write to their input
            processed = self._processors(self._ids, scores[None].clone())[0]
        chosen = int(processed.numpy().argmax())
        is_usable = bool(processed[chosen].isfinite())
        if is_usable and self.temperature:
            chosen = self._draw(processed.softmax(-1))
        if is_usable and (allowed is None or allowed[chosen]):
            return chosen
        if not scores.max().isfinite():
            raise ArithmeticError("The model's scores are not numbers. Try --dtype float32.")
        if allowed is None:
            raise ArithmeticError("The generation config forbids every token that could come next.")
        # The generation config leaves no token that the grammar allows, and the grammar wins.
        return int(scores.argmax())

    def _draw(self, probabilities: torch.Tensor) -> int:
        """A seed gives the text that `generate` gives with that seed. That takes a random number
        for each token of the vocabulary, so without a seed a single number is drawn instead."""
        if self._is_seeded:
            # This is `multinomial`'s method, without the work for tokens that were cut off.
            uniform = torch.rand(len(probabilities), dtype=torch.float64, generator=self._generator)
            kept = torch.from_numpy(probabilities.numpy().astype(bool).nonzero()[0])
            exponential = -torch.log1p(-uniform[kept]).float()
            return int(kept[(probabilities[kept] / exponential).argmax()])
        sums = probabilities.cumsum(-1, dtype=torch.float64)
        point = torch.rand((), dtype=torch.float64, generator=self._generator) * sums[-1]
        return min(int(torch.searchsorted(sums, point, right=True)), len(sums) - 1)
