"""What it takes to try a model's function on made-up inputs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from offload.integrations.quiet import without_one_time_warnings

_TOLERANCE = 1e-4

Noise = Callable[..., torch.Tensor]  # It takes the sizes.


def is_close(found: Any, expected: Any) -> bool:
    if not (torch.is_tensor(found) and torch.is_tensor(expected)):
        return False
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    return bool((found - expected).norm() <= _TOLERANCE * expected.norm())


def seeded_noise() -> Noise:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


@contextmanager
def probing() -> Iterator[None]:
    """Hides a probe from the pass, the recording or the trial in the midst of which it runs."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        without_one_time_warnings(),
    ):
        yield
