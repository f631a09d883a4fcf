"""Data parallelism in which each parameter's gradient and state belong to one rank (ZeRO stage 2).

Every rank makes the same exchanges in the same order, whatever its batch did. A parameter goes to
its rank whole, which also suits the low-rank optimizers, since they project whole matrices.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from offload.hybrid.paged_matmul import is_in_backward
from offload.memory.paging import pager
from offload.memory.paging.page import Access, Role
from offload.memory.paging.paged_array import PagedArray
from offload.tensor.gradients import gradient_of, make_trainable
from offload.tensor.offloaded import OffloadedTensor
from offload.training.needs import UpdateNeeds
from offload.training.ranks import Ranks, Wait

_IN_FLIGHT = 4  # the most pages that are being exchanged at once


class Shard:
    """The parameters that this rank owns, and their exchange. By default it owns them all."""

    def __init__(
        self,
        ranks: Ranks | None = None,
        model: nn.Module | None = None,
        blocks: Sequence[nn.Module] = (),
        passes: int = 1,
    ) -> None:
        """`passes` is the number of passes over which a step's gradient is summed."""
        self.ranks = ranks or Ranks()
        self._model, self._blocks, self._passes = model, blocks[::-1], passes
        self.is_replicated = False  # If set, each rank makes every update, but saves its part.
        self._owners: dict[torch.Tensor, int] = {}
        # A stage is the parameters of one block, in backward's order. The last stage has the rest.
        self._stages: list[list[torch.Tensor]] = []
        self._reduced = 0  # how many stages have been sent
        self._had_gradient: dict[torch.Tensor, bool] = {}
        self._pending: deque[tuple[Wait, Callable[[], object] | None]] = deque()

    def divide(self, state_bytes: dict[torch.Tensor, int]) -> None:
        """Gives each parameter, the largest first, to the rank with the fewest bytes so far."""
        trained = [each for each in state_bytes if each.requires_grad]
        loads = [0] * self.ranks.count
        sizes = {each: state_bytes[each] or each.numel() for each in trained}
        for parameter in sorted(trained, key=lambda each: -sizes[each]):
            self._owners[parameter] = owner = loads.index(min(loads))
            loads[owner] += sizes[parameter]
        # A parameter that two modules share is complete only after both, so it goes last.
        named = self._model.named_parameters(remove_duplicate=False) if self._model else ()
        uses = Counter(parameter for _, parameter in named)
        self._stages = [
            [each for each in block.parameters() if each in sizes and uses[each] == 1]
            for block in self._blocks
        ]
        in_blocks = {each for stage in self._stages for each in stage}
        self._stages.append([each for each in trained if each not in in_blocks])

    def owns(self, parameter: torch.Tensor) -> bool:
        return self._owners.get(parameter, self.ranks.rank) == self.ranks.rank

    def added_to(self, needs: UpdateNeeds) -> UpdateNeeds:
        if not self._exchanges:
            return needs
        others = [
            sum(4 * each.numel() for each in _paged(stage) if not self.owns(each))
            for stage in self._stages
        ]
        # The head's gradient comes first, and is sent last.
        dropped = sum(others[:-1]) - max(others[:-1], default=0) if self._passes == 1 else 0
        buffers = (_IN_FLIGHT + 2) * pager.PAGE_BYTES
        return needs._replace(in_pass=needs.in_pass + buffers, dropped_gradients=dropped)

    @contextmanager
    def reducing(self) -> Iterator[None]:
        """Surrounds a step's last pass, and sends each block's gradient once it is complete."""
        waiting = [0] * len(self._blocks)

        def is_done(stage: int, _: torch.Tensor) -> None:
            waiting[stage] -= 1
            while self._reduced < len(waiting) and not waiting[self._reduced]:
                self._reduce_stage()

        def watch(stage: int, _: nn.Module, args: Any, kwargs: Any) -> None:
            x = args[0] if args else kwargs.get("hidden_states")
            if not is_in_backward():
                waiting[stage] += 1
                if torch.is_tensor(x) and x.requires_grad:
                    x.register_hook(partial(is_done, stage))

        with ExitStack() as hooks:
            for stage, block in enumerate(self._blocks if self._exchanges else ()):
                hook = partial(watch, stage)
                hooks.enter_context(block.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    def finish_reducing(self) -> None:
        """Sends the rest. Then only a parameter's owner has a gradient, if any rank had one."""
        if not self._exchanges:
            return
        while self._reduced < len(self._stages):
            self._reduce_stage()
        self._finish(0)
        had, self._had_gradient, self._reduced = self._had_gradient, {}, 0
        for parameter, count in zip(had, self.ranks.sum(*had.values()), strict=True):
            if not (count and self.owns(parameter)):
                parameter.grad = None

    def share_weights(self) -> None:
        """Sends each updated parameter from its owner to the other ranks."""
        for stage in reversed(self._stages):
            for parameter in _paged(stage):
                make_trainable(parameter)
                array, owner = parameter.paged(), self._owners[parameter]
                is_own = self.owns(parameter)
                for index, values in self._copies(array if is_own else None, array):
                    receive = None if is_own else partial(_put, array, index, values)
                    self._start(self.ranks.broadcast(values, owner), receive)
            for owner, bucket in self._buckets(stage):
                flat = self._joined([each.detach() for each in bucket])
                receive = partial(_scatter, flat, bucket, torch.Tensor.copy_)
                self._start(self.ranks.broadcast(flat, owner), receive)
        self._finish(0)

    @property
    def _exchanges(self) -> bool:
        return self.ranks.count > 1 and not self.is_replicated

    @torch.no_grad()
    def _reduce_stage(self) -> None:
        stage = self._stages[self._reduced]
        self._reduced += 1
        self._had_gradient |= {each: each.grad is not None for each in stage}
        for parameter in _paged(stage):
            self._reduce_paged(parameter)
        for owner, bucket in self._buckets(stage):
            flat = self._joined([torch.zeros_like(e) if e.grad is None else e.grad for e in bucket])
            is_own = owner == self.ranks.rank
            receive = partial(_scatter, flat, bucket, _set_gradient) if is_own else None
            self._start(self.ranks.reduce(flat, owner), receive)

    def _reduce_paged(self, parameter: OffloadedTensor) -> None:
        make_trainable(parameter)
        gradient_of(parameter)
        is_own = self.owns(parameter)
        if parameter.grad is None and is_own:
            parameter.grad = parameter.zeros(Role.GRADIENTS)
        gradient = None if parameter.grad is None else cast(OffloadedTensor, parameter.grad).paged()
        for index, values in self._copies(gradient, parameter.paged()):
            receive = partial(_put, gradient, index, values) if gradient and is_own else None
            self._start(self.ranks.reduce(values, self._owners[parameter]), receive)
        if not is_own:
            parameter.grad = None

    def _copies(
        self, array: PagedArray | None, like: PagedArray
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Yields the index and a copy of each page of `array`, or zeros if there is no array."""
        size, device = like.step * like.row_length, self.ranks.device
        if array:
            with array.pager.working():
                array.pager.expect(array.pages_for(array.indices))
        for index in like.indices:
            count = len(like.rows_of(index)) * like.row_length
            if array:
                yield index, array.read(index * size, index * size + count, torch.float32, device)
            else:
                yield index, torch.zeros(count, dtype=torch.float32, device=device)

    def _buckets(self, stage: list[torch.Tensor]) -> list[tuple[int, list[torch.Tensor]]]:
        """Groups the tensors that are not paged by their owner, so that they travel together."""
        found: dict[int, list[torch.Tensor]] = {}
        for parameter in (each for each in stage if not isinstance(each, OffloadedTensor)):
            found.setdefault(self._owners[parameter], []).append(parameter)
        return [*found.items()]

    def _joined(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        device = self.ranks.device
        return torch.cat([each.reshape(-1).to(device, torch.float32) for each in tensors])

    def _start(self, wait: Wait, then: Callable[[], object] | None) -> None:
        self._pending.append((wait, then))
        self._finish(_IN_FLIGHT)

    @torch.no_grad()
    def _finish(self, left: int) -> None:
        while len(self._pending) > left:
            wait, then = self._pending.popleft()
            wait()
            if then:
                then()


def _paged(stage: list[torch.Tensor]) -> list[OffloadedTensor]:
    return [each for each in stage if isinstance(each, OffloadedTensor)]


def _put(array: PagedArray, index: int, values: torch.Tensor) -> None:
    with array.pager.working(), array.lease(index, Access.OVERWRITE, values.device) as rows:
        rows.copy_(values.view(rows.shape))
        if array.pages[index].role is Role.GRADIENTS:
            array.note_squares(index, rows)


def _scatter(flat: torch.Tensor, bucket: list[torch.Tensor], put: Callable[..., object]) -> None:
    for own, part in zip(bucket, flat.split([each.numel() for each in bucket]), strict=True):
        put(own, part.view(own.shape))


def _set_gradient(parameter: torch.Tensor, values: torch.Tensor) -> None:
    parameter.grad = torch.empty_like(parameter).copy_(values)
