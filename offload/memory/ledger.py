"""Keeps account of the claims on one tier's budget."""

from abc import ABC, abstractmethod

from offload.memory.budget import Budget


class Ledger(ABC):
    """Each owner, which may be any object, has one claim in bytes. Weights get the rest."""

    def __init__(self, budget: Budget, fixed: int) -> None:
        """`fixed` is the bytes of the overhead, and the least that the weights need."""
        self.budget = budget
        self._fixed = fixed
        self._claims: dict[object, int] = {}
        self.peak_bytes = 0

    def needed_with(self, owner: object, nbytes: int) -> int:
        """Returns the least bytes that the model could hold, were this the owner's claim."""
        others = sum(claim for key, claim in self._claims.copy().items() if key is not owner)
        return self._fixed + others + nbytes

    def claim_of(self, owner: object) -> int:
        return self._claims.get(owner, 0)

    def room_for(self, owner: object) -> int:
        return self.budget.usable - self.needed_with(owner, 0)

    @abstractmethod
    def claim(self, owner: object, nbytes: int, purpose: str, hint: str = "") -> None:
        """Replaces the owner's claim, or raises BudgetError. Weights make way at once."""

    def disclaim(self, owner: object) -> None:
        """Drops the claim, even from a finalizer. The weights gain the room later."""
        self._claims.pop(owner, None)
