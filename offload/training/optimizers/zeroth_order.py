"""Training without gradients: the loss is taken on either side of the weights, along a random
direction that is drawn again instead of being kept. After MeZO and ZO2 (Wang et al., 2025)."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy
import torch
from torch import nn

from offload.base.errors import UsageError
from offload.base.interrupts import uninterrupted
from offload.base.notices import say_once
from offload.engine.runtime import open_runtime_with
from offload.integrations.blocks import find_blocks
from offload.integrations.patching import evaluating
from offload.kernels.signs import add_signs
from offload.memory.paging import pager
from offload.tensor.offloaded import OffloadedTensor
from offload.training.needs import UpdateNeeds
from offload.training.optimizers.base import Group, PagedOptimizer
from offload.training.optimizers.state import Kind
from offload.training.optimizers.target import Target
from offload.training.sharding import Shard

Closure = Callable[[], Any]


class ZerothOrder(PagedOptimizer):
    """Keeps no gradient, no moment and no activation. Each element of the direction is 1 or -1.

    `step` takes a function that returns the loss without calling `backward`. Dropout is off in it.

    Args:
        eps: How far the weights are moved to either side.
        params: By default, all that the model trains. They may be groups.
        max_grad_norm: Clips the loss's slope along the direction.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-6,
        eps: float = 1e-3,
        weight_decay: float = 0.0,
        *,
        params: Iterable[Any] | None = None,
        seed: int = 0,
        max_grad_norm: float | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(
                "offload.ZerothOrder takes the model. Name its parameters with params=."
            )
        self._model, self._slope, self._is_measured = model, 0.0, False
        self._blocks = find_blocks(getattr(model, "get_base_model", lambda: model)())
        defaults = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "seed": seed}
        super().__init__(model if params is None else params, defaults, max_grad_norm)

    def use_shard(self, shard: Shard) -> None:
        shard.is_replicated = True  # an update needs only the slope, so no weight need be sent
        super().use_shard(shard)

    def measure(self, closure: Closure) -> float:
        """Adds a batch to the next step, as `backward` would, and returns its mean loss."""
        self._require_trained()
        with torch.no_grad(), evaluating(self._model), self._moving() as move:
            blocks = self._blocks if self._paged() else []
            ahead, behind = map(_as_loss, _run_in_lockstep(closure, blocks, move))
        self._slope += (ahead - behind) / (2 * self.param_groups[0]["eps"])
        self._is_measured = True
        return (ahead + behind) / 2

    def step(self, closure: Closure | None = None) -> Any:
        if closure is None and not (self._is_measured or self.shard.ranks.count > 1):
            raise UsageError(
                "offload.ZerothOrder needs the loss: optimizer.step(lambda: model(**batch).loss)."
            )
        loss = self.measure(closure) if closure else None
        with torch.no_grad(), uninterrupted():
            (slope,) = self.shard.ranks.sum(self._slope)
            self.zero_grad()
            self.apply_updates()
            if (clip := self._clip(abs(slope))) is not None:
                for group, target in self._targets(self._trained()):
                    self._update(group, target, clip * slope)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._slope, self._is_measured = 0.0, False

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if not group["eps"] or group["eps"] != self.defaults["eps"]:
            raise UsageError("eps must be above zero, and the same in every group.")

    def _kinds(self, group: Group, parameter: torch.Tensor) -> dict[str, Kind]:
        return {}

    def _working_needs(self) -> UpdateNeeds:
        offloaded = {each for each in self._places if isinstance(each, OffloadedTensor)}
        sizes = (sum(4 * p.numel() for p in offloaded & {*b.parameters()}) for b in self._blocks)
        return UpdateNeeds(in_pass=2 * pager.PAGE_BYTES, lingering=max(sizes, default=0))

    def _update(self, group: Group, target: Target, scale: float) -> None:
        key, lr = self.direction_key(target.parameter, target.step), float(group["lr"])
        numbers = 1 - lr * group["weight_decay"], -lr * scale
        target.apply(lambda first, weights: add_signs(weights, key, first, *numbers, out=weights))

    def direction_key(self, parameter: torch.Tensor, step: int) -> int:
        """Returns the key from which `add_signs` draws a parameter's direction in a step."""
        entropy = self._group_of(parameter)["seed"] % 2**64, self._places[parameter][1], step
        return int(numpy.random.SeedSequence(entropy).generate_state(1, numpy.uint64)[0])

    @contextmanager
    def _moving(self) -> Iterator[Callable[[int], None]]:
        """Yields a function that moves the weights to a side, and changes nothing stored."""
        eps, paged, plain = self.param_groups[0]["eps"], [], []
        for parameter in self._trained():
            state = self.state_of(parameter)
            key = self.direction_key(parameter, int(state["step"]) + 1)
            if isinstance(parameter, OffloadedTensor):
                sides = {side: partial(_moved, key, side * eps) for side in (1, -1)}
                paged.append((parameter.paged(), sides))
            else:
                master = state.get("master", parameter.detach())
                values = {s: _moved(key, s * eps, 0, master).to(parameter.dtype) for s in (1, -1)}
                plain.append((parameter, values | {0: parameter.data}))

        def move(side: int) -> None:
            for array, shifts in paged:
                array.perturbation = shifts.get(side)
            for own, choices in plain:
                own.data = choices[side]
            torch.clear_autocast_cache()  # which would keep the other side's

        try:
            yield move
        finally:
            with uninterrupted():
                move(0)


