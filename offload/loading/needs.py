"""Turns a model's weight inventory and footprint into the needs that the planner goes by."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch

from offload.activations.context import context_limit, longest_split
from offload.activations.footprint import Call, Footprint
from offload.activations.generation import SHORT_CONTEXT, Generation, least_bytes
from offload.base.sizes import MB
from offload.engine.inventory import Use, WeightInventory
from offload.formats.encodings import Encoding, QuantType
from offload.hybrid.planning.cost import AttentionWork, MatrixWork
from offload.hybrid.planning.needs import Needs, Working
from offload.integrations.forgetful_scans import has_continued_scans
from offload.integrations.model_facts import generates
from offload.layers.expert_layers import describe_experts
from offload.memory.paging.pager import ring_for
from offload.memory.resident_sets import Demand
from offload.storage.assembly import COPIES, Assembly

DEFAULT_CONTEXT = SHORT_CONTEXT
_USUAL_PROMPT, _USUAL_CONTEXT = 512, 768
_SCORED_TOKENS = 64  # the least budget allows a plain forward of this many, with all their logits
_ENCODER_SLACK = 32 * MB  # a config says little about what convolutions and padding take

# Measured: the parts of torch that a first pass pages in, and the arenas' last, partly used slabs.
_RUNTIME_BYTES = 32 * MB
_CONVOLUTION_BYTES = 20 * MB
_THREAD_BYTES = MB
_MODULE_BYTES = 6000
_UNIT_BYTES = 600


def describe(
    name: str, model: Any, inventory: WeightInventory, footprint: Footprint, ctx_size: int | None
) -> Needs:
    """Returns the model's needs for a context of `ctx_size` tokens, or for a short one."""
    dtypes = (each.dtype for each in model.parameters() if each.is_floating_point())
    dtype = getattr(model, "dtype", None) or next(dtypes, torch.float32)
    itemsize, units = dtype.itemsize, inventory.units
    context = ctx_size or DEFAULT_CONTEXT
    if not ctx_size and generates(model):
        context = min(context, context_limit(model.config) or context)
    in_ram, in_vram = (
        _working(model, replace(footprint, is_on_gpu=is_on_gpu), context, itemsize)
        for is_on_gpu in (False, True)
    )
    expert_units = sum(len(each.units) + 2 for layer in inventory.layers for each in layer.experts)
    multiplied = inventory.tiers[Use.EVERY_TOKEN] + inventory.tiers[Use.EVERY_PROMPT]
    widest = max((weight.rows + weight.row_length for weight in multiplied), default=0)
    sizes, assembled = Counter[Encoding](), 0
    for weight in inventory.weights:
        sizes[weight.encoding] += weight.nbytes
        made = (unit.size for unit in weight.units if isinstance(unit.extent.file, Assembly))
        assembled = max([assembled, *made])
    quant_types = tuple(each for each, _ in sizes.most_common() if isinstance(each, QuantType))
    has_convolutions = any(hasattr(each, "kernel_size") for each in model.modules())
    ring_bytes = ring_for(footprint.kv_block_bytes(1, itemsize))
    return Needs(
        name=name,
        architecture=type(model).__name__,
        dtype=str(dtype).removeprefix("torch."),
        itemsize=itemsize,
        weight_bytes=inventory.weight_bytes,
        demand=Demand.of(units),
        matrices=tuple(
            MatrixWork(
                each.nbytes,
                each.units[0].extent.length,
                each.encoding.itemsize,
                each.kind or 0,
                each.active_share,
                getattr(each.encoding, "name", None),
                each.is_head,
            )
            for each in inventory.tiers[Use.EVERY_TOKEN]
        ),
        prompt_bytes=sum(weight.nbytes for weight in inventory.tiers[Use.EVERY_PROMPT]),
        table_bytes=sum(weight.nbytes for weight in inventory.tiers[Use.BY_ROW]),
        unkept_bytes=sum(weight.nbytes for weight in inventory.tiers[Use.NEVER_KEPT]),
        plain_bytes=inventory.plain_bytes,
        overhead=inventory.plain_bytes
        + _RUNTIME_BYTES
        + COPIES * assembled
        + inventory.sparse.buffer_bytes
        + (_CONVOLUTION_BYTES if has_convolutions else 0)
        + _THREAD_BYTES * torch.get_num_threads()
        + _MODULE_BYTES * sum(1 for _ in model.modules())
        + _UNIT_BYTES * (sum(map(len, units)) + expert_units),
        context=context,
        in_ram=in_ram,
        in_vram=in_vram,
        returned_bytes=min(context, _SCORED_TOKENS) * footprint.vocabulary * itemsize,
        token_bytes=widest * itemsize,
        experts=describe_experts(inventory.layers, footprint, itemsize),
        quant_types=quant_types,
        unpacks=bool(quant_types),
        kv_block_ring_bytes=ring_bytes if footprint.starts_in_kv_blocks else 0,
        activation_traffic=footprint.trial.traffic if footprint.trial and generates(model) else 0,
        fuses=footprint.fuses and longest_split(model) > 0 and not has_continued_scans(model),
        state_bytes=footprint.state(1, 1) if generates(model) else 0,
        attention=tuple(
            AttentionWork(layers, footprint.heads * footprint.head_size, window)
            for window, layers in footprint.windows
        ),
    )


def _working(model: Any, footprint: Footprint, context: int, itemsize: int) -> Working:
    """Returns the bytes of activations and KV cache, on the device that the footprint is for."""
    is_seq2seq = generates(model) and model.config.is_encoder_decoder
    source = footprint.encoder_length or context
    cross = source if is_seq2seq else 0
    scored, step = min(context, _SCORED_TOKENS), Call(1, 1, context - 1)
    uses = [footprint.pass_bytes(Call(1, scored, 0, scored, cross), scored, itemsize)]
    if is_seq2seq:
        uses.append(footprint.with_cache(replace(step, source_length=cross), 1, itemsize))
    elif generates(model):
        job = Generation(1, context, context, longest_split(model))
        uses.append(least_bytes(footprint, job, itemsize))
    if footprint.starts_in_kv_blocks:
        tiled = replace(footprint.in_kv_blocks(1, itemsize), tiles_scores=True)
        uses.append(tiled.pass_bytes(Call(1, scored, 0, scored), scored, itemsize))
    besides = footprint.fetched
    if is_seq2seq or footprint.encoder_length or not generates(model):
        besides += _ENCODER_SLACK + footprint.activations(Call(1, source), source, itemsize)
    usual = Call(1, _USUAL_PROMPT, _USUAL_CONTEXT - _USUAL_PROMPT)
    return Working(
        cache=footprint.cache(1, context + cross, 0, itemsize),
        step=footprint.activations(step, 1, itemsize) + footprint.outputs(step, 1, itemsize),
        least=max(uses) + besides,
        usual=footprint.with_cache(usual, usual.length, itemsize) + besides,
    )
