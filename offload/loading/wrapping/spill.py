"""Moves the weights of a module that is already built to offloaded tensors in a scratch file."""

import logging
from pathlib import Path

import torch
from torch import nn

from offload.base.errors import UsageError
from offload.base.folders import require_space
from offload.engine.inventory import is_worth_tiering, replace_tensors
from offload.engine.saving import slices_of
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


class Spill:
    """Holds the original parameters until it is dropped, so that a failure can restore them."""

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
            tensors.append(
                nn.Parameter(OffloadedTensor.of(self._context, stored), requires_grad=False)
            )
            offset += original.nbytes
        self._install(tensors)

    def _install(self, tensors: list[torch.Tensor]) -> None:
        new = {id(old): tensor for old, tensor in zip(self._current, tensors, strict=True)}
        replace_tensors(self._module, lambda tensor, _: new.get(id(tensor), tensor))
        self._current = tensors
