"""Describes a surveyed model to the planner."""

from typing import Any

import torch

from offload.base.sizes import MB
from offload.hybrid.planner import Needs
from offload.memory.cyclic import Demand
from offload.models.context import chunkable_length, context_limit
from offload.models.footprint import Call, Footprint, generates
from offload.models.survey import Survey, Use
from offload.models.workspace import FETCH_COPIES, LEAST_CHUNK

DEFAULT_CONTEXT = 256
_SCORED_TOKENS = 64  # the least budget allows a plain forward of this many, with all their logits
_ENCODER_SLACK = 32 * MB  # a config says little about what convolutions and padding take

# Measured: the parts of torch that a first pass pages in, and the arenas' last, partly used slabs.
_RUNTIME_BYTES = 32 * MB
_CONVOLUTION_BYTES = 20 * MB
_THREAD_BYTES = MB
_MODULE_BYTES = 6000
_UNIT_BYTES = 600


def describe(
    name: str, model: Any, survey: Survey, footprint: Footprint, ctx_size: int | None
) -> Needs:
    dtypes = (each.dtype for each in model.parameters() if each.is_floating_point())
    dtype = getattr(model, "dtype", None) or next(dtypes, torch.float32)
    itemsize, units = dtype.itemsize, survey.units
    context = ctx_size or DEFAULT_CONTEXT
    if not ctx_size and generates(model):
        context = min(context, context_limit(model.config) or context)

    is_seq2seq = generates(model) and model.config.is_encoder_decoder
    source = footprint.encoder_length or context
    cross = source if is_seq2seq else 0
    scored = min(context, _SCORED_TOKENS)
    chunk = LEAST_CHUNK if chunkable_length(model) >= context else context
    uses = [footprint.workspace(Call(1, scored, 0, scored, cross), scored, itemsize)]
    if generates(model):
        prompt = Call(1, 1, context - 1, 1, cross) if is_seq2seq else Call(1, context)
        held = footprint.cache(1, prompt.past, 0, itemsize)
        uses.append(held + footprint.workspace(prompt, min(chunk, prompt.length), itemsize))
    encoding = 0
    if is_seq2seq or footprint.encoder_length or not generates(model):
        encoding = _ENCODER_SLACK + footprint.activations(Call(1, source), source, itemsize)
    step = Call(1, 1, context - 1)
    return Needs(
        name=name,
        architecture=type(model).__name__,
        dtype=str(dtype).removeprefix("torch."),
        weight_bytes=survey.weight_bytes,
        demand=Demand.of(units),
        products=len(survey.tiers[Use.EVERY_TOKEN]),
        overhead=survey.plain_bytes
        + _RUNTIME_BYTES
        + _CONVOLUTION_BYTES * any(hasattr(each, "kernel_size") for each in model.modules())
        + _THREAD_BYTES * torch.get_num_threads()
        + _MODULE_BYTES * sum(1 for _ in model.modules())
        + _UNIT_BYTES * sum(map(len, units)),
        context=context,
        cache_bytes=footprint.cache(1, context + cross, 0, itemsize),
        step_bytes=footprint.activations(step, 1, itemsize) + footprint.outputs(step, 1, itemsize),
        least_workspace=max(uses) + encoding + FETCH_COPIES * survey.largest_copy,
    )
