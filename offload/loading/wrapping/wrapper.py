"""Brings a module that is already built under a budget: the work of `offload.wrap`."""

from dataclasses import replace

import torch

from offload.base.errors import UsageError
from offload.config import Options
from offload.engine.runtime import Extensions, find_runtimes, start_runtime
from offload.engine.settings import RunSettings
from offload.loading.budgets import budget_for, choose_use
from offload.loading.inspection import open_hardware
from offload.loading.model_spec import ModelSpec
from offload.loading.options import parse_options
from offload.loading.wrapping.spill import Spill
from offload.loading.wrapping.stale_parameters import watching_replacements
from offload.machine.system import trim_heap
from offload.tensor.operators import new_context


def wrap_module(module: torch.nn.Module, options: Options) -> None:
    """Moves the module's matrices to a scratch file. If the budget is refused, they stay."""
    if not isinstance(module, torch.nn.Module):
        raise UsageError(
            "offload.wrap takes a torch.nn.Module. For a checkpoint, use offload.load."
        )
    if find_runtimes(module):
        raise UsageError("This module is offloaded already.")
    if options.gpu is None and options.device is None:
        options = replace(options, gpu=0)
    parsed = parse_options(options)
    hardware = open_hardware(options, parsed)
    context, settings = new_context(hardware.isa), RunSettings(options, parsed.scratch)
    card = hardware.find_card()
    name = getattr(module, "name_or_path", None) or type(module).__name__
    with watching_replacements(module):
        spill = Spill(module, context, parsed.scratch.folders[0])
        try:
            spill.sketch()
            needs, use = ModelSpec.of(name, module, context, settings, card).needs, None
            if card:
                use = choose_use(hardware, card, needs, parsed.ram, True, parsed.gpu.is_named)
            # The module's own weights are about to be freed.
            budget = budget_for(hardware, needs, use, parsed.ram, freed_bytes=needs.whole_bytes)
            file = spill.write()
        except BaseException:
            spill.restore()
            raise
        del spill
        module.requires_grad_(False)
        trim_heap()
        spec = ModelSpec.of(name, module, context, settings, card)
        start_runtime(module, spec.assemble(hardware, budget, use, [file]), settings, Extensions())
