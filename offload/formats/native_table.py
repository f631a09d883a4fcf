"""Finds each encoding's kernels in the native core. Those that it lacks are borrowed from ggml."""

import ctypes
import importlib
from functools import cache
from typing import Any

import torch

from offload.base import native
from offload.formats.encodings import Encoding, QuantType

_PLAIN = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
}  # as in csrc/kernels/format_kernels.h
_MOST_ROUNDED_BYTES = 384  # for 256 activations: kChunkWords in csrc/kernels/format_kernels.h


class _Traits(ctypes.Structure):
    """Mirrors ggml_type_traits."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("block", ctypes.c_int64),
        ("interleaved_block", ctypes.c_int64),
        ("block_bytes", ctypes.c_size_t),
        ("is_quantized", ctypes.c_bool),
        ("widen", ctypes.c_void_p),
    )


class _CpuTraits(ctypes.Structure):
    """Mirrors ggml_type_traits_cpu."""

    _fields_ = (("round", ctypes.c_void_p), ("dot", ctypes.c_void_p), ("x_type", ctypes.c_int))


def has_kernel(encoding: Encoding) -> bool:
    return _find(encoding) is not None


@cache
def format_number(encoding: Encoding) -> int:
    """Returns the encoding's index in the native table of kernels."""
    number = _find(encoding)
    assert number is not None
    return number


@cache
def _find(encoding: Encoding) -> int | None:
    if native.MISSING:
        return None
    if not isinstance(encoding, QuantType):
        return _PLAIN.get(encoding)
    if encoding.name in (names := native.core.formats()):
        return names.index(encoding.name)
    return _adopt(encoding)


def _adopt(quant_type: QuantType) -> int | None:
    if (library := _ggml()) is None:
        return None
    traits, cpu_traits = library.ggml_get_type_traits, library.ggml_get_type_traits_cpu
    # An older ggml has fewer types, and would read past its table.
    if not hasattr(library, f"dequantize_row_{quant_type.name.lower()}"):
        return None
    own, cpu = traits(quant_type.ggml_type).contents, cpu_traits(quant_type.ggml_type).contents
    x, rounding = traits(cpu.x_type).contents, cpu_traits(cpu.x_type).contents.round
    is_known = (own.block, own.block_bytes) == (quant_type.block, quant_type.block_bytes)
    fits = 256 * x.block_bytes <= _MOST_ROUNDED_BYTES * x.block
    if not (is_known and fits and own.widen and cpu.dot and rounding):
        return None
    return native.core.adopt(quant_type.block, quant_type.block_bytes, own.widen, rounding, cpu.dot)


@cache
def _ggml() -> Any:
    try:
        # A handle of our own, so that the types set here do not disturb llama-cpp-python's.
        library = ctypes.CDLL(importlib.import_module("llama_cpp.llama_cpp")._lib._name)
        library.ggml_get_type_traits.restype = ctypes.POINTER(_Traits)
        library.ggml_get_type_traits_cpu.restype = ctypes.POINTER(_CpuTraits)
        library.ggml_cpu_init()
    except (ImportError, OSError, RuntimeError, AttributeError):
        return None
    return library
