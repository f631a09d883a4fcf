"""Predicts a pass's time by simulating four clocks: the CPU, the GPU, the link and the drive."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from offload.base.sizes import MIB
from offload.machine.rates import GpuRates, Rates
from offload.memory.gpu.staging_ring import RingShape

# Around each matmul, a model's own code takes a few of the probe's steps. It takes three times as
# long when the CPU's share was large enough to push that code out of the processor's caches.
_WARM_STEPS = 2.0
_COLD_STEPS = 6.0
_FLUSHING_BYTES = 8 * MIB
# What a fused step leaves of that, if the matmul goes to the host and if it does not.
_FUSED_ON_HOST = 0.5
_FUSED_NATIVE = 0.03
# All that a prompt does besides its matmuls takes about as long as reading so many times the bytes
# that it writes. That was measured on two cores, with and without recurrent layers and
# hyper-connections. It is likely to be less on many.
_ACTIVATION_READS = 11

# Kernel launches for each matmul: the model's own (norms, rotary steps, attention, the cache), and
# the scheduler's. The latter are those of hybrid/split.py, with its calls on events and streams.
_MODEL_LAUNCHES = 6
PYTHON_FOR_A_LAUNCH = 2.0  # a launch from a model's code, in the probe's bare launches
_HANDOFF_LAUNCHES = 8
_CHUNK_LAUNCHES = 7
# For a model that fuses, the matmul's own included: a token's kernels, and a prompt's launches.
_GRAPH_KERNELS = 1.3
_REPLAYED_LAUNCHES = 3.0
# How often a matmul's input and output cross VRAM, in it and in the steps around it.
_FUSED_CROSSINGS, _UNFUSED_CROSSINGS = 4, 12
_RECURRENT_FLOPS = 4  # in float32, for each byte of a recurrent state and each token
_SLOWEST_CONTENDED = 0.25  # the least share of its speed that the CPU keeps beside the link


class MatrixWork(NamedTuple):
    """The matrix of one matmul in a pass."""

    length: int  # its bytes, as stored
    unit_bytes: int  # VRAM holds a whole number of units, or all of the matrix
    itemsize: float
    kind: int  # the same for the same matrix of each layer
    active: float = 1  # the share of it that one token needs
    quant_type: str | None = None
    is_head: bool = False

    def cpu_seconds(self, rates: Rates, tokens: int, slowdown: float = 1) -> float:
        """Returns the CPU's seconds for one of its bytes."""
        return rates.matmul_seconds(self.itemsize, tokens, slowdown, self.quant_type)

    def gpu_seconds(self, gpu: GpuRates, tokens: int, itemsize: int) -> float:
        """Returns the GPU's seconds for one of its bytes, with activations of this `itemsize`."""
        return gpu.matmul_seconds(self.itemsize, tokens, itemsize, self.quant_type)


class AttentionWork(NamedTuple):
    """The layers of attention that have one window."""

    layers: int
    width: int  # the elements of a token's queries
    window: int | None = None

    def flops(self, prompt_tokens: int) -> float:
        """Returns their FLOP for the average token of a prompt."""
        most_keys = min(prompt_tokens, self.window or prompt_tokens)
        return 4 * self.layers * self.width * most_keys * (1 - most_keys / (2 * prompt_tokens))


class Share(NamedTuple):
    """The bytes of a matrix that the GPU multiplies. The CPU takes the rest."""

    resident: int = 0
    streamed: int = 0


@dataclass(frozen=True)
class Setting:
    """All that the time of a pass depends on, besides the shares."""

    matrices: Sequence[MatrixWork]
    rates: Rates
    tokens: int = 1
    itemsize: int = 2  # the bytes of one element of the activations
    cache_bytes: int = 0  # the bytes of the KV cache that attention reads
    is_on_gpu: bool = False  # whether activations, attention and the KV cache are there
    ring: RingShape = RingShape(0, 0)  # noqa: RUF009  It is a tuple.
    drive_share: float = 0  # the share of the bytes outside VRAM that lies on the drive
    read_ahead_bytes: int = 0
    host_scale: float = 1  # Python's time, as observed against predicted
    fuses: bool = False  # whether the model decodes in fused steps
    activation_traffic: int = 0  # as in `Needs`
    is_prompt: bool = False  # If so, only the last token gets logits.
    is_chain: bool = False  # whether the tokens are a chain of draft tokens, short enough to fuse
    state_bytes: int = 0  # as in `Needs`; only a GPU's time counts it
    attention_flops: float = 0  # for each token of a prompt; only a GPU's time counts them

    @property
    def is_fused(self) -> bool:
        return self.fuses and (self.tokens == 1 or self.is_chain)

    @property
    def is_replayed(self) -> bool:
        """Whether a GPU runs a prompt by a fused token's steps."""
        return self.fuses and self.is_prompt and self.is_on_gpu

    def activation_seconds(self, matrix: MatrixWork, tokens: int) -> float:
        """Returns the GPU's seconds for moving the activations around a matmul. The matrix is taken
        to be square."""
        assert self.rates.gpu is not None
        crossings = _FUSED_CROSSINGS if self.is_fused or self.is_replayed else _UNFUSED_CROSSINGS
        elements = 2 * math.sqrt(matrix.length / matrix.itemsize) * tokens
        return crossings * elements * self.itemsize / self.rates.gpu.kernel


