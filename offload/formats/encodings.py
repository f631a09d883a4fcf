"""How a weight's elements are stored: as a dtype, or packed in blocks that carry their scales."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)
class Packing:
    """Blocks never cross a row. A row's last block may be partly used."""

    name: str
    block: int  # elements
    block_bytes: int
    ggml_type: int | None = None
    keeps_bf16: bool = False  # it loses nothing that shows, so any weight may take it

    @property
    def itemsize(self) -> float:
        return self.block_bytes / self.block

    def __repr__(self) -> str:
        return self.name


Encoding = torch.dtype | Packing

PACKINGS = {
    each.name: each
    for each in (
        Packing("Q4_0", 32, 18, 2),
        Packing("Q4_1", 32, 20, 3),
        Packing("Q5_0", 32, 22, 6),
        Packing("Q5_1", 32, 24, 7),
        Packing("Q8_0", 32, 34, 8),
        Packing("Q2_K", 256, 84, 10),
        Packing("Q3_K", 256, 110, 11),
        Packing("Q4_K", 256, 144, 12),
        Packing("Q5_K", 256, 176, 13),
        Packing("Q6_K", 256, 210, 14),
        Packing("IQ2_XXS", 256, 66, 16),
        Packing("IQ2_XS", 256, 74, 17),
        Packing("IQ3_XXS", 256, 98, 18),
        Packing("IQ1_S", 256, 50, 19),
        Packing("IQ4_NL", 32, 18, 20),
        Packing("IQ3_S", 256, 110, 21),
        Packing("IQ2_S", 256, 82, 22),
        Packing("IQ4_XS", 256, 136, 23),
        Packing("IQ1_M", 256, 56, 29),
        Packing("TQ1_0", 256, 54, 34),
        Packing("TQ2_0", 256, 66, 35),
        Packing("MXFP4", 32, 17, 39),
        Packing("NVFP4", 64, 36, 40),
        Packing("Q1_0", 128, 18, 41),
        Packing("Q2_0", 64, 18, 42),
        # Safetensors files keep scales in tensors of their own. These put them back in each block.
        Packing("MXFP4/paired", 32, 17),
        Packing("INT4/32", 32, 21),
        Packing("INT4/128", 128, 69),
        Packing("INT8", 128, 132),
        Packing("NF4", 64, 36),
        Packing("FP4", 64, 36),
        Packing("FP8/32", 32, 36),
        Packing("FP8/128", 128, 132),
        Packing("FP12", 64, 97, keeps_bf16=True),  # offload's own
    )
}


def row_bytes(encoding: Encoding, length: int) -> int:
    if isinstance(encoding, Packing):
        return -(-length // encoding.block) * encoding.block_bytes
    return length * encoding.itemsize


def carrier_of(encoding: Encoding) -> torch.dtype:
    """The dtype of a tensor that holds it as stored."""
    return torch.uint8 if isinstance(encoding, Packing) else encoding


def dtype_of(encoding: Encoding) -> torch.dtype:
    """The one that holds its values."""
    return torch.float32 if isinstance(encoding, Packing) else encoding
