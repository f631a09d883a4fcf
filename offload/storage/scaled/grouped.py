"""GPTQ and AWQ. Both store a matrix by input, so it is transposed whole after each read."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy
import torch

from offload.storage.assembly import Bytes
from offload.storage.files import StoredTensor
from offload.storage.scaled.integers import (
    BAND,
    CODES_AT,
    LEAST_GROUP,
    WORD_BITS,
    ZERO_AT,
    Columns,
    Words,
    block_codes,
    input_order,
    integer_type,
    owners_of,
    regrouped,
    transposed,
    unpacked,
)
from offload.storage.scaled.parts import FLOATS, Parts, assembled, fill, fill_codes, floats_of
from offload.storage.scaled.settings import Settings, text_of
from offload.storage.scaled.tiles import Tiles

Check = Callable[[], None]
Transpose = Callable[[Words, int], Bytes]
SettingsOf = Callable[[str], Mapping[str, Any]]

_INT32 = [torch.int32]
_BITS = {"GPTQ": (2, 3, 4, 8), "AWQ": (4,)}
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # which holds each of a word's eight outputs


def join_gptq(parts: Parts, settings: Settings) -> None:
    layout = _layout(settings, ("checkpoint_format", "format"), "gptq")
    if layout not in ("gptq", "gptq_v2"):
        raise parts.unsupported(f"GPTQ in the layout {layout[:20]!r}")
    join_gptq_modules(parts, settings.of, has_lowered_zeros=layout == "gptq")


def join_gptq_modules(parts: Parts, settings_of: SettingsOf, has_lowered_zeros: bool) -> None:
    """GPTQ's first layout stores each zero point less one."""
    seems_reordered: dict[str, bool] = {}
    for name in parts.prefixes(".qweight"):
        module = _Module(parts, "GPTQ", name, settings_of(name))
        inputs, outputs = module.codes.shape[0] * WORD_BITS // module.bits, module.codes.shape[1]
        columns, check = module.input_order(inputs, seems_reordered)
        parts.drop(f"{name}.g_idx")
        rows = partial(_gptq_rows, module.bits, columns, check)
        zero_points = partial(_gptq_zero_points, module.bits, has_lowered_zeros)
        stored = module.join((outputs, inputs), rows, zero_points)
        parts.tensors[f"{name}.weight"] = replace(stored, columns=columns)


def join_awq(parts: Parts, settings: Settings) -> None:
    layout = _layout(settings, ("version", "checkpoint_format", "format"), "gemm")
    if text_of(settings.common.get("backend")) == "llm-awq":
        layout = "llm-awq"
    if layout != "gemm":
        raise parts.unsupported(f"AWQ in the layout {layout[:20]!r}")
    join_awq_modules(parts, settings.of)


def join_awq_modules(parts: Parts, settings_of: SettingsOf) -> None:
    for name in parts.prefixes(".qweight"):
        module = _Module(parts, "AWQ", name, settings_of(name))
        shape = 8 * module.codes.shape[1], module.codes.shape[0]
        parts.tensors[f"{name}.weight"] = module.join(shape, _awq_rows, _awq_zero_points)
    if modules := parts.prefixes(".scales"):
        raise parts.unsupported(f"AWQ that also scales activations, as in {modules[0]}")


def _layout(settings: Settings, keys: tuple[str, ...], default: str) -> str:
    """Returns the layout that the first of these keys to be set names."""
    return text_of(next(filter(None, map(settings.common.get, keys)), default))


