"""The description of one GGUF architecture."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from offload.loading.gguf.metadata import Metadata
from offload.tensor.offloaded import OffloadedTensor

# A setting of the config is a constant, a key of the metadata that may be absent, or a function.
Setting = Callable[[Metadata], Any] | str | bool | int | float | None
# The values of a key that transformers can follow.
Allowed = tuple[object, ...] | Callable[[Metadata], tuple[object, ...]]

Shapes = Sequence[tuple[int, ...]]


class Target(NamedTuple):
    """The tensor of the model that is being made."""

    name: str  # in the model's state dict
    shape: tuple[int, ...]
    layer: int | None
    config: Any
    metadata: Metadata


class Step(NamedTuple):
    """Something that llama.cpp's converter does to a tensor, in both directions."""

    # It takes an offloaded tensor. Torch's operators are only recorded on that, so nothing is read.
    undo: Callable[[Any, Target], torch.Tensor]
    # It takes a plain tensor, or a `Selection` for a matrix. It may leave reshaping to its caller.
    redo: Callable[[Any, Target], Any]


class Change(NamedTuple):
    """A step, and the tensors to which the converter applies it."""

    tensors: str  # a regular expression for a name less `blk.N.`, with or without its last suffix
    step: Step


class Split(NamedTuple):
    """One tensor of the model that is several in the file."""

    parts: tuple[str, ...]
    # It gives None if the parts do not make up the target's shape.
    join: Callable[[list[OffloadedTensor], Target], torch.Tensor | None]
    # It takes what a step's `redo` does, and the parts' shapes if there is a file to tell them. It
    # gives None if it cannot do without those.
    cut: Callable[[Any, Target, Shapes | None], list[Any] | None]


@dataclass(frozen=True)
class Family:
    """How to rebuild the config and the tensors of one GGUF architecture.

    A tensor of the file is named without `blk.N.`, and one of the model without `layers.N.` and
    what precedes that. Both leave out a `.weight` or `.bias` that they share.
    """

    model_type: str | Callable[[Metadata], str]
    settings: Mapping[str, Setting] = field(default_factory=dict)
    changes: tuple[Change, ...] = ()  # they are undone in this order
    rope: Mapping[str, Setting] = field(default_factory=dict)
    # The default rotary base of sliding-window layers, or None if they rotate as the others do.
    local_rope_base: float | Callable[[Metadata], float | None] | None = None
    local_rope: Mapping[str, Setting] = field(default_factory=dict)
    configs: tuple[str, ...] = ()  # the model types that are converted so, if not just `model_type`
    always_states_window: bool = False  # so a file that states none has none
    unlisted: tuple[str, ...] = ()  # settings that the config class takes without listing them
    # Settings in which the model's own config may differ from the rebuilt one and mean the same.
    uncompared: tuple[str, ...] = ()
    folded: str | None = None  # a regular expression for settings that multiply the file's weights

    # The file's names for the model's tensors, which are tried before the usual ones. A star in
    # the model's name stands for a number, such as an expert's, which picks from the file's stack.
    names: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    # The file's block for a tensor of the model, given its full name and the number of its layer.
    block: Callable[[str, int, Metadata], int] | None = None
    split: Mapping[str, Split] = field(default_factory=dict)
    # Tensors of the file whose rows are those of several of the model's, in this order.
    joined: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    unused: str | None = None  # a regular expression for tensors that cannot change an answer
    # The model's tensors that the file may leave out, by the end of their full name.
    constants: Mapping[str, Callable[[Target], torch.Tensor]] = field(default_factory=dict)

    # Keys that change llama.cpp's answers, where transformers has no setting. Those of experts
    # hold only for a file that has some.
    fixed_keys: Mapping[str, Allowed] = field(default_factory=dict)
    inert_keys: str | None = None  # a regular expression for keys that cannot change an answer

    @property
    def model_types(self) -> tuple[str, ...]:
        """The model types that a config which the user names may have."""
        return self.configs or (str(self.model_type),)

    def folded_in(self, config: Any) -> str | None:
        """Returns a setting that makes this model's weights differ from those of its file."""
        for name, value in config.to_dict().items() if self.folded else ():
            factors = value if isinstance(value, list | tuple) else [value]
            if re.fullmatch(str(self.folded), name) and set(factors) - {1, None}:
                return str(name)
        return None

    def made_from(self, *configs: str) -> "Family":
        return replace(self, configs=configs)

    def adding(self, model_type: str | Callable[[Metadata], str], **settings: Setting) -> "Family":
        return replace(self, model_type=model_type, settings={**self.settings, **settings})
