"""The steps of a fine-tuning run. Each depends only on its number, so a resumed run is the same."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy
import torch

from offload.base import tracing
from offload.integrations.blocks import find_blocks
from offload.training.data.corpus import Corpus, in_order, scored_tokens
from offload.training.optimizers.choice import Choice
from offload.training.optimizers.zeroth_order import ZerothOrder
from offload.training.ranks import Ranks
from offload.training.sharding import Shard

_WARM_UP_PART = 20  # One step in this many belongs to the warm-up.
_MOST_SKIPS = 5  # skipped steps in a row that end the run
_LAST_RATE = 0.1  # the last learning rate, as a part of the highest


class Stopped(Exception):
    """A stop was asked for, and the step that was under way is dropped."""


class Diverged(Exception):
    """The gradient is not finite, and further steps would not repair the weights."""


@dataclass(frozen=True)
class Schedule:
    """The length of a run, the size of its steps, and its optimizer's settings."""

    steps: int
    batch_size: int
    examples: int  # examples in one step, over all ranks
    lr: float
    weight_decay: float
    seed: int

    def passes(self, ranks: Ranks) -> int:
        """Returns how many forward passes each rank makes in a step."""
        return -(-self.examples // (ranks.count * self.batch_size))


@dataclass(frozen=True)
class StepReport:
    """What one step did, summed over all ranks."""

    step: int
    loss: float
    lr: float
    grad_norm: float
    tokens: int
    seconds: float


class Loop:
    """Trains and evaluates a model on a corpus, with an optimizer of its own."""

    def __init__(
        self,
        model: Any,
        base: Any,
        schedule: Schedule,
        must_stop: Callable[[], bool],
        choice: Choice,
        ranks: Ranks,
    ) -> None:
        """`base` is the transformers model, which `model` may wrap."""
        self._model, self._schedule = model, schedule
        self._must_stop, self._ranks = must_stop, ranks
        self.optimizer = choice.make(model, schedule.lr, schedule.weight_decay, schedule.seed)
        self.optimizer.use_shard(Shard(ranks, model, find_blocks(base), schedule.passes(ranks)))
        balances = getattr(base.config, "router_aux_loss_coef", 0)
        is_full = model is base  # adapters leave the routers as they are
        self._options = {"output_router_logits": True} if balances and is_full else {}
        # A step can take minutes. A block's children run in backward too.
        for block in find_blocks(base):
            for child in block.children():
                child.register_forward_pre_hook(self._check)

    def run(self, corpus: Corpus, examples: Sequence[int], done: int) -> Iterator[StepReport]:
        schedule, optimizer = self._schedule, self.optimizer
        order = in_order(examples, schedule.examples, schedule.seed, done)
        last_good = done
        for step, chosen in zip(range(done + 1, schedule.steps + 1), order, strict=False):
            start = time.perf_counter()
            # torch's generator on a CPU takes only 32 bits.
            entropy = numpy.random.SeedSequence([schedule.seed, step, self._ranks.rank])
            torch.manual_seed(int(entropy.generate_state(1)[0]))
            self._model.train()
            loss, tokens = self._mean_loss(corpus, chosen, is_training=True)
            lr = schedule.lr * _rate_at(step, schedule.steps)
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
            optimizer.zero_grad()
            last_good = step if math.isfinite(optimizer.grad_norm or 0.0) else last_good
            if step - last_good >= min(_MOST_SKIPS, 2 + schedule.steps - step):
                raise Diverged(f"No gradient has been finite since step {last_good}")
            seconds = tracing.since(start, "step")
            yield StepReport(step, loss, lr, optimizer.grad_norm or 0.0, tokens, seconds)

    def evaluate(self, corpus: Corpus, examples: Sequence[int]) -> float:
        self._model.eval()
        with torch.no_grad():
            return self._mean_loss(corpus, examples, is_training=False)[0]

    def _mean_loss(
        self, corpus: Corpus, chosen: Sequence[int], is_training: bool
    ) -> tuple[float, int]:
        """Returns the mean loss over the scored tokens of all ranks, and the count of tokens."""
        ranks, size = self._ranks, self._schedule.batch_size
        own = chosen[ranks.rank :: ranks.count]
        batches = [corpus.batch(own[at : at + size]) for at in range(0, len(own), size)]
        masks = (each.get("attention_mask", each["input_ids"] >= 0) for each in batches)
        own_tokens = sum(int(mask.sum()) for mask in masks)
        scored, tokens = ranks.sum(sum(map(scored_tokens, batches)), own_tokens)
        options = self._options if is_training else {}
        mean, stops = 0.0, False
        try:
            self._check()
            for batch in batches:
                loss = partial(self._loss, batch | options, scored_tokens(batch) / scored)
                mean += self._learn(loss, batch is batches[-1]) if is_training else loss().item()
        except Stopped:  # the other ranks may not have seen the signal, and wait for this one
            stops = True
        if is_training:
            self.optimizer.shard.finish_reducing()
        mean, stopping = ranks.sum(mean, stops)
        if stopping:
            raise Stopped
        return mean, int(tokens)

    def _loss(self, inputs: dict[str, Any], share: float) -> torch.Tensor:
        return self._model(**inputs).loss * share

    def _learn(self, loss_of: Callable[[], torch.Tensor], is_last: bool) -> float:
        if isinstance(self.optimizer, ZerothOrder):
            return self.optimizer.measure(loss_of)
        with self.optimizer.shard.reducing() if is_last else nullcontext():
            loss = loss_of()
            loss.backward()
        return loss.item()

    def _check(self, *_: object) -> None:
        if self._must_stop():
            raise Stopped


def _rate_at(step: int, steps: int) -> float:
    """Returns a step's part of the highest rate: a linear warm-up, and then a cosine."""
    warm_up = steps // _WARM_UP_PART + 1
    if step <= warm_up:
        return step / warm_up
    cosine = (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up))) / 2
    return _LAST_RATE + (1 - _LAST_RATE) * cosine
