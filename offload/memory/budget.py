"""How many bytes a model may hold."""

import logging
from dataclasses import dataclass

from offload.base.errors import BudgetError
from offload.base.sizes import MB, ProcessSize, Size, format_size, parse_size, round_up_for_print
from offload.memory.system import system_memory

_MARGIN_SHARE = 0.15
_LEAST_MARGIN = 300 * MB
_MOST_MARGIN = 4000 * MB
_PROCESS_JITTER = 4 * MB  # how much an interpreter's size varies from run to run


@dataclass(frozen=True)
class Budget:
    limit: int
    ceiling: int  # what the limit may grow to
    outside: int = 0  # the part of the limit that the rest of the process takes
    margin: int | None = None  # for a limit that follows free memory, what it leaves free
    covers_process: bool = False

    def least_for(self, needed: int) -> int:
        """The budget to ask for, so that a model gets `needed` bytes."""
        jitter = _PROCESS_JITTER if self.covers_process else 0
        return round_up_for_print(needed + self.outside + jitter)

    def refusal(self, needed: int, purpose: str, mend: str = "") -> BudgetError:
        least = self.least_for(needed)
        if self.margin is not None and self.limit < self.ceiling:
            has, action = f"only {format_size(self.limit)} can be spared", "Close other programs"
        else:
            has, action = f"the budget is {format_size(self.limit)}", "Raise the budget"
        scope = ", counting Python and torch" if self.covers_process else ""
        return BudgetError(
            f"{purpose} needs at least {format_size(least)} of RAM{scope}, and {has}. "
            f"{action}{mend}.",
            least,
        )


def margin_for(available: int) -> int:
    wanted = min(max(_LEAST_MARGIN, int(_MARGIN_SHARE * available)), _MOST_MARGIN)
    return min(wanted, available // 2)


def check_size(ram: Size | ProcessSize | None) -> int | None:
    size = ram.size if isinstance(ram, ProcessSize) else ram
    return None if size is None else parse_size(size, "ram", system_memory().total)


def make_budget(ram: Size | ProcessSize | None, useful: int | None, freed: int = 0) -> Budget:
    """A budget as asked, or from what is free now.

    `useful` is the most that the model could use. Where that much of the asked budget is not free,
    the budget is lowered to what is; None leaves it as asked, for a plan. `freed` is memory that
    is about to be given back.
    """
    asked, memory = check_size(ram), system_memory()
    available = memory.available + freed
    covers_process = isinstance(ram, ProcessSize)
    outside = ram.outside if isinstance(ram, ProcessSize) else 0
    if asked is not None and (useful is None or min(asked - outside, useful) <= available):
        return Budget(asked, asked, outside, None, covers_process)
    margin = margin_for(available)
    limit = outside + available - margin
    if asked is not None:
        logging.getLogger("offload").warning(
            f"The budget is {format_size(asked)}, but only {format_size(available)} is "
            f"free, so offload starts with {format_size(limit)}."
        )
    return Budget(limit, asked or memory.total, outside, margin, covers_process)
