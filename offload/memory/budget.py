"""Budgets: how many bytes of a tier a model may hold, as asked or from what is free."""

import logging
from dataclasses import dataclass

from offload.base.errors import BudgetError
from offload.base.sizes import MB, ProcessSize, Size, format_size, parse_size, round_up_for_print
from offload.machine.system import is_wsl, system_memory
from offload.memory.far_tier import NO_FAR_TIER, FarTier

_MARGIN_SHARE = 0.15
LEAST_MARGIN = 300 * MB  # An automatic budget leaves at least this to other programs.
_MOST_MARGIN = 4000 * MB
_VRAM_MARGIN_SHARE = 0.04  # for a desktop's windows, and kernels that CUDA loads later
_LEAST_VRAM_MARGIN = 350 * MB
_WSL_VRAM_MARGIN = 750 * MB  # more, since Windows moves what overflows to RAM instead of failing
_PROCESS_JITTER = 4 * MB  # how much an interpreter's size varies from run to run


class RefusalError(BudgetError):
    """A claim on one tier that was refused. A caller who knows of later claims can restate it."""

    tier: str
    needed: int  # the bytes that the model would need
    hint: str


@dataclass(frozen=True)
class Budget:
    """The bytes of one tier that a model may hold."""

    limit: int
    ceiling: int  # what the limit may grow to
    outside: int = 0  # the part of the limit that the rest of the process takes
    margin: int | None = None  # for a limit that follows free memory, what it leaves free
    covers_process: bool = False
    tier: str = "RAM"
    far: FarTier = NO_FAR_TIER  # the tier beside RAM

    @property
    def usable(self) -> int:
        """The bytes that are left for the model itself."""
        return self.limit - self.outside

    def least_for(self, needed: int) -> int:
        """Returns the budget to ask for, so that a model gets `needed` bytes."""
        jitter = _PROCESS_JITTER if self.covers_process else 0
        return round_up_for_print(needed + self.outside + jitter)

    def refusal(self, needed: int, purpose: str, hint: str = "") -> BudgetError:
        least = self.least_for(needed)
        if self.margin is not None and self.limit < self.ceiling:
            has, action = f"only {format_size(self.limit)} can be spared", "Close other programs"
        else:
            which = "budget" if self.tier == "RAM" else "GPU budget"
            has, action = f"the {which} is {format_size(self.limit)}", f"Raise the {which}"
        scope = ", counting Python and torch" if self.covers_process else ""
        error = RefusalError(
            f"{purpose} needs at least {format_size(least)} of {self.tier}{scope}, and {has}. "
            f"{action}{hint}.",
            least,
        )
        error.tier, error.needed, error.hint = self.tier, needed, hint
        return error


def margin_for(available: int, enough: int = 0) -> int:
    """Returns the bytes to leave free. Half will do if the model then gets `enough` to decode
    without the drive."""
    usual = min(max(LEAST_MARGIN, int(_MARGIN_SHARE * available)), _MOST_MARGIN)
    narrow = max(LEAST_MARGIN, usual // 2)
    return min(narrow if narrow <= available - enough < usual else usual, available // 2)


def check_size(ram: Size | ProcessSize | None) -> int | None:
    size = ram.size if isinstance(ram, ProcessSize) else ram
    return None if size is None else parse_size(size, "ram", system_memory().total)


def make_budget(
    ram: Size | ProcessSize | None, useful: int | None, freed: int = 0, enough: int = 0
) -> Budget:
    """Returns a budget as asked, or from what is free now.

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
    margin = margin_for(available, enough)
    limit = outside + available - margin
    if asked is not None:
        logging.getLogger("offload").warning(
            f"The budget is {format_size(asked)}, but only {format_size(available)} is "
            f"free, so offload starts with {format_size(limit)}."
        )
    return Budget(limit, asked or memory.total, outside, margin, covers_process)


def described_budget(ram: Size | ProcessSize | None, total: int, free: int, enough: int) -> Budget:
    """Returns a budget for a described machine. It may be more than is free there."""
    size, outside = (ram.size, ram.outside) if isinstance(ram, ProcessSize) else (ram, 0)
    limit = free - margin_for(free, enough) if size is None else parse_size(size, "ram", total)
    return Budget(limit, limit, outside, None, isinstance(ram, ProcessSize))


def vram_margin(total: int) -> int:
    margin = max(_LEAST_VRAM_MARGIN, int(_VRAM_MARGIN_SHARE * total))
    if is_wsl():
        margin += _WSL_VRAM_MARGIN
    return min(margin, total // 2)


def make_vram_budget(size: Size | None, total: int, free: int, useful: int | None) -> Budget:
    """Returns the budget of a card with these bytes, as `make_budget` does for RAM."""
    asked = None if size is None else parse_size(size, "gpu", total)
    margin = vram_margin(total)
    spare = max(0, free - margin)
    if asked is not None and (useful is None or min(asked, useful) <= spare):
        return Budget(asked, asked, tier="VRAM")
    if asked is not None:
        logging.getLogger("offload").warning(
            f"The GPU budget is {format_size(asked)}, but the card has only {format_size(free)} "
            f"free, so offload uses {format_size(spare)}."
        )
    return Budget(spare, asked or total, margin=margin, tier="VRAM")
