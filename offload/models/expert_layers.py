"""Cuts the experts that were found into units, and describes them to the planner."""

from collections.abc import Sequence

from offload.base.sizes import round_up
from offload.experts.layer import Expert, ExpertLayer
from offload.hybrid.expert_needs import ExpertNeeds, LayerWork
from offload.memory.cyclic import Span
from offload.memory.vram import VRAM_ALIGNMENT
from offload.models.expert_survey import ExpertModule
from offload.models.footprint import Footprint
from offload.models.handle import Handle
from offload.models.weight import Weight


def make_layer(
    found: ExpertModule, before: Sequence[ExpertLayer], is_decoding: bool
) -> ExpertLayer:
    first = before[-1].numbers.stop if before else 0
    if found.stacks:
        parts = list(
            zip(*(_slices(each, len(each)) for each in found.stacks.values()), strict=True)
        )
    else:
        parts = [tuple(_slices(each, 1)[0] for each in member) for member in found.members]
    experts = [Expert(first + index, index, own) for index, own in enumerate(parts)]
    stored = weights_of(found)[0].dtype
    return ExpertLayer(experts, found.top_k, found.shape(), is_decoding, stored)


def weights_of(found: ExpertModule) -> list[Weight]:
    return [weight for handle in found.handles if (weight := handle.contents.weight)]


def describe_experts(
    layers: Sequence[ExpertLayer], footprint: Footprint, itemsize: int
) -> ExpertNeeds:
    if not (experts := [expert for layer in layers for expert in layer.experts]):
        return ExpertNeeds()
    shapes = [layer.shape.up for layer in layers if layer.shape]
    return ExpertNeeds(
        layers=tuple(
            LayerWork(
                len(e.experts), e.top_k, e.experts[0].length, e.stored.itemsize, e.is_decoding
            )
            for e in layers
        ),
        slot_bytes=max(expert.size for expert in experts),
        vram_slot_bytes=max(
            sum(round_up(part.length, VRAM_ALIGNMENT) for part in each.parts) for each in experts
        ),
        largest_unit=max(unit.size for expert in experts for unit in expert.units),
        token_bytes=max(
            (footprint.product(1, up.inputs, up.outputs, itemsize) for up in shapes), default=0
        ),
    )


def _slices(handle: Handle, count: int) -> list[Span]:
    weight = handle.contents.weight
    assert weight is not None
    rows = weight.rows // count
    if not weight.units:
        weight.divide(rows)
    return [weight.span(start, start + rows) for start in range(0, weight.rows, rows)]
