"""Predicts the time of a pass's experts, from the real schedule and an assumed spread of their use.

Nothing is credited to prefetching.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from offload.hybrid.planning.cost import PYTHON_FOR_A_LAUNCH, Setting, Timing
from offload.hybrid.planning.expert_needs import ExpertNeeds, LayerWork
from offload.hybrid.planning.expert_schedule import (
    COPY_LAUNCHES,
    LEAST_USES_AHEAD,
    ExpertCosts,
    count_to_copy,
)
from offload.machine.rates import Rates

_LAYER_STEPS = 12  # the router and the block around the experts, in the probe's steps
_LAYER_LAUNCHES = 20  # the same on a GPU, with the hand-off and the experts' own
# The same for a model that fuses: a token's kernels, and a prompt's launches.
_GRAPH_KERNELS = 5.4
_REPLAYED_LAUNCHES = 11
_PROMOTED_SHARE = 0.1  # of the experts that a token finds in RAM; an assumption, like `miss_rate`


class ExpertTraffic(NamedTuple):
    """The bytes of experts that one pass uses, and how many of them each part handles."""

    used: int = 0
    cpu: int = 0
    link: int = 0
    drive: int = 0


def miss_rate(share: float) -> float:
    """Returns the miss rate of a cache with this share of the experts, if use falls evenly with
    rank. Headers say nothing of routing; docs/benchmarks.md sets this beside a trained model's."""
    return (1 - min(1, share)) ** 2


class Held(NamedTuple):
    """The shares of the experts that each tier holds. The rest are on the drive."""

    vram: float
    ram: float
    vram_slots: int  # which other experts may borrow

    @classmethod
    def within(cls, needs: ExpertNeeds, vram_allowance: int, ram_allowance: int) -> "Held":
        count, slots = max(1, needs.count), needs.vram_slots(vram_allowance)
        return cls(slots / count, needs.ram_slots(ram_allowance) / count, slots)


class _Outcome(NamedTuple):
    """How many of the experts that a layer uses are in VRAM, in RAM and on the drive."""

    resident: int
    cached: int
    missed: int

    @property
    def absent(self) -> int:
        return self.cached + self.missed


class _Work(NamedTuple):
    """What experts add to a pass: seconds, bytes as in `ExpertTraffic`, and counts."""

    seconds: float = 0
    python: float = 0
    cpu_seconds: float = 0
    gpu_seconds: float = 0
    used: float = 0
    cpu: float = 0
    link: float = 0
    drive: float = 0
    launches: float = 0
    syncs: float = 0


_Price = Callable[[Setting, LayerWork, _Outcome], _Work]


def add_experts(
    dense: Timing, setting: Setting, needs: ExpertNeeds, held: Held
) -> tuple[Timing, ExpertTraffic]:
    """Returns the timing of the `dense` pass with its experts added, and their traffic."""
    layers = Counter(layer for layer in needs.layers if layer.is_decoding or setting.tokens > 1)

    def expected(price: _Price) -> _Work:
        sums = [0.0] * len(_Work._fields)
        for layer, count in layers.items():
            for chance, outcome in _outcomes(layer, setting, held):
                work = price(setting, layer, outcome)._replace(
                    used=sum(outcome) * layer.nbytes, drive=outcome.missed * layer.nbytes
                )
                sums = [old + chance * count * new for old, new in zip(sums, work, strict=True)]
        return _Work(*sums)

    gpu = setting.rates.gpu if setting.is_on_gpu else None
    if gpu and setting.is_fused:
        in_graph = partial(_in_graph, window=needs.window, promotes=held.vram > 0)
        return _added(dense, setting.rates, expected(in_graph))
    if not (gpu and held.vram_slots):
        return _added(dense, setting.rates, expected(partial(_on_cpu, window=needs.window)))
    choices = [expected(partial(_divided, window=needs.window))]
    if layers and all(_can_copy_ahead(each, setting, held) for each in layers):
        # Only the first layer's copies cannot be hidden, and the last layer's arithmetic.
        work = expected(_copied_ahead)
        clocks = dense.seconds + work.seconds, dense.python + work.python
        link = dense.link + work.link / gpu.link
        seconds = max(*clocks, link) + min(clocks[0], link) / layers.total()
        choices.append(work._replace(seconds=seconds - dense.seconds))
    return _added(dense, setting.rates, min(choices))


