"""Finds each encoding's kernels in the native core."""

from functools import cache

import torch

from offload.base import native
from offload.formats.codebooks import WITH_CODEBOOK, codebook
from offload.formats.encodings import Encoding, QuantType

_PLAIN = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
}  # as in csrc/kernels/format_kernels.h


@cache
def has_kernel(encoding: Encoding) -> bool:
    if native.MISSING:
        return False
    if isinstance(encoding, QuantType):
        return encoding.name in native.core.formats()
    return encoding in _PLAIN


@cache
def format_number(encoding: Encoding) -> int:
    """Returns the encoding's index in the native table of kernels, which are then ready to run."""
    if not isinstance(encoding, QuantType):
        return _PLAIN[encoding]
    if (name := encoding.name) in WITH_CODEBOOK:
        values = codebook(name)
        native.core.fill_codebook(name, values.data_ptr(), values.numel())
    return native.core.formats().index(name)
