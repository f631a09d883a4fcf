"""Times one answer of a loaded model, and takes its counters over the decoded tokens."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import offload
from offload.engine.stats import Stats


class Timing(NamedTuple):
    """The counters are those before and after the timed tokens."""

    prompt_seconds: float
    token_seconds: float
    before: Stats
    after: Stats


class _Watcher:
    """A logits processor. `generate` would inspect a plain function anew for each token."""

    def __init__(self, watch: Callable[[], None], script: Sequence[int] | None) -> None:
        self._watch, self._script = watch, iter(script) if script else None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self._watch()
        if self._script:
            scores[0, next(self._script)] = torch.inf
        return scores


def made_up(model: Any, count: int, generator: torch.Generator) -> torch.Tensor:
    """Returns a row of random tokens, as llama-bench makes them."""
    return torch.randint(model.config.vocab_size - 2, (1, count), generator=generator)


def time_answer(
    model: Any, ids: torch.Tensor, count: int, made_up_by: torch.Generator | None, **options: Any
) -> Timing:
    """Decodes `count` tokens after the first two: greedy ones, or else made-up ones."""
    script = made_up(model, count + 2, made_up_by)[0].tolist() if made_up_by else None
    times, counters = list[float](), list[Stats]()

    def watch() -> None:
        if len(times) == 1:
            counters.append(offload.stats(model))
        times.append(time.perf_counter())

    options |= {"do_sample": False, "eos_token_id": None, "max_new_tokens": count + 2}
    start = time.perf_counter()
    model.generate(ids, logits_processor=[_Watcher(watch, script)], **options)
    return Timing(
        times[0] - start, (times[-1] - times[1]) / count, counters[0], offload.stats(model)
    )
