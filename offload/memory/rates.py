"""What the cost model knows of a machine. Rates are in bytes a second unless they are FLOPs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuRates:
    kernel: float  # the matrix-vector product, from VRAM
    flops: float  # of large products in 16 bits
    float32_flops: float
    link: float  # from pinned RAM
    shared: float  # the CPU's product and the link together, which draw on the same RAM
    launch_seconds: float  # the host's time to queue a small kernel
    sync_seconds: float  # to bring a small result to the host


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

    @property
    def request_bytes(self) -> int:
        """What the drive could read in the time that it takes for one more request."""
        return int(self.drive / self.requests) if self.drive and self.requests else 0
