"""Sorts a model's tensors: those that stay plain, and those that are tiered, in order of use."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from offload.experts.layer import ExpertLayer
from offload.integrations.model_facts import mark_initialized, output_head
from offload.layers.decoding_modules import decoding_modules
from offload.layers.expert_layers import make_layer, weights_of
from offload.layers.expert_modules import ExpertModule, find_expert_modules
from offload.memory.residency import Unit
from offload.memory.use_order import assume_order
from offload.neurons.blocks import SparseBlock, SparseBlocks
from offload.tensor.offloaded import OffloadedTensor
from offload.tensor.storage import Conversion, Layout, OffloadedStorage
from offload.tensor.weight import Weight

_LEAST_TIERED_BYTES = 4096
# No vocabulary is this large. Such a table holds hashed n-grams, and any text reads a sliver of it.
_MOST_KEPT_ROWS = 2**22


class Use(IntEnum):
    """How often a weight is used, from most to least worth keeping in RAM."""

    EVERY_TOKEN = 0
    EVERY_PROMPT = 1
    BY_ROW = 2
    NEVER_KEPT = 3  # a table whose rows are always read from the drive


@dataclass(frozen=True)
class WeightInventory:
    """A model's weights, sorted by how they are used, and the bytes that they take."""

    tiers: list[list[Weight]]  # by `Use`
    plain_bytes: int
    weight_bytes: int
    largest_copy: int  # in bytes, of a weight that the kernels cannot use in place
    tiered: set[int]  # the ids of the parameters that stay offloaded
    expert_modules: list[tuple[ExpertModule, ExpertLayer]]
    unknown_experts: set[str]
    sparse: SparseBlocks
    originals: dict[Weight, Weight]  # by their copies, which decoding uses instead

    @property
    def layers(self) -> list[ExpertLayer]:
        return list(dict.fromkeys(layer for _, layer in self.expert_modules))

    @property
    def weights(self) -> list[Weight]:
        """All the weights that are tiered, the experts' included."""
        experts = (weight for module, _ in self.expert_modules for weight in weights_of(module))
        return list(dict.fromkeys(itertools.chain(*self.tiers, experts)))

    @property
    def units(self) -> list[list[Unit]]:
        """The units that RAM may keep, by `Use`."""
        kept = self.tiers[: Use.NEVER_KEPT]
        return [[unit for weight in tier for unit in weight.units] for tier in kept]

    def link(self) -> None:
        """Assumes that weights are used in the order of the modules, until a pass shows better."""
        cycle = [self.originals.get(each, each) for each in self.tiers[Use.EVERY_TOKEN]]
        copied = set(self.originals.values())
        order = [each for each in self.tiers[Use.EVERY_PROMPT] if each not in copied]
        order += cycle + cycle[:1]
        assume_order(weight.span(0, weight.rows) for weight in order)


def is_worth_tiering(tensor: torch.Tensor) -> bool:
    is_matrix = tensor.ndim >= 2 and tensor.is_floating_point()
    return is_matrix and tensor.nbytes >= _LEAST_TIERED_BYTES


def take_inventory(model: nn.Module, blocks: Sequence[SparseBlock] = ()) -> WeightInventory:
    """Sorts the model's weights, and divides each tiered one into units."""
    decoding, head = decoding_modules(model), output_head(model)
    uses: dict[Weight, Use] = {}
    shared: dict[Any, Weight] = {}
    largest_copy = 0
    roles: dict[Weight, str] = {}
    found, unknown = find_expert_modules(model)
    sparse = SparseBlocks(blocks)
    small = {id(each) for module in found for each in module.small_parameters}
    small |= set(map(id, _convolution_parameters(model)))
    tiered = {id(each) for each in model.parameters() if _is_tiered(each)} - small
    tiered |= {id(tensor) for module in found for tensor in module.tensors}
    tiered |= {id(model.get_submodule(path).weight) for path in sparse.paths}
    for_images = {module for path, module in model.named_modules() if ".vision_" in path}
    expert_modules = _layers_of(found, shared, decoding - for_images)
    for path, module in model.named_modules():
        use = Use.EVERY_TOKEN if module in decoding else Use.EVERY_PROMPT
        if copy := sparse.copies.get(path):
            uses[copy], roles[copy], use = use, "columns", Use.EVERY_PROMPT
        for parameter in module.parameters(recurse=False):
            if id(parameter) not in tiered:
                continue
            assert isinstance(parameter, OffloadedTensor)
            weights = list(_own_weights(parameter, shared))
            if weights[0].holds_experts:
                continue
            is_stored = parameter.offloaded_storage.weight is not None
            is_table = isinstance(module, nn.Embedding) and (is_stored or _can_look_up(parameter))
            if not (is_table or (is_stored and isinstance(module, nn.Linear | Conv1D))):
                largest_copy = max(largest_copy, _copied_bytes(parameter))
            for weight in weights:
                weight.is_head |= module is head
                # A tied weight takes the place of its most frequent use.
                if (own := _use_of_table(weight) if is_table else use) < uses.get(weight, len(Use)):
                    uses.pop(weight, None)
                    uses[weight], roles[weight] = own, path.rpartition(".")[2].strip("0123456789")
    kinds: dict[tuple[str, int, int], int] = {}
    for weight, use in uses.items():
        weight.divide()
        if use is Use.EVERY_TOKEN:
            key = roles[weight], weight.nbytes, weight.row_bytes
            weight.kind = kinds.setdefault(key, len(kinds))
    sparse.rate_weights(model)
    plain = [each for each in model.parameters() if id(each) not in tiered]
    experts = {weight for module in found for weight in weights_of(module)}
    tiered_bytes = sum(weight.nbytes for weight in (*uses, *experts))
    return WeightInventory(
        tiers=[[weight for weight in uses if uses[weight] is use] for use in Use],
        plain_bytes=sum(each.nbytes for each in (*plain, *model.buffers())) + sparse.plain_bytes,
        weight_bytes=tiered_bytes + sum(map(_stored_bytes, plain)),
        largest_copy=largest_copy,
        tiered=tiered,
        expert_modules=expert_modules,
        unknown_experts=unknown,
        sparse=sparse,
        originals=sparse.originals(model),
    )


