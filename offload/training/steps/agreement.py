"""Keeps the number of passes in lockstep the same for a whole run, since rounding goes by it."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from offload.base.errors import BudgetError
from offload.base.notices import say_once
from offload.training.ranks import Ranks
from offload.training.steps.holding import Lockstep


class _HasLockstep(Protocol):
    @property
    def lockstep(self) -> Lockstep: ...


Plan = TypeVar("Plan", bound=_HasLockstep)


def plan_as_begun(
    plan_for: Callable[[int | None], Plan], together: int | None, ranks: Ranks
) -> Plan:
    """Returns the plan that all ranks can follow. `together` is what a resumed run began with."""
    try:
        plan = plan_for(together)
    except BudgetError:
        if together in (None, 1):
            raise
        plan = plan_for(None)
        say_once(
            f"This budget cannot run {together} passes together, as the run has so far. Its sums "
            "will be rounded in another order."
        )
    agreed = min(ranks.gather(plan.lockstep.passes))
    return plan if agreed == plan.lockstep.passes else plan_for(agreed)
