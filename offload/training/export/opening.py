"""Checks what a command is to export, before any weight is read."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from offload.base.errors import UsageError
from offload.chat.end_tokens import declared_end_tokens
from offload.chat.template import ChatTemplate
from offload.config import Options
from offload.integrations.quiet import quiet_transformers
from offload.loading.gguf.agreement import check_given_config
from offload.loading.gguf.placing import (
    Placement,
    placement_in,
    require_known_conversion,
    usual_placement,
)
from offload.loading.inspection import Inspection
from offload.loading.source import GgufSource, open_source
from offload.training.adapters import require_rows_for_tokens
from offload.training.export.adapter import AdapterExport
from offload.training.export.factors import PlacedLora
from offload.training.export.keys import chat_keys
from offload.training.export.model import ModelExport
from offload.training.export.tuned import TunedWeights
from offload.training.lora_reading import StoredLora, UnshareableError, find_lora

_MERGE = "`offload merge --output NAME.gguf`"


def open_file(inspection: Inspection, like: str | None) -> GgufSource | None:
    """Returns the GGUF whose keys and tensors the result has: the model's own, or else the one that
    `like` names, which must agree with the model's config."""
    own = inspection.source
    if like and isinstance(own, GgufSource):
        raise UsageError(f"{own.metadata.name} is itself a GGUF, so leave out --like.")
    if like:
        return _open_like(like, inspection)
    for name, value in inspection.options.config_overrides.items():
        if name != "pad_token_id":  # That one changes no answer.
            raise UsageError(
                f"The adapter was trained with {name}={value!r}, which llama.cpp would not follow. "
                "`offload merge` to a folder keeps that."
            )
    return own if isinstance(own, GgufSource) else None


def open_adapter_export(inspection: Inspection, file: GgufSource | None) -> AdapterExport:
    """An adapter's file holds only its factors, so one that needs more than those is refused."""
    files = inspection.adapter
    assert files
    try:
        stored = _plain_lora(inspection)
    except UnshareableError as error:
        raise UsageError(
            f"llama.cpp cannot take {files.name} as plain LoRA on {inspection.name}, since "
            f"{error.reason}. If that is its base, merge them with {_MERGE}."
        ) from None
    if added := _added_tokens(inspection):
        raise UsageError(
            f"{files.name} has the new token {added[0]!r}, which llama.cpp does not take from an "
            "adapter. Merge it to a folder, and give that to llama.cpp's convert_hf_to_gguf.py."
        )
    if difference := _difference_in_chats(inspection):
        raise UsageError(
            f"{files.name} has {difference}, which llama.cpp does not take from an adapter. "
            f"Merge it with {_MERGE}, or copy it without its tokenizer and tell llama.cpp yourself."
        )
    model, names = inspection.build().model, [each.parameter for each in stored.targets]
    placement = placement_of(file, model) if file else usual_placement(model, names)
    return AdapterExport(stored, placement)


def open_model_export(
    inspection: Inspection, file: GgufSource | None, template: ChatTemplate
) -> tuple[ModelExport, bool]:
    """Also returns whether the export is whole. If not, its adapter must be merged by PEFT, and the
    result given to `with_weights`."""
    if file is None:
        raise UsageError(
            f"{inspection.name} lacks the keys and the vocabulary of a GGUF. Name any GGUF of the "
            "base with --like, or convert a merged folder with llama.cpp's convert_hf_to_gguf.py."
        )
    keys = chat_keys(file, template)
    for source in (file, inspection.source):
        if not source.checkpoint.is_local:
            source.download()
    model = inspection.build(has_data=True).model
    placement = placement_of(file, model)
    export = ModelExport(file.checkpoint, placement, keys)
    try:
        lora = PlacedLora(_plain_lora(inspection), placement) if inspection.adapter else None
    except UnshareableError:
        return export, False
    if inspection.adapter:
        require_rows_for_tokens(model, inspection.adapter)
    export = replace(export, lora=lora)
    return export if file is inspection.source else with_weights(export, model), True


def with_weights(export: ModelExport, model: Any) -> ModelExport:
    tensors: Mapping[str, torch.Tensor] = model.state_dict(keep_vars=True)
    return replace(export, tuned=TunedWeights(tensors, export.placement))


def placement_of(file: GgufSource, model: Any) -> Placement:
    return placement_in(file.metadata, file.family, model)


def _open_like(name: str, inspection: Inspection) -> GgufSource:
    options = Options(trust_remote_code=inspection.options.trust_remote_code)
    if not isinstance(file := open_source(name, options), GgufSource):
        raise UsageError(f"{name} is not a GGUF. Name a GGUF of {inspection.name}'s base.")
    config = inspection.config.get_text_config(decoder=True)
    require_known_conversion(config, file.metadata.architecture)
    with quiet_transformers():
        check_given_config(file.metadata, file.family, config)
    return file


def _plain_lora(inspection: Inspection) -> StoredLora:
    """Raises UnshareableError unless the adapter only adds low-rank products to the stored base."""
    files = inspection.adapter
    assert files
    if quantization := inspection.parsed.quantization:
        raise UnshareableError(files.name, f"it was trained over {quantization.name} weights")
    stored = find_lora(inspection, files)
    if stored.copies and not inspection.checkpoint.is_local:
        inspection.source.download()
    model = inspection.build(has_data=True).model if stored.copies else None
    stored.require_unchanged_copies(model)
    return stored


def _added_tokens(inspection: Inspection) -> list[str]:
    assert inspection.adapter
    if not inspection.adapter.changes_tokenizer:
        return []
    own, base = inspection.tokenizer, inspection.source.tokenizer()
    return sorted(own.get_vocab().keys() - base.get_vocab().keys())


def _difference_in_chats(inspection: Inspection) -> str | None:
    files = inspection.adapter
    assert files
    if not files.changes_tokenizer:
        return None
    own, base = inspection.tokenizer, inspection.source.tokenizer()
    if own.chat_template != base.chat_template:
        return "its own chat template"
    ends = declared_end_tokens(inspection.generation_config, inspection.config, own)
    known = declared_end_tokens(inspection.source.generation_config(), inspection.config, base)
    if new := sorted(set(ends) - {*known, *ChatTemplate(base, known).usual_end_tokens}):
        return f"its own end token {own.convert_ids_to_tokens(new[0])!r}"
    return None
