"""Finds a checkpoint's multi-token-prediction (MTP) head, and presents it as a model's source.

The head's tensors get the names of a model of one layer, whose output matrix is the first rows of
the target's. Those that such a model has no place for get the prefix `JOINING`.
"""

import re
from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM

from offload.base.errors import CheckpointError, UsageError
from offload.config import MTP
from offload.integrations.quiet import quiet_transformers
from offload.loading import architecture
from offload.loading.failures import failing_as
from offload.loading.gguf.hadamard import Rotations, rotations_of
from offload.loading.heads.beside import HeadFile, find_beside
from offload.loading.heads.mtp_layers import (
    MIXER,
    MODEL_TYPES,
    has_mtp_modules,
    head_config,
    make_mtp_head,
)
from offload.loading.heads.source import JOINING, GgufHeadSource, HeadSource, renamed
from offload.loading.linear_experts import LinearExperts
from offload.loading.source import GgufSource, Source, TransformersSource
from offload.storage.assembly import rows_of
from offload.storage.checkpoint import Checkpoint
from offload.storage.files import StoredTensor
from offload.storage.gguf_files import read_gguf
from offload.storage.gguf_scales import with_block_scales

# Qwen keeps a head under "mtp.", and the others in a layer past the last. These are the starts of
# its names there, and what they become. A copy of one of the target's tensors becomes None.
_NAMES = {
    **dict.fromkeys(("fc.", "eh_proj."), f"{JOINING}eh_proj."),
    **dict.fromkeys(("pre_fc_norm_embedding.", "enorm."), f"{JOINING}enorm."),
    **dict.fromkeys(("pre_fc_norm_hidden.", "hnorm."), f"{JOINING}hnorm."),
    **dict.fromkeys(("fc_embedding.", "e_proj."), f"{JOINING}e_proj."),
    **dict.fromkeys(("fc_hidden.", "h_proj."), f"{JOINING}h_proj."),
    **dict.fromkeys(("norm.", "shared_head.norm."), "model.norm."),
    **dict.fromkeys(("embed_tokens.", "emb.tok_emb.", "shared_head.head.", "head.")),
    "hc_head_": "model.hc_head.hc_",
    f"{MIXER}.": f"model.{MIXER}.",
    "layers.0.": "model.layers.0.",
    "layers.": None,  # The first layer makes every step.
    "": "model.layers.0.",
}
_OUTPUTS = (r".*lm_head\.weight", r"head\.weight", r".*model\.embed_tokens\.weight")
_GGUF_NAMES = {
    "nextn.shared_head_norm.": "output_norm.",
    "nextn.hc_head_": "output_hc_",
    **dict.fromkeys(("nextn.embed_tokens.", "nextn.shared_head_head.")),
    "nextn.": JOINING,
    "": "blk.0.",
}
_GGUF_OUTPUTS = ("output.weight", "token_embd.weight")


def open_mtp_head(
    target: Source, may_download: bool, file: HeadFile | None = None
) -> Source | None:
    """Returns None if the checkpoint has no head, and raises for one that offload does not know.
    `file` is the head's own GGUF, in the place of one that lies beside the model."""
    if isinstance(target, GgufSource):
        if not file and _gguf_names(target.checkpoint, target):
            return _GgufHead(target, None)
        file = file or find_beside(target, may_download)
        return _GgufHead(target, file) if file else None
    assert isinstance(target, TransformersSource)
    return _StoredHead(target) if _stored_names(target) else None


def _stored_names(target: Source) -> dict[str, str]:
    names = target.checkpoint.tensors
    layers = getattr(target.config.get_text_config(decoder=True), "num_hidden_layers", None)
    for name in names:
        if name.endswith(f".layers.{layers}.eh_proj.weight"):
            return renamed(names, re.escape(name.removesuffix("eh_proj.weight")), _NAMES)
    # DeepSeek-V4 numbers its layers right after the prefix.
    return renamed(names, r"(model\.)?mtp\.(0\.|(?!\d))", _NAMES)


