"""Seeded blocks of each packed format, and their values as the format's own library has them."""

import numpy
import torch

from offload.formats.encodings import row_bytes
from offload.formats.layouts import LAYOUTS, Float

_EXTREMES = [0, 6e-8, -6e-8, 6.1e-5, 1, -1, 65504, -65504]
_DTYPES = {Float.HALF: torch.float16, Float.SINGLE: torch.float32}


def random_rows(quant_type, rows, length, seed=0, extreme=False):
    """Any bits, but for finite scales: modest ones, or the least and the greatest there are."""
    generator, size = torch.Generator().manual_seed(seed), quant_type.block_bytes
    count, layout = rows * row_bytes(quant_type, length) // size, LAYOUTS[quant_type]
    blocks = torch.randint(256, (count, size), generator=generator).byte()
    if quant_type.name.startswith("FP8"):
        blocks[blocks & 127 == 127] = 0  # NaN
    for start in {layout.scale_at, layout.minimum_at} - {None}:
        if layout.kind is Float.EXPONENT:
            low, high = (0, 252) if extreme else (120, 126)
            blocks[:, start] = torch.randint(low, high, (count,), generator=generator).byte()
            continue
        scales = torch.randn((count, 1), generator=generator) / 100
        if extreme:
            scales = torch.tensor(_EXTREMES)[torch.randint(8, (count, 1), generator=generator)]
        stored = scales.half().to(_DTYPES[layout.kind]).view(torch.uint8)
        blocks[:, start : start + stored.shape[1]] = stored
    return blocks.view(rows, -1)


def by_gguf(quant_type, rows):
    import gguf

    with numpy.errstate(all="ignore"):
        kind = gguf.GGMLQuantizationType(quant_type.ggml_type)
        return torch.from_numpy(gguf.dequantize(rows.numpy(), kind))
