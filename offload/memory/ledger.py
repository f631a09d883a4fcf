"""What has been claimed of one tier's budget."""

from abc import ABC, abstractmethod

from offload.memory.budget import Budget


class Ledger(ABC):
    def __init__(self, budget: Budget, fixed: int) -> None:
        """`fixed` is the overhead, and the least that the weights need."""
        self.budget = budget
        self._fixed = fixed
        self._claims: dict[object, int] = {}
        self.peak_bytes = 0

    def needed_with(self, client: object, length: int) -> int:
        """The least that the model could hold, were this the client's claim."""
        others = sum(claim for key, claim in self._claims.copy().items() if key is not client)
        return self._fixed + others + length

    def claim_of(self, client: object) -> int:
        return self._claims.get(client, 0)

    def room_for(self, client: object) -> int:
        return self.budget.usable - self.needed_with(client, 0)

    @abstractmethod
    def claim(self, client: object, length: int, purpose: str, hint: str = "") -> None:
        """Replaces the client's claim, or raises BudgetError. Weights make way at once."""

    def disclaim(self, client: object) -> None:
        """Safe to call from a finalizer. The weights gain the room later."""
        self._claims.pop(client, None)
