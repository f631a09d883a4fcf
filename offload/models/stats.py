"""What `offload.stats` gives."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    """A model's counters since it was loaded, and where its memory is now."""

    budget_bytes: int
    """Of RAM, as the next is."""
    peak_bytes: int
    """The most of the budget that has been assigned at once."""
    weight_bytes: int
    resident_bytes: int
    """In RAM."""
    passes: int
    bytes_read: int
    """From the drive, loading included."""
    read_seconds: float
    """The time for which any read was in flight."""
    stall_seconds: float
    """The time for which computing waited for the drive."""
    hit_rate: float
    """The share of the weight bytes used that did not come from the drive."""
    kernel_bytes: int
    """Weights that the CPU has multiplied."""
    kernel_seconds: float
    kernels: str
    direct_io: bool
    gpu: str | None = None
    gpu_budget_bytes: int = 0
    gpu_peak_bytes: int = 0
    vram_bytes: int = 0
    """Weights that are in VRAM."""
    gpu_kernel_bytes: int = 0
    """Weights that the GPU has multiplied."""
    link_bytes: int = 0
    """Weights that were streamed to the GPU, loading aside."""
    pinned: bool = False
    launches: int = 0
    """Kernels for products with weights. The model's own others are not counted."""
    syncs: int = 0
    """Times that a product made the host wait for the GPU."""
    sync_seconds: float = 0
