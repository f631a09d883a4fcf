"""What the cost model knows of a machine. Rates are in bytes a second unless they are FLOPs."""

from dataclasses import dataclass, replace

_WORTH_SPREADING = 1.05


@dataclass(frozen=True)
class GpuRates:
    kernel: float  # the matrix-vector product, from VRAM
    flops: float  # of large products in 16 bits
    float32_flops: float
    link: float  # from pinned RAM
    shared: float  # the CPU's product and the link together, which draw on the same RAM
    launch_seconds: float  # the host's time to queue a small kernel
    sync_seconds: float  # to bring a small result to the host

    def flops_for(self, itemsize: int) -> float:
        return self.flops if itemsize == 2 else self.float32_flops


@dataclass(frozen=True)
class Rates:
    ram: float
    kernel: float  # the matrix-vector product, from RAM
    flops: float  # of large products
    step_seconds: float  # a few small torch operations, just after a product has flushed the caches
    drive: float | None
    gpu: GpuRates | None = None
    reading: float | None = None  # bytes read for each second that this takes from the products
    requests: float | None = None  # small, scattered reads in a second
    unpacking: float | None = None  # quantized weights that one token's product takes in a second
    drive_latency: float | None = None  # what a read of an idle drive takes beyond its bytes' time
    busy_cores: float | None = None  # that other programs took, if they disturbed the probe

    def matmul_seconds(self, stored: float, tokens: int = 1, slowdown: float = 1) -> float:
        """On the CPU, for each byte of weights that have `stored` bytes each. The `slowdown` is
        that of RAM."""
        unpacking = 1 / self.unpacking if self.unpacking and stored < 2 else 0
        return max(slowdown / self.kernel, max(unpacking, 2 * tokens / self.flops) / stored)

    @property
    def request_bytes(self) -> int:
        """What the drive could read in the time that it takes for one more request."""
        return int(self.drive / self.requests) if self.drive and self.requests else 0


@dataclass(frozen=True)
class CxlRates:
    """Of the matrix-vector product."""

    ram: float
    cxl: float
    shared: float  # with the matrix on both, in proportion to those two

    @property
    def best_share(self) -> float:
        """For CXL. A few cores cannot saturate RAM, so they gain nothing from a second source."""
        return self._proportion * (self.shared > _WORTH_SPREADING * self.ram)

    def applied_to(self, rates: Rates, share: float) -> Rates:
        """With this share of the weights on CXL."""
        if not share:
            return rates
        best = self._proportion
        end, rate = (0, self.ram) if share < best else (1, self.cxl)
        toward_end = (share - best) / (end - best)
        gain = 1 / (self.ram * (toward_end / rate + (1 - toward_end) / self.shared))
        gpu = rates.gpu and replace(
            rates.gpu, link=min(rates.gpu.link, self.cxl / share), shared=rates.gpu.shared * gain
        )
        return replace(rates, ram=rates.ram * gain, kernel=rates.kernel * gain, gpu=gpu)

    @property
    def _proportion(self) -> float:
        return self.cxl / (self.ram + self.cxl)
