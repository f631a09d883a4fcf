"""Where a model's tensors go in a GGUF file: the matching of a load, turned round."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, cast

import torch

from offload.base.errors import UsageError
from offload.loading.gguf.families.family import Family
from offload.loading.gguf.families.selection import Selection
from offload.loading.gguf.families.table import FAMILIES
from offload.loading.gguf.hadamard import rotations_of
from offload.loading.gguf.matching import (
    Wanted,
    match_tensors,
    names_for,
    split_name,
    steps_of,
    target_of,
    with_its_kind,
)
from offload.loading.gguf.metadata import Metadata
from offload.loading.gguf.names import JOINED_IN_FILE, SPLIT_IN_FILE

CONVERT_INSTEAD = (
    "Use llama.cpp's convert_lora_to_gguf.py, or its convert_hf_to_gguf.py on a merged folder."
)

# The architecture that the converter gives a text model of a type that several families take.
_USUAL_ARCHITECTURES = {
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "llama": "llama",
    "mistral": "llama",
    "hunyuan_v1_dense": "hunyuan-dense",
}
# Newer converters make these tensors, and older ones keep their parts apart.
_JOINS = dict.fromkeys(("qwen35", "qwen4exp"), ("attn_qkv_gate", "ssm_beta_alpha"))
# For these, the converter leaves each expert's gate and up rows in one stack.
_FUSED_EXPERTS = ("granite_swa", "inkling2", "inkling2_loop", "mistral4", "zaya1")


class Piece(NamedTuple):
    """What one of the model's tensors gives to one of the file's."""

    wanted: Wanted
    number: int  # among the wanted tensor's parts
    family: Family

    @property
    def name(self) -> str:
        """That of the model's tensor."""
        return self.wanted.target.name

    @property
    def start(self) -> int:
        """Its first element in the file's tensor."""
        return self.wanted.parts[self.number].start if self.wanted.parts else 0

    def converted(self, tensor: Any) -> Any:
        """Returns what the converter makes of the model's tensor, or of a `Selection` of that. The
        elements are in the file's order, and may have another shape."""
        target, split = self.wanted.target, self.wanted.split
        for step in reversed(steps_of(self.wanted, self.family)):
            tensor = step.redo(tensor, target)
        if split is None:
            return tensor
        shapes = [each.stored.shape for each in self.wanted.parts]
        if (parts := split.cut(tensor, target, shapes or None)) is None:
            raise _needs_a_file(f"how llama.cpp cuts up {self.name}")
        return parts[self.number]

    def selection(self) -> Selection:
        return cast(Selection, self.converted(Selection.whole(self.wanted.target.shape)))

    def matrices(self) -> Iterator[tuple[int, Selection]]:
        """Yields each of its matrices after that one's first row in the file's tensor."""
        selection = self.selection()
        first = self.start // selection.shape[-1]
        for matrix in selection.matrices():
            yield first, matrix
            first += len(matrix)


@dataclass(frozen=True)
class Placement:
    """The tensors of a GGUF file, as they are made from a model's.

    Attributes:
        pieces: Those of each of the file's tensors, in their order there.
        shapes: Those of the file's tensors.
        constants: The model's tensors that the file cannot hold, and the values that it implies.
        tied: The model's tensors for which the file has another of them, and that other's name.
    """

    architecture: str
    pieces: Mapping[str, list[Piece]]
    shapes: Mapping[str, tuple[int, ...]]
    constants: Mapping[str, torch.Tensor] = field(default_factory=dict)
    tied: Mapping[str, str] = field(default_factory=dict)


def placement_in(metadata: Metadata, family: Family, model: Any) -> Placement:
    """Places the text model's tensors in this file."""
    prefixes = _text_prefixes(model)
    found = match_tensors(metadata, family, rotations_of(metadata), model, prefixes)
    pieces, constants = defaultdict[str, list[Piece]](list), {}
    for wanted in found:
        if not wanted.parts:
            ending = next(filter(wanted.target.name.endswith, family.constants))
            constants[wanted.target.name] = family.constants[ending](wanted.target)
        for number, part in enumerate(wanted.parts):
            pieces[part.name].append(Piece(wanted, number, family))
        if not _fits(wanted):
            raise UsageError(
                f"{wanted.target.name} has the shape {list(wanted.target.shape)}, which does not "
                f"fit {wanted.parts[0].name} of {metadata.name}. {CONVERT_INSTEAD}"
            )
    left = [name for name in model.state_dict() if name.startswith(prefixes)]
    left = sorted(set(left) - {each.target.name for each in found})
    ties = _head_and_embeddings(model) | model.all_tied_weights_keys
    if unplaced := [name for name in left if name not in ties]:
        raise UsageError(f"{metadata.name} has no tensor for {unplaced[0]}. {CONVERT_INSTEAD}")
    return Placement(
        metadata.architecture,
        {name: sorted(each, key=lambda piece: piece.start) for name, each in pieces.items()},
        {name: metadata.tensors[name].shape for name in pieces},
        constants,
        {name: ties[name] for name in left},
    )


