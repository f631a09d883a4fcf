"""What the answers of `run --prompts` depend on, which a resumed run must share."""

import json
import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offload.cli import flags
from offload.cli.answering import DEFAULT_MAX_TOKENS, AdaptedFlags, AnswerFlags
from offload.cli.chat_flags import read_template
from offload.serving.prompt_rows import digest_of
from offload.serving.row_files import Origin

if TYPE_CHECKING:
    from offload.loading.loader import Loader
    from offload.loading.quantization import Quantization

# Every other flag counts as changing answers. These move work about, and change only rounding.
_OF_SPEED = (
    *("ram", "gpu", "cxl", "cxl_nodes", "mirror", "scratch", "device", "threads"),
    *("fuse", "batch_size", "draft", "expert_profile"),
)
# These name files, which count by their contents.
_OF_SOURCES = ("adapter", "profile", "config", "revision")
# Version 1 of the output knew only these, and only where they were not zero.
_OF_VERSION_1 = (
    *("top_p", "top_k", "seed", "system", "raw"),
    *("generation_config", "chat_template", "chat_template_kwargs"),
    *("quantize", "kv_cache", "sparsity", "revision"),
)


def origin_of(
    model: str,
    loader: "Loader",
    loading: AdaptedFlags,
    asked: AnswerFlags,
    max_tokens: int | None,
    columns: Mapping[str, str],
) -> Origin:
    """Downloads a model that is on the Hub, and reads every byte of one that is new."""
    from offload.loading import identity

    tokenizer = loader.tokenizer  # It is loaded before the download measures the process.
    trusts_code = loading.trust_remote_code
    sources = {"model": identity.identify_model(loader, loading.config, trusts_code)}
    sources["tokenizer"] = identity.identify_tokenizer(loader)
    if loader.adapter:
        sources["adapter"] = identity.identify_adapter(loader.adapter, trusts_code)
    if loading.profile:
        sources["profile"] = identity.identify_profile(loading.profile)
    settings = _given(loading) | _given(asked)
    for name in {"generation_config", "chat_template_kwargs"} & settings.keys():
        settings[name] = flags.parse_object(settings[name], name)
    if choice := asked.chat_template:
        own = tokenizer.chat_template
        is_own = isinstance(own, dict) and choice in own
        settings["chat_template"] = own[choice] if is_own else read_template(choice)
    settings |= {"max_tokens": max_tokens, "columns": dict(columns)}
    name = Path(model).resolve().name if Path(model).exists() else model
    first = _first_settings(model, loading, asked, max_tokens, columns)
    return Origin(name, sources, _digest(settings), _digest(first))


def with_rare_experts(origin: Origin, applied: "Quantization | None") -> Origin:
    """Adds the experts to which a mixed --quantize gave its second method."""
    rare = applied and applied.rare_experts
    return origin._replace(settings=_digest({"flags": origin.settings, "rare experts": rare}))


def _given(group: Any) -> dict[str, Any]:
    """Those that differ from their defaults, so that a new flag leaves old digests as they are."""
    return {
        each.name: getattr(group, each.name)
        for each in fields(group)
        if each.name not in (*_OF_SPEED, *_OF_SOURCES) and getattr(group, each.name) != each.default
    }


def _first_settings(
    model: str,
    loading: AdaptedFlags,
    asked: AnswerFlags,
    max_tokens: int | None,
    columns: Mapping[str, str],
) -> dict[str, Any]:
    own = vars(asked) | vars(loading)
    settings = {key: own[key] for key in _OF_VERSION_1 if own[key]}
    settings |= {"max_tokens": max_tokens or DEFAULT_MAX_TOKENS, "temperature": asked.temperature}
    settings |= {"model": _located(model), "adapter": _located(loading.adapter)}
    if asked.chat_template and os.path.isfile(asked.chat_template):
        settings["chat_template"] = read_template(asked.chat_template)
    return settings | ({"columns": dict(columns)} if columns else {})


def _located(name: str | None) -> str | None:
    return str(Path(name).resolve()) if name and Path(name).exists() else name


def _digest(settings: dict[str, Any]) -> str:
    return digest_of(json.dumps(settings, sort_keys=True, default=str))
