"""The two ways in which llama.cpp's sampling differs from transformers', as logits processors.

A GGUF's generation config asks for them with two settings of offload's own.
`repetition_penalty_window` is the number of latest tokens that the penalty counts, and
`sampler_order` lists settings in the order in which they apply.
"""

from typing import Any

import torch
from transformers import (
    LogitsProcessor,
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from offload.base.errors import UsageError

_PROCESSORS = {
    "repetition_penalty": RepetitionPenaltyLogitsProcessor,
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
    "min_p": MinPLogitsWarper,
    "temperature": TemperatureLogitsWarper,
}


class _Windowed(LogitsProcessor):
    """Shows a processor only the latest tokens."""

    def __init__(self, processor: LogitsProcessor, window: int) -> None:
        self._processor, self._window = processor, window

    def __call__(self, input_ids: Any, scores: torch.FloatTensor) -> torch.FloatTensor:
        return self._processor(input_ids[:, -self._window :], scores)


def follow_llama_cpp(processors: LogitsProcessorList, config: Any) -> LogitsProcessorList:
    """Reorders the processors that transformers built from `config`, and windows the penalty."""
    order = getattr(config, "sampler_order", None) or []
    window = getattr(config, "repetition_penalty_window", None)
    if not all(name in _PROCESSORS for name in order):
        raise UsageError(f"sampler_order={order!r} may list only {', '.join(_PROCESSORS)}.")
    if window is not None and (type(window) is not int or window < 1):
        raise UsageError(f"repetition_penalty_window={window!r} must be a count of tokens or None.")
    rank = {_PROCESSORS[name]: place for place, name in enumerate(order)}
    ranked = [each for each in processors if type(each) in rank]
    in_order = iter(sorted(ranked, key=lambda each: rank[type(each)]))
    ordered = [next(in_order) if type(each) in rank else each for each in processors]
    return LogitsProcessorList(
        _Windowed(each, window)
        if window and type(each) is RepetitionPenaltyLogitsProcessor
        else each
        for each in ordered
    )
