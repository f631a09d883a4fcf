"""The types in which changed tensors can be written."""

import torch
from gguf import LlamaFileType

from offload.base.errors import UsageError
from offload.formats.encodings import QUANT_TYPES, Encoding

# By their names in llama.cpp, each with the type of a file that consists mostly of it.
_TYPES: dict[str, tuple[Encoding, LlamaFileType]] = {
    "F32": (torch.float32, LlamaFileType.ALL_F32),
    "F16": (torch.float16, LlamaFileType.MOSTLY_F16),
    "BF16": (torch.bfloat16, LlamaFileType.MOSTLY_BF16),
    "Q8_0": (QUANT_TYPES["Q8_0"], LlamaFileType.MOSTLY_Q8_0),
    "Q5_K": (QUANT_TYPES["Q5_K"], LlamaFileType.MOSTLY_Q5_K_S),
    "Q4_K": (QUANT_TYPES["Q4_K"], LlamaFileType.MOSTLY_Q4_K_S),
}
FILE_TYPES: dict[Encoding | None, LlamaFileType] = dict(_TYPES.values())


def parse_type(name: str) -> Encoding | None:
    """Returns None for "auto"."""
    if name.lower() == "auto":
        return None
    if name.upper() not in _TYPES:
        raise UsageError(
            f"--type takes {', '.join(_TYPES)} or auto, not {name!r}. For another type, write F16 "
            "and give that to llama-quantize."
        )
    return _TYPES[name.upper()][0]


def name_of(encoding: Encoding) -> str:
    return next((name for name, each in _TYPES.items() if each[0] is encoding), str(encoding))
