"""How a weight's elements are stored: as a dtype, or packed in blocks that carry their scales."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)
class QuantType:
    """A format of quantized blocks. None crosses a row, so a row's last may be partly used."""

    name: str
    block: int  # the weights in a block
    block_bytes: int
    ggml_type: int | None = None  # its number in GGUF files
    keeps_bf16: bool = False  # it loses nothing that shows, so any weight may take it

    @property
    def itemsize(self) -> float:
        return self.block_bytes / self.block

    def __repr__(self) -> str:
        return self.name


Encoding = torch.dtype | QuantType

QUANT_TYPES = {
    each.name: each
    for each in (
        QuantType("Q4_0", 32, 18, 2),
        QuantType("Q4_1", 32, 20, 3),
        QuantType("Q5_0", 32, 22, 6),
        QuantType("Q5_1", 32, 24, 7),
        QuantType("Q8_0", 32, 34, 8),
        QuantType("Q2_K", 256, 84, 10),
        QuantType("Q3_K", 256, 110, 11),
        QuantType("Q4_K", 256, 144, 12),
        QuantType("Q5_K", 256, 176, 13),
        QuantType("Q6_K", 256, 210, 14),
        QuantType("IQ2_XXS", 256, 66, 16),
        QuantType("IQ2_XS", 256, 74, 17),
        QuantType("IQ3_XXS", 256, 98, 18),
        QuantType("IQ1_S", 256, 50, 19),
        QuantType("IQ4_NL", 32, 18, 20),
        QuantType("IQ3_S", 256, 110, 21),
        QuantType("IQ2_S", 256, 82, 22),
        QuantType("IQ4_XS", 256, 136, 23),
        QuantType("IQ1_M", 256, 56, 29),
        QuantType("TQ1_0", 256, 54, 34),
        QuantType("TQ2_0", 256, 66, 35),
        QuantType("MXFP4", 32, 17, 39),
        QuantType("NVFP4", 64, 36, 40),
        QuantType("Q1_0", 128, 18, 41),
        QuantType("Q2_0", 64, 18, 42),
        # Safetensors files keep scales in tensors of their own. These put them back in each block.
        QuantType("MXFP4/paired", 32, 17),
        QuantType("MXFP8", 32, 33),
        QuantType("NVFP4/scaled", 256, 148),  # a tensor's scale, and four blocks of NVFP4
        QuantType("NVFP4/paired", 256, 148),
        QuantType("INT4/bf16", 32, 18),
        QuantType("INT4/32", 32, 21),
        QuantType("INT4/128", 128, 69),
        QuantType("INT8", 128, 132),
        QuantType("UINT8/32", 32, 37),
        QuantType("UINT8/128", 128, 133),
        QuantType("NF4", 64, 36),
        QuantType("FP4", 64, 36),
        QuantType("FP8/32", 32, 36),
        QuantType("FP8/128", 128, 132),
        QuantType("FP12", 64, 97, keeps_bf16=True),  # offload's own
    )
}


def row_bytes(encoding: Encoding, length: int) -> int:
    if isinstance(encoding, QuantType):
        return -(-length // encoding.block) * encoding.block_bytes
    return length * encoding.itemsize


def storage_dtype_of(encoding: Encoding) -> torch.dtype:
    """Returns the dtype of a tensor that holds the weights as they are stored."""
    return torch.uint8 if isinstance(encoding, QuantType) else encoding


def dtype_of(encoding: Encoding) -> torch.dtype:
    """Returns the dtype of the decoded weights."""
    return torch.float32 if isinstance(encoding, QuantType) else encoding
