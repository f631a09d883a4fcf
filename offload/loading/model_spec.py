"""A model of offloaded tensors, with its weight inventory and its needs."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from offload.activations.budget import FETCH_COPIES
from offload.activations.footprint import Footprint, footprint_of
from offload.activations.trial.trial import Trial
from offload.base.collector import without_collection
from offload.base.errors import BudgetError, UsageError
from offload.base.folders import cache_folder
from offload.base.notices import say_once
from offload.devices.interface import CPU
from offload.devices.registry import is_out_of_memory
from offload.engine.gpu_parts import GpuChoice
from offload.engine.inventory import WeightInventory, place_on_device, take_inventory
from offload.engine.kv_inputs import with_kv_cache_mode
from offload.engine.parts import Parts, assemble
from offload.engine.settings import RunSettings
from offload.experts.layer import ExpertLayer
from offload.experts.profile import find_rare
from offload.hybrid.planning.gpu_use import GpuUse
from offload.hybrid.planning.needs import Needs
from offload.hybrid.planning.planner import host_allowance
from offload.integrations.model_facts import generates
from offload.kernels.cuda import matvec, neurons_check, trust
from offload.kernels.cuda.decoders import has_decoder
from offload.kernels.isa import Isa
from offload.kernels.neurons import DTYPES as NEURON_DTYPES
from offload.kernels.recurrent import CPU_DTYPES
from offload.layers.attention import native_queries
from offload.layers.expert_forward import take_over
from offload.layers.expert_modules import Calling
from offload.layers.recurrent import OwnRecurrence
from offload.loading.architecture import stored_dtype
from offload.loading.budgets import rates_for
from offload.loading.hardware import Hardware
from offload.loading.inspection import Inspection
from offload.loading.needs import describe
from offload.loading.quantization import Quantization
from offload.loading.quantizer import quantize
from offload.loading.stored_weights import note_stored_weights
from offload.machine.description import Card
from offload.memory.budget import Budget, make_vram_budget
from offload.neurons.blocks import SparseBlock
from offload.storage.files import LocalFile
from offload.tensor.context import TensorContext


@dataclass(frozen=True)
class ModelSpec:
    """A model that is built and described. It runs once it has its parts and a runtime."""

    model: Any
    context: TensorContext
    settings: RunSettings
    inventory: WeightInventory
    footprint: Footprint
    needs: Needs
    cached_files: tuple[LocalFile, ...] = ()  # converted weights, in offload's cache
    quantization: Quantization | None = None  # as applied, with the experts that it took as rare

    @classmethod
    @without_collection()
    def of(
        cls,
        name: str,
        model: Any,
        context: TensorContext,
        settings: RunSettings,
        card: Card | None,
        planned_tokens: int | None = None,
        sparse: Sequence[SparseBlock] = (),
        recurs_on_gpu: bool = True,
    ) -> "ModelSpec":
        found, footprint = take_inventory(model, sparse), footprint_of(model)
        for kind in sorted(found.unknown_experts):
            say_once(
                f"offload does not know the layout of {kind}, so its experts run as dense weights. "
                "The answer is the same, but it is slow if they do not fit."
            )
        if card:  # FlashAttention and bfloat16 both came with Ampere.
            footprint = replace(footprint, has_flash_attention=card.has_bf16)
        batched = (
            len(layer.experts)
            for each, layer in found.expert_modules
            if each.calling is Calling.BATCHED
        )
        footprint = replace(
            footprint,
            token_copies=max(batched, default=0),
            fuses=bool(settings.options.fuse) and generates(model),
            native_queries=native_queries(context.isa, model.dtype) if generates(model) else 0,
            fetched=FETCH_COPIES * found.largest_copy,
            trial=_trial_of(model, found, context.isa, recurs_on_gpu),
        )
        footprint = with_kv_cache_mode(footprint, settings.kv_cache_mode, model, name)
        needs = describe(name, model, found, footprint, planned_tokens)
        return cls(model, context, settings, found, footprint, needs)

    def assemble(
        self, hardware: Hardware, budget: Budget, use: GpuUse | None, files: list[LocalFile]
    ) -> Parts:
        """Puts the model on its device, and makes the parts that will hold its weights."""
        choice = None
        if use and (gpu := hardware.gpu):
            use = replace(use, needs=self.needs)
            folder = files[0].path.parent if files else cache_folder()
            rates = rates_for(hardware, self.needs, budget, use, folder, files)
            placement = use.place(rates, host_allowance(use.ram_needs, budget))
            choice = GpuChoice(gpu, use, rates, placement)
        device = choice.gpu.device if choice and choice.use.holds_activations else CPU
        note_stored_weights(self.model)
        try:
            place_on_device(self.model, self.inventory, device)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise BudgetError(
                "Another program has taken the GPU's memory. Close it, or pass gpu=0."
            ) from None
        described = self.context, self.inventory, self.footprint, self.needs
        parts = assemble(*described, budget, files, choice, self.settings)
        take_over(self.inventory.expert_modules, self.context.matmul)
        return parts


def build_spec(
    inspection: Inspection,
    dtype: torch.dtype,
    card: Card | None,
    planned_tokens: int | None,
    has_data: bool,
    room_bytes: int | None = None,
) -> ModelSpec:
    """Builds a checkpoint's model. With data, weights that the options convert are written to the
    cache, within `room_bytes` of RAM. Without, nothing is written."""
    build = partial(_build_spec, inspection, dtype, card, planned_tokens)
    if not (card and inspection.profiled):
        # On the CPU only the native core reads the copies.
        is_native = dtype in NEURON_DTYPES and inspection.hardware.isa.index is not None
        return build(has_data, room_bytes, makes_copies=is_native)
    sketch = build(False, None, makes_copies=False)
    makes_copies = _gains_by_copies(inspection, sketch, card)
    return build(has_data, room_bytes, makes_copies) if has_data or makes_copies else sketch


def _gains_by_copies(inspection: Inspection, sketch: ModelSpec, card: Card) -> bool:
    """Whether a GPU can skip rows of the blocks' copies, and holds them beside all else. Otherwise
    they would push out weights that then cross the link."""
    hardware, profiled, needs = inspection.hardware, inspection.profiled, sketch.needs
    assert profiled
    if hardware.gpu:
        encodings = sorted(filter(has_decoder, profiled.encodings(sketch.model)), key=str)
        paths = [each(e) for e in encodings for each in (matvec.path_of, neurons_check.path_of)]
        if trust.failure_of(hardware.gpu, neurons_check.ACTIVATION, *paths):
            return False
    # The budget that was asked for may be more than the card has free.
    sizes = hardware.request.size, None
    budgets = (make_vram_budget(each, card.total_bytes, card.free_bytes, None) for each in sizes)
    budget = min(budgets, key=lambda each: each.limit)
    allowance = GpuUse(needs, card, budget, holds_activations=True).weight_allowance
    return needs.fuses and needs.whole_bytes + profiled.copy_bytes(sketch.model) <= allowance


def _build_spec(
    inspection: Inspection,
    dtype: torch.dtype,
    card: Card | None,
    planned_tokens: int | None,
    has_data: bool,
    room_bytes: int | None,
    makes_copies: bool,
) -> ModelSpec:
    model, context, trainable, random = inspection.build(dtype, has_data)
    parsed, checkpoint = inspection.parsed, inspection.checkpoint
    if random and not parsed.dtype:
        _round(model, random, stored_dtype(checkpoint, inspection.config))
    settings = RunSettings(inspection.options, parsed.scratch, parsed.kv_cache_mode, trainable)
    quantization, files, sparse = parsed.quantization, list[LocalFile](), list[SparseBlock]()
    if quantization:
        rare_experts = partial(_rare_experts, inspection)
        quantization, files = quantize(model, checkpoint, quantization, rare_experts, has_data)
    if profiled := inspection.profiled:
        sparse, copies = profiled.apply(model, makes_copies, room_bytes if has_data else None)
        files += copies
    if card:  # A model's activations depend on which kernels pass.
        _run_self_tests(inspection, dtype, quantization)
    recurs_on_gpu = card is None or inspection.hardware.has_recurrent_kernels
    given = inspection.name, model, context, settings, card
    spec = ModelSpec.of(*given, planned_tokens, sparse, recurs_on_gpu)
    return replace(spec, cached_files=tuple(files), quantization=quantization)


def _round(model: Any, names: frozenset[str], dtype: torch.dtype) -> None:
    """Gives a new head the checkpoint's precision, so that a save can tell if it was trained."""
    for name, parameter in model.named_parameters():
        if name in names:
            parameter.copy_(parameter.to(dtype))


