"""Finds, by name, which of a GGUF file's tensors make up each of a model's."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

from transformers.pytorch_utils import Conv1D

from offload.base.errors import CheckpointError
from offload.kernels.rotation import Rotation
from offload.loading.gguf.families.family import Family, Split, Target
from offload.loading.gguf.hadamard import Rotations
from offload.loading.gguf.metadata import Metadata
from offload.loading.gguf.names import (
    JOINED_IN_FILE,
    LAYER_NAMES,
    MLP_SYNONYM,
    OUTER_NAMES,
    ROTARY_TENSORS,
    SPLIT_IN_FILE,
)
from offload.storage.assembly import rows_of
from offload.storage.files import StoredTensor
from offload.storage.gguf_scales import is_scale_of

_IN_LAYER = re.compile(r"(?:^|\.)(?:layers|layer|h|blocks)\.(\d+)\.(.+)")
_IN_BLOCK = re.compile(r"blk\.(\d+)\.")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")
_NAME = re.compile(r"(blk\.\d+\.|)(.*?)(\.weight|\.bias|)")


class Part(NamedTuple):
    """A tensor of the file or some of its rows, and what the file says about its values."""

    stored: StoredTensor
    rotation: Rotation | None = None
    scale: StoredTensor | None = None


class Wanted(NamedTuple):
    """One of the model's tensors, and what the file has for it."""

    target: Target
    parts: list[Part]  # none if it is a constant
    role: str = ""  # its name in the file less the block, such as attn_q.weight
    split: Split | None = None
    is_transposed: bool = False  # whether the model's layout is the transpose of the file's
    is_changed: bool = True  # whether the converter made the family's changes to it


def match_tensors(
    metadata: Metadata, family: Family, rotations: Rotations, model: Any
) -> list[Wanted]:
    """Pairs each tensor of a meta-device model with the file's. One left over is an error."""
    stored = {k: Part(v, rotations.by_name.get(k)) for k, v in metadata.tensors.items()}
    own = model.state_dict()
    if "blk.0.ffn_down.0.weight" in stored:
        raise CheckpointError(
            f"{metadata.name} has a tensor for each expert, as llama.cpp wrote them until 2024. "
            "Use a newer GGUF of the model."
        )
    shapes = {name: tuple(tensor.shape) for name, tensor in own.items()}
    candidates = {name: [*_names_for(name, family, metadata)] for name in own}
    asked = {each: shapes[name] for name, found in candidates.items() for each in found}
    _attach_scales(stored, asked)
    _separate(stored, asked, {**JOINED_IN_FILE, **family.joined})
    _unstack(stored, asked)
    splits, wanted = {**SPLIT_IN_FILE, **family.split}, []
    for name, found in candidates.items():
        layer = _IN_LAYER.search(name)
        target = Target(name, shapes[name], layer and int(layer[1]), model.config, metadata)
        if each := _take(stored, found, splits, target):
            is_kept = rotations.keeps_value_heads and each.role == "ssm_out.weight"
            is_changed = not (is_kept and each.parts[0].rotation)
            is_transposed = _is_transposed(model, target)
            wanted.append(each._replace(is_transposed=is_transposed, is_changed=is_changed))
        elif name.endswith(tuple(family.constants)):
            wanted.append(Wanted(target, []))
    for name in stored:
        if not _is_unused(name, metadata, family):
            raise CheckpointError(
                f"{metadata.name} has the tensor {name!r}, for which {type(model).__name__} has no "
                "place. Without it the answers would be wrong."
            )
    return wanted


def _take(
    stored: dict[str, Part], names: list[str], splits: Mapping[str, Split], target: Target
) -> Wanted | None:
    """Takes out of `stored` what it has under the first of these names, whole or in parts."""
    for name in names:
        block, leaf, suffix = _split_name(name)
        if name in stored:
            return Wanted(target, [stored.pop(name)], leaf + suffix)
        if split := splits.get(leaf):
            parts = [block + each + suffix for each in split.parts]
            if stored.keys() >= set(parts):
                return Wanted(target, [*map(stored.pop, parts)], leaf + suffix, split)
    return None


def _is_transposed(model: Any, target: Target) -> bool:
    module = model.get_submodule(target.name.rpartition(".")[0])
    if isinstance(module, Conv1D):
        return len(target.shape) == 2
    return getattr(module, "is_transposed", False) and len(target.shape) == 3


