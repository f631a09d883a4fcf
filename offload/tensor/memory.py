"""Claims the memory that copies of weights, and weights that were written to, take."""

import weakref

import torch

from offload.activations.budget import ActivationBudget
from offload.hybrid.paged_matmul import is_in_backward
from offload.memory.governor import Governor
from offload.memory.ledger import Ledger
from offload.memory.paging.lazy_pager import LazyPager
from offload.memory.paging.pager import Pager


class TensorMemory:
    """The part of a model's budgets that its offloaded tensors may use."""

    def __init__(
        self,
        governor: Governor,
        activation_budget: ActivationBudget,
        paging: LazyPager,
        pages_writes: bool,
    ) -> None:
        self._governor, self._activation_budget, self._paging = governor, activation_budget, paging
        self._vram = activation_budget.vram
        self.gpu_device = self._vram.tier.gpu.device if self._vram else None
        self.pages_writes = pages_writes
        self._adapter_bytes = 0  # those of the small tensors of adapters

    @property
    def pager(self) -> Pager:
        return self._paging.pager

    @property
    def is_in_pass(self) -> bool:
        return self._activation_budget.is_in_pass

    @property
    def is_between_passes(self) -> bool:
        return not (self.is_in_pass or is_in_backward())

    @property
    def are_token_ids_trusted(self) -> bool:
        """Whether the running pass was given tokens that the model itself chose."""
        return self._activation_budget.is_answering

    def page_all_writes(self) -> None:
        self.pages_writes = True

    def expect_adapter(self, kept: int, passing: int) -> None:
        """Makes room, until the next pass claims its own, for an adapter that stays in `kept` bytes
        and takes `passing` more while it is made."""
        self._adapter_bytes += kept
        needed, budget = self._adapter_bytes + passing, self._activation_budget
        if needed > budget.ledger.claim_of(budget):
            budget.expect(2 * needed)  # more, since each claim divides the memory anew

    def claim(
        self, owner: object, key: object, device: torch.device, nbytes: int, *reason: str
    ) -> None:
        """Claims these bytes until `owner` is collected. `reason` is as in `Ledger.claim`."""
        ledger = self._ledger_of(device)
        ledger.claim(key, nbytes, *reason)
        weakref.finalize(owner, ledger.disclaim, key)

    def disclaim(self, key: object, device: torch.device) -> None:
        self._ledger_of(device).disclaim(key)

    def claim_copies(self, weight_bytes: int, activation_bytes: int) -> None:
        """Claims room for an operator that runs on copies of weights."""
        self._activation_budget.claim_fetch(weight_bytes, activation_bytes)

    def trim_heap_if_due(self) -> None:
        self._activation_budget.trim_heap_if_due()

    def _ledger_of(self, device: torch.device) -> Ledger:
        return self._vram if self._vram and device.type != "cpu" else self._governor
