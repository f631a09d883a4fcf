"""Holds the GPU budget. Weights leave VRAM at once, and come back only between sequences."""

import logging
from collections.abc import Callable
from dataclasses import replace

from offload.base.sizes import format_size
from offload.devices.registry import is_out_of_memory
from offload.memory.budget import Budget, vram_margin
from offload.memory.governor import Governor
from offload.memory.gpu.vram import VramTier
from offload.memory.ledger import Ledger

_WORTH_REFILLING = 16  # less than this part of the budget is left unused, to spare the moves
_RETREAT = 8  # the part of the budget that weights give up when memory runs out


class VramGovernor(Ledger):
    """The ledger of VRAM. It works under the lock of RAM's governor, which it rebalances."""

    def __init__(self, governor: Governor, tier: VramTier, budget: Budget, overhead: int) -> None:
        super().__init__(budget, overhead + tier.least)
        self.tier = tier
        self.in_use = 0  # the claimed bytes that are really held
        self._governor = governor
        self._granted = budget
        self._margin = vram_margin(tier.gpu.memory()[0])
        self._checked = 0  # claims may reach this before free VRAM is looked at again
        self._cap: tuple[int, int] | None = None  # the allowance and free VRAM after a retreat

    @property
    def allowance(self) -> int:
        """The bytes that the weights may hold."""
        allowance = self.tier.least + max(0, self.room_for(None))
        return min(allowance, self._cap[0]) if self._cap else allowance

    def claim(self, owner: object, nbytes: int, purpose: str, hint: str = "") -> None:
        needed = self.needed_with(owner, nbytes)
        if needed > min(self._checked, self.budget.limit):
            self._follow_card()
            self._checked = needed + self._margin // 4
        if needed > self.budget.limit:
            raise self.budget.refusal(needed, purpose, hint)
        self._governor.run(self._set_claim, owner, nbytes)

    def fill(self, on_read: Callable[[int], object]) -> None:
        """Reads the weights in before RAM keeps any, so that none is read twice. RAM is left for
        its next claim to fill."""
        governor = self._governor
        governor.run(self.tier.prepare_to_fill, governor.allowance - governor.least)
        governor.run(self._grow, on_read, False)

    def note_in_use(self, nbytes: int) -> None:
        self.in_use = nbytes

    def review(self, is_different: bool) -> None:
        """Between passes, empties the allocator's cache if it is over the budget. That of a pass
        which `is_different` could not be used again."""
        self._checked = 0
        gpu, ours = self.tier.gpu, self._fixed - self.tier.least + self.tier.held_bytes
        room = 0 if is_different else self.budget.limit - ours - self.in_use
        if gpu.cached_bytes() > room + gpu.runtime_bytes // 2:
            gpu.release_cached()

    def refill(self) -> None:
        """Brings weights into the room that claims have given back."""
        if self.tier.missing_bytes(self.allowance) > self.budget.limit // _WORTH_REFILLING:
            self._governor.run(self._grow, lambda _: None, True)

    def retreat(self) -> bool:
        """Gives some weights up after running out of memory. Returns False if there were none."""
        return self._governor.run(self._retreat)

    def _retreat(self) -> bool:
        tier, before = self.tier, self.tier.weight_room
        allowance = max(0, tier.held_bytes - max(1, self.budget.limit // _RETREAT))
        tier.shrink(allowance)
        tier.gpu.release_cached()
        self._cap = allowance, tier.gpu.memory()[1]
        self._governor.rebalance()
        if has_shrunk := tier.weight_room < before:
            logging.getLogger("offload").warning(
                f"The GPU ran out of memory, so offload now keeps "
                f"{format_size(tier.weight_room)} of weights there. Is another program using it?"
            )
        return has_shrunk

    def _follow_card(self) -> None:
        """Lowers the budget to what other programs leave. WSL2 would raise no error to wait for."""
        free, self.budget = self.tier.gpu.memory()[1], self._granted
        if self._cap and free > self._cap[1] + self._margin:
            self._cap = None
        ours = self._fixed - self.tier.least + self.tier.held_bytes + self.in_use
        if (possible := ours + free - self._margin // 2) < self.budget.limit:
            self.budget = replace(self.budget, limit=max(0, possible), margin=self._margin)

    def _set_claim(self, owner: object, nbytes: int) -> None:
        self._claims[owner] = nbytes
        before = self.tier.weight_room
        self.tier.shrink(self.allowance)
        if self.tier.weight_room != before:
            self._governor.rebalance()
        self._note_peak()

    def _grow(self, on_read: Callable[[int], object], rebalances: bool) -> None:
        try:
            self.tier.grow(self.allowance, on_read)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self._retreat()
        if rebalances:
            self._governor.rebalance()
        self._note_peak()

    def _note_peak(self) -> None:
        held = self.needed_with(None, 0) - self.tier.least + self.tier.held_bytes
        self.peak_bytes = max(self.peak_bytes, held)
