"""Reads an EAGLE-3 drafter from safetensors, or from the GGUF that llama.cpp's converter writes."""

import json
from dataclasses import replace
from typing import Any

import torch

from offload.base.errors import CheckpointError
from offload.config import Options
from offload.integrations.quiet import quiet_transformers
from offload.loading.failures import MALFORMED, failing_as
from offload.loading.gguf.config import config_of
from offload.loading.gguf.families.table import family_of
from offload.loading.gguf.hadamard import Rotations
from offload.loading.heads.eagle import LAYER_IDS, EagleSource
from offload.loading.heads.source import JOINING, GgufHeadSource, renamed
from offload.loading.linear_experts import LinearExperts
from offload.loading.source import Source, TransformersSource
from offload.storage.checkpoint import read_checkpoint, weight_filenames
from offload.storage.folder import Folder
from offload.storage.gguf_files import read_gguf
from offload.storage.gguf_scales import with_block_scales
from offload.tensor.context import TensorContext

ARCHITECTURE = "eagle3"

_NAMES = {
    **{
        layer + name: (JOINING if name else "model.layers.0.") + name
        for layer in ("midlayer.", "layers.0.")
        for name in ("hidden_norm.", "")
    },
    **{name: JOINING + name for name in ("fc.", "input_norm.", "embed_tokens.")},
    **dict.fromkeys(("d2t", "t2d")),
    "norm.": "model.norm.",
    "lm_head.": "lm_head.",
    "": JOINING,
}
_GGUF_NAMES = {
    "fc.": f"{JOINING}fc.",
    "enc.output_norm.": f"{JOINING}input_norm.",
    "blk.0.attn_norm_2.": f"{JOINING}hidden_norm.",
    "token_embd.": f"{JOINING}embed_tokens.",
    "d2t": None,
    "": "",
}
# The keys that a Llama's file does not have, and their names in a drafter's config.json.
_GGUF_SETTINGS = {
    "target_layers": LAYER_IDS,
    **{each: each for each in ("target_hidden_size", "norm_before_residual", "norm_before_fc")},
}


def open_stored_eagle(folder: Folder, target: Source, options: Options) -> Source | None:
    """Returns None if the folder has a model of another kind."""
    if not (path := folder.fetch("config.json")):
        return None
    with failing_as(f"{path} is not a usable config", *MALFORMED):
        settings = json.loads(path.read_bytes())
        if "draft_vocab_size" not in settings:
            return None
        settings |= settings.pop("transformer_layer_config", {})
    return _StoredEagle(folder, settings, target, options)


class _StoredEagle(EagleSource, TransformersSource):
    def __init__(
        self, folder: Folder, settings: dict[str, Any], target: Source, options: Options
    ) -> None:
        super().__init__(folder, target, options)
        self._configure(settings)
        self._linear_experts = LinearExperts(self.model_class, self.config)
        self._read()

    def _read(self) -> None:
        whole = read_checkpoint(self.folder, weight_filenames(None, None))
        self._token_table = whole.tensors.get("d2t")
        names = renamed(whole.tensors, r"(model\.)?", _NAMES)
        self._use(replace(whole, tensors={new: whole.tensors[old] for old, new in names.items()}))

    def _offloaded_tensors(self, tensors: Any, context: TensorContext) -> dict[str, torch.Tensor]:
        return self._with_stand_ins(super()._offloaded_tensors(tensors, context))

    def _token_of(self, index: int, entry: int) -> int:
        return index + entry


class GgufEagle(EagleSource, GgufHeadSource):
    """The converter treats the layer as a Llama's, so the file is read as one."""

    def __init__(self, folder: Folder, filename: str, target: Source, options: Options) -> None:
        super().__init__(folder, target, options)
        self.filename = filename
        self._read()
        metadata = self.metadata
        self.family = family_of(metadata)
        own = {name: metadata.get(key) for key, name in _GGUF_SETTINGS.items()}
        own |= {LAYER_IDS: metadata["target_layers"], "vocab_size": metadata.get("vocab_size")}
        with quiet_transformers():
            config = config_of(metadata, self.family)
        self._configure(config.to_dict() | own | {"draft_vocab_size": config.vocab_size})

    def _read(self) -> None:
        whole = with_block_scales(read_gguf(self.folder, self.filename))
        self._token_table = whole.tensors.get("d2t")
        names = renamed(whole.tensors, "", _GGUF_NAMES)
        tensors = {new: whole.tensors[old] for old, new in names.items()}
        if "output.weight" not in tensors:
            raise CheckpointError(f"{self._refusal}: it has no output.weight of its own.")
        tensors["token_embd.weight"] = tensors["output.weight"]
        keys = {_as_llamas(key): value for key, value in whole.metadata.items()}
        keys["general.architecture"] = "llama"
        self._use(replace(whole, tensors=tensors, metadata=keys), Rotations({}))

    def _offloaded_tensors(self, context: TensorContext) -> dict[str, torch.Tensor]:
        return self._with_stand_ins(super()._offloaded_tensors(context))

    def _token_of(self, index: int, entry: int) -> int:
        return entry


def _as_llamas(key: str) -> str:
    prefix, _, name = key.partition(".")
    return f"llama.{name}" if prefix == ARCHITECTURE else key
