"""Reads which of a file's weights have a Hadamard rotation folded into them, and which one."""

import itertools
import re
from typing import Any, NamedTuple

import numpy

from offload.base.errors import CheckpointError
from offload.kernels.rotation import Rotation
from offload.loading.gguf.metadata import Metadata

_PREFIX = "prism.hadamard."
_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
_FIXED = {"transform": "normalized-sylvester-walsh-hadamard", "axis": "input-last-dimension"}
# llama.cpp rotates the inputs of these and of no others.
_FOLDABLE = re.compile(
    r"(output|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ssm_out|ffn_gate_up_exps"
    r"|ffn_(gate|up|down)(_exps|_shexp)?))\.weight"
)


class Rotations(NamedTuple):
    """The rotations of a file."""

    by_name: dict[str, Rotation]
    # Whether the converter left the columns of linear attention's rotated output in their order.
    keeps_value_heads: bool = False


def rotations_of(metadata: Metadata) -> Rotations:
    if not metadata.keys_under(_PREFIX):
        return Rotations({})
    version = _checked(metadata, "version", lambda each: each in (1, 2))
    for key, value in _FIXED.items():
        _checked(metadata, key, lambda each, value=value: each == value)
    block = _checked(metadata, "block_size", lambda n: type(n) is int and n.bit_count() == 1)
    names = _checked(metadata, "weight_names", lambda each: all(map(_FOLDABLE.fullmatch, each)))
    if metadata.get(_PREFIX + "inverse_weight_names"):
        names += _checked(metadata, "inverse_weight_names", lambda each: each == [_EMBEDDING])
    # The second version is the one whose head is its rotated embedding.
    is_tied = _EMBEDDING in names and _HEAD not in metadata.tensors
    if not (version == 2) == bool(metadata.get(_PREFIX + "tied_output")) == is_tied:
        raise _refusal(metadata, "version", "it does not fit tied_output and the embedding")
    signs, by_name = _signs(metadata), {}
    for name in names:
        width = metadata.shape_of(name)[-1]
        if width % block:
            raise _refusal(metadata, "block_size", f"it does not divide the rows of {name}")
        if signs and width not in signs:
            raise _refusal(metadata, "sign_widths", f"it lacks {width}, which {name} needs")
        by_name[name] = Rotation(block, signs.get(width, b""))
    return Rotations(by_name, bool(metadata.get(_PREFIX + "gdn_v_grouped")))


def _signs(metadata: Metadata) -> dict[int, bytes]:
    """Returns the signs for each width of a row, or nothing if no sign is flipped."""
    if _checked(metadata, "sign_mode", lambda each: each in ("identity", "explicit")) == "identity":
        return {}
    widths = _checked(metadata, "sign_widths", lambda each: 0 < len(set(each)) == len(each))
    values = _checked(
        metadata, "sign_values", lambda each: set(each) <= {1, -1} and len(each) == sum(widths)
    )
    ends, signs = itertools.accumulate(widths), numpy.array(values, numpy.int8).tobytes()
    return {width: signs[end - width : end] for width, end in zip(widths, ends, strict=True)}


def _checked(metadata: Metadata, key: str, is_valid: Any) -> Any:
    value = metadata[_PREFIX + key]
    try:
        if is_valid(value):
            return value
    except TypeError:  # the value is of another type than usual
        pass
    raise _refusal(metadata, key, "llama.cpp defines no such value")


def _refusal(metadata: Metadata, key: str, reason: str) -> CheckpointError:
    return CheckpointError(
        f"{metadata.name} has weights under a Hadamard rotation, and offload cannot follow its "
        f"{_PREFIX}{key} of {metadata.shown(_PREFIX + key)}: {reason}. Use another GGUF of the "
        "model."
    )
