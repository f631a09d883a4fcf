"""Where each quant type keeps its bits, as data. The torch and Triton kernels follow these.

A weight is scale * factor * code - minimum * minimum_factor. `scale` and `minimum` are floats, one
of each to a block. The factors are small numbers, one of each to a group.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

import torch

from offload.formats.encodings import QUANT_TYPES, QuantType

Place = Callable[[int], int]


class Bits(NamedTuple):
    """A bit field. `byte` and `shift` give its place in the block for each element or group."""

    byte: Place
    shift: Place
    width: int


class Number(NamedTuple):
    """One or two fields, low bits first, whose value indexes `levels` or has `zero` taken off."""

    fields: tuple[Bits, ...] = ()
    zero: int = 0
    levels: Sequence[float] | None = None


class Float(IntEnum):
    """The type of a block's scale and minimum."""

    HALF = 0
    SINGLE = 1
    EXPONENT = 2  # one byte e, for 2^(e - 128)


_ONE = Number(zero=-1)


class Layout(NamedTuple):
    """Where a block keeps each term of the formula above. `..._at` is an offset in bytes."""

    code: Number
    scale_at: int = 0
    kind: Float = Float.HALF
    group: int = 32
    factor: Number = _ONE
    minimum_at: int | None = None
    minimum_factor: Number = Number(zero=1)


NORMAL_LEVELS = (
    *(-1.0, -0.696192801, -0.525073051, -0.394917488, -0.28444138, -0.18477343, -0.0910500363, 0.0),
    *(0.0795803, 0.160930201, 0.246112302, 0.337915242, 0.440709829, 0.562617004, 0.722956836, 1.0),
)
FLOAT4_LEVELS = tuple(sign * n / 12 for sign in (1, -1) for n in (0, 0.0625, 8, 12, 4, 6, 2, 3))
_UNEVEN = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_E2M1 = tuple(sign * n for sign in (1, -1) for n in (0, 1, 2, 3, 4, 6, 8, 12))
_SIGNED = (*range(128), *range(-128, 0))
_E4M3 = torch.arange(256, device="cpu").byte().view(torch.float8_e4m3fn).float().tolist()
_E4M7 = (torch.arange(2048, device="cpu") << 3).short().view(torch.float16).tolist()


def _planes(start: int, width: int, run: int) -> Bits:
    """Returns a field that fills the lowest bits of `run` bytes, then the bits above, and so on."""
    span = 8 // width * run
    return Bits(
        lambda i: start + i // span * run + i % run, lambda i: i % span // run * width, width
    )


def _consecutive(start: int, width: int) -> Bits:
    return _planes(start, width, 1)


def _six_bits(start: int, nibble: int) -> Number:
    """Returns eight 6-bit numbers: four whole, and four split into a nibble and two top bits."""
    low = Bits(lambda g: start + g if g < 4 else 8 + g, lambda g: 0 if g < 4 else nibble, 4)
    return Number((low, Bits(lambda g: start + g % 4, lambda g: 4 if g < 4 else 6, 2)))


def _six_bit_scaled(*fields: Bits) -> Layout:
    factor, minimum_factor = _six_bits(4, 0), _six_bits(8, 4)
    return Layout(Number(fields), factor=factor, minimum_at=2, minimum_factor=minimum_factor)


def _four_bit(levels: Sequence[float]) -> Layout:
    high_first = Bits(lambda i: 4 + i // 2, lambda i: 4 - i % 2 * 4, 4)
    return Layout(Number((high_first,), levels=levels), kind=Float.SINGLE)


def _of_each_group(start: int, shift: int, width: int) -> Number:
    return Number((Bits(lambda g: start + g, lambda _: shift, width),))


_INT4 = Layout(
    Number((_consecutive(5, 4),)),
    kind=Float.SINGLE,
    minimum_at=0,
    minimum_factor=Number((Bits(lambda _: 4, lambda _: 0, 8),)),
)
_FP8 = Layout(Number((_consecutive(4, 8),), levels=_E4M3), kind=Float.SINGLE)
# In 16-bit words, as csrc/kernels/float12.h takes them apart.
_FP12_LOW = Bits(lambda i: 64 + i % 16 * 2 + i // 32, lambda i: i // 16 % 2 * 4, 4)
_FP12_HIGH = Bits(lambda i: i // 32 * 32 + i % 16 * 2 + i // 16 % 2, lambda _: 0, 8)

_BY_NAME = {
    "Q8_0": Layout(Number((_consecutive(2, 8),), levels=_SIGNED)),
    "Q4_0": Layout(Number((_planes(2, 4, 16),), zero=8)),
    "Q4_1": Layout(Number((_planes(4, 4, 16),)), minimum_at=2),
    "Q5_0": Layout(Number((_planes(6, 4, 16), _consecutive(2, 1)), zero=16)),
    "Q5_1": Layout(Number((_planes(8, 4, 16), _consecutive(4, 1))), minimum_at=2),
    "Q2_K": Layout(
        Number((_planes(16, 2, 32),)),
        scale_at=80,
        group=16,
        factor=_of_each_group(0, 0, 4),
        minimum_at=82,
        minimum_factor=_of_each_group(0, 4, 4),
    ),
    "Q3_K": Layout(
        Number((_planes(32, 2, 32), _planes(0, 1, 32)), zero=4),
        scale_at=108,
        group=16,
        factor=Number((_planes(96, 4, 8), _planes(104, 2, 4)), zero=32),
    ),
    "Q4_K": _six_bit_scaled(_planes(16, 4, 32)),
    "Q5_K": _six_bit_scaled(_planes(48, 4, 32), _planes(16, 1, 32)),
    "Q6_K": Layout(
        Number((_planes(0, 4, 64), _planes(128, 2, 32)), zero=32),
        scale_at=208,
        group=16,
        factor=Number((_consecutive(192, 8),), levels=_SIGNED),
    ),
    "IQ4_NL": Layout(Number((_planes(2, 4, 16),), levels=_UNEVEN)),
    "IQ4_XS": Layout(
        Number((_planes(8, 4, 16),), levels=_UNEVEN),
        factor=Number((_consecutive(4, 4), _consecutive(2, 2)), zero=32),
    ),
    "MXFP4": Layout(Number((_planes(1, 4, 16),), levels=_DOUBLED_E2M1), kind=Float.EXPONENT),
    "MXFP4/paired": Layout(
        Number((_consecutive(1, 4),), levels=_DOUBLED_E2M1), kind=Float.EXPONENT
    ),
    "INT4/32": _INT4,
    "INT4/128": _INT4,
    "INT8": Layout(Number((_consecutive(4, 8),), levels=_SIGNED), kind=Float.SINGLE),
    "NF4": _four_bit(NORMAL_LEVELS),
    "FP4": _four_bit(FLOAT4_LEVELS),
    "FP8/32": _FP8,
    "FP8/128": _FP8,
    "FP12": Layout(
        Number((_FP12_LOW, _FP12_HIGH), levels=(*_E4M7, *(-each for each in _E4M7))),
        scale_at=96,
        kind=Float.EXPONENT,
    ),
}
LAYOUTS: dict[QuantType, Layout] = {QUANT_TYPES[name]: layout for name, layout in _BY_NAME.items()}
