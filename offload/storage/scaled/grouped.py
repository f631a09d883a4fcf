"""4-bit GPTQ and AWQ. Both store a matrix by input, so it is transposed whole after each read."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy
import torch
from numpy.typing import NDArray

from offload.formats.encodings import QUANT_TYPES
from offload.storage.assembly import Bytes, read_extent
from offload.storage.files import StoredTensor
from offload.storage.scaled.parts import FLOATS, Parts, assembled, fill, fill_codes, floats_of
from offload.storage.scaled.settings import Settings, text_of

Words = NDArray[numpy.uint32]
Columns = Callable[[], torch.Tensor]
Check = Callable[[], None]
Transpose = Callable[[Words, int], Words]

_INT32 = [torch.int32]
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # which holds each of a word's eight outputs
_BAND = 128  # outputs that are transposed at a time, within the cache


def join_gptq(parts: Parts, settings: Settings) -> None:
    layout = _layout(settings, ("checkpoint_format", "format"), "gptq")
    if layout not in ("gptq", "gptq_v2"):
        raise parts.unsupported(f"GPTQ in the layout {layout[:20]!r}")
    # The first layout stores each zero point less one.
    zero_offset = numpy.uint32(0x11111111 if layout == "gptq" else 0)

    def zero_points(words: Words) -> Bytes:
        return _nibbles(words + zero_offset)

    seems_reordered: dict[str, bool] = {}
    for name in parts.prefixes(".qweight"):
        module = _Module(parts, settings, name)
        inputs, outputs = 8 * module.codes.shape[0], module.codes.shape[1]
        columns, check = module.input_order(inputs, seems_reordered)
        parts.drop(f"{name}.g_idx")
        stored = module.join((outputs, inputs), partial(_gptq_rows, columns, check), zero_points)
        parts.tensors[f"{name}.weight"] = replace(stored, columns=columns)


def join_awq(parts: Parts, settings: Settings) -> None:
    layout = _layout(settings, ("version", "checkpoint_format", "format"), "gemm")
    if text_of(settings.common.get("backend")) == "llm-awq":
        layout = "llm-awq"
    if layout != "gemm":
        raise parts.unsupported(f"AWQ in the layout {layout[:20]!r}")
    for name in parts.prefixes(".qweight"):
        module = _Module(parts, settings, name)
        shape = 8 * module.codes.shape[1], module.codes.shape[0]
        parts.tensors[f"{name}.weight"] = module.join(shape, _awq_rows, _awq_zero_points)
    if modules := parts.prefixes(".scales"):
        raise parts.unsupported(f"AWQ that also scales activations, as in {modules[0]}")


def _layout(settings: Settings, keys: tuple[str, ...], default: str) -> str:
    """Returns the layout that the first of these keys to be set names."""
    return text_of(next(filter(None, map(settings.common.get, keys)), default))


class _Module:
    """A quantized linear layer, whose tensors are taken out of `parts`."""

    def __init__(self, parts: Parts, settings: Settings, name: str) -> None:
        self._parts, self._name = parts, name
        self._settings = own = settings.of(name)
        if (bits := own.get("bits", own.get("w_bit"))) != 4:
            place = "" if own is settings.common else f" for {name} (in `dynamic`)"
            raise parts.unsupported(f"{str(bits)[:20]}-bit {settings.method.upper()}{place}")
        self.codes = parts.take(f"{name}.qweight", _INT32, (-1, -1))

    def input_order(
        self, inputs: int, seems_reordered: dict[str, bool]
    ) -> tuple[Columns | None, Check | None]:
        """Returns a function that gives the order of the inputs if they are reordered, and
        otherwise one that checks that they are not.

        Some configs lack desc_act, and reading a g_idx may be a request to a server. So one is read
        for this module of all layers, into `seems_reordered`. The others wait for their weights.
        """
        parts, name = self._parts, self._name
        size, key = self._group_size(inputs), f"{name}.g_idx"
        is_reordered = self._settings.get("desc_act")
        is_stored = key in parts.tensors and parts.tensors[key].extent.length > 0
        if self._settings.get("group_size") == -1 or not (is_reordered or is_stored):
            return None, None
        groups = parts.take(key, _INT32, (inputs,))
        if not is_reordered:
            like = re.sub(r"\.\d+\.", ".", name)
            if like not in seems_reordered:
                seems_reordered[like] = bool((numpy.diff(_owners(groups)) < 0).any())
            is_reordered = seems_reordered[like]
        if not is_reordered:
            misfit = parts.misfit(key, "groups out of order")
            return None, cache(partial(_require_order, misfit, groups, size))
        if ".experts." in name:
            raise parts.unsupported("GPTQ that reorders the inputs of experts (desc_act)")
        return cache(partial(_by_group, parts.misfit(name, "uneven groups"), groups, size)), None

    def join(
        self, shape: tuple[int, int], transpose: Transpose, zero_points: Callable[[Words], Bytes]
    ) -> StoredTensor:
        """Returns the weight. `transpose` gives a band's rows, with eight inputs to a word."""
        outputs, inputs = shape
        size, codes = self._group_size(inputs), self.codes
        if size <= 0 or inputs % 8 or outputs % 8 or (size % 32 and size < inputs):
            raise self._parts.unsupported(f"groups of {size} in a matrix of {outputs} by {inputs}")
        groups = -(-inputs // size)
        scales = self._parts.take(f"{self._name}.scales", FLOATS, (groups, outputs))
        zeros = self._parts.take(f"{self._name}.qzeros", _INT32, (groups, outputs // 8))
        quant_type = QUANT_TYPES["INT4/32" if size % 128 and size < inputs else "INT4/128"]

        def build(_: range, found: list[Bytes], out: Bytes) -> None:
            owners = numpy.arange(0, inputs, quant_type.block) // size
            fill(quant_type, out, 0, floats_of(found[1], scales).reshape(groups, -1)[owners].T)
            fill(quant_type, out, 4, zero_points(found[2].view("u4")).reshape(groups, -1)[owners].T)
            words = found[0].view("u4").reshape(codes.shape)
            for first in range(0, outputs, _BAND):
                band = transpose(words, first).view(numpy.uint8)
                fill_codes(quant_type, out[first : first + _BAND], 5, band)

        extents = [codes.extent, scales.extent, zeros.extent]
        return assembled(quant_type, shape, outputs, lambda _: extents, build)

    def _group_size(self, inputs: int) -> int:
        size = self._settings.get("group_size", self._settings.get("q_group_size", 128))
        return inputs if size == -1 else size if type(size) is int else 0


def _owners(groups: StoredTensor) -> NDArray[numpy.int32]:
    """Reads a g_idx, which gives the group of each input."""
    return read_extent(groups.extent).view("i4")


def _require_order(misfit: Exception, groups: StoredTensor, size: int) -> None:
    """Raises unless the groups are in order. A g_idx of zeros is a placeholder for that."""
    owners = _owners(groups)
    if owners.any() and (owners != numpy.arange(len(owners)) // size).any():
        raise misfit


def _by_group(misfit: Exception, groups: StoredTensor, size: int) -> torch.Tensor:
    owners = _owners(groups)
    order = owners.argsort(kind="stable")
    if (owners[order] != numpy.arange(len(owners)) // size).any():
        raise misfit
    return torch.from_numpy(order)


def _nibbles(words: Words) -> Bytes:
    pairs = words.view(numpy.uint8)
    return numpy.stack([pairs & 15, pairs >> 4], -1).reshape(*words.shape, 8)


def _awq_zero_points(words: Words) -> Bytes:
    return _nibbles(words)[..., _AWQ_NIBBLES]


def _gptq_rows(columns: Columns | None, check: Check | None, words: Words, first: int) -> Words:
    if check:
        check()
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