def _use_of_table(weight: Weight) -> Use:
    return Use.BY_ROW if weight.rows <= _MOST_KEPT_ROWS else Use.NEVER_KEPT


def _layers_of(
    found: list[ExpertModule], shared: dict[Any, Weight], decoding: set[nn.Module]
) -> list[tuple[ExpertModule, ExpertLayer]]:
    """Returns each module with its layer. Modules whose weights are tied share one."""
    layers: dict[tuple[Weight, ...], ExpertLayer] = {}
    for each in found:
        key = tuple(weight for tensor in each.tensors for weight in _own_weights(tensor, shared))
        if key not in layers:
            layers[key] = make_layer(each, list(layers.values()), each.module in decoding)
    return [(each, layers[tuple(weights_of(each))]) for each in found]


def place_on_device(model: nn.Module, found: WeightInventory, device: torch.device) -> None:
    """Puts the model on a device. Every offloaded tensor that is not tiered becomes a plain one."""

    def read(tensor: torch.Tensor, is_parameter: bool) -> torch.Tensor:
        is_tiered = is_parameter and id(tensor) in found.tiered
        if tensor.device == device and (is_tiered or not isinstance(tensor, OffloadedTensor)):
            return tensor
        if not isinstance(tensor, OffloadedTensor):
            values = tensor.detach().to(device)
        elif is_tiered:
            values = tensor.lazy_copy(device=device)
        else:
            values = tensor.read(device).contiguous()
        return nn.Parameter(values, requires_grad=False) if is_parameter else values

    replace_tensors(model, read)


def replace_tensors(model: nn.Module, replace: Callable[[Any, bool], torch.Tensor]) -> None:
    """Calls `replace(tensor, is_parameter)` once for each, so that tied tensors stay tied."""
    replaced: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    for module in model.modules():
        for name, old in (*module._parameters.items(), *module._buffers.items()):
            if old is None:
                continue
            if id(old) not in replaced:
                replaced[id(old)] = old, replace(old, name in module._parameters)
            if (new := replaced[id(old)][1]) is not old:
                mark_initialized(new)
                setattr(module, name, new)


def _convolution_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    """Yields the weights of short convolutions, and what their mixers have for each channel, such
    as Mamba's decays. They are small, and no matmul takes them."""
    for module in model.modules():
        for child in module.children():
            if isinstance(child, nn.Conv1d) and child.groups == child.in_channels > 1:
                yield from child.parameters()
                own = module.parameters(recurse=False)
                yield from (each for each in own if each.shape[:1] == (child.groups,))


def _is_tiered(tensor: torch.Tensor) -> bool:
    is_unread = isinstance(tensor, OffloadedTensor) and not tensor.offloaded_storage.is_changed
    return is_unread and is_worth_tiering(tensor)


def _stored_bytes(tensor: torch.Tensor) -> int:
    weight = tensor.offloaded_storage.weight if isinstance(tensor, OffloadedTensor) else None
    return round(tensor.numel() * (weight.encoding if weight else tensor.dtype).itemsize)


def _can_look_up(tensor: OffloadedTensor) -> bool:
    """Whether it is made from a stored table row by row."""
    origin = tensor.offloaded_storage.origin
    direct_matmul = origin.direct_matmul if isinstance(origin, Conversion) else None
    return bool(direct_matmul and direct_matmul.look_up)


def _copied_bytes(tensor: OffloadedTensor) -> int:
    origin = tensor.offloaded_storage.origin
    if isinstance(origin, Conversion) and origin.direct_matmul:
        return origin.direct_matmul.copied_bytes
    return tensor.offloaded_storage.bytes_to_read(tensor.view_of)


def _own_weights(tensor: OffloadedTensor, shared: dict[Any, Weight]) -> Iterator[Weight]:
    """Yields the weights that a tensor reads. A slice of a stored tensor gets its own."""
    storage, layout = tensor.offloaded_storage, tensor.view_of
    if isinstance(storage.origin, Conversion):
        for source in storage.origin.inputs:
            yield from _own_weights(source, shared)
    elif (weight := storage.weight) is not None:
        if (stored := layout.in_storage_order()).is_contiguous:
            row_length = next((size for size in stored.shape[::-1] if size > 1), 1)
            if len(layout.shape) == 2 and layout.is_contiguous:
                row_length = layout.shape[1]
            if weight.can_cut(layout.offset, layout.end, row_length):
                extents = tuple(weight.extents_of(layout.offset, layout.end))
                key = (extents, weight.encoding, row_length)
                weight = shared.setdefault(key, Weight(*key))
                own = OffloadedStorage(storage.context, weight, storage.dtype)
                tensor.data = OffloadedTensor(own, Layout(layout.shape, layout.stride))
        yield weight
