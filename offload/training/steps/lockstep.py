"""Runs the passes of a step a block at a time, so that each block's weights are read once.

Each pass is a greenlet that waits before every block, so the model's own code runs as it is. One
backward then serves them all. Autograd takes the latest operation first, which again gives each
block all passes in turn. At the embeddings and the loss, the passes' tokens are joined instead.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from greenlet import getcurrent, greenlet
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from offload.devices import registry
from offload.engine.calls import plain_tensors
from offload.engine.runtime import runtime_of
from offload.integrations.blocks import find_blocks
from offload.integrations.patching import Forward, with_forwards
from offload.tensor.offloaded import OffloadedTensor
from offload.training.blocks import save_in_pages
from offload.training.needs import JOINED_TOKENS
from offload.training.runner import training_runner_of
from offload.training.steps.holding import Holding


class _Request(NamedTuple):
    """A pass that waits for `run` on its tensors, which have a row for each token."""

    waiting: greenlet
    run: Forward
    tensors: tuple[torch.Tensor, ...]
    most: int  # the passes that may be joined


class BlockByBlock:
    """Takes the gradient of several passes over one model."""

    def __init__(self, model: Any, holding: Holding) -> None:
        """`model` is the transformers model. The `holding` is taken from its budget for good."""
        self._model, self._runtime = model, runtime_of(model)
        self._governor, self._paging = self._runtime.parts.governor, self._runtime.parts.paging
        self._passes: list[greenlet] = []
        self._requests: list[_Request] = []
        self._round = 0  # counts the blocks that each pass has come to
        self._held_round: int | None = None
        governor, pager, purpose = self._governor, self._paging.pager, "Holding a block's weights"
        with pager.working():
            pager.widen_ring(0, purpose=purpose, room_to_hold=holding.pages)
            governor.set_aside(holding.dense + holding.experts, purpose)
            governor.weights.room_to_hold = holding.dense, holding.experts
            governor.run(governor.rebalance)

    def backward(self, losses_of: Sequence[Callable[[], torch.Tensor]], tokens: int) -> float:
        """Returns the sum of the losses. Each calls the model once, on `tokens` at most."""
        self._passes, self._round = [greenlet(each) for each in losses_of], 0
        joined_losses = max(1, JOINED_TOKENS // tokens)
        try:
            with self._taking_turns(joined_losses):
                losses = self._run_forward(pages_all=joined_losses < len(losses_of))
            torch.autograd.backward(losses)
            return sum(each.item() for each in losses)
        finally:
            self._passes = []
            self._hold(None)

    @contextmanager
    def _taking_turns(self, joined_losses: int) -> Iterator[None]:
        model, count = self._model, len(self._passes)
        with ExitStack() as stack:
            # The passes end in any order, so what they share is entered here.
            stack.enter_context(self._runtime.runner.exclusive_use())
            join = partial(self._join, joined_losses)
            stack.enter_context(training_runner_of(model).in_lockstep(count, join))
            for block in find_blocks(model):
                stack.enter_context(block.register_forward_pre_hook(self._wait, with_kwargs=True))
                stack.enter_context(block.register_forward_hook(self._watch_backward))
            if _has_paged_gradient(table := model.get_input_embeddings()):
                stack.enter_context(with_forwards({table: partial(self._look_up, table.forward)}))
            try:
                yield
            finally:
                self._requests = []
                for each in filter(None, reversed(self._passes)):  # those that an error has left
                    each.throw()

    def _run_forward(self, pages_all: bool) -> list[torch.Tensor]:
        """Returns the losses. With `pages_all`, what is saved outside the blocks is paged too."""
        losses: dict[greenlet, torch.Tensor] = {}

        def resume(waiting: greenlet, *result: torch.Tensor) -> None:
            with saved_tensors_hooks(self._save, operator.call) if pages_all else nullcontext():
                returned = waiting.switch(*result)
            if waiting.dead:
                losses[waiting] = returned

        while running := [each for each in self._passes if each not in losses]:
            for each in running:
                self._hold(self._round, is_last=each is running[-1])
                resume(each)
                while self._requests and (
                    each is running[-1] or len(self._requests) >= self._requests[0].most
                ):
                    for waiting, result in self._run_joined():
                        resume(waiting, result)
            self._round += 1
        return [losses[each] for each in self._passes]

    def _run_joined(self) -> list[tuple[greenlet, torch.Tensor]]:
        requests, self._requests = self._requests, []
        self._hold(None)
        sides = zip(*(each.tensors for each in requests), strict=True)
        joined = requests[0].run(*map(torch.cat, sides))
        if joined.requires_grad:
            joined.register_hook(lambda _: self._hold(None))
        parts = joined.split([len(each.tensors[0]) for each in requests])
        return [(each.waiting, part.clone()) for each, part in zip(requests, parts, strict=True)]

    def _join(self, most: int, run: Forward, *tensors: torch.Tensor) -> torch.Tensor:
        """Returns `run(*tensors)`, which is called once for the tokens of up to `most` passes."""
        self._requests.append(_Request(getcurrent(), run, tensors, most))
        return _yield_turn()

    def _look_up(self, run: Forward, ids: torch.Tensor) -> torch.Tensor:
        return self._join(len(self._passes), run, ids.flatten()).unflatten(0, ids.shape)

    def _wait(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if getcurrent() in self._passes:
            self._claim_for_inputs([*plain_tensors((args, kwargs))])
            _yield_turn()

    def _claim_for_inputs(self, inputs: list[torch.Tensor]) -> None:
        """Claims for a model whose blocks take more than a pass's own claim foresees, such as an
        embedding for each layer. The first input is the hidden states."""
        sizes = {(own := each.untyped_storage()).data_ptr(): own.nbytes() for each in inputs}
        each_pass = sum(sizes.values()) - 3 * inputs[0].nbytes if inputs else 0
        ledger, nbytes = self._runtime.parts.activation_budget.ledger, each_pass * len(self._passes)
        if nbytes > ledger.claim_of(self):
            ledger.claim(self, nbytes, "The waiting passes", ", or lower --accumulate")

    def _watch_backward(self, _: nn.Module, __: object, output: Any) -> None:
        x = output[0] if isinstance(output, tuple | list) else output
        if torch.is_tensor(x) and x.requires_grad:
            hold = partial(self._hold, self._round, is_last=getcurrent() is self._passes[0])
            x.register_hook(lambda _: hold())

    def _hold(self, round_: int | None, is_last: bool = False) -> None:
        """Precedes a pass's use of a round's block, or with None, work that comes only once."""
        governor, pager = self._governor, self._paging.pager
        if round_ == self._held_round and not is_last:
            return
        with pager.working():
            if round_ != self._held_round:
                self._held_round = round_
                pager.hold(round_ is not None)
                governor.run(governor.weights.hold, round_ is not None)
            if is_last:  # Its writes then overlap its work.
                pager.hold_no_more()

    def _save(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        is_activation = type(tensor) is torch.Tensor and tensor.grad_fn and tensor.ndim > 1
        if is_activation and tensor.is_contiguous():
            return save_in_pages(self._paging, tensor)
        return partial(_same, tensor.detach() if type(tensor) is torch.Tensor else tensor)


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _has_paged_gradient(table: Any) -> bool:
    is_table = isinstance(table, nn.Embedding) and isinstance(table.weight, OffloadedTensor)
    return is_table and table.weight.requires_grad


def _yield_turn() -> Any:
    """Lets the other passes run. This one then goes on with its own random numbers."""
    on_cpu, on_gpus = torch.get_rng_state(), [(e, e.random_state()) for e in registry.kinds()]
    leader = getcurrent().parent
    assert leader is not None
    result = leader.switch()
    torch.set_rng_state(on_cpu)
    for kind, state in on_gpus:
        kind.set_random_state(state)
    return result