def _run_in_lockstep(
    run: Closure, blocks: Sequence[nn.Module], move: Callable[[int], None]
) -> tuple[Any, Any]:
    """Runs a pass twice, a block of each in turn, so that a block's weights are read once. Returns
    the results on the sides 1 and -1. `move` is called with the side that runs next."""
    try:
        from greenlet import getcurrent, greenlet
    except ImportError:
        if blocks:
            say_once("Without greenlet, a step reads the weights twice: pip install greenlet.")
        move(1)
        result = run()
        move(-1)
        return result, run()

    # Not a thread: the model's lock, torch's modes and its pool of threads all belong to this one.
    # The second pass begins and ends within the first, so their contexts nest.
    leader, results = getcurrent(), []
    follower = greenlet(lambda: results.append(run()))
    handed: list[nn.Module] = []  # the block that the follower is to run next
    is_last = False

    def follow() -> None:
        move(-1)
        follower.switch()
        move(1)

    def after(block: nn.Module, *_: object) -> None:
        nonlocal is_last
        if getcurrent() is leader and not follower.dead and _is_training_pass(block):
            handed[:] = [block]
            is_last = block is blocks[-1]
            follow()

    def before(*_: object) -> None:
        if getcurrent() is follower and not is_last:
            if not handed:
                leader.switch()
            handed.clear()

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(before))
            hooks.enter_context(block.register_forward_hook(after))
        hooks.callback(lambda: follower.throw() if follower else None)  # if the leader fails
        move(1)
        result = run()
        is_last = True
        if not follower.dead:
            follow()
    return result, results[0]


def _is_training_pass(block: nn.Module) -> bool:
    """Whether the block is in a training pass. Other passes are sized for running alone."""
    weight = next((each for each in block.parameters() if isinstance(each, OffloadedTensor)), None)
    runtime = None if weight is None else open_runtime_with(weight.offloaded_storage.context)
    return runtime is not None and runtime.parts.activation_budget.is_training


def _moved(key: int, distance: float, first: int, weights: torch.Tensor) -> torch.Tensor:
    return add_signs(weights, key, first, 1.0, distance)


def _as_loss(value: Any) -> float:
    if not (isinstance(value, int | float) or (torch.is_tensor(value) and value.numel() == 1)):
        raise UsageError(f"The closure must give the loss, not a {type(value).__name__}.")
    return float(value)
