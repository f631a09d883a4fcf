"""Puts together the objects that hold a loaded model's weights, and reads the weights in."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from huggingface_hub.utils import tqdm

from offload.activations.budget import ActivationBudget
from offload.activations.footprint import Footprint
from offload.engine.gpu_parts import GpuChoice, GpuLayout, GpuParts, make_splitter, start_gpu
from offload.engine.inventory import WeightInventory
from offload.engine.settings import RunSettings
from offload.experts.layer import ExpertLayer
from offload.experts.mixture import Mixture
from offload.hybrid.planning.needs import Needs
from offload.machine.rates import Rates
from offload.memory.budget import Budget
from offload.memory.client import NO_CACHE
from offload.memory.cyclic import CyclicStream
from offload.memory.division import HostWeights
from offload.memory.governor import Governor
from offload.memory.paging.lazy_pager import LazyPager
from offload.neurons.forward import NeuronCalls
from offload.storage.files import LocalFile
from offload.storage.reader import Reader
from offload.tensor.context import TensorContext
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
    reader: Reader
    stream: CyclicStream
    governor: Governor
    activation_budget: ActivationBudget
    paging: LazyPager
    expert_layers: Sequence[ExpertLayer]
    mixture: Mixture | None
    neurons: NeuronCalls | None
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
    layout = GpuLayout(choice, inventory) if choice else None
    card = choice.gpu if choice else None
    reader = Reader(max((len(each.mirrors.copies) for each in files if each.mirrors), default=1))
    most_bytes, for_vram = budget.ceiling + budget.far.limit, layout.units if layout else ()
    stream = CyclicStream(inventory.units, most_bytes, reader, card, for_vram, budget.far)
    splitter = make_splitter(isa, layout, stream) if layout else None

    cache, mixture = NO_CACHE, None
    if needs.experts:
        cache = mixture = Mixture(
            isa,
            inventory.layers,
            needs.experts,
            most_bytes,
            reader,
            budget.far,
            splitter if footprint.is_on_gpu else None,
            layout.expert_allowance if layout else 0,
        )
    overhead = choice.use.ram_needs.overhead if choice else needs.overhead
    governor = Governor(HostWeights(stream, cache, budget.far), budget, overhead)
    gpu = None
    if layout and splitter:
        vram_cache = mixture.vram if mixture and mixture.vram else NO_CACHE
        gpu = start_gpu(layout, splitter, stream, governor, vram_cache)

    activation_budget = ActivationBudget(governor, footprint, gpu.vram if gpu else None)
    paging = LazyPager(governor, settings.scratch, card if footprint.is_on_gpu else None)
    experts = mixture.runner if mixture else None
    matmul = WeightMatmul(isa, governor, stream, activation_budget, splitter, experts)
    memory = TensorMemory(governor, activation_budget, paging, settings.pages_writes)
    context.start(matmul, WeightReader(isa, governor, stream, activation_budget), memory)
    neurons = None
    if inventory.sparse:
        neurons = NeuronCalls(inventory.sparse, isa, matmul, activation_budget)
    return Parts(
        context,
        needs,
        footprint,
        files,
        reader,
        stream,
        governor,
        activation_budget,
        paging,
        inventory.layers,
        mixture,
        neurons,
        gpu,
        choice.rates if choice else None,
    )


def fill(parts: Parts, trains: bool, early_seconds: float = 0) -> None:
    """Reads the weights that stay in VRAM, and then those that stay in RAM. A dense model on the
    CPU is handed over `early_seconds` before the end, since a pass waits for what it lacks."""
    governor, gpu, mixture = parts.governor, parts.gpu, parts.mixture
    stream, activation_budget = parts.stream, parts.activation_budget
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
        order = mixture.fill_order() if mixture else []
        bar.total = bar.n + stream.kept_bytes + (mixture.bytes_to_fill(order) if mixture else 0)
        is_dense_in_ram = not (gpu or mixture or governor.budget.far.limit)
        governor.run(stream.fill, bar.update, early_seconds if is_dense_in_ram else 0)
        if mixture:
            governor.run(mixture.fill, order, bar.update)
    if trains:
        activation_budget.ledger.disclaim(activation_budget)
