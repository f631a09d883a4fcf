"""How long a decoded token takes, and what bounds it."""

from dataclasses import dataclass

from offload.base.sizes import MIB
from offload.memory.probe import Rates

# Around each product, a model's own code takes a few of the probe's steps. It takes three times as
# long when the product was large enough to push that code out of the processor's caches.
_WARM_STEPS = 2.0
_COLD_STEPS = 6.0
_FLUSHING_BYTES = 8 * MIB


@dataclass(frozen=True)
class TokenWork:
    products: int
    weight_bytes: int  # multiplied, from wherever they come
    streamed_bytes: int  # the part of those that the drive supplies
    cache_bytes: int


def predict(work: TokenWork, rates: Rates) -> tuple[float | None, str]:
    """Tokens a second, and the bottleneck. The drive works while the processor does."""
    memory = (work.weight_bytes + work.cache_bytes) / rates.kernel
    products = max(1, work.products)
    coldness = min(1, work.weight_bytes / products / _FLUSHING_BYTES)
    python = products * (_WARM_STEPS + coldness * (_COLD_STEPS - _WARM_STEPS)) * rates.step_seconds
    if work.streamed_bytes:
        if rates.drive is None:
            return None, "drive"
        if (drive := work.streamed_bytes / rates.drive) > memory + python:
            return 1 / drive, "drive"
    return 1 / (memory + python), "memory bandwidth" if memory > python else "Python"