@dataclass(frozen=True)
class Timing:
    """The seconds of one pass. The parts overlap, so they add up to more than the whole."""

    seconds: float
    python: float
    cpu: float
    gpu: float
    link: float
    drive: float
    launches: int  # kernels, whether a graph or the host launches them
    syncs: int

    @property
    def bottleneck(self) -> str:
        host = "memory bandwidth" if self.cpu > self.python else "Python"
        busy = {host: self.cpu + self.python, "GPU": self.gpu, "PCIe link": self.link}
        busy["drive"] = self.drive
        return max(busy, key=busy.__getitem__)


def simulate(setting: Setting, shares: Sequence[Share]) -> Timing:
    """Times a pass that follows another, when reading and sending ahead have reached their pace."""
    steps = _steps(setting, shares)
    ring, rates = setting.ring, setting.rates
    sync = rates.gpu.sync_seconds if rates.gpu else 0
    lead = setting.read_ahead_bytes / rates.drive if rates.drive else 0
    is_on_gpu = setting.is_on_gpu
    host = gpu = link = drive = start = 0.0
    consumed = deque([0.0] * ring.slots)  # when each slot comes free
    for _ in range(2):
        start = host
        for python, other, resident, chunks, issue, copy, multiply, cpu, read, _, _ in steps:
            host += python
            gpu = (gpu if gpu > host else host) + other
            input_ready = gpu + sync
            gpu += resident
            if read:
                drive = max(drive, host - lead) + read
            for _ in range(chunks):
                # Only rows that stay in RAM are sent before their matmul begins.
                link = max(link, consumed.popleft(), host if read else 0) + copy
                host += issue
                gpu = max(gpu, link, host) + multiply
                consumed.append(gpu)
            if cpu:
                host = (input_ready if is_on_gpu and input_ready > host else host) + cpu
            if read and drive > host:
                host = drive
            if not is_on_gpu and (resident or chunks):
                host = max(host, gpu + sync)
        host = max(host, gpu + sync) if is_on_gpu else host  # sampling needs the logits
    return Timing(
        seconds=host - start,
        python=sum(step.python + step.chunks * step.issue for step in steps),
        cpu=sum(step.cpu for step in steps),
        gpu=sum(step.other + step.resident + step.chunks * step.multiply for step in steps),
        link=sum(step.chunks * step.copy for step in steps),
        drive=sum(step.read for step in steps),
        launches=round(sum(step.launches for step in steps)),
        syncs=sum(step.syncs for step in steps) + is_on_gpu,
    )


class _Step(NamedTuple):
    """A matmul's seconds on each clock."""

    python: float
    other: float  # the GPU's seconds for the model's own kernels
    resident: float
    chunks: int
    issue: float  # this and the next two are for each chunk
    copy: float
    multiply: float
    cpu: float
    read: float
    launches: float
    syncs: int


def _steps(setting: Setting, shares: Sequence[Share]) -> list[_Step]:
    pairs = list(zip(setting.matrices, shares, strict=True))
    streamed = sum(share.streamed for share in shares)
    on_cpu = sum(matrix.length - sum(share) for matrix, share in pairs)
    slowdown = _contention(setting.rates, streamed, on_cpu)
    # A GPU skips neurons in a token's graph, where none of a block's matrices may cut it. Only
    # with every matrix in VRAM is that certain, so no saving is counted otherwise.
    is_one_graph = setting.is_fused and setting.is_on_gpu and not (streamed or on_cpu)
    skips = setting.tokens == 1 and (setting.rates.gpu is None or is_one_graph)
    known = {pair: _step(setting, *pair, slowdown, skips) for pair in set(pairs)}
    return [known[pair] for pair in pairs]


