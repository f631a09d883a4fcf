"""The steps of a fine-tuning run. Each depends only on its number, so a resumed run is the same."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from offload.training.blocks import find_blocks
from offload.training.corpus import Corpus, in_order, scored_tokens
from offload.training.optimizer import AdamW

_WARM_UP_PART = 20
_MOST_SKIPS = 5  # in a row
_LAST_RATE = 0.1  # of the highest


class Stopped(Exception):
    """The step that was under way is dropped."""


class Diverged(Exception):
    """Further steps would not mend the weights."""


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch_size: int
    accumulate: int
    lr: float
    weight_decay: float
    seed: int


@dataclass(frozen=True)
class StepReport:
    step: int
    loss: float
    lr: float
    grad_norm: float
    tokens: int
    seconds: float


class Loop:
    def __init__(
        self, model: Any, base: Any, schedule: Schedule, must_stop: Callable[[], bool]
    ) -> None:
        """`base` is the transformers model, which `model` may wrap."""
        self._model, self._schedule, self._must_stop = model, schedule, must_stop
        trained = [each for each in model.parameters() if each.requires_grad]
        groups = [
            {"params": [each for each in trained if each.ndim > 1]},
            {"params": [each for each in trained if each.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = AdamW(
            groups, schedule.lr, weight_decay=schedule.weight_decay, max_grad_norm=1.0
        )
        balances = getattr(base.config, "router_aux_loss_coef", 0)
        is_full = model is base  # adapters leave the routers as they are
        self._options = {"output_router_logits": True} if balances and is_full else {}
        # A step can take minutes. A block's children run in backward too.
        for block in find_blocks(base):
            for child in block.children():
                child.register_forward_pre_hook(self._check)

    def run(self, corpus: Corpus, examples: Sequence[int], done: int) -> Iterator[StepReport]:
        schedule, optimizer = self._schedule, self.optimizer
        order = in_order(examples, schedule.batch_size * schedule.accumulate, schedule.seed, done)
        last_good = done
        for step, chosen in zip(range(done + 1, schedule.steps + 1), order, strict=False):
            self._check()
            start, batches = time.perf_counter(), self._batches(corpus, chosen)
            torch.manual_seed(schedule.seed << 32 | step)
            self._model.train()
            loss = self._mean_loss(batches, partial(self._model, **self._options))
            for group in optimizer.param_groups:
                group["lr"] = lr = schedule.lr * rate_at(step, schedule.steps)
            optimizer.step()
            optimizer.zero_grad()
            last_good = step if math.isfinite(optimizer.grad_norm or 0.0) else last_good
            if step - last_good >= min(_MOST_SKIPS, 2 + schedule.steps - step):
                raise Diverged(f"No gradient has been finite since step {last_good}")
            masks = (each.get("attention_mask", each["input_ids"] >= 0) for each in batches)
            tokens, seconds = sum(int(mask.sum()) for mask in masks), time.perf_counter() - start
            yield StepReport(step, loss, lr, optimizer.grad_norm or 0.0, tokens, seconds)

    def evaluate(self, corpus: Corpus, examples: Sequence[int]) -> float:
        self._model.eval()
        with torch.no_grad():
            return self._mean_loss(self._batches(corpus, examples), self._model)

    def _batches(self, corpus: Corpus, chosen: Sequence[int]) -> list[dict[str, torch.Tensor]]:
        size = self._schedule.batch_size
        return [corpus.batch(chosen[at : at + size]) for at in range(0, len(chosen), size)]

    def _mean_loss(self, batches: list[dict[str, torch.Tensor]], forward: Any) -> float:
        """Over tokens, however they are divided into batches."""
        total, mean = sum(map(scored_tokens, batches)), 0.0
        for batch in batches:
            loss = forward(**batch).loss * (scored_tokens(batch) / total)
            if loss.requires_grad:
                loss.backward()
            mean += loss.item()
        return mean

    def _check(self, *_: object) -> None:
        if self._must_stop():
            raise Stopped


def rate_at(step: int, steps: int) -> float:
    """A linear warm-up, and then a cosine."""
    warm_up = steps // _WARM_UP_PART + 1
    if step <= warm_up:
        return step / warm_up
    cosine = (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up))) / 2
    return _LAST_RATE + (1 - _LAST_RATE) * cosine
