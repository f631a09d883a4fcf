"""Decodes stored rows, by the fastest means that the format and the device have."""

import importlib.util
from collections.abc import Collection

import torch

from offload.base import native
from offload.base.errors import CheckpointError, one_line
from offload.base.notices import say_once
from offload.formats import bit_fields
from offload.formats.encodings import Encoding, QuantType
from offload.formats.layouts import LAYOUTS
from offload.formats.native_table import format_number, has_kernel
from offload.kernels.isa import Isa
from offload.kernels.on_device import expand

_SLICE_ELEMENTS = 2**17


def unpack(isa: Isa, stored: torch.Tensor, encoding: Encoding, length: int) -> torch.Tensor:
    """Takes contiguous [rows, bytes]. Returns a view of plain rows, or float32 if quantized."""
    if not isinstance(encoding, QuantType):
        return stored.view(encoding)
    out = torch.empty((len(stored), length), dtype=torch.float32, device=stored.device)
    if not out.numel():
        return out
    if not stored.is_cpu:
        expand(encoding, stored, out)
    elif isa.index is not None and has_kernel(encoding):
        number, addresses = format_number(encoding), (stored.data_ptr(), out.data_ptr())
        native.core.widen(isa.index, torch.get_num_threads(), number, *addresses, *out.shape)
    else:
        step = max(1, _SLICE_ELEMENTS // length)
        for rows, target in zip(stored.split(step), out.split(step), strict=True):
            blocks = rows.view(-1, encoding.block_bytes)
            target.copy_(_decode_slowly(encoding, blocks).view(len(rows), -1)[:, :length])
    return out


def require_readable(name: str, quant_types: Collection[QuantType]) -> None:
    """Raises if one of the quant types cannot be decoded, and warns if one is decoded slowly."""
    slow = [each for each in quant_types if each not in LAYOUTS and not has_kernel(each)]
    if not slow:
        return
    names = ", ".join(sorted(each.name for each in slow))
    try:
        for each in slow:
            block = torch.zeros((1, each.block_bytes), dtype=torch.uint8, device="cpu")
            _decode_slowly(each, block)
    except (ImportError, ValueError, NotImplementedError) as error:
        has_gguf = importlib.util.find_spec("gguf") is not None
        raise CheckpointError(
            f"{name} holds {names} weights, which need `pip install -U llama-cpp-python`"
            + ("." if has_gguf else " or, far slower, `pip install gguf`.")
            + f" Decoding them failed: {one_line(error)}."
        ) from error
    say_once(
        f"{names} weights go through the gguf package's dequantizer, which is very slow. With "
        "`pip install llama-cpp-python` they use ggml's kernels."
    )


def _decode_slowly(quant_type: QuantType, blocks: torch.Tensor) -> torch.Tensor:
    if quant_type in LAYOUTS:
        return bit_fields.decode(quant_type, blocks)
    import gguf

    kind = gguf.GGMLQuantizationType(quant_type.ggml_type)
    return torch.from_numpy(gguf.dequantize(blocks.numpy(), kind))
