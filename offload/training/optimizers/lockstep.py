"""Runs a forward pass twice, a block of each in turn, so that a block's weights are read once."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import nn

from offload.base.notices import say_once
from offload.engine.runtime import open_runtime_with
from offload.tensor.offloaded import OffloadedTensor


def run_in_lockstep(
    run: Callable[[], Any], blocks: Sequence[nn.Module], move: Callable[[int], None]
) -> tuple[Any, Any]:
    """Returns the results on the sides 1 and -1. `move` is called with the side that runs next."""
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
