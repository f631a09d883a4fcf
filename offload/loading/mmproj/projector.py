"""The description of one type of projector, and what several types share."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from offload.base.errors import CheckpointError
from offload.integrations.processors import for_images_only
from offload.loading import architecture
from offload.loading.gguf.metadata import Metadata
from offload.loading.mmproj.files import Mmproj

Settings = dict[str, Any]


@dataclass(frozen=True)
class Projector:
    """How to rebuild a vision-language model from a text model's GGUF and an mmproj file."""

    # transformers' model types, by the architecture of the text model's file.
    model_types: Mapping[str, str]
    # The config's token ids, with the texts that each token may have. The first that exists counts.
    tokens: Mapping[str, tuple[str, ...]]
    settings: Callable[[Mmproj], Settings]  # the config's others, with `vision_config`
    # Regular expressions for the end of a tensor's name in the model, and its name in the file.
    # Both leave out a `.weight` or `.bias` that they share.
    names: Mapping[str, str]
    # Takes the file, the config and the tokenizer.
    processor: Callable[[Mmproj, Any, Any], Any]
    # Changes to the text model's config, given its own file and the mmproj.
    text_settings: Callable[[Metadata, Mmproj, Any], Settings] = lambda *_: {}
    # Steps that undo the converter's changes, by a regular expression for a tensor's name in the
    # file. They take the tensor and then its further parts, whose names end in .1 and so on.
    changes: Mapping[str, Callable[..., torch.Tensor]] = field(default_factory=dict)
    # The file's name for a tensor, given the one from `names`.
    renamed: Callable[[str, Mmproj], str] = lambda name, _: name
    unused: str = r"(?!)"  # a regular expression for tensors that no image passes through

    def change_of(self, name: str) -> Callable[..., torch.Tensor] | None:
        return next((e for pattern, e in self.changes.items() if re.fullmatch(pattern, name)), None)


def file_name_of(name: str, projector: Projector, file: Mmproj) -> str | None:
    """Returns the file's name for a tensor of the model, if the projector knows one."""
    for pattern, theirs in projector.names.items():
        if found := re.search(rf"(?:^|\.){pattern}(?P<suffix>\.weight|\.bias|)$", name):
            return projector.renamed(found.expand(theirs) + found["suffix"], file)
    return None


def in_blocks(path: str, names: Mapping[str, str]) -> dict[str, str]:
    """Returns `names` for the tensors of each layer in the list at this path."""
    return {rf"{path}\.(\d+)\.{ours}": rf"v.blk.\1.{theirs}" for ours, theirs in names.items()}


def layer_count(file: Mmproj) -> int:
    if not 0 < (count := file["vision.block_count"]) <= len(file.tensors):
        raise CheckpointError(f"{file.name} claims {count} layers, and has too few tensors.")
    return int(count)


def mlp_width(file: Mmproj) -> int:
    """Some files state it wrongly, so it is taken from a tensor."""
    file.get("vision.feed_forward_length")
    return max(file.shape_of("v.blk.0.ffn_up.weight"))


def normalizing(file: Mmproj) -> Settings:
    return {"image_mean": file["vision.image_mean"], "image_std": file["vision.image_std"]}


def pil_class(name: str) -> Any:
    """Returns an image processor's class that needs no torchvision."""
    return getattr(transformers, f"{name}Pil")


def make_processor(name: str, image_processor: Any, tokenizer: Any, **settings: Any) -> Any:
    kind, absent = for_images_only(getattr(transformers, name))
    return kind(image_processor=image_processor, tokenizer=tokenizer, **absent, **settings)


def name_gemma_tokens(tokenizer: Any, **ids: int) -> None:
    """Gemma's processors ask the tokenizer for these tokens by name."""
    for name, index in ids.items():
        setattr(tokenizer, f"{name}_token", tokenizer.convert_ids_to_tokens(index))
        setattr(tokenizer, f"{name}_token_id", index)


def recast(config: Any, config_class: Any, changes: Settings) -> Any:
    """Returns a config of this class with the settings that it shares with `config`."""
    if type(config) is config_class:
        return architecture.override(config, changes)
    known = {each.name for each in dataclasses.fields(config_class)} - {"architectures"}
    shared = {name: getattr(config, name) for name in known if hasattr(config, name)}
    return config_class(**shared | changes)