def _run_self_tests(
    inspection: Inspection, dtype: torch.dtype, quantization: Quantization | None
) -> None:
    encodings = {dtype, *inspection.encodings}
    if quantization:
        encodings |= {quantization.quant_type, quantization.for_rare_experts or dtype}
    inspection.hardware.run_self_tests(encodings, dtype)


def stored_experts(inspection: Inspection) -> dict[str, ExpertLayer]:
    """Returns the layers of experts by their modules' paths, as the checkpoint stores them. An
    expert profile belongs to these, however they are quantized."""
    model = inspection.build().model
    paths = {module: path for path, module in model.named_modules()}
    return {paths[each.module]: layer for each, layer in take_inventory(model).expert_modules}


def _rare_experts(inspection: Inspection) -> dict[str, list[bool]]:
    if not (layers := stored_experts(inspection)):
        raise UsageError(f"{inspection.name} has no experts, so `quantize` takes one method.")
    is_rare = find_rare(inspection.parsed.expert_profile, list(dict.fromkeys(layers.values())))
    return {name: is_rare[layer.numbers].tolist() for name, layer in layers.items()}


def _trial_of(model: Any, found: WeightInventory, isa: Isa, recurs_on_gpu: bool) -> Trial | None:
    """Returns a decoder's trial. Other models are sized from their operands as they run."""
    if not generates(model) or model.config.is_encoder_decoder:
        return None
    stacked = {each.module for each, _ in found.expert_modules if each.stacks}
    try:
        native = OwnRecurrence(isa).forwards_for, model.dtype in CPU_DTYPES, recurs_on_gpu
        return Trial(model, stacked, *native)
    except TypeError as error:  # It holds something that cannot be copied.
        logging.getLogger("offload").debug(f"{type(model).__name__} gets no trial: {error}")
        return None
