"""Logits processors: faster versions of transformers' own, and llama.cpp's way of sampling."""

import functools
import inspect
from typing import Any

import torch
from transformers import (
    LogitsProcessor,
    LogitsProcessorList,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from offload.base.errors import UsageError

_ROUNDING = 2e-6  # the error that a sum of probabilities may have
_PROCESSORS = {
    "repetition_penalty": RepetitionPenaltyLogitsProcessor,
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
    "min_p": MinPLogitsWarper,
    "temperature": TemperatureLogitsWarper,
}


class _Processors(LogitsProcessorList):
    """Reads the signature of each class once, not for each token."""

    def __call__(self, input_ids: torch.LongTensor, scores: torch.Tensor, **kwargs: Any) -> Any:
        if kwargs or not all(_takes_only_two(type(each).__call__) for each in self):
            return super().__call__(input_ids, scores, **kwargs)
        for processor in self:
            scores = processor(input_ids, scores)
        return scores


@functools.lru_cache(maxsize=64)
def _takes_only_two(call: Any) -> bool:
    return inspect.isfunction(call) and len(inspect.signature(call).parameters) == 3  # with self


class _MinLength(MinLengthLogitsProcessor):
    def __call__(self, input_ids: torch.LongTensor, scores: torch.Tensor) -> torch.Tensor:
        is_short = input_ids.shape[-1] < self.min_length
        return _forbid_ending(self, scores) if is_short else scores.clone()


class _MinNewTokens(MinNewTokensLengthLogitsProcessor):
    def __call__(self, input_ids: torch.LongTensor, scores: torch.Tensor) -> torch.Tensor:
        is_short = input_ids.shape[-1] - self.prompt_length_to_skip < self.min_new_tokens
        return _forbid_ending(self, scores) if is_short else scores.clone()


def _forbid_ending(processor: Any, scores: torch.Tensor) -> torch.Tensor:
    return scores.index_fill(-1, _valid(processor.eos_token_id, scores.shape[-1]), -torch.inf)


@functools.lru_cache(maxsize=2)
def _valid(tokens: torch.Tensor, vocabulary: int) -> torch.Tensor:
    return tokens[(tokens >= 0) & (tokens < vocabulary)].long()


class _TopP(TopPLogitsWarper):
    """Sorts only the likely tokens.

    Tokens whose probabilities are each under (1 - top_p) / vocabulary cannot reach 1 - top_p
    together, so all of them go. transformers' own code runs where ties or rounding would decide.
    """

    def __call__(self, input_ids: torch.LongTensor, scores: torch.Tensor) -> torch.Tensor:
        if not scores.is_cpu or scores.itemsize < 4 or self.min_tokens_to_keep > 1:
            return super().__call__(input_ids, scores)
        dropped, out = 1 - self.top_p, torch.full_like(scores, self.filter_value)
        for own, probabilities, target in zip(scores, scores.softmax(-1), out, strict=True):
            is_likely = probabilities > dropped / (2 * len(own))
            if not len(likely := is_likely.nonzero()[:, 0]):  # the scores are not numbers
                return super().__call__(input_ids, scores)
            order = likely[own[likely].sort(stable=True).indices]
            rest = probabilities.masked_fill(is_likely, 0).sum(dtype=torch.float64)
            sums = probabilities[order].double().cumsum(0) + rest
            cut = min(int((sums <= dropped).sum()), len(order) - 1)
            is_tied = cut and own[order[cut - 1]] == own[order[cut]]
            if is_tied or (sums - dropped).abs().min() < _ROUNDING:
                return super().__call__(input_ids, scores)
            kept = order[cut:]
            target[kept] = own[kept]
        return out


_QUICKER: dict[Any, type] = {own.__base__: own for own in (_MinLength, _MinNewTokens, _TopP)}


def quicken(processors: LogitsProcessorList) -> LogitsProcessorList:
    """Returns processors that give the same results, with less work for each token."""
    return _Processors(map(_quicker, processors))


def _quicker(processor: Any) -> Any:
    """Returns a faster equivalent, which shares the original's settings since those may change."""
    if (kind := _QUICKER.get(type(processor))) is None:
        return processor
    quicker: Any = object.__new__(kind)
    quicker.__dict__ = vars(processor)
    return quicker


class _Windowed(LogitsProcessor):
    """Shows a processor only the latest tokens."""

    def __init__(self, processor: LogitsProcessor, window: int) -> None:
        self._processor, self._window = processor, window

    def __call__(self, input_ids: Any, scores: torch.FloatTensor) -> torch.FloatTensor:
        return self._processor(input_ids[:, -self._window :], scores)


class _CountPenalty(LogitsProcessor):
    """Lowers a token's score once if it has occurred, and again for each time that it has."""

    def __init__(self, presence: float, frequency: float) -> None:
        self._presence, self._frequency = presence, frequency

    def __call__(self, input_ids: Any, scores: torch.FloatTensor) -> Any:
        scores = scores.clone()  # type: ignore[assignment]
        for ids, own in zip(input_ids, scores, strict=True):
            tokens, counts = ids[ids < len(own)].unique(return_counts=True)
            own[tokens] -= self._presence + self._frequency * counts
        return scores


_PENALTIES = (RepetitionPenaltyLogitsProcessor, _CountPenalty)


def _with_count_penalty(processors: list[Any], config: Any) -> list[Any]:
    """It comes straight after the repetition penalty, with which it is one sampler in llama.cpp."""
    amounts = [getattr(config, name, None) or 0 for name in ("penalty_present", "penalty_freq")]
    if not all(isinstance(each, int | float) for each in amounts):
        raise UsageError(f"penalty_present and penalty_freq must be numbers, not {amounts!r}.")
    if not any(amounts):
        return processors
    kinds = [type(each) for each in processors]
    place = kinds.index(_PENALTIES[0]) + 1 if _PENALTIES[0] in kinds else 0
    return [*processors[:place], _CountPenalty(*amounts), *processors[place:]]


def follow_llama_cpp(processors: LogitsProcessorList, config: Any) -> LogitsProcessorList:
    """Reorders the processors that transformers built from `config`, and adds penalties.

    A GGUF's generation config asks for these with settings of offload's own. `sampler_order` lists
    settings in the order in which they apply. `penalty_present` and `penalty_freq` are llama.cpp's,
    and `repetition_penalty_window` is the number of latest tokens that all penalties count.
    """
    order = getattr(config, "sampler_order", None) or []
    window = getattr(config, "repetition_penalty_window", None)
    if not all(name in _PROCESSORS for name in order):
        raise UsageError(f"sampler_order={order!r} may list only {', '.join(_PROCESSORS)}.")
    if window is not None and (type(window) is not int or window < 1):
        raise UsageError(f"repetition_penalty_window={window!r} must be a count of tokens or None.")
    rank = {_PROCESSORS[name]: place for place, name in enumerate(order)}
    if "repetition_penalty" in order:
        rank[_CountPenalty] = rank[RepetitionPenaltyLogitsProcessor]
    listed = _with_count_penalty(processors, config)
    ranked = [each for each in listed if type(each) in rank]
    in_order = iter(sorted(ranked, key=lambda each: rank[type(each)]))
    ordered = [next(in_order) if type(each) in rank else each for each in listed]
    return LogitsProcessorList(
        _Windowed(each, window) if window and type(each) in _PENALTIES else each for each in ordered
    )
