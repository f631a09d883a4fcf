"""What the answers of `run --prompts` depend on, which a resumed run must share."""

import json
import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offload.cli import flags
from offload.cli.answering import DEFAULT_MAX_TOKENS, AnswerFlags
from offload.cli.chat_flags import read_template
from offload.config import Effect
from offload.serving.prompt_rows import digest_of
from offload.serving.row_files import Origin

if TYPE_CHECKING:
    from offload.loading.inspection import Inspection
    from offload.loading.quantization import Quantization

# Version 1 of the output knew only these, and only where they were not zero.
_OF_VERSION_1 = (
    *("top_p", "top_k", "seed", "system", "raw"),
    *("generation_config", "chat_template", "chat_template_kwargs"),
    *("quantize", "kv_cache", "sparsity", "revision"),
)


def origin_of(
    inspection: "Inspection", asked: AnswerFlags, max_tokens: int | None, columns: Mapping[str, str]
) -> Origin:
    """Reads every byte of a model that is new to offload, so it must be downloaded already."""
    from offload.loading import identity
    from offload.loading.adapter_files import AdapterFiles

    model, loading, tokenizer = inspection.model, inspection.options, inspection.tokenizer
    sources = {"model": identity.identify_model(inspection)}
    sources["tokenizer"] = identity.identify_tokenizer(inspection)
    if adapter := inspection.adapter:
        sources["adapter"] = identity.identify_adapter(adapter, loading.trust_remote_code)
    if named := AdapterFiles.by_name_in(loading):
        trusts_code = loading.trust_remote_code
        digests = {name: identity.identify_adapter(e, trusts_code) for name, e in named.items()}
        sources["adapter"] = _digest(digests)
    if loading.profile:
        sources["profile"] = identity.identify_profile(Path(loading.profile))
    settings = loading.given(Effect.CHANGED) | _given(asked)
    for name in {"generation_config", "chat_template_kwargs"} & settings.keys():
        settings[name] = flags.parse_object(settings[name], name)
    if choice := asked.chat_template:
        own = tokenizer.chat_template
        is_own = isinstance(own, dict) and choice in own
        settings["chat_template"] = own[choice] if is_own else read_template(choice)
    settings |= {"max_tokens": max_tokens, "columns": dict(columns)}
    name = Path(model).resolve().name if Path(model).exists() else model
    first = _first_settings(inspection, asked, max_tokens, columns)
    return Origin(name, sources, _digest(settings), _digest(first))


def with_rare_experts(origin: Origin, applied: "Quantization | None") -> Origin:
    """Adds the experts to which a mixed --quantize gave its second method."""
    rare = applied.rare_experts if applied else None
    return origin._replace(settings=_digest({"flags": origin.settings, "rare experts": rare}))


def _given(asked: AnswerFlags) -> dict[str, Any]:
    """Returns the flags that differ from their defaults, so that a new flag leaves old digests as
    they are. The size of a batch changes only rounding."""
    return {
        each.name: getattr(asked, each.name)
        for each in fields(asked)
        if each.name != "batch_size" and getattr(asked, each.name) != each.default
    }


def _first_settings(
    inspection: "Inspection", asked: AnswerFlags, max_tokens: int | None, columns: Mapping[str, str]
) -> dict[str, Any]:
    """Returns the settings as version 1 of the output recorded them."""
    own = vars(inspection.options) | vars(asked)
    settings = {key: own[key] for key in _OF_VERSION_1 if own[key]}
    settings |= {"max_tokens": max_tokens or DEFAULT_MAX_TOKENS, "temperature": asked.temperature}
    settings |= {"model": _located(inspection.model), "adapter": _located(own["adapter"])}
    if asked.chat_template and os.path.isfile(asked.chat_template):
        settings["chat_template"] = read_template(asked.chat_template)
    return settings | ({"columns": dict(columns)} if columns else {})


def _located(name: object) -> object:
    is_path = isinstance(name, str | os.PathLike) and name and os.path.exists(name)
    return os.path.realpath(str(name)) if is_path else name


def _digest(settings: dict[str, Any]) -> str:
    return digest_of(json.dumps(settings, sort_keys=True, default=str))