def _gguf_names(checkpoint: Checkpoint, target: GgufSource) -> dict[str, str]:
    block = f"blk.{target.metadata.layers}."
    if f"{block}nextn.eh_proj.weight" not in checkpoint.tensors:
        return {}
    names = renamed(checkpoint.tensors, re.escape(block), _GGUF_NAMES)
    if target.metadata.architecture == "deepseek4":  # It merges its streams outside the block.
        outer = {name for name in checkpoint.tensors if name.startswith("output_hc_")}
        names |= {name: name for name in outer - {*names.values()}}
    return names


class _MtpSource(HeadSource):
    """What the two kinds of files have in common."""

    _own_file: HeadFile | None = None

    @property
    def name(self) -> str:
        return MTP

    def _take_after(self, target: Source) -> None:
        Source.__init__(self, target.folder, target.options)
        self._owner, text = f"The MTP head of {target.name}", target.config.get_text_config(True)
        if text.model_type not in MODEL_TYPES:
            raise UsageError(f"offload does not know the MTP heads of {text.model_type} models.")
        if not has_mtp_modules():
            raise UsageError(
                f"{self._owner} needs a newer transformers than {transformers.__version__}."
            )
        self._vocabulary = text.vocab_size
        with quiet_transformers(), failing_as(f"{self._owner} has no usable config"):
            self.model_class, self.config = architecture.resolve_class(
                self.folder, head_config(target.config), AutoModelForCausalLM, False
            )

    def download(self) -> None:
        """The target's own files come first, so only a file of the head's own is still needed."""
        if self._own_file:
            self._own_file.folder.download(read_gguf(*self._own_file).files)
        self._read()

    def _make_head(self, model: Any, joining: dict[str, torch.Tensor]) -> None:
        make_mtp_head(model, joining, self._vocabulary, self._owner)

    def _listed_rows(self, output: StoredTensor | None) -> StoredTensor:
        if not output or output.columns or not output.is_contiguous:
            raise CheckpointError(f"{self._owner} cannot use the output matrix as it is stored.")
        return rows_of(output, range(self.config.vocab_size))


class _StoredHead(_MtpSource, TransformersSource):
    def __init__(self, target: TransformersSource) -> None:
        self._target = target
        self._take_after(target)
        self._linear_experts = LinearExperts(self.model_class, self.config)
        self._read()

    def _read(self) -> None:
        whole = self._target.checkpoint
        tensors = {new: whole.tensors[old] for old, new in _stored_names(self._target).items()}
        outputs = (
            tensor
            for pattern in _OUTPUTS
            for name, tensor in whole.tensors.items()
            if re.fullmatch(pattern, name)
        )
        rows = self._listed_rows(next(outputs, None))
        tensors |= {"lm_head.weight": rows, "model.embed_tokens.weight": rows}
        self._use(replace(whole, tensors=tensors))


class _GgufHead(_MtpSource, GgufHeadSource):
    def __init__(self, target: GgufSource, file: HeadFile | None) -> None:
        self._target, self._own_file = target, file
        self._take_after(target)
        self.family = target.family
        self._read()

    def _read(self) -> None:
        target, whole = self._target, self._target.checkpoint
        own, files = whole, whole.files
        if self._own_file:
            own = with_block_scales(read_gguf(*self._own_file))
            files = [*own.files, *files]
        names = _gguf_names(own, target)
        rotated = rotations_of(target.metadata).by_name
        if own is not whole and rotated:
            raise CheckpointError(f"{self._owner} must be in the model's file, which is rotated.")
        output = next(filter(whole.tensors.__contains__, _GGUF_OUTPUTS))
        tensors = {new: own.tensors[old] for old, new in names.items()}
        tensors |= dict.fromkeys(_GGUF_OUTPUTS, self._listed_rows(whole.tensors[output]))
        sources = {new: old for old, new in names.items()} | dict.fromkeys(_GGUF_OUTPUTS, output)
        by_name = {new: rotated[old] for new, old in sources.items() if old in rotated}
        counts = {"block_count": 1, "nextn_predict_layers": 0}
        prefix = target.metadata.architecture
        keys = whole.metadata | {f"{prefix}.{key}": count for key, count in counts.items()}
        self._use(Checkpoint(self.folder, files, tensors, keys), Rotations(by_name))