def _contention(rates: Rates, streamed: int, on_cpu: int) -> float:
    """Returns how many times longer the CPU's matmuls take while the link reads the same RAM."""
    if not (rates.gpu and streamed and on_cpu):
        return 1
    link = rates.gpu.link
    loss = min(1, max(0, (rates.kernel + link - rates.gpu.shared) / link))
    throughout = 1 / max(_SLOWEST_CONTENDED, 1 - loss * link / rates.kernel)
    return min(throughout, 1 + loss * streamed / on_cpu)


def _step(
    setting: Setting, matrix: MatrixWork, share: Share, slowdown: float, skips: bool
) -> _Step:
    rates, gpu = setting.rates, setting.rates.gpu
    on_cpu = matrix.length - share.resident - share.streamed
    tokens = 1 if matrix.is_head and setting.is_prompt else setting.tokens
    active = matrix.active if skips else 1
    cpu = active * on_cpu * matrix.cpu_seconds(rates, tokens, slowdown)
    read = setting.drive_share * (matrix.length - share.resident) / (rates.drive or float("inf"))
    steps = min(1, on_cpu / _FLUSHING_BYTES) * (_COLD_STEPS - _WARM_STEPS)
    python = (steps if setting.is_on_gpu else steps + _WARM_STEPS) * rates.step_seconds
    if setting.is_fused:
        python *= _FUSED_ON_HOST if gpu else _FUSED_NATIVE
    if not setting.is_on_gpu:
        reads = _ACTIVATION_READS * (setting.tokens - 1) * setting.activation_traffic
        python += (setting.cache_bytes / rates.kernel + reads / rates.ram) / len(setting.matrices)
    if gpu is None:
        return _Step(python * setting.host_scale, 0, 0, 0, 0, 0, 0, cpu, read, 0, 0)

    chunks = -(-share.streamed // setting.ring.slot_bytes) if share.streamed else 0
    chunk = share.streamed / max(1, chunks)
    handoffs = int(on_cpu != 0 if setting.is_on_gpu else on_cpu < matrix.length)
    kernels, launches = _count_kernels(setting, matrix, share)
    queued = launches * PYTHON_FOR_A_LAUNCH + _HANDOFF_LAUNCHES * handoffs
    other = (kernels + 2 * handoffs) * gpu.kernel_seconds
    if setting.is_on_gpu:
        other += _mixing_seconds(setting, gpu) / len(setting.matrices)
        other += setting.activation_seconds(matrix, tokens)
    copies = -(-chunk // matrix.unit_bytes)
    per_byte = matrix.gpu_seconds(gpu, tokens, setting.itemsize)
    return _Step(
        python=(python + queued * gpu.launch_seconds) * setting.host_scale,
        other=other,
        resident=active * share.resident * per_byte,
        chunks=chunks,
        issue=(_CHUNK_LAUNCHES + copies) * gpu.launch_seconds * setting.host_scale,
        copy=chunk / gpu.link,
        multiply=chunk * per_byte + gpu.kernel_seconds,
        cpu=cpu,
        read=read,
        launches=kernels + chunks + 2 * handoffs,
        syncs=handoffs,
    )


def _count_kernels(setting: Setting, matrix: MatrixWork, share: Share) -> tuple[float, float]:
    """Returns the kernels of a matmul's resident rows and of the model's code around it, and the
    host's launches for them."""
    own = int(share.resident > 0)
    if not setting.is_on_gpu:
        return own, own
    if setting.is_fused:  # The token's graph is cut only at a matrix that is not whole in VRAM.
        is_whole = share.resident == matrix.length
        return (_GRAPH_KERNELS, 0) if is_whole else (_GRAPH_KERNELS + own, 1 + own)
    count = _REPLAYED_LAUNCHES if setting.is_replayed else _MODEL_LAUNCHES + own
    return count, count


def _mixing_seconds(setting: Setting, gpu: GpuRates) -> float:
    """Returns the GPU's seconds for attention and recurrence, in all layers."""
    attention = setting.attention_flops / gpu.flops_for(setting.itemsize)
    recurrence = _RECURRENT_FLOPS * setting.state_bytes / gpu.float32_flops
    moved = setting.cache_bytes + 2 * setting.state_bytes
    return moved / gpu.kernel + setting.tokens * (attention + recurrence)
