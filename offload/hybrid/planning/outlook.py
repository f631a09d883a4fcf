"""Two figures to choose a model or a budget by: a long prompt's time, and the RAM that suffices."""

from dataclasses import dataclass, replace

from offload.hybrid.planning.gpu_use import GpuUse
from offload.hybrid.planning.needs import Needs
from offload.hybrid.planning.planner import Division
from offload.machine.rates import Rates
from offload.memory.budget import Budget

READ_TOKENS = 8000
_CHUNK_COUNTS = (1, 2, 4, 8, 16, 32, 64)
_PRECISION = 1 / 256  # of the search for a budget, which is printed with three digits


@dataclass(frozen=True)
class Outlook:
    prompt_seconds: float | None
    """For a prompt of READ_TOKENS. None if that takes a drive whose rate is unknown."""
    enough_budget_bytes: int
    """The least budget of RAM with which decoding reads no matrix and no expert from the drive."""


def outlook_of(needs: Needs, budget: Budget, rates: Rates, use: GpuUse | None) -> Outlook:
    division = Division(needs, budget, rates, use)
    is_known = rates.drive is not None or not _reads_drive(division)
    seconds = None
    if is_known and use and use.holds_activations:
        seconds = division.prompt_seconds(READ_TOKENS)
    elif is_known:
        seconds = _prompt_seconds_in_ram(division, use.ram_needs if use else needs, budget, rates)
    return Outlook(seconds, budget.least_for(_enough_bytes(needs, budget, rates, use)))


def _prompt_seconds_in_ram(division: Division, needs: Needs, budget: Budget, rates: Rates) -> float:
    """Takes the best number of chunks that RAM has room for. The cost model leaves out attention on
    the CPU, which is much of a long prompt, so it is added at the CPU's rate for matmuls."""
    room = budget.usable - needs.overhead - needs.demand.least - needs.experts.least
    fitting = [
        count
        for count in _CHUNK_COUNTS
        if needs.prompt_working_bytes(needs.in_ram, READ_TOKENS, READ_TOKENS // count) <= room
    ]
    matmuls = min(
        count * division.predict(READ_TOKENS // count, READ_TOKENS)[1].seconds
        for count in fitting or _CHUNK_COUNTS[-1:]
    )
    flops = READ_TOKENS * sum(each.flops(READ_TOKENS) for each in needs.attention)
    return matmuls + flops / rates.flops


def _enough_bytes(needs: Needs, budget: Budget, rates: Rates, use: GpuUse | None) -> int:
    """Searches for it, since what VRAM and the far tier take depends on the budget of RAM."""
    in_ram = use.ram_needs if use else needs
    low = max(in_ram.least, in_ram.while_decoding)
    high = max(low, in_ram.while_decoding + needs.demand.enough + needs.experts.total)

    def is_enough(usable: int) -> bool:
        trial = replace(budget, limit=usable + budget.outside)
        return not _reads_drive(Division(needs, trial, rates, use))

    if not (use or budget.far.limit):
        return high
    if is_enough(low):
        return low
    while high - low > max(1, high * _PRECISION):
        middle = (low + high) // 2
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high


def _reads_drive(division: Division) -> bool:
    return bool(division.setting.drive_share or division.predict(1)[2].drive)
