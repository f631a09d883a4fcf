"""Adds a random sign to each element. A sign depends only on a key and on the element's number."""

from functools import cache

import torch
from torch import Tensor

from offload.base import native
from offload.kernels.adamw import is_native

_WORD = 64
# SplitMix64's constants (Steele, Lea and Flood, 2014): the step, and each shift with its factor.
_STEP = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


def add_signs(
    values: Tensor, key: int, first: int, factor: float, distance: float, out: Tensor | None = None
) -> Tensor:
    """Returns factor * values + distance * signs. The elements are numbered from `first`."""
    out = torch.empty_like(values) if out is None else out
    if is_native(values) and is_native(out):
        places = values.data_ptr(), out.data_ptr(), values.numel()
        native.core.add_signs(torch.get_num_threads(), key, first, factor, distance, *places)
        return out
    signs = _signs(key, first, values.numel(), values.device).view(values.shape)
    return torch.mul(values, factor, out=out).add_(signs, alpha=distance)


def _signs(key: int, first: int, count: int, device: torch.device) -> Tensor:
    words = torch.arange(first // _WORD, -(-(first + count) // _WORD), device=device)
    words = (words + 1) * _signed(_STEP) + _signed(key)
    for shift, factor in _ROUNDS:
        words = (words ^ ((words >> shift) & (1 << _WORD - shift) - 1)) * _signed(factor)
    signs = torch.embedding(_signs_of_bytes(device), words.view(torch.uint8).int())
    return signs.view(-1)[first % _WORD :][:count]


@cache
def _signs_of_bytes(device: torch.device) -> Tensor:
    rows = [[1.0 if byte >> bit & 1 else -1.0 for bit in range(8)] for byte in range(256)]
    with torch.inference_mode(False):
        return torch.tensor(rows, dtype=torch.float32, device="cpu").to(device)


def _signed(word: int) -> int:
    return word - (word >> _WORD - 1 << _WORD)