def _added(dense: Timing, rates: Rates, work: _Work) -> tuple[Timing, ExpertTraffic]:
    drive = dense.drive + work.drive / (rates.drive or math.inf)
    timing = Timing(
        seconds=max(dense.seconds + work.seconds, drive),
        python=dense.python + work.python,
        cpu=dense.cpu + work.cpu_seconds,
        gpu=dense.gpu + work.gpu_seconds,
        link=dense.link + (work.link / rates.gpu.link if rates.gpu else 0),
        drive=drive,
        launches=dense.launches + round(work.launches),
        syncs=dense.syncs + round(work.syncs),
    )
    return timing, ExpertTraffic(*(round(getattr(work, name)) for name in ExpertTraffic._fields))


def _on_cpu(setting: Setting, layer: LayerWork, outcome: _Outcome, window: int) -> _Work:
    """Prices a layer whose experts all run on the CPU."""
    costs, count = _costs(setting, layer), outcome.absent
    seconds = count * costs.on_cpu(_tokens_each(layer, setting))
    work = _around_experts(setting)
    return work._replace(
        seconds=work.seconds + _with_reads(setting.rates, layer, outcome, window, seconds),
        cpu_seconds=count * costs.cpu_read,
        cpu=count * layer.nbytes,
    )


def _in_graph(
    setting: Setting, layer: LayerWork, outcome: _Outcome, window: int, promotes: bool
) -> _Work:
    """Prices a layer of a token's graph. The GPU runs the experts in VRAM while the CPU, which
    hears of the others through mapped memory, runs those."""
    gpu, costs = setting.rates.gpu, _costs(setting, layer)
    assert gpu is not None
    around = _GRAPH_KERNELS * gpu.kernel_seconds
    on_gpu, on_cpu = outcome.resident * costs.gpu_read, outcome.absent * costs.cpu_read
    # A promotion takes RAM's bandwidth from a later token, and the host's time to queue it.
    promoted = _PROMOTED_SHARE * outcome.cached if promotes else 0
    python = promoted * COPY_LAUNCHES * gpu.launch_seconds
    on_cpu += promoted * costs.contention * costs.copy
    answered = gpu.sync_seconds + _with_reads(setting.rates, layer, outcome, window, on_cpu)
    return _Work(
        seconds=around + python + max(on_gpu, answered),
        python=python,
        cpu_seconds=on_cpu,
        gpu_seconds=around + on_gpu,
        cpu=outcome.absent * layer.nbytes,
        link=promoted * layer.nbytes,
        launches=_GRAPH_KERNELS,
    )


def _divided(setting: Setting, layer: LayerWork, outcome: _Outcome, window: int) -> _Work:
    """Prices a layer whose absent experts are divided between the link and the CPU, once its router
    has chosen."""
    costs, each = _costs(setting, layer), _tokens_each(layer, setting)
    copied, seconds = count_to_copy(costs, [each] * outcome.resident, [each] * outcome.absent)
    on_cpu, work = outcome.absent - copied, _around_experts(setting)
    return work._replace(
        seconds=work.seconds + _with_reads(setting.rates, layer, outcome, window, seconds),
        cpu_seconds=on_cpu * costs.cpu_read,
        gpu_seconds=(outcome.resident + copied) * costs.on_gpu(each),
        cpu=on_cpu * layer.nbytes,
        link=copied * layer.nbytes,
    )


def _can_copy_ahead(layer: LayerWork, setting: Setting, held: Held) -> bool:
    return _tokens_each(layer, setting) >= LEAST_USES_AHEAD and held.vram_slots >= 2 * layer.experts


def _copied_ahead(setting: Setting, layer: LayerWork, outcome: _Outcome) -> _Work:
    """Prices a layer whose absent experts have all crossed the link during the layer
    before. The seconds leave that out."""
    assert setting.rates.gpu is not None
    on_gpu = sum(outcome) * _costs(setting, layer).on_gpu(_tokens_each(layer, setting))
    copied = outcome.absent * layer.experts / sum(outcome)  # The router has yet to choose.
    work = _around_experts(setting)
    return work._replace(
        seconds=work.seconds + on_gpu,
        python=work.python + copied * COPY_LAUNCHES * setting.rates.gpu.launch_seconds,
        gpu_seconds=on_gpu,
        link=copied * layer.nbytes,
    )


