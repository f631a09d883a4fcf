"""The kinds of GPU that offload knows, and the cards that this process has opened.

Importing this module does not import torch, so that `offload --help` can list the kinds quickly.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from offload.base.errors import NoGpuError

if TYPE_CHECKING:
    import torch
    from torch.nn.attention import SDPBackend

    from offload.devices.interface import Gpu, GpuKind

# Each device type with its GpuKind, or where to import that from. device="auto" tries them in turn.
_kinds: dict[str, GpuKind | str] = {
    "cuda": "offload.devices.cuda:CUDA",
}
_opened: dict[torch.device, Gpu] = {}


@contextmanager
def registered(*replacements: GpuKind) -> Iterator[None]:
    """Makes these the only kinds of GPU, in this order, until the block ends."""
    global _kinds
    previous = _kinds
    _kinds = {kind.device_type: kind for kind in replacements}
    try:
        yield
    finally:
        _kinds = previous


def device_types() -> list[str]:
    return list(_kinds)


def device_choices(conjunction: str) -> str:
    """Lists the values of `device` for a message, as in "auto, cpu, cuda or cuda:N"."""
    names = ["auto", "cpu"]
    for device_type in _kinds:
        names += [device_type, f"{device_type}:N"]
    return f"{', '.join(names[:-1])} {conjunction} {names[-1]}"


def kinds(device_type: str | None = None) -> list[GpuKind]:
    """Returns the kind that has this device type, or all of them if none is given."""
    entries = [entry for name, entry in _kinds.items() if device_type in (None, name)]
    return [pkgutil.resolve_name(each) if isinstance(each, str) else each for each in entries]


def installed_kind(device_type: str | None = None) -> GpuKind:
    """Returns the first of `kinds(device_type)` that counts a card here, or else the first."""
    candidates = kinds(device_type)
    return next((kind for kind in candidates if kind.count_cards()), candidates[0])


def find_gpu(device_type: str | None = None, index: int | None = None) -> tuple[GpuKind, int]:
    """Returns the kind and the index of the card to use, without starting its runtime.

    Raises NoGpuError with the reason. A card that is there but unusable is the better reason.
    """
    errors = []
    for kind in kinds(device_type):
        try:
            return kind, kind.choose_index(index)
        except NoGpuError as error:
            errors.append(error)
    raise next((error for error in errors if not error.is_expected), errors[0])


def open_gpu(kind: GpuKind, index: int) -> Gpu:
    """Opens a card once in a process. Raises NoGpuError."""
    for gpu in _opened.values():
        if gpu.kind is kind and gpu.device.index == index:
            return gpu
    gpu = kind.open(index)
    _opened[gpu.device] = gpu
    return gpu


def gpu_of(device: torch.device) -> Gpu | None:
    """Returns the card that `open_gpu` has opened for this device, if it has."""
    return _opened.get(device)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error says that a GPU of any kind is full."""
    return any(kind.is_out_of_memory(error) for kind in kinds())


def attention_kernels() -> list[SDPBackend]:
    """Returns the kernels that torch may now choose from, on any GPU, for `sdpa_kernel`."""
    return list(dict.fromkeys(kernel for kind in kinds() for kernel in kind.attention_kernels()))
