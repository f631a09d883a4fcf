"""Finds a model's layers of experts, by their structure."""

import copy
import inspect
import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import nn

from offload.formats.encodings import row_bytes
from offload.integrations.experts import GatedExperts, apply_gate
from offload.kernels.gate import Gate, recognise
from offload.kernels.matmul import Matrix
from offload.kernels.mixture import ExpertShape
from offload.tensor.offloaded import OffloadedTensor
from offload.tensor.storage import Conversion
from offload.tensor.weight import Weight

_MOST_ROUTER_BYTES = 32 * 2**20
_TOP_K_NAMES = ("top_k", "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


class Calling(Enum):
    """How a model calls its experts."""

    ROUTED = auto()  # (x, chosen, weights), as transformers' ExpertsInterface has it
    BATCHED = auto()  # one copy of the tokens for each expert, zero where it was not chosen
    ONE_BY_ONE = auto()  # a module for each expert


@dataclass(frozen=True)
class ExpertModule:
    """A layer's experts as they were found in the model, and the modules around them."""

    module: Any
    calling: Calling
    stacks: dict[str, OffloadedTensor]  # up, down and any biases, with a slice for each expert
    members: list[list[OffloadedTensor]]  # or else each expert's own matrices
    top_k: int
    router: nn.Module | None
    block: nn.Module | None  # the module that calls the router and the experts
    layer: nn.Module | None  # the module that calls the block
    norms: list[nn.Module]  # one of them probably makes the experts' input

    @property
    def tensors(self) -> list[OffloadedTensor]:
        return [*self.stacks.values(), *(each for member in self.members for each in member)]

    @property
    def stored_stacks(self) -> list[OffloadedTensor]:
        """The stacks of an expert's parts, in the order that `ExpertShape` gives."""
        first, *others = self.stacks.values()
        *gate, up = _halves_of(first) or [first]
        return [up, *others, *gate]

    @property
    def small_parameters(self) -> Iterator[torch.Tensor]:
        """The parameters that stay plain tensors, since they are used between experts' steps."""
        if self.router:
            yield from self.router.parameters()
        if self.stacks:
            own = set(map(id, self.tensors))
            yield from (each for each in self.module.parameters() if id(each) not in own)

    def shapes(self) -> list[ExpertShape | None]:
        """Returns each expert's shape, or None where the model's own code runs the expert."""
        if not self.stacks:
            return [None] * len(self.members)
        up, down, *biases = self.stacks.values()
        takes_rows = getattr(self.module, "is_transposed", True)
        halves = _halves_of(up)
        pairs = list(zip(_matrices(up, takes_rows), _matrices(down, takes_rows), strict=True))
        first, second = pairs[0]
        gate = self._gate(second.inputs, has_up=first.outputs == 2 * second.inputs)
        bias_dtype = _weight(biases[0]).dtype if biases else None
        rotation = getattr(self.module, "gate_rotation", None)
        gate_encoding = _weight(halves[0]).encoding if halves else None
        shapes = {
            pair: ExpertShape(*pair, bias_dtype, gate, rotation, gate_encoding) for pair in pairs
        }
        return [shapes[pair] for pair in pairs]

    def _gate(self, width: int, has_up: bool) -> Gate | None:
        module = self.module
        has_own_weights = len([*module.parameters(), *module.buffers()]) > len(self.stacks)
        if has_own_weights or getattr(module, "has_post_expert_norm", False):
            return None
        settings = (value for each in module.modules() for value in vars(each).values())
        numbers = {float(value) for value in settings if type(value) in (int, float)}
        function = partial(activate, module, self.calling)
        if hasattr(module, "gate_rotation"):  # The kernels rotate after the gate.
            function = partial(GatedExperts.activate, module)
        try:
            return recognise(function, width, has_up, numbers)
        except (RuntimeError, TypeError, ValueError):  # it wants other shapes than ours
            return None


def activate(module: Any, calling: Calling, values: torch.Tensor) -> torch.Tensor:
    if calling is Calling.BATCHED:
        gate, up = values.chunk(2, dim=-1)
        return module.act_fn(gate) * up
    return apply_gate(module, values)


def find_expert_modules(model: nn.Module) -> tuple[list[ExpertModule], set[str]]:
    """Returns the expert modules, and the classes that seem to hold experts in unknown ways."""
    found, unknown, modules = [], set(), dict(model.named_modules())
    known: set[nn.Module] = set()
    for path, module in modules.items():
        stacks, members = _stacks_of(module), _members_of(path, module)
        name = type(module).__name__
        if stacks or members:
            around = [modules[path.rsplit(".", up)[0]] for up in range(1, path.count(".") + 1)][:2]
            router = _router_near(around)
            calling = Calling.ROUTED if hasattr(module, "is_transposed") else Calling.BATCHED
            top_k = _top_k([router, *around[:1], getattr(module, "config", None)])
            kind = calling if stacks else Calling.ONE_BY_ONE
            siblings = (each for parent in around for each in parent.children())
            norms = [each for each in siblings if "Norm" in type(each).__name__]
            near = router, next(iter(around), None), next(iter(around[1:]), None), norms
            found.append(ExpertModule(module, kind, stacks, members, top_k, *near))
            known |= set(module.modules())
        elif "Expert" in name and "Shared" not in name and module not in known:
            is_stacked = any(each.ndim > 1 for each in module.parameters(recurse=False))
            if is_stacked and not isinstance(module, nn.Linear):
                unknown.add(name)
    apart = _apart(found)
    unknown |= {type(each.module).__name__ for each in found if each.module not in apart}
    return [each for each in found if each.module in apart], unknown


def _apart(found: list[ExpertModule]) -> set[nn.Module]:
    """Returns the modules that share all of their weights or none, as a weight has one slot."""
    places = {
        each.module: tuple(_place(part) for tensor in each.tensors for part in parts_of(tensor))
        for each in found
    }
    uses = Counter(place for own in set(places.values()) for place in own)
    return {module for module, own in places.items() if all(uses[place] == 1 for place in own)}


def _place(tensor: OffloadedTensor) -> Hashable:
    return tuple(_weight(tensor).extents_of(tensor.view_of.offset, tensor.view_of.end))


def _stacks_of(module: Any) -> dict[str, OffloadedTensor]:
    is_routed = hasattr(module, "is_transposed") and hasattr(module, "has_gate")
    up = "up_proj" if is_routed and not module.has_gate else "gate_up_proj"
    names = [up, "down_proj"]
    if is_routed and module.has_bias:
        names += [f"{name}_bias" for name in names]
    stacks = {name: module._parameters.get(name) for name in names}
    if not all(_is_stack(each, 2 if "bias" in name else 3) for name, each in stacks.items()):
        return {}
    is_even = len({len(each) for each in stacks.values()}) == 1
    has_one_bias_dtype = len({_weight(stacks[name]).encoding for name in names[2:]}) <= 1
    is_known = is_even and has_one_bias_dtype and (is_routed or _is_batched(module))
    return stacks if is_known else {}


def _is_stack(tensor: Any, ndim: int) -> bool:
    """Whether each expert's slice is one run of whole rows, as they are stored."""
    if not isinstance(tensor, OffloadedTensor) or tensor.ndim != ndim:
        return False
    if (weight := tensor.offloaded_storage.weight) is None:
        parts, own_ndim = parts_of(tensor), ndim if _halves_of(tensor) else ndim - 1
        return parts[0] is not tensor and all(_is_stack(each, own_ndim) for each in parts)
    layout, stored = tensor.view_of, tensor.view_of.in_storage_order()
    if min(layout.shape) < 2 or not stored.is_contiguous or layout.stride[0] != stored.stride[0]:
        return False
    size = row_bytes(weight.encoding, stored.shape[-1])
    extents = weight.extents_of(layout.offset, layout.end)
    can_cut = weight.can_cut(layout.offset, layout.end, stored.shape[-1])
    return can_cut and all(each.length % size == 0 for each in extents)


def parts_of(stack: OffloadedTensor) -> list[OffloadedTensor]:
    """Returns the stack's slices or halves if they are stored in different ways, or the stack."""
    origin = stack.offloaded_storage.origin
    if isinstance(origin, Conversion) and (origin.is_stack or origin.is_gate_and_up):
        return origin.inputs
    return [stack]


def _halves_of(stack: OffloadedTensor) -> list[OffloadedTensor]:
    """Returns the gate's stack and up's if they are stored in different ways, and else nothing."""
    origin = stack.offloaded_storage.origin
    return origin.inputs if isinstance(origin, Conversion) and origin.is_gate_and_up else []


def _is_batched(module: Any) -> bool:
    """Whether the module's own code, tried on two small experts, follows `Calling.BATCHED`."""
    if len(inspect.signature(module.forward).parameters) != 1 or not hasattr(module, "act_fn"):
        return False
    generator, hidden = torch.Generator().manual_seed(0), module.gate_up_proj.shape[1]
    shapes = (2, hidden, 8), (2, 4, hidden), (2, 3, hidden)
    up, down, x = (torch.randn(shape, generator=generator, device="cpu") / 8 for shape in shapes)
    x[0, 0] = 0
    trial = copy.copy(module)
    trial._parameters = {"gate_up_proj": up, "down_proj": down}
    try:
        found = trial.forward(x.flatten(0, 1))
        expected = (activate(module, Calling.BATCHED, x @ up) @ down).flatten(0, 1)
        return torch.allclose(found, expected, atol=1e-5) and not found[0].any()
    except (RuntimeError, TypeError, ValueError, AttributeError):
        return False


def _members_of(path: str, module: nn.Module) -> list[list[OffloadedTensor]]:
    if not isinstance(module, nn.ModuleDict | nn.ModuleList) or path.split(".")[-1] != "experts":
        return []
    members: list[list[Any]] = [
        [each.weight for each in child.modules() if type(each) is nn.Linear]
        for child in module.children()
        if not isinstance(child, nn.Dropout)
    ]
    are_stored = all(_is_stack(weight, 2) for member in members for weight in member)
    return members if len(members) > 1 and all(members) and are_stored else []


def _matrices(stack: OffloadedTensor, takes_rows: bool) -> list[Matrix]:
    """`takes_rows` says that the model multiplies by [inputs, outputs], however it is stored."""
    count, rows, columns = stack.view_of.shape
    inputs, outputs = (rows, columns) if takes_rows else (columns, rows)
    if halves := _halves_of(stack):
        return [Matrix(_weight(halves[1]).encoding, inputs, outputs, transposed=False)] * count
    matrices = []
    for each in parts_of(stack):
        is_transposed = takes_rows == (each.view_of.stride[-1] == 1)
        matrices.append(Matrix(_weight(each).encoding, inputs, outputs, is_transposed))
    return matrices * (count // len(matrices))


def _weight(tensor: OffloadedTensor) -> Weight:
    assert tensor.offloaded_storage.weight is not None
    return tensor.offloaded_storage.weight


def _router_near(around: list[nn.Module]) -> nn.Module | None:
    for parent in around:
        for name, child in parent.named_children():
            if name in ("gate", "router"):
                is_small = sum(each.nbytes for each in child.parameters()) <= _MOST_ROUTER_BYTES
                return child if is_small else None
    return None


def _top_k(holders: list[Any]) -> int:
    """Returns how many experts a token takes. Only the plan needs this, so an estimate will do."""
    for holder in holders:
        for name in _TOP_K_NAMES:
            if type(value := getattr(holder, name, None)) is int and value > 0:
                return value
    named = re.search(r"Top(\d)", type(holders[0]).__name__)
    return int(named[1]) if named else 2
