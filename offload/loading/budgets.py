"""The budgets for one model, given the machine and the models that are open already."""

import gc
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from offload.base.errors import BudgetError
from offload.base.sizes import ProcessSize, Size, format_size
from offload.engine.runtime import open_runtimes
from offload.hybrid.planning.gpu_use import GpuUse
from offload.hybrid.planning.needs import Needs
from offload.hybrid.planning.planner import require_room
from offload.loading.hardware import Hardware
from offload.machine.description import Card, Machine
from offload.machine.probes.disturbance import collecting_disturbances
from offload.machine.rates import Rates
from offload.memory.budget import (
    Budget,
    check_size,
    described_budget,
    make_budget,
    make_vram_budget,
)
from offload.storage.files import LocalFile


def budget_for(
    hardware: Hardware,
    needs: Needs,
    use: GpuUse | None,
    ram: Size | ProcessSize | None,
    is_real: bool = True,
    trains: bool = False,
    freed_bytes: int = 0,
) -> Budget:
    """Returns the budget of RAM and CXL memory, or raises BudgetError if it cannot work. Unless it
    `is_real`, it is taken as given even if this machine lacks the memory."""
    needs = use.ram_needs if use else needs
    budget = _ram_budget(needs, ram, is_real, freed_bytes, hardware.machine)
    return hardware.with_cxl(budget, needs, is_real, trains)


def _ram_budget(
    needs: Needs, ram: Size | ProcessSize | None, is_real: bool, freed: int, machine: Machine | None
) -> Budget:
    if machine:
        budget = described_budget(ram, machine.ram_bytes, machine.free_ram_bytes, needs.enough)
        require_room(needs, budget)
        return budget
    _collect_dropped_models()
    budget = make_budget(ram, needs.most if is_real else None, freed, needs.enough)
    is_short = budget.margin is not None and needs.most > budget.usable
    advice = _advice("resident_bytes") if is_short else ""
    try:
        require_room(needs, budget)
    except BudgetError as error:
        raise BudgetError(f"{error} {advice}".strip(), error.least_bytes) from None
    if advice and is_real:
        logging.getLogger("offload").warning(f"{needs.name} will be slower while {advice}")
    return budget


def choose_use(
    hardware: Hardware,
    card: Card,
    needs: Needs,
    ram: Size | ProcessSize | None,
    is_real: bool,
    may_hold_activations: bool = True,
) -> GpuUse | None:
    """Returns how to use the card, or None if it was not asked for and the budgets would fail."""
    request, free, advice = hardware.request, card.free_bytes, ""
    if hardware.gpu:
        _collect_dropped_models()
        free, advice = hardware.gpu.memory()[1], _advice("vram_bytes")
    useful = (
        card.runtime_bytes
        + needs.plain_bytes
        + needs.in_vram.least
        + needs.demand.total
        + needs.experts.vram_total
    )
    budget = make_vram_budget(request.size, card.total_bytes, free, useful if is_real else None)
    choices = [True] if may_hold_activations else []
    if not request.is_named:
        choices.append(False)
    try:
        use = GpuUse.choose(needs, card, budget, choices)
    except BudgetError as error:
        reason = f"{error} {advice}".strip()
        if request.is_explicit:
            raise BudgetError(reason, error.least_bytes) from None
        hardware.go_without(reason)
        return None
    asked = None if request.is_explicit or isinstance(ram, ProcessSize) else check_size(ram)
    if asked is not None and needs.least <= asked < use.ram_needs.least:
        hardware.go_without(f"With a GPU it needs {format_size(use.ram_needs.least)} of RAM.")
        return None
    if advice and is_real and budget.margin is not None and useful > budget.limit:
        logging.getLogger("offload").warning(f"{needs.name} gets less VRAM while {advice}")
    return use


def rates_for(
    hardware: Hardware,
    needs: Needs,
    budget: Budget,
    use: GpuUse | None,
    folder: Path,
    files: Sequence[LocalFile],
    refresh: bool = False,
) -> Rates:
    """Returns the machine's rates. Probing never takes more memory than the model itself would."""
    room = min(budget.usable - needs.overhead, needs.whole_bytes)
    with collecting_disturbances() as disturbances:
        vram_room = use.weight_allowance if use else None
        rates = hardware.rates(folder, files, needs.quant_types, room, vram_room, refresh)
    return replace(rates, busy_cores=disturbances.used) if disturbances.used else rates


def _collect_dropped_models() -> None:
    if open_runtimes():
        gc.collect()  # a model is in a reference cycle


def _advice(field: str) -> str:
    """Names the other open models that hold the memory which this field of `Stats` counts."""
    others = [(each.parts.needs.name, getattr(each.stats(), field)) for each in open_runtimes()]
    holders = " and ".join(f"{name} holds {format_size(size)}" for name, size in others if size)
    return f"{holders}: free it with offload.close(model)." if holders else ""