def _around_experts(setting: Setting) -> _Work:
    """Prices a layer's router and the block around its experts, outside a graph."""
    if gpu := setting.rates.gpu if setting.is_on_gpu else None:
        launches = _REPLAYED_LAUNCHES if setting.is_replayed else _LAYER_LAUNCHES
        python = launches * PYTHON_FOR_A_LAUNCH * gpu.launch_seconds + gpu.sync_seconds
        return _Work(python, python, launches=launches, syncs=1)
    python = 0 if setting.is_fused else _LAYER_STEPS * setting.rates.step_seconds
    return _Work(python, python)


def _costs(setting: Setting, layer: LayerWork) -> ExpertCosts:
    """Returns an expert's costs in this pass, by the formats of its matrices."""
    rates, each = setting.rates, _tokens_each(layer, setting)
    costs = ExpertCosts.of(setting, layer.nbytes, layer.itemsize, setting.itemsize)
    if not (matrices := layer.matrices):
        return costs
    one, many = (sum(m.length * m.cpu_seconds(rates, n) for m in matrices) for n in (1, each))
    costs = costs._replace(cpu_read=one, cpu_token=many / each)
    if not rates.gpu:
        return costs
    seconds = sum(m.length * m.gpu_seconds(rates.gpu, each, setting.itemsize) for m in matrices)
    seconds += sum(setting.activation_seconds(matrix, each) for matrix in matrices)
    return costs._replace(gpu_read=seconds, gpu_token=seconds / each)


def _with_reads(
    rates: Rates, layer: LayerWork, outcome: _Outcome, window: int, compute: float
) -> float:
    """Returns the seconds of a layer whose experts take `compute` seconds once they are in RAM.

    The layer finds the drive idle. Reads that are in flight together end together, so up to
    `window` experts run only after the last of them. The others run during the reads, and for that
    time each side slows the other, since both use the RAM.
    """
    if not outcome.missed:
        return compute
    nbytes, late_share = outcome.missed * layer.nbytes, min(outcome.missed, window) / sum(outcome)
    early, reading = compute * (1 - late_share), nbytes / (rates.drive or math.inf)
    lost = nbytes / (rates.reading or math.inf)  # if all of the reads ran beside matmuls
    if early < reading:
        lost *= early / reading
    return max(early, (rates.drive_latency or 0) + reading) + lost + compute * late_share


def _experts_used(layer: LayerWork, setting: Setting) -> int:
    """Returns how many of a layer's experts a pass uses, if each token chooses on its own. The
    neighbouring tokens of a chain share their favourites, whose use falls evenly with rank."""
    tokens, chance = setting.tokens, min(1, layer.top_k / layer.experts)
    unused = (1 - chance) ** tokens
    if setting.is_chain and chance <= 0.5:  # This is the mean over chances from 0 to twice that.
        unused = (1 - (1 - 2 * chance) ** (tokens + 1)) / (2 * chance * (tokens + 1))
    return max(1, round(layer.experts * (1 - unused)))


def _tokens_each(layer: LayerWork, setting: Setting) -> int:
    return max(1, setting.tokens * layer.top_k // _experts_used(layer, setting))


def _outcomes(layer: LayerWork, setting: Setting, held: Held) -> Iterator[tuple[float, _Outcome]]:
    """Yields the chance of each count of a layer's experts in VRAM, in RAM, and on the drive."""
    in_vram, in_memory = held.vram, held.vram + held.ram
    if setting.tokens > 1:
        used = _experts_used(layer, setting)
        resident, kept = round(used * in_vram), round(used * min(1, in_memory))
        yield 1, _Outcome(resident, kept - resident, used - kept)
        return
    count, drive = min(layer.top_k, layer.experts), miss_rate(in_memory)
    vram, ram = 1 - miss_rate(in_vram), miss_rate(in_vram) - drive
    for resident in range(count + 1):
        for missed in range(count - resident + 1):
            cached = count - resident - missed
            ways = math.comb(count, resident) * math.comb(count - resident, missed)
            if chance := ways * vram**resident * ram**cached * drive**missed:
                yield chance, _Outcome(resident, cached, missed)