def _is_unused(name: str, metadata: Metadata, family: Family) -> bool:
    """Whether the model rightly has no place for this tensor of the file."""
    block = _IN_BLOCK.match(name)
    is_predictor = block and metadata.layers <= int(block[1]) < metadata["block_count"]
    if is_predictor or name in ROTARY_TENSORS:  # A predictor's layer only predicts further tokens.
        return True
    if family.unused and matches(family.unused, _IN_BLOCK.sub("", name)):
        return True
    # The last layers may take the keys and values of earlier ones, and leave their own unused.
    first = metadata.layers - metadata.get("attention.shared_kv_layers", 0)
    match = re.fullmatch(r"blk\.(\d+)\.attn_(k|v|k_norm)\.weight", name)
    return match is not None and int(match[1]) >= first


def matches(pattern: str, role: str) -> bool:
    """Whether a family's pattern fits this name, with its last suffix or without."""
    return any(re.fullmatch(pattern, each) for each in (role, _split_name(role)[1]))


def _split_name(name: str) -> tuple[str, ...]:
    return cast(re.Match[str], _NAME.fullmatch(name)).groups()


def _names_for(name: str, family: Family, metadata: Metadata) -> Iterator[str]:
    """Yields the names that a file may have for a tensor of the model: the family's own first."""
    if layer := _IN_LAYER.search(name):
        number, inner = int(layer[1]), layer[2]
        block = f"blk.{family.block(name, number, metadata) if family.block else number}."
        for each in _own_names(family, inner):
            yield from (block + each, each)  # A table that one layer uses lies outside the blocks.
        yield from (block + e for e in _look_up(LAYER_NAMES, inner.replace(MLP_SYNONYM, "mlp")))
    else:
        words = name.split(".")
        endings = [".".join(words[start:]) for start in range(len(words))]
        yield from (each for ending in endings for each in _own_names(family, ending))
        yield from (each for ending in endings for each in _look_up(OUTER_NAMES, ending))


def _own_names(family: Family, name: str) -> Iterator[str]:
    yield from _look_up(family.names, name)
    if number := _NUMBER.search(name):
        for each in _look_up(family.names, _NUMBER.sub("*", name, 1)):
            _, leaf, suffix = _split_name(each)
            yield f"{leaf}/{number[0]}{suffix}"


def _look_up(names: Mapping[str, str | Sequence[str]], name: str) -> list[str]:
    stem, suffix = (name, "") if name in names else _split_name(name)[1:]
    found = names.get(stem, ())
    return [each + suffix for each in ((found,) if isinstance(found, str) else found)]


def _attach_scales(stored: dict[str, Part], asked: Mapping[str, object]) -> None:
    """Gives each matrix its scale, unless the model has a parameter for that."""
    for name in [name for name in stored if name.endswith(".scale") and name not in asked]:
        own, scale = name.removesuffix("scale") + "weight", stored[name].stored
        weight = stored.get(own)
        if weight and len(weight.stored.shape) == 2 and is_scale_of(scale, weight.stored):
            stored[own] = weight._replace(scale=stored.pop(name).stored)


def _separate(
    stored: dict[str, Part],
    shapes: dict[str, tuple[int, ...]],
    joined: Mapping[str, tuple[str, ...]],
) -> None:
    """Cuts up what the file joins and the model does not."""
    for name in [name for name in stored if name not in shapes]:
        block, leaf, suffix = _split_name(name)
        names = [block + each + suffix for each in joined.get(leaf, ())]
        sizes = [shapes[each][0] for each in names if each in shapes]
        if names and len(sizes) == len(names) and sum(sizes) == stored[name].stored.shape[0]:
            whole, start = stored.pop(name), 0
            for each, size in zip(names, sizes, strict=True):
                rows = rows_of(whole.stored, range(start, start + size))
                stored[each], start = whole._replace(stored=rows), start + size


def _unstack(stored: dict[str, Part], asked: Mapping[str, object]) -> None:
    """Cuts up the stacks whose slices are modules of their own. Each is named as in `stack/0`."""
    for name in list(stored):
        block, leaf, suffix = _split_name(name)
        if f"{block}{leaf}/0{suffix}" in asked:
            stack = stored.pop(name)
            for index in range(stack.stored.shape[0]):
                one = rows_of(stack.stored, range(index, index + 1))
                one = replace(one, shape=one.shape[1:], stride=one.stride[1:])
                stored[f"{block}{leaf}/{index}{suffix}"] = stack._replace(stored=one)
