"""Makes a model's offloaded tensors from a GGUF file's, with the converter's changes undone.
Nothing is read or expanded."""

from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from offload.base.errors import CheckpointError
from offload.formats.encodings import row_bytes
from offload.kernels.isa import choose_isa
from offload.kernels.rotation import Rotation
from offload.kernels.unpacking import unpack
from offload.loading.gguf.families.family import Family
from offload.loading.gguf.matching import Part, Wanted, steps_of
from offload.loading.rearranged import scaled, unrotated
from offload.storage.assembly import part_of, read_extent
from offload.storage.files import StoredTensor
from offload.storage.gguf_scales import read_scales
from offload.tensor.context import TensorContext
from offload.tensor.offloaded import OffloadedTensor


class KeepStoredWeights(TorchFunctionMode):
    """Stops a model's initialisation from clearing part of a weight that the file has.

    transformers' Youtu clears the padding token's embedding after loading it. Its head is tied, so
    that token's logit would always be 0, and a file often names its end token for padding.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.zero_ and isinstance(args[0], OffloadedTensor):
            return args[0]
        return func(*args, **(kwargs or {}))


def make_tensors(
    wanted: list[Wanted], family: Family, context: TensorContext
) -> dict[str, torch.Tensor]:
    """Returns the state dict, while the context is recording. A tensor of the wrong shape is passed
    on as it is, for transformers to report."""
    return {each.target.name: _make(each, family, context) for each in wanted}


def _make(wanted: Wanted, family: Family, context: TensorContext) -> torch.Tensor:
    target = wanted.target
    parts = [_tensor_of(each, context) for each in wanted.parts]
    if not parts:
        ending = next(each for each in family.constants if target.name.endswith(each))
        return family.constants[ending](target)
    if (tensor := wanted.split.join(parts, target) if wanted.split else parts[0]) is None:
        return parts[0]
    for step in steps_of(wanted, family):
        tensor = step.undo(tensor, target)
    is_alike = [e for e in tensor.shape if e != 1] == [e for e in target.shape if e != 1]
    return tensor.view(target.shape) if is_alike and tensor.shape != target.shape else tensor


def _tensor_of(part: Part, context: TensorContext) -> OffloadedTensor:
    tensor = OffloadedTensor.of(context, part.stored)
    if scale := part.scale:
        tensor = scaled(tensor, cache(lambda: float(read_scales(scale)[0])))
    return unrotated(tensor, part.rotation) if part.rotation and tensor.ndim == 2 else tensor


def read_rows(tensor: StoredTensor, rows: range) -> torch.Tensor:
    """Returns some rows of a file's tensor, in float32. They are counted through a whole stack."""
    encoding, length = tensor.encoding, tensor.shape[-1]
    data = read_extent(part_of(tensor.extent, rows, row_bytes(encoding, length)))
    stored = torch.from_numpy(data).view(len(rows), -1)
    return unpack(choose_isa(), stored, encoding, length).float()


def rotated_stacks(wanted: list[Wanted]) -> dict[str, Rotation]:
    """Returns the model's stacks of experts that `make_tensors` leaves rotated."""
    rotations = {}
    for each in wanted:
        found = {part.rotation for part in each.parts if len(part.stored.shape) == 3}
        if len(found) > 1:
            raise CheckpointError(
                f"{each.target.metadata.name} has a Hadamard rotation in only a part of "
                f"{each.target.name}, which offload cannot follow. Use another GGUF of the model."
            )
        if rotation := next(iter(found), None):
            rotations[each.target.name] = rotation
    return rotations
