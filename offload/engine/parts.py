"""Puts together the objects that hold a loaded model's weights, and reads the weights in."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from huggingface_hub.utils import tqdm

from offload.activations.budget import ActivationBudget
from offload.activations.footprint import Footprint
from offload.engine.gpu_parts import GpuChoice, GpuParts
from offload.engine.inventory import WeightInventory
from offload.engine.settings import RunSettings
from offload.experts.layer import ExpertLayer
from offload.experts.mixture import Mixture
from offload.hybrid.planning.needs import Needs
from offload.machine.rates import Rates
from offload.memory.budget import Budget
from offload.memory.cyclic import CyclicStream
from offload.memory.governor import Governor
from offload.memory.paging.lazy_pager import LazyPager
from offload.neurons.forward import NeuronCalls, cold_layer_of
from offload.neurons.gathering import Gatherer
from offload.storage.files import LocalFile
from offload.tensor.context import Backend, TensorContext
from offload.tensor.matmul import WeightMatmul
from offload.tensor.memory import TensorMemory
from offload.tensor.reading import WeightReader


@dataclass(frozen=True)
class Parts:
    """Only the code that wires a model takes all of these. Everything else gets what it uses."""

    context: TensorContext
    needs: Needs
    footprint: Footprint
    files: Sequence[LocalFile]
    governor: Governor
    activation_budget: ActivationBudget
    paging: LazyPager
    expert_layers: Sequence[ExpertLayer]
    mixture: Mixture | None
    neurons: NeuronCalls | None
    gatherer: Gatherer | None  # if neurons are skipped
    gpu: GpuParts | None
    rates: Rates | None  # if there is a GPU


def assemble(
    context: TensorContext,
    inventory: WeightInventory,
    footprint: Footprint,
    needs: Needs,
    budget: Budget,
    files: Sequence[LocalFile],
    choice: GpuChoice | None,
    settings: RunSettings,
) -> Parts:
    """Makes the parts, and starts the model's tensors on them. No weight is read yet."""
    isa = context.isa
    footprint = replace(footprint, is_on_gpu=bool(choice and choice.use.holds_activations))
    inventory.link()
    gpu = GpuParts(choice, inventory) if choice else None
    activations_gpu = gpu.gpu if gpu and footprint.is_on_gpu else None
    drives = max((len(each.mirrors.copies) for each in files if each.mirrors), default=1)
    most_bytes, for_vram = budget.ceiling + budget.cxl_limit, gpu.units if gpu else ()
    stream = CyclicStream(
        inventory.units, most_bytes, gpu.gpu if gpu else None, for_vram, budget.cxl, drives
    )
    mixture = None
    if needs.experts:
        shared = most_bytes, stream.residency.reader, activations_gpu
        vram_bytes = gpu.expert_allowance if gpu else 0
        mixture = Mixture(isa, inventory.layers, needs.experts, *shared, vram_bytes, budget.cxl)
    cold_layers = [cold_layer_of(each) for each in inventory.bundled]
    skips_neurons = any(each.skips for each in inventory.bundled)
    gatherer = Gatherer(isa, cold_layers, stream) if skips_neurons else None
    overhead = gpu.use.ram_needs.overhead if gpu else needs.overhead
    governor = Governor(stream, budget, overhead, gatherer.recent if gatherer else mixture)
    if gpu:
        gpu.start(isa, governor, mixture.vram if mixture else None)
        if mixture:
            mixture.share_gpu(gpu.splitter)
        if gatherer:
            gatherer.splitter = gpu.splitter
    activation_budget = ActivationBudget(governor, footprint, gpu.vram if gpu else None)
    paging = LazyPager(governor, settings.scratch, activations_gpu)
    splitter, experts = gpu.splitter if gpu else None, mixture.runner if mixture else None
    matmul = WeightMatmul(isa, governor, activation_budget, splitter, experts)
    memory = TensorMemory(governor, activation_budget, paging, settings.pages_writes)
    context.start(Backend(matmul, WeightReader(isa, governor, activation_budget), memory))
    neurons = None
    if inventory.bundled:
        blocks = inventory.bundled
        neurons = NeuronCalls(blocks, cold_layers, gatherer, matmul, governor, activation_budget)
    return Parts(
        context,
        needs,
        footprint,
        files,
        governor,
        activation_budget,
        paging,
        inventory.layers,
        mixture,
        neurons,
        gatherer,
        gpu,
        choice.rates if choice else None,
    )


def fill(parts: Parts, trains: bool) -> None:
    """Reads the weights that stay in VRAM, and then those that stay in RAM."""
    governor, gpu, mixture = parts.governor, parts.gpu, parts.mixture
    stream, activation_budget = governor.stream, parts.activation_budget
    working = parts.needs.in_vram if parts.footprint.is_on_gpu else parts.needs.in_ram
    # In training, master weights will take the place of those that would be read now.
    reserved = sys.maxsize if trains else working.cache + working.step
    with tqdm(desc="Loading", unit="B", unit_scale=True, disable=None, leave=False) as bar:
        if gpu:
            if parts.footprint.is_on_gpu:
                activation_budget.expect(reserved)
            bar.total = gpu.vram.tier.missing_bytes(gpu.vram.allowance)
            gpu.vram.fill(bar.update)
        activation_budget.expect(reserved)
        governor.run(governor.rebalance)
        bar.total = bar.n + stream.kept_bytes + (mixture.bytes_to_fill() if mixture else 0)
        governor.run(stream.fill, bar.update)
        if mixture:
            governor.run(mixture.fill, bar.update)
    if trains:
        activation_budget.ledger.disclaim(activation_budget)
    stream.residency.stall_seconds = 0
    for owner in (stream, mixture and mixture.ram):
        if owner and owner.residency.cxl:
            owner.residency.cxl.verify()
