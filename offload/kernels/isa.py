"""Which instruction set the kernels use."""

import functools
import os
from dataclasses import dataclass

import torch

from offload.base import native
from offload.base.errors import UsageError

REFERENCE = "torch"


@dataclass(frozen=True)
class Isa:
    """An instruction set that the CPU's kernels are built for, or torch in their place."""

    name: str
    index: int | None  # in the native table; None for the torch reference
    has_bf16: bool  # bf16 arithmetic is faster than float32
    has_matrix_unit: bool  # AMX, which only torch's own matmuls use
    rounds: bool = True  # whether activations are rounded to 8 bits for quantized weights


def available_isas() -> list[str]:
    """Returns the names of the ISAs that this machine can run, slowest first."""
    return [REFERENCE] + ([] if native.MISSING else [*_native_isas()])


@functools.cache
def _native_isas() -> tuple[str, ...]:
    """Asks the processor once, since a hypervisor makes each such question slow."""
    return tuple(native.core.isas())


def choose_isa(name: str | None = None) -> Isa:
    """Returns the named ISA, or the one in OFFLOAD_ISA, or the fastest."""
    isas = available_isas()
    forced = name or os.environ.get("OFFLOAD_ISA", "").strip().lower().replace("-", "_")
    if forced and forced not in isas:
        raise UsageError(f"OFFLOAD_ISA={forced} cannot run here. Choose from {', '.join(isas)}.")
    name = forced or isas[-1]
    if name == REFERENCE:
        return Isa(name, None, torch.cpu._is_avx512_bf16_supported(), False)
    has_bf16 = name == "avx512_bf16"
    has_matrix_unit = has_bf16 and not forced and torch.cpu._is_amx_tile_supported()
    return Isa(name, isas.index(name) - 1, has_bf16, has_matrix_unit)
