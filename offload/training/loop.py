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
from offload.training.data.corpus import Corpus, in_order
from offload.training.optimizers.choice import Choice
from offload.training.optimizers.zeroth_order import ZerothOrder
from offload.training.ranks import Ranks
from offload.training.runner import training_runner_of
from offload.training.sharding import Shard
from offload.training.steps.batches import MicroBatch
from offload.training.steps.holding import Lockstep
from offload.training.steps.objectives import Objective
from offload.training.steps.schedule import Schedule
from offload.training.steps.stopping import Stopped

_MOST_SKIPS = 5  # skipped steps in a row that end the run
_ONE_AT_A_TIME = Lockstep()


class Diverged(Exception):
    """The gradient is not finite, and further steps would not repair the weights."""


@dataclass(frozen=True)
class StepReport:
    """What one step did, summed over all ranks."""

    step: int
    loss: float
    lr: float
    grad_norm: float
    tokens: int
    seconds: float
    metrics: dict[str, float]  # the objective's


class Loop:
    """Trains and evaluates a model on a corpus, with an optimizer of its own."""

    def __init__(
        self,
        model: Any,
        base: Any,
        schedule: Schedule,
        objective: Objective,
        must_stop: Callable[[], bool],
        choice: Choice,
        ranks: Ranks,
        lockstep: Lockstep = _ONE_AT_A_TIME,
    ) -> None:
        """`base` is the transformers model, which `model` may wrap."""
        self._model, self._schedule, self._objective = model, schedule, objective
        self._must_stop, self._ranks = must_stop, ranks
        self._base, self._runner = base, training_runner_of(base)
        self._together = lockstep.passes
        if lockstep.passes > 1:
            from offload.training.steps.lockstep import BlockByBlock  # It needs greenlet.

            self._block_by_block = BlockByBlock(base, lockstep.holding)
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
            self._model.train(self._objective.has_dropout)
            means, tokens = self._means(corpus, chosen, step)
            lr = schedule.rate_at(step)
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
            optimizer.zero_grad()
            last_good = step if math.isfinite(optimizer.grad_norm or 0.0) else last_good
            if step - last_good >= min(_MOST_SKIPS, 2 + schedule.steps - step):
                raise Diverged(f"No gradient has been finite since step {last_good}")
            seconds = tracing.since(start, "step")
            loss = means.pop("loss")
            yield StepReport(step, loss, lr, optimizer.grad_norm or 0.0, tokens, seconds, means)

    def evaluate(self, corpus: Corpus, examples: Sequence[int]) -> dict[str, float]:
        """Returns the mean loss, as "loss", and the objective's metrics."""
        self._model.eval()
        with torch.no_grad():
            return self._means(corpus, examples, None)[0]

    def batches_of(self, corpus: Corpus, chosen: Sequence[int]) -> list[MicroBatch]:
        """Returns this rank's share of the examples, as its passes take them."""
        return [*map(self._without_padding, self._padded_batches(corpus, chosen))]

    def _padded_batches(self, corpus: Corpus, chosen: Sequence[int]) -> list[MicroBatch]:
        own, size = chosen[self._ranks.rank :: self._ranks.count], self._schedule.batch_size
        return [MicroBatch.padded(corpus, own[at : at + size]) for at in range(0, len(own), size)]

    def _means(
        self, corpus: Corpus, chosen: Sequence[int], step: int | None
    ) -> tuple[dict[str, float], int]:
        """Returns the loss and the metrics over the examples of all ranks, and their tokens. With
        a `step`, it also takes their gradient."""
        ranks, objective = self._ranks, self._objective
        batches = self._padded_batches(corpus, chosen)
        own_tokens = sum(sum(each.lengths) for each in batches)
        weight, tokens = ranks.sum(sum(map(objective.weight, batches)), own_tokens)
        options = self._options if step else {}
        mean, stops = 0.0, False
        metrics: dict[MicroBatch, list[float]] = {}

        def loss_of(batch: MicroBatch) -> torch.Tensor:
            if step:
                self._seed(step, batches.index(batch))
            share = objective.weight(batch) / weight
            loss = objective.loss(self._model, batch, options)
            metrics[batch] = [share * each for each in loss.metrics]
            return loss.value * share

        try:
            self._check()
            batches = [*map(self._without_padding, batches)]
            if step:
                mean = self._learn(loss_of, batches)
            else:
                mean = sum(loss_of(each).item() for each in batches)
        except Stopped:  # the other ranks may not have seen the signal, and wait for this one
            stops = True
        if step:
            self.optimizer.shard.finish_reducing()
        sums = [sum(each[at] for each in metrics.values()) for at in range(len(objective.metrics))]
        stopping, *means = ranks.sum(stops, mean, *sums)
        if stopping:
            raise Stopped
        return dict(zip(("loss", *objective.metrics), means, strict=True)), int(tokens)

    def _without_padding(self, batch: MicroBatch) -> MicroBatch:
        """Returns the batch packed, if the model has been seen to keep its sequences apart."""
        packer, tokens = self._runner.packer, sum(batch.lengths)
        is_packed = batch.has_padding and packer.is_worth_packing(self._base, tokens)
        return batch.packed() if is_packed else batch

    def _seed(self, step: int, index: int) -> None:
        """Gives a pass its own random numbers, so that its dropout is the same in lockstep."""
        entropy = numpy.random.SeedSequence([self._schedule.seed, step, self._ranks.rank])
        # torch's generator on a CPU takes only 32 bits.
        torch.manual_seed(int(entropy.generate_state(index + 1)[index]))

    def _learn(
        self, loss_of: Callable[[MicroBatch], torch.Tensor], batches: list[MicroBatch]
    ) -> float:
        """Returns the sum of the batches' losses, and adds their gradients to the step's."""
        optimizer, total = self.optimizer, 0.0
        if isinstance(optimizer, ZerothOrder):
            return sum(optimizer.measure(partial(loss_of, each)) for each in batches)
        for start in range(0, len(batches), self._together):
            group = batches[start : start + self._together]
            with optimizer.shard.reducing() if group[-1] is batches[-1] else nullcontext():
                if len(group) > 1:
                    tokens = max(each.inputs["input_ids"].numel() for each in group)
                    losses_of = [partial(loss_of, each) for each in group]
                    total += self._block_by_block.backward(losses_of, tokens)
                else:
                    (loss := loss_of(group[0])).backward()
                    total += loss.item()
        return total

    def _check(self, *_: object) -> None:
        if self._must_stop():
            raise Stopped
