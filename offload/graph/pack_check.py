"""Compares a packed step with the model's own code, which is run on each sequence by itself.

The batch has one sequence with a single token, and one with a chain that defers its states. Their
pasts differ in length and in content, so a step that takes the wrong cache gives other values.
"""

from collections.abc import Callable
from typing import Any

import torch

from offload.graph.arguments import join, split
from offload.graph.cache_states import MadeUpStates
from offload.graph.check import Check
from offload.graph.cpu_packs import Member, PackExecutor
from offload.graph.several_tokens import CHECKED_TOKENS, described
from offload.graph.state import FusionState
from offload.graph.steps import Matmul, Step
from offload.integrations.keywords import TOKEN_AXES
from offload.integrations.patching import Forward
from offload.kv_cache.deferral import Deferred

CHECKED_ROWS = 1 + CHECKED_TOKENS

Advance = Callable[[Any, int, int], None]  # It takes a cache, its first row, and a count of tokens.


def require_pack_agrees(
    state: FusionState,
    executor: PackExecutor,
    advance: Advance,
    forward: Forward,
    given: dict[str, Any],
) -> None:
    """Raises UnfusableError unless both give the same values. `given` is a call in one row."""
    stretches = range(1), range(1, CHECKED_ROWS)
    for place in range(len(stretches)):
        batch = list[_SequenceCheck]()
        try:
            batch += [_SequenceCheck(state, executor, advance, given, e, batch) for e in stretches]
            batch[place].compare(forward)
        finally:  # Its states are large, and must not wait for the garbage collector.
            batch.clear()
            executor.release_cache()


class _SequenceCheck(Check):
    """One sequence of a made-up batch. The executor runs all of them, and the model only this."""

    def __init__(
        self,
        state: FusionState,
        executor: PackExecutor,
        advance: Advance,
        given: dict[str, Any],
        rows: range,
        batch: list["_SequenceCheck"],
    ) -> None:
        super().__init__(state.model, executor, state.positions, state.model.dtype, rows.stop)
        self._pack, self._advance, self._batch = executor, advance, batch
        self._rows, self._count = slice(rows.start, rows.stop), len(rows)
        self._past -= rows.start
        defers = len(rows) > 1
        # Deferred states change only at the end, so layers that shared one would go astray.
        self._made_up = MadeUpStates(self.noise, shares=not defers)
        tokens = [name for name in TOKEN_AXES if given.get(name) is not None]
        own = given | {name: given[name][:, :1].repeat(1, len(rows)) for name in tokens}
        self._description, leaves = described(own, len(rows), len(rows))
        self._ours, self._theirs = self._make_up(self._description, leaves)
        assert executor.recording.cache is not None
        cache = self._ours[executor.recording.cache]
        deferred = Deferred(cache, lambda: None) if defers else None
        self._member = Member(cache, len(rows), deferred)

    def compare(self, forward: Forward) -> None:
        self._compare_with_block(forward, self._description, self._ours, self._theirs)

    def _enter(self, ours: list[Any]) -> bool:
        self._pack.divide([each._member for each in self._batch])
        across = zip(*(each._ours for each in self._batch), strict=True)
        return self._pack.enter([torch.cat(e, 1) if torch.is_tensor(e[0]) else e for e in across])

    def _leave(self, ours: list[Any]) -> Any:
        found: list[Any] = []
        description = split(self._pack.leave(ours), "", found)
        if self._member.deferred:
            self._advance(self._member.cache, self._rows.start, self._count)
        return join(description, (e[:, self._rows] if torch.is_tensor(e) else e for e in found))

    def _take_answer(self, step: Step) -> tuple[list[Any], torch.Tensor]:
        operands, out = super()._take_answer(step)
        by_token = 1 if type(step) is Matmul else len(operands)  # A bias is the same for all.
        own = [e if e is None else self._own_rows(e) for e in operands[:by_token]]
        return [*own, *operands[by_token:]], self._own_rows(out)

    def _own_rows(self, values: torch.Tensor) -> torch.Tensor:
        return values.view(CHECKED_ROWS, -1)[self._rows]
