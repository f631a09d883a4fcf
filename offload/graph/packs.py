"""Decodes several sequences in one fused step on the CPU, each with a token or a short chain.

The programs go by the number of rows alone. They outlast the passes that read prompts, under a
claim of their own, so a sequence that joins or leaves costs nothing at a size that has come before.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from offload.base.errors import BudgetError
from offload.graph.arguments import split
from offload.graph.block import Block
from offload.graph.cpu_packs import Member, PackExecutor
from offload.graph.executor import new_arena
from offload.graph.lengthening import Chain
from offload.graph.pack_check import CHECKED_ROWS, require_pack_agrees
from offload.graph.several_tokens import described, token_count
from offload.graph.state import FusionState
from offload.graph.steps import Recording, UnfusableError
from offload.graph.verdicts import Verdicts
from offload.hybrid.planning.speculation import FUSED_PACK_TOKENS
from offload.integrations.patching import Forward
from offload.kv_cache.recurrent import updating
from offload.kv_cache.tiered import TieredLayer
from offload.memory.ledger import Ledger

_STEP_BYTES = 2000  # A step takes about 1,400 in a recording and its program.
_ROOM_SHARE = 8  # The programs of other sizes are kept within this part of the free room.
_NO_ROOM = "the budget has no room for it"


class Pack:
    """The executor for some number of rows, and the one that moves a sequence's states on."""

    def __init__(self, chain: Chain, state: FusionState, arena: torch.Tensor) -> None:
        self._chain, self._target, self.arena = chain, state.target, arena
        self.executor = self._make_executor(chain.recording, lambda _: arena)
        self._advancer: PackExecutor | None = None
        if recording := chain.advancing(chain.recording.tokens, self.executor.tensor):
            self._advancer = self._make_executor(recording, partial(new_arena, arena.device))

    def advance(self, cache: Any, first_row: int, count: int) -> None:
        """Updates the states of a sequence that has deferred, by its first tokens."""
        if count and self._advancer:
            self._advancer.divide([Member(cache, count)], first_row)
            if not self._advancer.run([cache]):
                raise RuntimeError("The cache's states changed while draft tokens were open.")

    def _make_executor(
        self, recording: Recording, allocate: Callable[[int], torch.Tensor]
    ) -> PackExecutor:
        executor = self._target.make_executor(recording, allocate)
        assert isinstance(executor, PackExecutor)
        return executor


class PackRunner:
    """Runs one model's packed batches, once they have matched its own code on each sequence."""

    def __init__(self, root: Block, state: FusionState) -> None:
        self._root, self._state, self._verdicts = root, state, Verdicts(state)
        self._ledger, self._owner = state.target.activation_budget.ledger, object()
        # A strong reference would keep a dropped model's memory until a second collection.
        weakref.finalize(self, _disclaim, weakref.ref(self._ledger), self._owner)
        self._source: Recording | None = None  # the recording of one token
        self._packs: dict[int, Pack] = {}  # by their rows, with the latest in use last
        self._refused: dict[int, int] = {}  # the bytes of the sizes that have found no room
        self.obstacle: str | None = None  # why the latest packed batch was not fused

    def run(
        self, forward: Forward, given: dict[str, Any], members: Sequence[Member]
    ) -> tuple[Any] | None:
        """Returns the output in a tuple, with logits for every token, or None if the pass is left
        to the caller. `given` has all the tokens in one row, and the first sequence's cache."""
        try:
            self._state.enter_block()
            self.obstacle = None
            return self._replay(forward, given, members)
        except UnfusableError as error:
            self.obstacle = str(error)
            return None
        finally:
            self._state.leave_block()

    def release(self) -> bool:
        """Drops the programs and their claim, and returns whether there were any."""
        had_packs = bool(self._packs)
        self._packs.clear()
        self._ledger.disclaim(self._owner)
        return had_packs

    def _replay(
        self, forward: Forward, given: dict[str, Any], members: Sequence[Member]
    ) -> tuple[Any]:
        rows = token_count(given)
        if rows > FUSED_PACK_TOKENS:
            raise UnfusableError(f"it has over {FUSED_PACK_TOKENS} tokens")
        source = self._checked_source(forward, given, members)
        if not (pack := self._packs.pop(rows, None)):
            pack = self._make_pack(source, rows)
            for each in members:
                if each.deferred:
                    each.deferred.was_set_up = True
        self._packs[rows] = pack
        try:
            pack.executor.divide(members)
            with updating(*(each.cache for each in members if not each.deferred)):
                result = pack.executor.run(described(given, rows)[1])
        finally:
            pack.executor.release_cache()
        if not result:
            raise UnfusableError("a cache is not of the usual shape")
        first_row = 0
        for cache, tokens, deferred in members:
            if deferred:
                deferred.advance = partial(pack.advance, cache, first_row)
            first_row += tokens
        self._root.note_fused_step(source)
        return result

    def _checked_source(
        self, forward: Forward, given: dict[str, Any], members: Sequence[Member]
    ) -> Recording:
        if any(type(layer) is TieredLayer for each in members for layer in each.cache.layers):
            raise UnfusableError("a cache is in KV blocks")
        if len({split(each.cache, "", []) for each in members}) > 1:
            raise UnfusableError("its caches are unalike")
        source = self._root.recording_for(forward, *described(given, 1))
        if isinstance(source, str):
            raise UnfusableError(source or "it is too small")
        if source is not self._source:
            self.release()
            self._source, self._refused = source, {}
        if source not in self._verdicts:
            self._verdicts.judge(source, partial(self._check, source, forward, given))
        self._verdicts.require_passed(source)
        return source

    def _check(self, source: Recording, forward: Forward, given: dict[str, Any]) -> None:
        chain = Chain(source, CHECKED_ROWS, defers=True, is_packed=True)
        arena = new_arena(source.device, chain.recording.arena_bytes)
        pack = Pack(chain, self._state, arena)
        require_pack_agrees(self._state, pack.executor, pack.advance, forward, given)

    def _make_pack(self, source: Recording, rows: int) -> Pack:
        """Claims its memory first. The packs that were used longest ago make way for it."""
        room, packs = self._ledger.room_for(self._owner), self._packs
        if self._refused.get(rows, 0) > room:
            raise UnfusableError(_NO_ROOM)
        chain = Chain(source, rows, defers=True, is_packed=True)
        needed, program_bytes = chain.recording.arena_bytes, _STEP_BYTES * len(source.steps)
        if needed + program_bytes > room:
            self._refused[rows] = needed + program_bytes
            raise UnfusableError(_NO_ROOM)
        # Packs share any arena that is large enough, so a new one has room for more rows.
        ample = max(needed, min(2 * needed, room // _ROOM_SHARE - program_bytes))
        while True:
            arenas = {id(each.arena): each.arena for each in packs.values()}.values()
            arena = next((each for each in arenas if len(each) >= needed), None)
            total = sum(map(len, arenas)) + (ample if arena is None else 0)
            total += program_bytes * (len(packs) + 1)
            if not packs or total <= room // _ROOM_SHARE:
                break
            del packs[next(iter(packs))]
        try:
            self._ledger.claim(self._owner, total, "Fusing a batch")
        except BudgetError:
            raise UnfusableError(_NO_ROOM) from None
        return Pack(chain, self._state, new_arena(source.device, ample) if arena is None else arena)


def _disclaim(get_ledger: Callable[[], Ledger | None], owner: object) -> None:
    if ledger := get_ledger():
        ledger.disclaim(owner)
