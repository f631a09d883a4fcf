"""Brings a module that is already built under a budget: the work of `offload.wrap`."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from offload.base.errors import UsageError
from offload.base.folders import require_space
from offload.config import Options
from offload.engine.inventory import is_worth_tiering, replace_tensors
from offload.engine.runtime import Extensions, find_runtimes, start_runtime
from offload.engine.saving import slices_of
from offload.engine.settings import RunSettings
from offload.loading.budgets import budget_for, choose_use
from offload.loading.hardware import open_hardware
from offload.loading.model_spec import ModelSpec
from offload.loading.options import parse_options
from offload.loading.wrapping.stale_parameters import watching_replacements
from offload.machine.system import trim_heap
from offload.storage.files import (
    Extent,
    File,
    LocalFile,
    StoredTensor,
    Unwritten,
    contiguous_stride,
)
from offload.storage.scratch import is_in_ram, write_scratch
from offload.tensor.context import TensorContext
from offload.tensor.offloaded import OffloadedTensor
from offload.tensor.operators import new_context


def wrap_module(module: nn.Module, options: Options) -> None:
    """Moves the module's matrices to a scratch file. If the budget is refused, they stay."""
    if not isinstance(module, nn.Module):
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
    given = name, module, context, settings, card
    dtypes = [each.dtype for each in module.parameters() if each.is_floating_point()]
    hardware.run_self_tests(set(dtypes), next(iter(dtypes), torch.float32))
    specify = partial(ModelSpec.of, *given, recurs_on_gpu=hardware.has_recurrent_kernels)
    with watching_replacements(module):
        spill = _Spill(module, context, parsed.scratch.folders[0])
        try:
            spill.sketch()
            needs, use = specify().needs, None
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
        spec = specify()
        start_runtime(module, spec.assemble(hardware, budget, use, [file]), settings, Extensions())


class _Spill:
    """Moves a module's matrices to offloaded tensors in a scratch file. It holds the original
    parameters until it is dropped, so that a failure can restore them."""

    def __init__(self, module: nn.Module, context: TensorContext, folder: Path) -> None:
        self._module, self._context, self._folder = module, context, folder
        if any(isinstance(each, torch.jit.ScriptModule) for each in module.modules()):
            raise UsageError("offload.wrap cannot take a TorchScript module. Wrap the original.")
        for name, parameter in module.named_parameters():
            if type(parameter) is not nn.Parameter or not parameter.is_cpu:
                raise UsageError(
                    f"offload.wrap takes a module of plain CPU parameters, and {name} is a "
                    f"{type(parameter).__name__} on {parameter.device}."
                )
        self._originals = [each for each in module.parameters() if is_worth_tiering(each)]
        self._current: list[torch.Tensor] = list(self._originals)

    def sketch(self) -> None:
        """Installs offloaded tensors that can be planned from, though nothing is written yet."""
        self._point_at(Unwritten("a scratch file"))

    def write(self) -> LocalFile:
        needed = sum(each.nbytes for each in self._originals)
        require_space(self._folder, needed, "The scratch file", "pass another `scratch` folder")
        if is_in_ram(self._folder):
            logging.getLogger("offload").warning(
                f"{self._folder} is in RAM, so a scratch file there saves no memory."
            )
        chunks = (chunk for each in self._originals for chunk in slices_of(each))
        file = write_scratch(self._folder, chunks)
        self._point_at(file)
        return file

    def restore(self) -> None:
        self._install(list(self._originals))

    def _point_at(self, file: File) -> None:
        tensors: list[torch.Tensor] = []
        offset = 0
        for original in self._originals:
            extent, shape = Extent(file, offset, original.nbytes), tuple(original.shape)
            stored = StoredTensor(extent, original.dtype, shape, contiguous_stride(shape))
            offloaded = OffloadedTensor.of(self._context, stored)
            tensors.append(nn.Parameter(offloaded, requires_grad=False))
            offset += original.nbytes
        self._install(tensors)

    def _install(self, tensors: list[torch.Tensor]) -> None:
        new = {id(old): tensor for old, tensor in zip(self._current, tensors, strict=True)}
        replace_tensors(self._module, lambda tensor, _: new.get(id(tensor), tensor))
        self._current = tensors
