"""Data parallelism in which each parameter's gradient and state belong to one rank (ZeRO stage 2).

Every rank makes the same exchanges in the same order, whatever its batch did.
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
from offload.training.ranks import Ranks, Wait
from offload.training.update_needs import UpdateNeeds

_IN_FLIGHT = 4  # pages


class Shard:
    """By default it is everything."""

    def __init__(
        self,
        ranks: Ranks | None = None,
        model: nn.Module | None = None,
        blocks: Sequence[nn.Module] = (),
        passes: int = 1,
    ) -> None:
        """A step's gradient is summed over so many `passes`."""
        self.ranks, self._model, self._blocks, self._passes = (
            ranks or Ranks(),
            model,
            blocks[::-1],
            passes,
        )
        self.is_replicated = False  # each rank makes every update, and only saving is divided
        self._owners: dict[torch.Tensor, int] = {}
        self._stages: list[
            list[torch.Tensor]
        ] = []  # each block's, the last first, and then the rest
        self._reduced = 0  # stages
        self._had_gradient: dict[torch.Tensor, bool] = {}
        self._flying: deque[tuple[Wait, Callable[[], object] | None]] = deque()

    def divide(self, state_bytes: dict[torch.Tensor, int]) -> None:
        """The largest parameter goes to the rank with the least so far."""
        trained, loads = (
            [each for each in state_bytes if each.requires_grad],
            [0] * self.ranks.count,
        )
        sizes = {each: state_bytes[each] or each.numel() for each in trained}
        for parameter in sorted(trained, key=lambda each: -sizes[each]):
            self._owners[parameter] = owner = loads.index(min(loads))
            loads[owner] += sizes[parameter]
        # One that is used in two places is not done with either.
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
        if self.ranks.count == 1 or self.is_replicated:
            return needs
        paged = [
            [each for each in stage if isinstance(each, OffloadedTensor)] for stage in self._stages
        ]
        others = [sum(4 * e.numel() for e in stage if not self.owns(e)) for stage in paged]
        # The head's gradient comes first, and is sent last.
        dropped = sum(others[:-1]) - max(others[:-1], default=0) if self._passes == 1 else 0
        buffers = (_IN_FLIGHT + 2) * pager.PAGE_BYTES
        return needs._replace(in_pass=needs.in_pass + buffers, dropped_gradients=dropped)

    @contextmanager
    def reducing(self) -> Iterator[None]:
        """Around a step's last pass: a block's gradient leaves once backward is past it."""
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
                hooks.enter_context(
                    block.register_forward_pre_hook(partial(watch, stage), with_kwargs=True)
                )
            yield

    def finish_reducing(self) -> None:
        """Afterwards only a parameter's owner has a gradient, and only if some rank had one."""
        if not self._exchanges:
            return
        while self._reduced < len(self._stages):
            self._reduce_stage()
        self._land(0)
        had, self._had_gradient, self._reduced = self._had_gradient, {}, 0
        for parameter, count in zip(had, self.ranks.sum(*had.values()), strict=True):
            if not (count and self.owns(parameter)):
                parameter.grad = None

    def share_weights(self) -> None:
        """After the updates."""
        for stage in reversed(self._stages):
            for parameter in (each for each in stage if isinstance(each, OffloadedTensor)):
                make_trainable(parameter)
                array, owner = parameter.paged(), self._owners[parameter]
                is_own = self.owns(parameter)
                for index, values in self._copies(array if is_own else None, array):
                    receive = None if is_own else partial(_put, array, index, values)
                    self._fly(self.ranks.broadcast(values, owner), receive)
            for owner, bucket in self._buckets(stage):
                flat = self._joined([each.detach() for each in bucket])
                receive = partial(_scatter, flat, bucket, lambda own, part: own.copy_(part))
                self._fly(self.ranks.broadcast(flat, owner), receive)
        self._land(0)

    @property
    def _exchanges(self) -> bool:
        return self.ranks.count > 1 and not self.is_replicated

    @torch.no_grad()
    def _reduce_stage(self) -> None:
        stage, self._reduced = self._stages[self._reduced], self._reduced + 1
        self._had_gradient |= {each: each.grad is not None for each in stage}
        for parameter in (each for each in stage if isinstance(each, OffloadedTensor)):
            self._reduce_paged(parameter)
        for owner, bucket in self._buckets(stage):
            flat = self._joined([torch.zeros_like(e) if e.grad is None else e.grad for e in bucket])
            receive = partial(_scatter, flat, bucket, _set_gradient)
            self._fly(self.ranks.reduce(flat, owner), receive if owner == self.ranks.rank else None)

    def _reduce_paged(self, parameter: OffloadedTensor) -> None:
        make_trainable(parameter)
        gradient_of(parameter)
        if parameter.grad is None and self.owns(parameter):
            parameter.grad = parameter.zeros(Role.GRADIENTS)
        gradient = None if parameter.grad is None else cast(OffloadedTensor, parameter.grad).paged()
        for index, values in self._copies(gradient, parameter.paged()):
            receive = (
                partial(_put, gradient, index, values)
                if gradient and self.owns(parameter)
                else None
            )
            self._fly(self.ranks.reduce(values, self._owners[parameter]), receive)
        if not self.owns(parameter):
            parameter.grad = None

    def _copies(
        self, array: PagedArray | None, like: PagedArray
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Of each page, or zeros."""
        size, device = like.step * like.row_length, self.ranks.device
        if array:
            with array.pager.working():
                array.pager.expect(array.pages_for(array.indices))
        for index in like.indices:
            length = len(like.rows_of(index)) * like.row_length
            if array:
                yield index, array.read(index * size, index * size + length, torch.float32, device)
            else:
                yield index, torch.zeros(length, dtype=torch.float32, device=device)

    def _buckets(self, stage: list[torch.Tensor]) -> list[tuple[int, list[torch.Tensor]]]:
        """The tensors that are not paged travel together, by owner."""
        found: dict[int, list[torch.Tensor]] = {}
        for parameter in (each for each in stage if not isinstance(each, OffloadedTensor)):
            found.setdefault(self._owners[parameter], []).append(parameter)
        return [*found.items()]

    def _joined(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat(
            [each.reshape(-1).to(self.ranks.device, torch.float32) for each in tensors]
        )

    def _fly(self, wait: Wait, then: Callable[[], object] | None) -> None:
        self._flying.append((wait, then))
        self._land(_IN_FLIGHT)

    @torch.no_grad()
    def _land(self, left: int) -> None:
        while len(self._flying) > left:
            wait, then = self._flying.popleft()
            wait()
            if then:
                then()


def _put(array: PagedArray, index: int, values: torch.Tensor) -> None:
    with array.pager.working(), array.lease(index, Access.OVERWRITE, values.device) as rows:
        rows.copy_(values.view(rows.shape))
        if array.pages[index].role is Role.GRADIENTS:
            array.note_squares(index, rows)


def _scatter(
    flat: torch.Tensor,
    bucket: list[torch.Tensor],
    put: Callable[[torch.Tensor, torch.Tensor], object],
) -> None:
    for own, part in zip(bucket, flat.split([each.numel() for each in bucket]), strict=True):
        put(own, part.view(own.shape))


def _set_gradient(parameter: torch.Tensor, values: torch.Tensor) -> None:
    parameter.grad = torch.empty_like(parameter).copy_(values)
