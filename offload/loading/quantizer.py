"""Quantizes on load: a model's matrices are packed once, into the cache, and read from there."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from huggingface_hub.utils import tqdm
from torch import nn
from transformers.pytorch_utils import Conv1D

from offload.base.errors import CheckpointError
from offload.base.native import bytes_at
from offload.base.notices import say_once
from offload.devices.interface import CPU
from offload.engine.inventory import replace_tensors
from offload.formats.encodings import QuantType
from offload.formats.quantizing import pack
from offload.integrations.model_facts import output_head
from offload.layers.expert_modules import find_expert_modules
from offload.loading.quantization import Quantization
from offload.loading.rearranged import stacked
from offload.storage import weight_cache
from offload.storage.checkpoint import Checkpoint
from offload.storage.files import LocalFile, StoredTensor
from offload.tensor.offloaded import OffloadedTensor

_LEAST_ELEMENTS = 2048
_SLICE_ELEMENTS = 2**17
# A matrix that is stored by input is transposed this many elements at a time. More takes more RAM,
# and fewer passes over the matrix.
BAND_ELEMENTS = 2**20

RareExperts = Callable[[], dict[str, list[bool]]]  # finds them, by the path of their module


class _Target(NamedTuple):
    parameter: OffloadedTensor
    by_output: Any  # the same, with a row for each output
    quant_type: QuantType
    rare_type: QuantType  # for the rarely used experts of a stack
    experts: str | None  # for a stack of experts, the path of its module


def quantize(
    model: Any,
    checkpoint: Checkpoint,
    quantization: Quantization,
    rare_experts: RareExperts,
    has_data: bool,
) -> tuple[Quantization, list[LocalFile]]:
    """Replaces the model's matrices by quantized ones, which are written only if it `has_data`.
    Returns the quantization, with the experts that the cached file holds as rare, and that file."""
    if not (targets := _targets(quantization, model)):
        say_once(f"{quantization.name} would shrink no weight, so they stay as stored.")
        return quantization, []
    entry = _entry(quantization, model, checkpoint, targets)
    if (opened := entry.open()) is None:
        if (rare := quantization.rare_experts) is None:
            rare = rare_experts() if quantization.for_rare_experts else {}
        sources = dict(_choose(targets, rare))
        storage = {key: (kind, tuple(each.shape)) for key, (kind, each) in sources.items()}
        if not has_data:
            _replace(model, targets, weight_cache.planned_tensors(storage))
            return quantization, []
        opened = entry.write_and_open(storage, _packed(checkpoint.folder.name, sources))
    file, stored = opened
    if quantization.for_rare_experts:
        quantization = replace(quantization, rare_experts=_rare_in(targets, stored))
    _replace(model, targets, stored)
    return quantization, [file]


def _rare_in(targets: dict[str, _Target], stored: dict[str, StoredTensor]) -> dict[str, list[bool]]:
    """Reads which experts are rare from the cached copy, which may predate the expert profile."""
    rare: dict[str, list[bool]] = {}
    for key, target in targets.items():
        if target.experts and key not in stored:
            experts = range(len(target.parameter))
            flags = [stored[f"{key}.{n}"].encoding != target.quant_type for n in experts]
            if any(flags):
                rare[target.experts] = flags
    return rare


def _targets(quantization: Quantization, model: Any) -> dict[str, _Target]:
    """Returns the matrices and stacks of experts that would shrink, by their names."""
    found, head, targets = find_expert_modules(model)[0], output_head(model), {}
    experts = {each.module: each for each in found if each.stacks}
    seen = {id(parameter) for each in found for parameter in each.small_parameters}
    for path, module in model.named_modules():
        is_skipped = any(f".{name}." in f".{path}." for name in quantization.skipped)
        is_matrix = isinstance(module, nn.Linear | Conv1D | nn.Embedding)
        for name, parameter in module.named_parameters(recurse=False):
            is_stack = module in experts and parameter.ndim == 3
            if id(parameter) in seen or not (is_stack or (is_matrix and name == "weight")):
                continue
            seen.add(id(parameter))
            is_offloaded = isinstance(parameter, OffloadedTensor)
            weight = parameter.offloaded_storage.weight if is_offloaded else None
            if is_skipped or weight is None or parameter.numel() < _LEAST_ELEMENTS:
                continue
            is_turned = isinstance(module, Conv1D) or getattr(module, "is_transposed", is_stack)
            by_output = parameter.transpose(-1, -2) if is_turned else parameter
            length, itemsize = by_output.shape[-1], weight.encoding.itemsize
            if module is head or isinstance(module, nn.Embedding):
                usual = rare = quantization.for_vocabulary(length)
            else:
                usual = quantization.for_matrix(length)
                rare = quantization.for_matrix(length, is_rare=True)
            if usual and usual.itemsize < itemsize:
                rare = rare if rare and rare.itemsize < itemsize else usual
                owner = path if is_stack else None
                targets[f"{path}.{name}"] = _Target(parameter, by_output, usual, rare, owner)
    return targets


def _entry(
    quantization: Quantization, model: Any, checkpoint: Checkpoint, targets: dict[str, _Target]
) -> Any:
    files = [file.path.resolve() for file in checkpoint.local_files]
    identity = repr((files, type(model).__name__, quantization.skipped))
    if quantization.rare_experts is not None:
        identity += repr(quantization.rare_experts)
    shapes = [(key, tuple(each.by_output.shape)) for key, each in targets.items()]
    state = repr(([file.version for file in checkpoint.local_files], shapes))
    return weight_cache.Entry(checkpoint.folder.name, quantization.name, identity, state)


def _choose(
    targets: dict[str, _Target], rare: dict[str, list[bool]]
) -> Iterator[tuple[str, tuple[QuantType, Any]]]:
    """Yields each tensor to write. A stack with rare experts becomes one tensor for each expert."""
    for key, target in targets.items():
        flags = rare.get(target.experts or "", ())
        if not any(flags):
            yield key, (target.quant_type, target.by_output)
            continue
        for index, is_rare in enumerate(flags):
            quant_type = target.rare_type if is_rare else target.quant_type
            yield f"{key}.{index}", (quant_type, target.by_output[index])


def _replace(model: Any, targets: dict[str, _Target], stored: dict[str, StoredTensor]) -> None:
    replacements = {}
    for key, (parameter, by_output, *_) in targets.items():
        names = [key] if key in stored else [f"{key}.{n}" for n in range(len(parameter))]
        context = parameter.offloaded_storage.context
        parts: list[Any] = [OffloadedTensor.of(context, stored[name]) for name in names]
        parts = [part if by_output is parameter else part.transpose(-1, -2) for part in parts]
        offloaded = (parts[0] if key in stored else stacked(parts)).lazy_copy(parameter.dtype)
        replacements[id(parameter)] = nn.Parameter(offloaded, requires_grad=False)
    replace_tensors(model, lambda tensor, _: replacements.get(id(tensor), tensor))


def _packed(name: str, sources: dict[str, tuple[QuantType, Any]]) -> Iterator[memoryview]:
    total = sum(tensor.numel() for _, tensor in sources.values())
    with tqdm(
        desc="Quantizing", total=total, unit="", unit_scale=True, disable=None, leave=False
    ) as bar:
        for key, (quant_type, tensor) in sources.items():
            exact = tensor.lazy_copy(torch.float32)
            for matrix in exact.unbind() if exact.ndim == 3 else [exact]:
                for values in _slices(matrix):
                    if not values.isfinite().all():
                        raise CheckpointError(f"{key} of {name} has values that are not finite.")
                    packed = pack(quant_type, values)
                    yield bytes_at(packed.data_ptr(), packed.nbytes)
                    bar.update(values.numel())


def _slices(matrix: Any) -> Iterator[torch.Tensor]:
    rows, length = matrix.shape
    step = max(1, _SLICE_ELEMENTS // length)
    if matrix.stride(1) == 1:
        yield from (part.read(CPU) for part in matrix.split(step))
        return
    count = max(1, BAND_ELEMENTS // length)
    for first in range(0, rows, count):
        parts = matrix.t().split(max(1, _SLICE_ELEMENTS // rows))
        band = torch.cat([part.read(CPU)[:, first : first + count].clone() for part in parts])
        yield from (part.contiguous() for part in band.t().split(step))