class _Module:
    """A quantized linear layer, whose tensors are taken out of `parts`."""

    def __init__(self, parts: Parts, method: str, name: str, settings: Mapping[str, Any]) -> None:
        self._parts, self._name, self._settings = parts, name, settings
        if (bits := settings.get("bits", settings.get("w_bit"))) not in _BITS[method]:
            raise parts.unsupported(f"{str(bits)[:20]}-bit {method} for {name}")
        self.bits = int(bits)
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
                seems_reordered[like] = bool((numpy.diff(owners_of(groups)) < 0).any())
            is_reordered = seems_reordered[like]
        if not is_reordered:
            misfit = parts.misfit(key, "groups out of order")
            return None, cache(partial(_require_order, misfit, groups, size))
        return input_order(parts, name, groups, size), None

    def join(
        self, shape: tuple[int, int], transpose: Transpose, zero_points: Callable[[Words], Bytes]
    ) -> StoredTensor:
        """Returns the weight. `transpose` gives a band's rows of codes, as a block holds them."""
        outputs, inputs = shape
        size, codes = self._group_size(inputs), self.codes
        tiles, (words, spare) = Tiles(shape, 1, size), divmod(outputs * self.bits, WORD_BITS)
        if size <= 0 or inputs % 8 or spare or not tiles.hold(LEAST_GROUP):
            raise self._parts.unsupported(f"groups of {size} in a matrix of {outputs} by {inputs}")
        groups, quant_type = tiles.across, integer_type(self.bits, tiles)
        scales = self._parts.take(f"{self._name}.scales", FLOATS, (groups, outputs))
        zeros = self._parts.take(f"{self._name}.qzeros", _INT32, (groups, words))

        def build(_: range, found: list[Bytes], out: Bytes) -> None:
            owners = numpy.arange(0, inputs, quant_type.block) // size
            fill(quant_type, out, 0, floats_of(found[1], scales).reshape(groups, -1)[owners].T)
            points = zero_points(found[2].view("u4").reshape(groups, -1))
            fill(quant_type, out, ZERO_AT, points[owners, :outputs].T)
            by_input = found[0].view("u4").reshape(codes.shape)
            for first in range(0, outputs, BAND):
                band = transpose(by_input, first)
                fill_codes(quant_type, out[first : first + BAND], CODES_AT, band)

        extents = [codes.extent, scales.extent, zeros.extent]
        return assembled(quant_type, shape, outputs, lambda _: extents, build)

    def _group_size(self, inputs: int) -> int:
        size = self._settings.get("group_size", self._settings.get("q_group_size", 128))
        return inputs if size == -1 else size if type(size) is int else 0


def _require_order(misfit: Exception, groups: StoredTensor, size: int) -> None:
    """Raises unless the groups are in order. A g_idx of zeros is a placeholder for that."""
    owners = owners_of(groups)
    if owners.any() and (owners != numpy.arange(len(owners)) // size).any():
        raise misfit


def _gptq_zero_points(bits: int, are_lowered: bool, words: Words) -> Bytes:
    """Writers subtract from a whole word, with borrows, unless its codes cross words."""
    largest = (1 << bits) - 1
    if are_lowered and WORD_BITS % bits:
        return unpacked(words.view(numpy.uint8), bits) + numpy.uint8(1) & numpy.uint8(largest)
    ones = numpy.uint32(0xFFFFFFFF // largest if are_lowered else 0)
    return unpacked((words + ones).view(numpy.uint8), bits)


def _awq_zero_points(words: Words) -> Bytes:
    by_word = unpacked(words.view(numpy.uint8), 4).reshape(*words.shape, 8)
    return by_word[..., _AWQ_NIBBLES].reshape(len(words), -1)


def _gptq_rows(
    bits: int, columns: Columns | None, check: Check | None, words: Words, first: int
) -> Bytes:
    if check:
        check()
    band = words[:, first : first + BAND].copy()  # gathering from far rows would miss the cache
    if columns and bits in (4, 8):
        return transposed(regrouped(band, bits, columns))
    return block_codes(transposed(band), bits, columns)


def _awq_rows(words: Words, first: int) -> Bytes:
    """Eight inputs' words are a square of nibbles, which three rounds of swaps transpose."""
    band = words[:, first // 8 : (first + BAND) // 8]
    square = band.reshape(-1, 8, band.shape[1]).transpose(1, 2, 0).copy()
    for distance, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        pairs = square.reshape(-1, 2, distance, *square.shape[1:])
        swapped = ((pairs[:, 0] >> 4 * distance) ^ pairs[:, 1]) & mask
        pairs[:, 1] ^= swapped
        pairs[:, 0] ^= swapped << 4 * distance
    rows = numpy.ascontiguousarray(square[_AWQ_NIBBLES].swapaxes(0, 1))
    return rows.reshape(-1, square.shape[2]).view(numpy.uint8)
