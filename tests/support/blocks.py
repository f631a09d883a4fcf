"""Seeded blocks of each packed format, and their values as the format's own library has them."""

import numpy
import torch

from offload.formats.encodings import row_bytes
from offload.formats.layouts import LAYOUTS, Float

_EXTREMES = [0, 6e-8, -6e-8, 6.1e-5, 1, -1, 65504, -65504]
_DTYPES = {Float.HALF: torch.float16, Float.SINGLE: torch.float32, Float.BFLOAT: torch.bfloat16}


def random_rows(quant_type, rows, length, seed=0, extreme=False):
    """Any bits, but for finite scales: modest ones, or the least and the greatest there are."""
    generator, size = torch.Generator().manual_seed(seed), quant_type.block_bytes
    count, layout = rows * row_bytes(quant_type, length) // size, LAYOUTS[quant_type]
    blocks = torch.randint(256, (count, size), generator=generator).byte()
    if "FP8" in quant_type.name or "NVFP4" in quant_type.name:
        blocks[blocks & 127 == 127] = 0  # NaN
    if layout.kind is Float.ABSENT:
        return blocks.view(rows, -1)
    for start in {layout.scale_at, layout.minimum_at} - {None}:
        if layout.kind is Float.EXPONENT:
            low, high = (0, 252 - 8 * (quant_type.name == "MXFP8")) if extreme else (120, 126)
            blocks[:, start] = torch.randint(low, high, (count,), generator=generator).byte()
            continue
        scales = torch.randn((count, 1), generator=generator) / 100
        if extreme:
            scales = torch.tensor(_EXTREMES)[torch.randint(8, (count, 1), generator=generator)]
        if layout.kind is Float.SCATTERED_HALF:
            nibbles = scales.half().view(torch.int16) >> torch.arange(0, 16, 4) & 15
            tops = blocks[:, start + 1 : start + 8 : 2]
            tops.copy_(tops & 15 | nibbles << 4)
            continue
        stored = scales.half().to(_DTYPES[layout.kind]).view(torch.uint8)
        blocks[:, start : start + stored.shape[1]] = stored
    return blocks.view(rows, -1)


def is_integer(quant_type):
    """Whether its levels are multiples of one step, so that activations may be rounded for it."""
    return not quant_type.name.startswith(("NF4", "FP4", "FP8", "FP12", "MXFP8"))


def is_known_to_gguf(quant_type):
    import gguf

    return quant_type.ggml_type in {kind.value for kind in gguf.quants._type_traits}


def by_gguf(quant_type, rows):
    import gguf

    with numpy.errstate(all="ignore"):
        kind = gguf.GGMLQuantizationType(quant_type.ggml_type)
        return torch.from_numpy(gguf.dequantize(rows.numpy(), kind))
