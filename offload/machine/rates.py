"""What the cost model knows of a machine. Rates are in bytes a second unless they are FLOPs."""

import math
from dataclasses import dataclass, replace

_WORTH_SPREADING = 1.05
_DOT_TOKENS = 8  # The CPU multiplies up to so many tokens while the weights stream in from RAM.

# What a GPU is taken to do where no probe has measured it. All are estimates.
_SMALL_KERNEL_SECONDS = 2.5e-6  # the least time for which a kernel occupies the GPU
_MATVEC_SHARE = 0.8  # of a 16-bit matvec's bytes a second, for quantized weights
_UNPACKING_INSTRUCTIONS = 5  # for each quantized weight, which bounds formats of few bits
_TILED_SHARE = 0.7  # of a 16-bit matmul's FLOP/s, for quantized weights

_MATVEC_ROWS = 8  # the tokens that share one unpacking of the weights
_LEAST_TILED_TOKENS = 32


@dataclass(frozen=True)
class FormatSpeed:
    """The speed of the CPU's matmuls in one quant type, relative to the machine's `Rates`."""

    name: str
    one_token: float  # its weights a second from RAM, divided by `unpacking`
    prompt: float  # its FLOP/s with many tokens, divided by `flops`


@dataclass(frozen=True)
class MatvecSpeed:
    """The speed of a GPU's matmul of one token in one quant type."""

    name: str
    share: float  # its bytes a second, divided by `GpuRates.kernel`


@dataclass(frozen=True)
class GpuRates:
    """The rates of a GPU and of its link to the host."""

    kernel: float  # a single token's matmul, with weights in VRAM
    flops: float  # FLOP/s of large matmuls in 16 bits
    float32_flops: float
    link: float  # copies to the GPU from pinned RAM
    shared: float  # the CPU's matmul and the link together, which draw on the same RAM
    launch_seconds: float  # the host's time to queue a small kernel
    sync_seconds: float  # the time to bring a small result to the host
    graph_kernel_seconds: float | None = None  # of a tiny matvec that follows another in a graph
    formats: tuple[MatvecSpeed, ...] | None = None

    def flops_for(self, itemsize: int) -> float:
        return self.flops if itemsize == 2 else self.float32_flops

    @property
    def kernel_seconds(self) -> float:
        """What a kernel adds to the time of its arithmetic and its reading."""
        return self.graph_kernel_seconds or _SMALL_KERNEL_SECONDS

    def matmul_seconds(
        self, stored: float, tokens: int, itemsize: int, quant_type: str | None = None
    ) -> float:
        """Returns the seconds for one byte of weights in VRAM that take `stored` bytes each, with
        activations of `itemsize` bytes."""
        arithmetic = 2 * tokens / stored / self.flops_for(itemsize)
        if stored >= 2:
            return max(1 / self.kernel, arithmetic)
        instruction = 2 / stored / self.float32_flops  # one for each weight
        if speed := next((each for each in self.formats or () if each.name == quant_type), None):
            reading, unpacking = 1 / (self.kernel * speed.share), 0.0
        else:
            reading = 1 / (self.kernel * _MATVEC_SHARE)
            unpacking = _UNPACKING_INSTRUCTIONS * instruction
        if tokens >= _LEAST_TILED_TOKENS:
            return max(reading, unpacking) + arithmetic / _TILED_SHARE
        passes = -(-tokens // _MATVEC_ROWS)
        return max(reading, passes * unpacking + tokens * instruction)


@dataclass(frozen=True)
class Rates:
    """The rates of the CPU, the RAM and the drive, and those of the GPU if there is one."""

    ram: float
    kernel: float  # a single token's matmul, with weights in RAM
    flops: float  # FLOP/s of large matmuls
    step_seconds: float  # a few small torch operations, just after a matmul has flushed the caches
    drive: float | None
    gpu: GpuRates | None = None
    reading: float | None = None  # bytes read for each second that this takes from the matmuls
    unpacking: float | None = None  # quantized weights that one token's matmul takes in a second
    drive_latency: float | None = None  # seconds that a read of an idle drive waits for its start
    busy_cores: float | None = None  # the cores that other programs took during a disturbed probe
    formats: tuple[FormatSpeed, ...] | None = None  # Any other is taken to be as fast as Q4_K.

    def matmul_seconds(
        self, stored: float, tokens: int = 1, slowdown: float = 1, quant_type: str | None = None
    ) -> float:
        """Returns the CPU's seconds for one byte of weights that take `stored` bytes each, when RAM
        is `slowdown` times slower than measured."""
        speed = next((each for each in self.formats or () if each.name == quant_type), None)
        if speed and self.unpacking:
            first = 1 / (self.unpacking * speed.one_token)
            each = 2 / (self.flops * speed.prompt)
            weight = first + (tokens - 1) * each
            if tokens <= _DOT_TOKENS:
                # The more of its time one token waits for RAM, the more of the others' arithmetic
                # is done during those waits.
                overlapped = math.sqrt(first**2 + (tokens**2 - 1) * each**2)
                weight -= min(1, stored / self.kernel / first) * max(0, weight - overlapped)
        else:
            unpacking = 1 / self.unpacking if self.unpacking and stored < 2 else 0
            weight = max(unpacking, 2 * tokens / self.flops)
        return max(slowdown / self.kernel, weight / stored)


@dataclass(frozen=True)
class CxlRates:
    """The rates of a single token's matmul, with the weights in RAM, on CXL, or on both."""

    ram: float
    cxl: float
    shared: float  # with the matrix on both, in proportion to those two

    @property
    def best_share(self) -> float:
        """The share of weights to put on CXL. It is 0 where the cores cannot saturate RAM."""
        return self._proportion if self.shared > _WORTH_SPREADING * self.ram else 0.0

    def applied_to(self, rates: Rates, share: float) -> Rates:
        """Returns the rates with this share of the weights on CXL."""
        if not share:
            return rates
        best = self._proportion
        end, rate = (0, self.ram) if share < best else (1, self.cxl)
        toward_end = (share - best) / (end - best)
        gain = 1 / (self.ram * (toward_end / rate + (1 - toward_end) / self.shared))
        gpu = rates.gpu
        if gpu:
            gpu = replace(gpu, link=min(gpu.link, self.cxl / share), shared=gpu.shared * gain)
        return replace(rates, ram=rates.ram * gain, kernel=rates.kernel * gain, gpu=gpu)

    @property
    def _proportion(self) -> float:
        return self.cxl / (self.ram + self.cxl)
