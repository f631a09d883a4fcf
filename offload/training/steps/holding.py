"""The RAM in which a block's weights stay while several passes use them in turn."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from offload.base.sizes import round_up
from offload.hybrid.planning.expert_needs import ExpertNeeds
from offload.integrations.blocks import find_blocks
from offload.storage.files import ALIGNMENT
from offload.tensor.offloaded import OffloadedTensor
from offload.tensor.storage import Conversion
from offload.tensor.weight import Weight


class Holding(NamedTuple):
    """The bytes that the largest block takes of each kind."""

    pages: int = 0  # its master weights and their gradients
    dense: int = 0  # its frozen weights, but for experts
    experts: int = 0

    @classmethod
    def of(cls, model: Any, experts: ExpertNeeds) -> "Holding":
        blocks = find_blocks(model)
        frozen = [{w for each in _offloaded(b, False) for w in _sources(each)} for b in blocks]
        dense = ((w for w in own if not w.holds_experts) for own in frozen)
        masters = (
            (round_up(4 * e.numel(), ALIGNMENT) for e in _offloaded(b, True)) for b in blocks
        )
        has_experts = any(each.holds_experts for own in frozen for each in own)
        return cls(
            2 * max(map(sum, masters), default=0),
            max((sum(unit.size for w in own for unit in w.units) for own in dense), default=0),
            _room_for_a_layer(experts) if has_experts else 0,
        )

    def within(self, room: int) -> "Holding":
        """Returns as many of the first kinds as fit. A part of one would be read out of order."""
        return Holding(*(size * (sum(self[: at + 1]) <= room) for at, size in enumerate(self)))


class Lockstep(NamedTuple):
    """How many of a step's passes run together, a block at a time, and what is held for them."""

    passes: int = 1
    holding: Holding = Holding()


def _offloaded(block: nn.Module, is_trained: bool) -> Iterator[OffloadedTensor]:
    offloaded = (each for each in block.parameters() if isinstance(each, OffloadedTensor))
    return (each for each in offloaded if each.requires_grad is is_trained)


def _sources(tensor: OffloadedTensor) -> Iterator[Weight]:
    """Yields the checkpoint's weights that a use of the tensor reads."""
    origin = tensor.offloaded_storage.origin
    if isinstance(origin, Weight):
        yield origin
    elif isinstance(origin, Conversion):
        for each in origin.inputs:
            yield from _sources(each)


def _room_for_a_layer(needs: ExpertNeeds) -> int:
    """Returns the bytes of the first slots, among which any layer has one for each expert."""
    last = 0
    for count, nbytes in {(layer.experts, layer.nbytes) for layer in needs.layers}:
        fitting = [slot for slot, size in enumerate(needs.slots) if size >= nbytes]
        last = max([last, *fitting[:count]])
    return needs.slot_offsets[last + 1]
