"""A transformers config from a GGUF file's metadata."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import transformers

from offload.base.errors import CheckpointError, OffloadError, first_line
from offload.models.gguf.families import (
    COMMON,
    FAMILIES,
    FIXED_KEYS,
    UNLISTED_SETTINGS,
    Family,
    Setting,
)
from offload.models.gguf.metadata import Metadata

_MOST_SIZE = 2**24  # of any count or width in a config
_STOPPED = 1e20  # a rotary factor that stands for no rotation
_YARN: dict[str, Setting] = {
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}
_LLAMA3: dict[str, Any] = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def config_of(metadata: Metadata) -> Any:
    family = FAMILIES.get(metadata.architecture, Family(None))
    if family.model_type is None:
        known = ", ".join(name for name, each in FAMILIES.items() if each.model_type)
        raise CheckpointError(
            f"{metadata.name} has the architecture {metadata.architecture!r}, whose config offload "
            f"cannot rebuild (it can for {known}). Name the model that it was made from with "
            "config= (--config)."
        )
    try:
        model_type = (
            family.model_type(metadata) if callable(family.model_type) else family.model_type
        )
        for key, fixed in {"attention.causal": True, **FIXED_KEYS.get(model_type, {})}.items():
            if (value := metadata.get(key, fixed)) != fixed:
                raise ValueError(f"transformers' {model_type} cannot follow its {key} of {value}")
        config_class = transformers.CONFIG_MAPPING[model_type]
        known_names = {each.name for each in dataclasses.fields(config_class)}
        known_names |= {*UNLISTED_SETTINGS, *config_class.attribute_map}
        settings = _resolve(metadata, {**COMMON, **family.settings})
        settings = {name: value for name, value in settings.items() if name in known_names}
        for name, value in settings.items():
            if type(value) is int and value > _MOST_SIZE and "position" not in name:
                raise ValueError(f"its {name} of {value} passes the limit of {_MOST_SIZE}")
        rope = _rope(metadata, family)
        if family.local_rope_base:
            base = metadata.get("rope.freq_base_swa", family.local_rope_base)
            local = {"rope_type": "default", "rope_theta": base}
            rope = {"full_attention": rope, "sliding_attention": local}
        return config_class(**settings, **vocabulary_settings(metadata), rope_parameters=rope)
    except OffloadError:
        raise
    except Exception as error:  # a key can hold anything, and each config validates in its own way
        raise CheckpointError(
            f"{metadata.name} does not describe a usable model: {first_line(error)}"
        ) from error


def vocabulary_settings(metadata: Metadata) -> dict[str, Any]:
    """These are the file's, even beside another model's config."""
    size = metadata.shape_of("token_embd.weight")[0]
    settings = {"vocab_size": size, "tie_word_embeddings": "output.weight" not in metadata.tensors}
    for ours, theirs in (("bos", "bos"), ("eos", "eos"), ("pad", "padding")):
        token = metadata.get(f"tokenizer.ggml.{theirs}_token_id")
        settings[f"{ours}_token_id"] = token if type(token) is int and 0 <= token < size else None  # type: ignore[assignment]
    return settings


def _resolve(metadata: Metadata, settings: Mapping[str, Setting]) -> dict[str, Any]:
    resolved = {}
    for name, setting in settings.items():
        if not isinstance(setting, str):
            resolved[name] = setting(metadata) if callable(setting) else setting
        elif (value := metadata.get(setting)) is not None:
            resolved[name] = value
    return resolved


def _rope(metadata: Metadata, family: Family) -> dict[str, Any]:
    base, kind = float(metadata.get("rope.freq_base", 10000)), metadata.get("rope.scaling.type")
    factor = metadata.get("rope.scaling.factor") or metadata.get("rope.scale_linear")
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": base}
    if long := metadata.factors("rope_factors_long.weight"):
        rope |= {
            "rope_type": "longrope",
            "long_factor": long,
            "short_factor": metadata.factors("rope_factors_short.weight"),
            "original_max_position_embeddings": metadata["rope.scaling.original_context_length"],
        }
    elif factors := metadata.factors("rope_freqs.weight"):
        rope |= _slowed(factors, base, metadata["context_length"])
    elif kind == "yarn":
        rope |= {"rope_type": "yarn", "factor": factor, **_resolve(metadata, _YARN)}
    elif factor and kind in ("linear", None):
        rope |= {"rope_type": "linear", "factor": factor}
    elif kind not in (None, "none", "linear"):
        raise ValueError(f"its rotary scaling is {kind!r}")
    own = _resolve(metadata, family.rope)
    rope |= {name: value for name, value in own.items() if value is not None}
    # llama.cpp applies this key on top of YaRN's own scale, and never reads yarn_attn_factor.
    if kind == "yarn" and (extra := metadata.get("rope.scaling.attn_factor")):
        usual = 1 if "mscale" in rope else 1 + 0.1 * math.log(max(1, factor))
        rope["attention_factor"] = usual * extra
    return rope


def _slowed(factors: list[float], base: float, context: int) -> dict[str, Any]:
    """The rule that gives these factors. Any at all fit longrope, which costs more."""
    if all(each == 1 or each > _STOPPED for each in factors):
        return (
            {"rope_type": "proportional", "partial_rotary_factor": factors.count(1) / len(factors)}
            if max(factors) > 1
            else {}
        )
    low, high, original = _LLAMA3.values()
    for index, found in enumerate(factors):
        turns = original * base ** (-index / len(factors)) / (2 * math.pi)
        kept = min(1, max(0, (turns - low) / (high - low)))
        if not math.isclose(found, 1 / (kept + (1 - kept) / max(factors)), rel_tol=1e-4):
            lists = dict.fromkeys(("long_factor", "short_factor"), factors)
            fixed = {"factor": 1.0, "attention_factor": 1.0}
            return {
                "rope_type": "longrope",
                "original_max_position_embeddings": context,
                **lists,
                **fixed,
            }
    return {"rope_type": "llama3", "factor": max(factors), **_LLAMA3}
