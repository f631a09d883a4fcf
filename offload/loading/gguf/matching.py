"""Finds, by name, which of a GGUF file's tensors make up each of a model's."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

from torch import nn
from transformers.pytorch_utils import Conv1D

from offload.base.errors import CheckpointError
from offload.kernels.rotation import Rotation
from offload.loading.gguf.families.changes import NEGATIVE_EXP, TRANSPOSED
from offload.loading.gguf.families.family import Family, Split, Step, Target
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
    name: str = ""  # of the file's tensor
    start: int = 0  # its first element there


class Wanted(NamedTuple):
    """One of the model's tensors, and what the file has for it."""

    target: Target
    parts: list[Part]  # none if it is a constant
    role: str = ""  # its name in the file less the block, such as attn_q.weight
    split: Split | None = None
    is_transposed: bool = False  # whether the model's layout is the transpose of the file's
    is_changed: bool = True  # whether the converter made the family's changes to it
    is_matrix: bool = False  # whether it is a linear module's, an embedding's or a stack of experts


def match_tensors(
    metadata: Metadata,
    family: Family,
    rotations: Rotations,
    model: Any,
    prefixes: tuple[str, ...] = ("",),
) -> list[Wanted]:
    """Pairs each tensor of a model whose name has one of these prefixes with the file's. One of the
    file's that is left over is an error."""
    stored = {k: Part(v, rotations.by_name.get(k), name=k) for k, v in metadata.tensors.items()}
    own = {name: each for name, each in model.state_dict().items() if name.startswith(prefixes)}
    if "blk.0.ffn_down.0.weight" in stored:
        raise CheckpointError(
            f"{metadata.name} has a tensor for each expert, as llama.cpp wrote them until 2024. "
            "Use a newer GGUF of the model."
        )
    shapes = {name: tuple(tensor.shape) for name, tensor in own.items()}
    candidates = {name: [*names_for(name, family, metadata)] for name in own}
    asked = {each: shapes[name] for name, found in candidates.items() for each in found}
    _attach_scales(stored, asked)
    _separate(stored, asked, {**JOINED_IN_FILE, **family.joined})
    _unstack(stored, asked)
    splits, wanted = {**SPLIT_IN_FILE, **family.split}, []
    config = model.config.get_text_config(decoder=True)
    for name, found in candidates.items():
        target = target_of(name, shapes[name], config, metadata)
        if each := _take(stored, found, splits, target):
            is_kept = rotations.keeps_value_heads and each.role == "ssm_out.weight"
            is_changed = not (is_kept and each.parts[0].rotation)
            wanted.append(with_its_kind(each, model)._replace(is_changed=is_changed))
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
        block, leaf, suffix = split_name(name)
        if name in stored:
            return Wanted(target, [stored.pop(name)], leaf + suffix)
        if split := splits.get(leaf):
            parts = [block + each + suffix for each in split.parts]
            if stored.keys() >= set(parts):
                return Wanted(target, [*map(stored.pop, parts)], leaf + suffix, split)
    return None


def target_of(name: str, shape: tuple[int, ...], config: Any, metadata: Metadata) -> Target:
    layer = _IN_LAYER.search(name)
    return Target(name, shape, layer and int(layer[1]), config, metadata)


def with_its_kind(wanted: Wanted, model: Any) -> Wanted:
    """Adds what follows from the module that has the tensor."""
    module = model.get_submodule(wanted.target.name.rpartition(".")[0])
    if len(wanted.target.shape) == 3:
        is_transposed = getattr(module, "is_transposed", False)
        return wanted._replace(is_transposed=is_transposed, is_matrix="_exps" in wanted.role)
    is_matrix = isinstance(module, nn.Linear | nn.Embedding | Conv1D)
    is_matrix &= len(wanted.target.shape) == 2
    is_transposed = is_matrix and isinstance(module, Conv1D)
    return wanted._replace(is_transposed=is_transposed, is_matrix=is_matrix)


def steps_of(wanted: Wanted, family: Family) -> list[Step]:
    """Returns what the converter has done to a tensor, in the order in which that is undone."""
    changes = family.changes if wanted.is_changed else ()
    steps = [each.step for each in changes if matches(each.tensors, wanted.role)]
    if wanted.target.name.endswith("A_log") and matches("ssm_a", wanted.role):
        steps.append(NEGATIVE_EXP)
    return [*steps, TRANSPOSED] if wanted.is_transposed else steps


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
    return any(re.fullmatch(pattern, each) for each in (role, split_name(role)[1]))


def split_name(name: str) -> tuple[str, ...]:
    return cast(re.Match[str], _NAME.fullmatch(name)).groups()


def names_for(name: str, family: Family, metadata: Metadata) -> Iterator[str]:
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
            _, leaf, suffix = split_name(each)
            yield f"{leaf}/{number[0]}{suffix}"


def _look_up(names: Mapping[str, str | Sequence[str]], name: str) -> list[str]:
    stem, suffix = (name, "") if name in names else split_name(name)[1:]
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
        block, leaf, suffix = split_name(name)
        names = [block + each + suffix for each in joined.get(leaf, ())]
        sizes = [shapes[each][0] for each in names if each in shapes]
        if names and len(sizes) == len(names) and sum(sizes) == stored[name].stored.shape[0]:
            whole, start = stored.pop(name), 0
            for each, size in zip(names, sizes, strict=True):
                rows = rows_of(whole.stored, range(start, start + size))
                first = start * math.prod(rows.shape[1:])
                stored[each], start = whole._replace(stored=rows, start=first), start + size


def _unstack(stored: dict[str, Part], asked: Mapping[str, object]) -> None:
    """Cuts up the stacks whose slices are modules of their own. Each is named as in `stack/0`."""
    for name in list(stored):
        block, leaf, suffix = split_name(name)
        if f"{block}{leaf}/0{suffix}" in asked:
            stack = stored.pop(name)
            for index in range(stack.stored.shape[0]):
                one = rows_of(stack.stored, range(index, index + 1))
                one = replace(one, shape=one.shape[1:], stride=one.stride[1:])
                start = index * math.prod(one.shape)
                stored[f"{block}{leaf}/{index}{suffix}"] = stack._replace(stored=one, start=start)