def _fits(wanted: Wanted) -> bool:
    shapes, shape = [each.stored.shape for each in wanted.parts], wanted.target.shape
    if shapes and sum(map(math.prod, shapes)) != math.prod(shape):
        return False
    return not wanted.is_matrix or all(each[-1] in shape[-2:] or wanted.split for each in shapes)


def usual_placement(model: Any, names: Iterable[str]) -> Placement:
    """Places these matrices as the converter does by default. What only a file can tell is refused.
    A matrix outside the text model gets no place."""
    config, prefixes = model.config.get_text_config(decoder=True), _text_prefixes(model)
    architecture = _architecture_of(model)
    family, metadata = FAMILIES[architecture], cast(Metadata, _NoFile())
    splits, tied = {**SPLIT_IN_FILE, **family.split}, model.all_tied_weights_keys
    if architecture in _FUSED_EXPERTS:
        del splits["ffn_gate_up_exps"]
    joins = [*family.joined.values(), *(JOINED_IN_FILE[e] for e in _JOINS.get(architecture, ()))]
    pieces: dict[str, list[Piece]] = {}
    for name in names:
        if name in tied or not name.startswith(prefixes):
            continue
        choices = dict.fromkeys(names_for(name, family, metadata))
        blocks = [each for each in choices if each.startswith("blk.")] or list(choices)
        if len(blocks) != 1 or "/" in blocks[0]:
            raise _needs_a_file(f"what llama.cpp calls {name}")
        block, leaf, suffix = split_name(blocks[0])
        if any(leaf in each for each in joins):
            raise _needs_a_file(f"whether llama.cpp joins {name} with others")
        target = target_of(name, tuple(model.get_parameter(name).shape), config, metadata)
        wanted = with_its_kind(Wanted(target, [], leaf + suffix, splits.get(leaf)), model)
        for number, part in enumerate(wanted.split.parts if wanted.split else (leaf,)):
            pieces[block + part + suffix] = [Piece(wanted, number, family)]
    shapes = {name: piece.selection().shape for name, (piece,) in pieces.items()}
    return Placement(architecture, pieces, shapes, tied=tied)


def require_known_conversion(config: Any, architecture: str) -> None:
    """Refuses a text model whose weights are not known to become those of this architecture."""
    family = FAMILIES[architecture]
    if config.model_type not in family.model_types:
        raise UsageError(
            f"offload does not know how llama.cpp makes a {architecture} GGUF from a "
            f"{config.model_type} model. {CONVERT_INSTEAD}"
        )
    if name := family.folded_in(config):
        raise UsageError(
            f"llama.cpp's converter multiplies weights by the model's {name}, which offload does "
            f"not. {CONVERT_INSTEAD}"
        )


def _architecture_of(model: Any) -> str:
    config = model.config.get_text_config(decoder=True)
    kind = config.model_type
    found = [name for name, family in FAMILIES.items() if kind in family.model_types]
    if not found:
        raise UsageError(
            f"offload does not know how llama.cpp converts a {kind} model. {CONVERT_INSTEAD}"
        )
    if len(found) > 1 and not (config is model.config and kind in _USUAL_ARCHITECTURES):
        raise _needs_a_file(f"whether its architecture is {' or '.join(found)}")
    architecture = found[0] if len(found) == 1 else _USUAL_ARCHITECTURES[kind]
    require_known_conversion(config, architecture)
    return architecture


def _text_prefixes(model: Any) -> tuple[str, ...]:
    """Returns what the names of the text model's tensors begin with."""
    if model.config.get_text_config(decoder=True) is model.config:
        return ("",)
    parts = model.get_decoder(), model.get_output_embeddings()
    return tuple(f"{path}." for path, module in model.named_modules() if module in parts)


def _head_and_embeddings(model: Any) -> dict[str, str]:
    """A file without a head takes its embeddings for one."""
    paths = {module: f"{path}.weight" for path, module in model.named_modules()}
    head, embeddings = map(paths.get, (model.get_output_embeddings(), model.get_input_embeddings()))
    return {head: embeddings} if head and embeddings else {}


class _NoFile:
    """Takes the place of a file's metadata where there is none."""

    def __getattr__(self, name: str) -> NoReturn:
        raise _needs_a_file("how llama.cpp orders its weights")

    __getitem__ = __getattr__


def _needs_a_file(what: str) -> UsageError:
    return UsageError(
        f"Only a GGUF of this model can tell {what}. Name the one that will be run with --like."
    )
