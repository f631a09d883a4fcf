"""How long a decoded token takes, and what bounds it."""

from dataclasses import dataclass

from offload.memory.probe import Rates

# The model's own code spends about this many of the probe's steps around each matrix product.
_STEPS_PER_PRODUCT = 2.0


@dataclass(frozen=True)
class TokenWork:
    products: int
    weight_bytes: int  # multiplied, from wherever they come
    streamed_bytes: int  # the part of those that the drive supplies
    cache_bytes: int


def predict(work: TokenWork, rates: Rates) -> tuple[float | None, str]:
    """Tokens a second, and the bottleneck. The drive works while the processor does."""
    memory = (work.weight_bytes + work.cache_bytes) / rates.kernel
    python = work.products * _STEPS_PER_PRODUCT * rates.step_seconds
    if work.streamed_bytes:
        if rates.drive is None:
            return None, "drive"
        if (drive := work.streamed_bytes / rates.drive) > memory + python:
            return 1 / drive, "drive"
    return 1 / (memory + python), "memory bandwidth" if memory > python else "Python"
