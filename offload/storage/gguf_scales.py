"""Puts the scales that a GGUF file keeps in tensors of their own into the weights' blocks.

NVFP4 and FP8 have a scale for each matrix, or for each expert. A dense NVFP4 matrix is left as it
is, to be read in place, since scaling its product costs less.
"""

import math
from dataclasses import replace
from functools import cache

import numpy
import torch
from numpy.typing import NDArray

from offload.base.errors import CheckpointError
from offload.formats.encodings import QUANT_TYPES, QuantType
from offload.storage.assembly import Bytes, part_of, read_extent
from offload.storage.checkpoint import Checkpoint
from offload.storage.files import Extent, StoredTensor
from offload.storage.scaled.parts import assembled, fill, fill_codes

# These serve only to round activations and the KV cache to 4 or 8 bits, which offload does not.
_FOR_ROUNDING = (".input_scale", ".k_scale", ".v_scale")
_NVFP4 = QUANT_TYPES["NVFP4"]
_SCALE_BYTES = 4


def with_block_scales(checkpoint: Checkpoint) -> Checkpoint:
    tensors = {k: v for k, v in checkpoint.tensors.items() if not k.endswith(_FOR_ROUNDING)}
    scales = {name: _scale_name(name, tensors) for name in tensors if name.endswith(".weight")}
    # An expert's gate and up rows must be in one format, and a scale of 1 is not written.
    scaled = {_pair_of(name) for name, scale in scales.items() if scale}
    for name, scale_name in scales.items():
        weight = tensors[name]
        if weight.encoding is torch.float8_e4m3fn:
            quant_type = QUANT_TYPES["FP8/32" if weight.shape[-1] % 128 else "FP8/128"]
        elif weight.encoding is _NVFP4 and len(weight.shape) == 3 and _pair_of(name) in scaled:
            quant_type = QUANT_TYPES["NVFP4/scaled"]
        else:
            continue
        scale = tensors.pop(scale_name) if scale_name else None
        if scale and not is_scale_of(scale, weight):
            raise CheckpointError(
                f"{checkpoint.files[0].name} has {scale_name!r}, which is not a float32 for each "
                f"matrix of {name!r}."
            )
        tensors[name] = _with_scale(weight, scale, quant_type)
    return replace(checkpoint, tensors=tensors)


def is_scale_of(scale: StoredTensor, weight: StoredTensor) -> bool:
    count = math.prod(weight.shape[:-2])
    return len(weight.shape) > 1 and scale.encoding is torch.float32 and scale.shape == (count,)


def read_scales(scale: StoredTensor) -> NDArray[numpy.float32]:
    return read_extent(scale.extent).view(numpy.float32)


def _scale_name(name: str, tensors: dict[str, StoredTensor]) -> str | None:
    stem = name.removesuffix(".weight")
    # Gemma 4's router, which has a scale itself, applies that of the experts' outputs.
    router = stem.replace("ffn_down_exps", "ffn_gate_inp")
    is_routers = router != stem and f"{router}.scale" in tensors
    return f"{stem}.scale" if f"{stem}.scale" in tensors and not is_routers else None


def _pair_of(name: str) -> str:
    return name.replace("ffn_gate_exps", "ffn_up_exps")


def _with_scale(
    weight: StoredTensor, scale: StoredTensor | None, quant_type: QuantType
) -> StoredTensor:
    """Returns the weight in a format whose blocks are a float32 scale and then the stored bytes."""
    matrices = math.prod(weight.shape[:-2])
    rows = math.prod(weight.shape[:-1]) // max(1, matrices)
    row_bytes = weight.extent.length // max(1, matrices * rows)

    @cache
    def scales() -> NDArray[numpy.float32]:
        return read_scales(scale) if scale else numpy.ones(matrices, numpy.float32)

    def sources(wanted: range) -> list[Extent]:
        return [part_of(weight.extent, wanted, row_bytes)]

    def build(wanted: range, found: list[Bytes], out: Bytes) -> None:
        fill(quant_type, out, 0, scales()[numpy.arange(wanted.start, wanted.stop) // rows, None])
        fill_codes(quant_type, out, _SCALE_BYTES, found[0])

    return assembled(quant_type, weight.shape, 1, sources, build)
