"""Quantized weights on the GPU: by Triton once it has matched torch there, or else by torch."""

import importlib
import os
import sys
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from offload.base.errors import one_line
from offload.base.notices import say_once
from offload.devices import self_test
from offload.devices.interface import Gpu
from offload.devices.registry import gpu_of, is_out_of_memory
from offload.devices.self_test import FastPath
from offload.formats import bit_fields
from offload.formats.encodings import QUANT_TYPES, QuantType, row_bytes

FALLBACK_BYTES = 3 * 2**20  # of VRAM, for torch's temporaries

_FUSED_TOKENS = 4  # each decodes the weights again; more share one expansion
_FALLBACK_LAUNCHES = 30  # for each step of torch's expansion; the formats take from 10 to 42
_WITHOUT_FORMAT = (
    "Quantized weights stay in RAM and decode on the CPU, which is slower. Triton needs a C "
    "compiler and Python's headers."
)
_WITHOUT_NEURONS = "The GPU computes the neurons that could be skipped, which is slower."


def expand(quant_type: QuantType, stored: Tensor, out: Tensor) -> None:
    """Dequantizes [rows, bytes] into [rows, elements] of any float dtype. Both are contiguous."""
    if not _launch("expand", quant_type, stored.device, stored, out):
        _expand_in_torch(quant_type, stored, out)


def multiply(quant_type: QuantType, x: Tensor, stored: Tensor, out: Tensor) -> bool:
    """Sets out = x @ weight.T without expanding it, or returns False if that would not pay."""
    if len(x) > _FUSED_TOKENS or x.stride(1) != 1 or x.dtype is torch.float64:
        return False
    return _launch("multiply", quant_type, stored.device, x, stored, out)


def triton_for(quant_type: QuantType, device: torch.device) -> Any:
    """Returns the kernels' module if they have passed their self-test on that GPU, or None."""
    return _module("triton_kernels") if _is_trusted(_path_of(quant_type), device) else None


def triton_for_neurons(device: torch.device) -> Any:
    return _module("triton_neurons") if _is_trusted(_NEURONS, device) else None


def triton_paths(quant_types: Iterable[QuantType], skips_neurons: bool) -> list[FastPath]:
    """Returns the fast paths of Triton that such a model needs tested."""
    if _is_turned_off():
        return []
    paths = [_path_of(each) for each in sorted(quant_types, key=lambda each: each.name)]
    return [*paths, _NEURONS] if skips_neurons else paths


def fallback_rate(quant_type: QuantType, launch_seconds: float) -> float:
    """Returns the stored bytes that torch expands in a second, which its launches limit."""
    elements = FALLBACK_BYTES // bit_fields.BYTES_FOR_AN_ELEMENT
    return elements * quant_type.itemsize / (_FALLBACK_LAUNCHES * launch_seconds)


def give_up(device: torch.device, error: Exception, quant_type: QuantType | None = None) -> None:
    """Stops using a quant type's kernels, or without one those for neurons, after an error.

    Triton compiles again for new shapes, so it can still fail after its self-test, as when the
    drive of its cache is full.
    """
    if is_out_of_memory(error) or (gpu := gpu_of(device)) is None:
        raise error
    gpu.tested[(_path_of(quant_type) if quant_type else _NEURONS).name] = reason = one_line(error)
    say_once(f"Some products are slow on {gpu.name} from now on, since Triton failed: {reason}.")


def check(kernels: Any, quant_type: QuantType, device: torch.device, dtype: torch.dtype) -> None:
    """Raises unless both kernels agree with torch on the CPU, and write nothing else."""
    generator = torch.Generator().manual_seed(0)
    rows, length = 11, 256 + quant_type.block
    # With these two bits clear in every byte, every scale is finite.
    shape = rows, row_bytes(quant_type, length)
    stored = (torch.randint(256, shape, generator=generator, device="cpu") & 0xB7).byte()
    x = torch.randn((2, length), generator=generator, device="cpu").to(dtype)
    weight = x.new_empty((rows, length), dtype=torch.float32)
    _expand_in_torch(quant_type, stored, weight)
    # Each has a row or a column to spare, which must stay zero.
    found, matmul = (x.new_zeros(each).to(device) for each in ((rows + 1, length), (2, rows + 1)))
    kernels.expand(quant_type, stored.to(device), found[:rows])
    kernels.multiply(quant_type, x.to(device), stored.to(device), matmul[:, :rows])
    found, matmul = found.cpu().double(), matmul.cpu().double()
    terms, limits = x[:, None].double() * weight, torch.finfo(dtype)
    sums, sizes = terms.sum(2), terms.abs().sum(2)
    allowed = 1e-5 * sizes + limits.eps * sums.abs() + limits.tiny
    is_near = (matmul[:, :rows] - sums).abs() <= allowed
    is_near |= sizes > limits.max / 2  # it may overflow
    is_same = torch.allclose(found[:rows], weight.to(dtype).double(), rtol=1e-5, atol=1e-30)
    if not (is_same and is_near.all()) or found[rows].any() or matmul[:, rows].any():
        raise ArithmeticError("the kernels give wrong values")


def _check_format(name: str, gpu: Gpu) -> None:
    """It takes a name because it runs in another process, and tables know a format by identity."""
    quant_type = QUANT_TYPES[name]
    for dtype in (torch.float32, torch.bfloat16 if gpu.has_bf16 else torch.float16):
        check(_module("triton_kernels"), quant_type, gpu.device, dtype)


def _check_neurons(gpu: Gpu) -> None:
    _module("triton_neurons").check(gpu.device)


_NEURONS = FastPath("Triton's kernels for neurons", _check_neurons, _WITHOUT_NEURONS)


@cache
def _path_of(quant_type: QuantType) -> FastPath:
    name = f"Triton's {quant_type.name} kernels"
    return FastPath(name, partial(_check_format, quant_type.name), _WITHOUT_FORMAT)


def _module(name: str) -> Any:
    """Imports Triton's kernels at their first use, since Triton is optional."""
    path = f"offload.kernels.{name}"
    return sys.modules.get(path) or importlib.import_module(path)


def _is_turned_off() -> bool:
    return os.environ.get("OFFLOAD_TRITON") == "0"


def _is_trusted(path: FastPath, device: torch.device) -> bool:
    gpu = gpu_of(device)
    return gpu is not None and not _is_turned_off() and self_test.failure_of(gpu, path) is None


def _launch(name: str, quant_type: QuantType, device: torch.device, *operands: Tensor) -> bool:
    if not ((gpu := gpu_of(device)) and (kernels := triton_for(quant_type, device))):
        return False
    try:
        with gpu.as_current():
            getattr(kernels, name)(quant_type, *operands)
    except Exception as error:
        give_up(device, error, quant_type)
        return False
    return True


def _expand_in_torch(quant_type: QuantType, stored: Tensor, out: Tensor) -> None:
    length = out.shape[1]
    step = max(1, FALLBACK_BYTES // bit_fields.BYTES_FOR_AN_ELEMENT // length)
    for rows, target in zip(stored.split(step), out.split(step), strict=True):
        values = bit_fields.decode(quant_type, rows.view(-1, quant_type.block_bytes))
        target.copy_(values.view(len(rows), -1)[:, :length])
