"""The choice of one sequence's next token. It does not depend on the others in its batch."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers

from offload.decoding.batching.request import Token
from offload.models.sampling import quicken

_COLDEST = 1e-4  # a lower temperature would overflow the scores, and is as good as none


@dataclass(frozen=True)
class Sampling:
    """What is None is left to the model's generation config."""

    max_tokens: int | None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None

    def as_keywords(self) -> dict[str, Any]:
        """For `generate`."""
        if self.temperature == 0:
            return {"do_sample": False}
        chosen = {name: getattr(self, name) for name in ("temperature", "top_p", "top_k", "min_p")}
        chosen = {name: value for name, value in chosen.items() if value is not None}
        return chosen | {"do_sample": True} if chosen else {}

    def completed_by(self, config: Any) -> "Sampling":
        names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
        own = {name: getattr(config, name) for name in names if getattr(self, name) is None}
        if not self.as_keywords().get("do_sample", config.do_sample):
            own["temperature"] = 0
        filled = replace(self, **own)
        return replace(filled, temperature=1) if filled.temperature is None else filled


class Chooser:
    def __init__(self, sampling: Sampling, config: Any, likeliest: int | None) -> None:
        """With a count of the `likeliest` tokens, it gives the model's own log-probabilities."""
        self._sampling = own = sampling.completed_by(config)
        self.temperature = heat if (heat := own.temperature or 0) >= _COLDEST else 0.0
        self._likeliest, self._counts = likeliest, Counter[int]()
        self._bias = dict.fromkeys(config.suppress_tokens or (), -torch.inf) | dict(own.logit_bias)
        self._generator = torch.Generator()
        self._generator.seed() if own.seed is None else self._generator.manual_seed(
            own.seed % 2**64
        )
        steps: list[Any] = []
        if own.repetition_penalty not in (None, 1):
            steps += [
                transformers.RepetitionPenaltyLogitsProcessor(float(own.repetition_penalty or 1))
            ]
        if self.temperature:
            steps += [transformers.TemperatureLogitsWarper(float(self.temperature))]
            steps += [transformers.TopKLogitsWarper(own.top_k)] if own.top_k else []
            is_cut = own.top_p is not None and own.top_p < 1
            steps += [transformers.TopPLogitsWarper(own.top_p or 0)] if is_cut else []
            steps += [transformers.MinPLogitsWarper(own.min_p)] if own.min_p else []
        self._steps = quicken(transformers.LogitsProcessorList(steps))

    def choose(self, ids: list[int], logits: torch.Tensor, allowed: torch.Tensor | None) -> Token:
        scores = logits = logits.float()
        if shifts := self._shifts():
            places, sizes = torch.tensor([*shifts]), torch.tensor([*shifts.values()])
            scores = scores.index_add(0, places, sizes.float())
        if allowed is not None:
            scores = scores.masked_fill(~allowed[: len(scores)], -torch.inf)
        if self._steps:
            looks_back = self._sampling.repetition_penalty not in (None, 1)
            scores = self._steps(torch.tensor([ids if looks_back else ids[-1:]]), scores[None])[0]
        chosen = self._draw(scores) if self.temperature else int(scores.numpy().argmax())
        if not scores[chosen].isfinite():
            raise ArithmeticError("The model's scores are not numbers. Try --dtype float32.")
        self._counts[chosen] += 1
        if self._likeliest is None:
            return Token(chosen)
        logprobs = logits.log_softmax(-1)
        best, tokens = logprobs.topk(self._likeliest)
        pairs = zip(tokens.tolist(), best.tolist(), strict=True)
        return Token(chosen, logprobs[chosen].item(), tuple(pairs))

    def _shifts(self) -> dict[int, float]:
        own, shifts = self._sampling, dict(self._bias)
        for token, count in (
            self._counts.items() if own.presence_penalty or own.frequency_penalty else ()
        ):
            penalty = own.presence_penalty + count * own.frequency_penalty
            shifts[token] = shifts.get(token, 0) - penalty
        return shifts

    def _draw(self, scores: torch.Tensor) -> int:
        """With one random number, where `multinomial` takes one for each token."""
        sums = scores.softmax(-1).cumsum(-1, dtype=torch.float64)
        point = torch.rand((), dtype=torch.float64, generator=self._generator) * sums[-1]
        return min(int(torch.searchsorted(sums, point, right=True)), len(sums) - 1)


def end_tokens(config: Any) -> set[int]:
    """Of a generation config."""
    ends = config.eos_token_id
    return set(ends if isinstance(ends, list) else [ends]) - {None}
