"""Modules that keep a `weight_scale` beside a weight that is stored by row.

compressed-tensors, ModelOpt and AutoRound all write these. Their configs differ, and each is read
into schemes, which say what a module's tensors mean.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from offload.base.errors import CheckpointError
from offload.storage.assembly import read_extent
from offload.storage.files import StoredTensor
from offload.storage.scaled import floats
from offload.storage.scaled.integers import LEAST_GROUP, WORD_BITS, input_order, signed_integers
from offload.storage.scaled.parts import FLOATS, Parts
from offload.storage.scaled.tiles import Tile, Tiles

_SCALES = ("weight_scale", "weight_scale_inv")
_PARTS = (
    *("weight", "weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx"),
    *("weight_global_scale", "weight_scale_2", *_SCALES),
)


class Scheme(NamedTuple):
    """How a module's weight is quantized. The dtype of FP4's scales tells NVFP4 from MXFP4."""

    is_float: bool
    bits: int
    tile: Tile
    is_symmetric: bool = True
    is_reordered: bool = False  # weight_g_idx names each input's group


SchemesOf = Callable[[str], Sequence[Scheme]]


def join_by_scheme(parts: Parts, schemes_of: SchemesOf, marks: Sequence[str] = _SCALES) -> None:
    """Joins every module that has one of the tensors in `marks`. A config may call a module by
    another name than the checkpoint does, so `schemes_of` gives all that it may have, and its
    tensors decide."""
    for module in [each for name in marks for each in parts.prefixes(f".{name}")]:
        keys = (f"{module}.{name}" for name in _PARTS)
        own = {key: parts.tensors.pop(key) for key in keys if key in parts.tensors}
        readings, errors = [], []
        # A symmetric scheme would fit a module with zero points too, and drop them.
        has_zeros = f"{module}.weight_zero_point" in own
        for scheme in sorted(schemes_of(module), key=lambda each: each.is_symmetric == has_zeros):
            reading = Parts(parts.name, own)
            try:
                reading.tensors[f"{module}.weight"] = _join(reading, module, scheme)
            except CheckpointError as error:
                errors.append(error)
            else:
                readings.append(reading.tensors)
        if not readings:
            raise errors[0] if errors else parts.misfit(module, "scales")
        parts.tensors |= _choose(readings, module, own.get(f"{module}.weight_shape"))


def _choose(
    readings: list[dict[str, StoredTensor]], module: str, shape: StoredTensor | None
) -> dict[str, StoredTensor]:
    """Prefers a reading that leaves no tensor over. Where the bits of a code are still open, the
    stored shape settles them. It is read only then, since that may be a request to a server."""
    key, readings = f"{module}.weight", sorted(readings, key=len)
    is_open = len({each[key].shape for each in readings}) > 1
    if is_open and shape and shape.encoding in (torch.int32, torch.int64):
        sizes = tuple(read_extent(shape.extent).view(f"i{shape.encoding.itemsize}"))
        readings.sort(key=lambda each: each[key].shape != sizes)
    return readings[0]


def _join(parts: Parts, module: str, scheme: Scheme) -> StoredTensor:
    is_packed = f"{module}.weight_packed" in parts.tensors
    key = f"{module}.weight_packed" if is_packed else f"{module}.weight"
    if key in parts.tensors and parts.tensors[key].encoding in FLOATS:
        raise parts.unsupported(f"scales beside a weight that was saved uncompressed ({key})")
    if scheme.is_float:
        dtype = torch.float8_e4m3fn if scheme.bits == 8 else torch.uint8
    else:
        dtype = torch.int32 if is_packed else torch.int8
    codes = parts.take(key, [dtype], (-1, -1))
    rows, length = codes.shape
    if dtype is not torch.int8:
        length = length * 8 * dtype.itemsize // scheme.bits
    tiles = Tiles.of((rows, length), scheme.tile)
    parts.drop(f"{module}.weight_shape")  # loading checks the shape against the model's
    if scheme.is_symmetric:
        parts.drop(f"{module}.weight_zero_point")  # old releases saved its zeros
    if not scheme.is_float:
        return _integers(parts, module, scheme, codes, tiles)
    if scheme.bits == 4:
        return _fp4(parts, module, codes, tiles)
    scales = _scales(parts, module, FLOATS + floats.EXPONENTS, tiles, floats.MX_BLOCK)
    return floats.fp8(codes, scales, tiles)


def _scales(
    parts: Parts, module: str, dtypes: Sequence[torch.dtype], tiles: Tiles, least_group: int
) -> StoredTensor:
    keys = [f"{module}.{name}" for name in _SCALES]
    key = next((each for each in keys if each in parts.tensors), keys[0])
    if not tiles.hold(least_group):
        raise parts.unsupported(f"groups of {tiles.width} in {module}")
    if not tiles.fit(scales := parts.take(key, dtypes)):
        raise parts.misfit(key, f"the shape {list(scales.shape)}")
    return scales


def _fp4(parts: Parts, module: str, codes: StoredTensor, tiles: Tiles) -> StoredTensor:
    """NVFP4's overall scale is a factor in ModelOpt's files, and a divisor in the others'."""
    stored = parts.tensors.get(f"{module}.weight_scale")
    if stored is None or stored.encoding in floats.EXPONENTS:
        exponents = _scales(parts, module, floats.EXPONENTS, tiles, floats.MX_BLOCK)
        return floats.mxfp4(codes, exponents, tiles)
    factor, divisor = f"{module}.weight_scale_2", f"{module}.weight_global_scale"
    key = factor if factor in parts.tensors else divisor
    scales = _scales(parts, module, [torch.float8_e4m3fn], tiles, floats.NVFP4_GROUP)
    if math.prod((overall := parts.take(key, FLOATS)).shape) != 1:
        raise parts.misfit(key, f"the shape {list(overall.shape)}")
    return floats.nvfp4(codes, scales, tiles, overall, divides=key == divisor)


def _integers(
    parts: Parts, module: str, scheme: Scheme, codes: StoredTensor, tiles: Tiles
) -> StoredTensor:
    scales = _scales(parts, module, FLOATS, tiles, LEAST_GROUP)
    (rows, length), zeros, columns = tiles.shape, None, None
    if not scheme.is_symmetric:
        key = f"{module}.weight_zero_point"
        zeros = parts.take(key, [torch.int8, codes.encoding])
        packed_shape = -(-rows * scheme.bits // WORD_BITS), tiles.across
        fits_packed = tiles.height == 1 and zeros.shape == packed_shape
        if not (tiles.fit(zeros) if zeros.encoding is torch.int8 else fits_packed):
            raise parts.misfit(key, f"the shape {list(zeros.shape)}")
    if scheme.is_reordered:
        if length % LEAST_GROUP:
            raise parts.unsupported(f"actorder in rows of {length} ({module})")
        groups = parts.take(f"{module}.weight_g_idx", [torch.int32], (length,))
        columns = input_order(parts, module, groups, tiles.width)
    return signed_integers(codes, scheme.bits, scales, tiles, zeros, columns)
