"""Quantized weights on the GPU: by offload's kernels once they have matched torch there, or else by
torch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from offload.base.errors import one_line
from offload.base.notices import say_once
from offload.devices.interface import Gpu
from offload.devices.launches import Launch
from offload.devices.registry import gpu_of, is_out_of_memory
from offload.formats import bit_fields
from offload.formats.encodings import Encoding, QuantType
from offload.kernels import unpacking
from offload.kernels.cuda import matvec, trust
from offload.kernels.cuda.building import FLOATS
from offload.kernels.isa import Isa
from offload.kernels.matmul import Matrix

FALLBACK_BYTES = 3 * 2**20  # of VRAM, for torch's temporaries

_FUSED_TOKENS = 2 * matvec.MOST_ROWS  # More share one expansion, and use the tensor cores.
_FALLBACK_LAUNCHES = 30  # for each step of torch's expansion; the formats take from 10 to 42


def unpack(isa: Isa, stored: Tensor, encoding: Encoding, length: int) -> Tensor:
    """Is like `unpacking.unpack`, for rows on any device."""
    if stored.is_cpu or not isinstance(encoding, QuantType):
        return unpacking.unpack(isa, stored, encoding, length)
    out = stored.new_empty((len(stored), length), dtype=torch.float32)
    if out.numel():
        expand(encoding, stored, out)
    return out


def expand(quant_type: QuantType, stored: Tensor, out: Tensor) -> None:
    """Dequantizes [rows, bytes] into [rows, elements] of any float dtype. Both are contiguous."""
    launches = partial(matvec.expand, stored=stored, encoding=quant_type, out=out)
    if not (out.dtype in FLOATS and _launch(quant_type, stored.device, launches)):
        _expand_in_torch(quant_type, stored, out)


def multiply(quant_type: QuantType, x: Tensor, stored: Tensor, out: Tensor) -> bool:
    """Sets out = x @ weight.T without expanding it, or returns False if that would not pay."""
    if len(x) > _FUSED_TOKENS or x.stride(1) != 1 or x.dtype not in FLOATS:
        return False
    matrix = Matrix(quant_type, x.shape[1], len(stored), transposed=False)
    products = [matvec.Product(x, stored, matrix, None, out)]
    return _launch(quant_type, stored.device, partial(matvec.multiply, products=products))


def has_kernels(encoding: Encoding, device: torch.device) -> bool:
    """Whether the encoding's kernels have passed their self-test on that GPU."""
    gpu, path = gpu_of(device), matvec.path_of(encoding)
    return gpu is not None and (trust.has_passed(gpu, path) or not trust.failure_of(gpu, path))


def fallback_rate(quant_type: QuantType, launch_seconds: float) -> float:
    """Returns the stored bytes that torch expands in a second, which its launches limit."""
    elements = FALLBACK_BYTES // bit_fields.BYTES_FOR_AN_ELEMENT
    return elements * quant_type.itemsize / (_FALLBACK_LAUNCHES * launch_seconds)


def give_up(device: torch.device, error: Exception, quant_type: QuantType) -> None:
    """Stops using a quant type's kernels after an error.

    Kernels are compiled again for new shapes, so they can still fail after their self-test.
    """
    if is_out_of_memory(error) or (gpu := gpu_of(device)) is None:
        raise error
    name = matvec.path_of(quant_type).name
    gpu.tested[name] = reason = one_line(error)
    say_once(f"Some products are slow on {gpu.name} from now on, since {name} failed: {reason}.")


def _launch(
    quant_type: QuantType, device: torch.device, launches: Callable[[Gpu], list[Launch]]
) -> bool:
    if not ((gpu := gpu_of(device)) and has_kernels(quant_type, device)):
        return False
    try:
        queue = gpu.prepare(launches(gpu))
    except RuntimeError as error:
        give_up(device, error, quant_type)
        return False
    queue()
    return True


def _expand_in_torch(quant_type: QuantType, stored: Tensor, out: Tensor) -> None:
    length = out.shape[1]
    step = max(1, FALLBACK_BYTES // bit_fields.BYTES_FOR_AN_ELEMENT // length)
    for rows, target in zip(stored.split(step), out.split(step), strict=True):
        values = bit_fields.decode(quant_type, rows.view(-1, quant_type.block_bytes))
        target.copy_(values.view(len(rows), -1)[:, :length])
