"""4-bit GPTQ and AWQ. Both store a matrix by input, so it is turned as a whole after each read."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy
import torch
from numpy.typing import NDArray

from offload.base.encodings import PACKINGS
from offload.storage.assembly import Bytes, read_extent
from offload.storage.files import StoredTensor
from offload.storage.scaled.parts import FLOATS, Parts, assembled, fill, fill_codes, floats_of

Words = NDArray[numpy.uint32]

_INT32 = [torch.int32]
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # which holds each of a word's eight outputs
_BAND = 128  # outputs that are turned at a time, within the cache


def join_gptq(parts: Parts, settings: dict[str, Any]) -> None:
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if settings.get("bits") != 4 or layout not in ("gptq", "gptq_v2"):
        raise parts.unsupported(f"{settings.get('bits')}-bit GPTQ in the layout {layout[:20]!r}")
    # The first layout stores each zero point less one.
    lost = numpy.uint32(0x11111111 * (layout == "gptq"))
    is_reordered = settings.get("desc_act") or _seems_reordered(parts)
    for module in parts.prefixes(".qweight"):
        codes = parts.take(f"{module}.qweight", _INT32, (-1, -1))
        inputs, outputs = 8 * codes.shape[0], codes.shape[1]
        columns = None
        if is_reordered and settings.get("group_size") != -1:
            if ".experts." in module:
                raise parts.unsupported("GPTQ that reorders the inputs of experts (desc_act)")
            groups = parts.take(f"{module}.g_idx", _INT32, (inputs,))
            size = _group_size(settings, inputs)
            columns = cache(partial(_by_group, parts.misfit(module, "uneven groups"), groups, size))
        parts.drop(f"{module}.g_idx")
        turn = partial(_gptq_rows, columns)
        stored = _join(
            parts, module, settings, codes, (outputs, inputs), turn, lambda z: _nibbles(z + lost)
        )
        parts.tensors[f"{module}.weight"] = replace(stored, columns=columns)


def join_awq(parts: Parts, settings: dict[str, Any]) -> None:
    bits = settings.get("bits", settings.get("w_bit"))
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if bits != 4 or layout != "gemm" or settings.get("zero_point") is False:
        raise parts.unsupported(f"{bits}-bit AWQ in the layout {layout[:20]!r}")
    for module in parts.prefixes(".qweight"):
        codes = parts.take(f"{module}.qweight", _INT32, (-1, -1))
        shape = 8 * codes.shape[1], codes.shape[0]
        parts.tensors[f"{module}.weight"] = _join(
            parts,
            module,
            settings,
            codes,
            shape,
            _awq_rows,
            lambda z: _nibbles(z)[..., _AWQ_NIBBLES],
        )
    for module in parts.prefixes(".scales"):
        raise parts.unsupported(f"AWQ that also scales activations, as in {module}")


def _seems_reordered(parts: Parts) -> bool:
    """Some configs lack desc_act. One tensor tells, and reading all may be many requests."""
    for module in parts.prefixes(".g_idx")[:1]:
        if (groups := parts.tensors[f"{module}.g_idx"]).encoding in _INT32:
            return bool((numpy.diff(read_extent(groups.extent).view("i4")) < 0).any())
    return False


def _join(
    parts: Parts,
    module: str,
    settings: dict[str, Any],
    codes: StoredTensor,
    shape: tuple[int, int],
    turn: Callable[[Words, int], Words],
    zero_points: Callable[[Words], Bytes],
) -> StoredTensor:
    """`turn` gives a band's rows, with eight inputs to a word."""
    outputs, inputs = shape
    size = _group_size(settings, inputs)
    if size <= 0 or inputs % 8 or outputs % 8 or (size % 32 and size < inputs):
        raise parts.unsupported(f"groups of {size} in a matrix of {outputs} by {inputs}")
    groups = -(-inputs // size)
    scales = parts.take(f"{module}.scales", FLOATS, (groups, outputs))
    zeros = parts.take(f"{module}.qzeros", _INT32, (groups, outputs // 8))
    packing = PACKINGS["INT4/32" if size % 128 and size < inputs else "INT4/128"]

    def build(_: range, found: list[Bytes], out: Bytes) -> None:
        owners = numpy.arange(0, inputs, packing.block) // size
        fill(packing, out, 0, floats_of(found[1], scales).reshape(groups, -1)[owners].T)
        fill(packing, out, 4, zero_points(found[2].view("u4")).reshape(groups, -1)[owners].T)
        words = found[0].view("u4").reshape(codes.shape)
        for first in range(0, outputs, _BAND):
            fill_codes(packing, out[first : first + _BAND], 5, turn(words, first).view(numpy.uint8))

    extents = [codes.extent, scales.extent, zeros.extent]
    return assembled(packing, shape, outputs, lambda _: extents, build)


def _group_size(settings: dict[str, Any], inputs: int) -> int:
    size = settings.get("group_size", settings.get("q_group_size", 128))
    return inputs if size == -1 else size if type(size) is int else 0


def _by_group(misfit: Exception, groups: StoredTensor, size: int) -> torch.Tensor:
    owners = read_extent(groups.extent).view("i4")
    order = owners.argsort(kind="stable")
    if (owners[order] != numpy.arange(len(owners)) // size).any():
        raise misfit
    return torch.from_numpy(order)


def _nibbles(words: Words) -> Bytes:
    pairs = words.view(numpy.uint8)
    return numpy.stack([pairs & 15, pairs >> 4], -1).reshape(*words.shape, 8)


def _gptq_rows(columns: Callable[[], torch.Tensor] | None, words: Words, first: int) -> Words:
    band = words[:, first : first + _BAND]
    if columns:
        order = columns().numpy().astype("u4").reshape(-1, 8)
        picked = (band[order[:, k] // 8] >> order[:, k, None] % 8 * 4 & 15 for k in range(8))
        band = numpy.bitwise_or.reduce([each << 4 * k for k, each in enumerate(picked)])
    return numpy.ascontiguousarray(band.T)


def _awq_rows(words: Words, first: int) -> Words:
    """Eight inputs' words are a square of nibbles, which three rounds of swaps transpose."""
    band = words[:, first // 8 : (first + _BAND) // 8]
    square = band.reshape(-1, 8, band.shape[1]).transpose(1, 2, 0).copy()
    for distance, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        pairs = square.reshape(-1, 2, distance, *square.shape[1:])
        swapped = ((pairs[:, 0] >> 4 * distance) ^ pairs[:, 1]) & mask
        pairs[:, 1] ^= swapped
        pairs[:, 0] ^= swapped << 4 * distance
    return numpy.ascontiguousarray(square[_AWQ_NIBBLES].swapaxes(0, 1)).reshape(-1, square.shape[2])
