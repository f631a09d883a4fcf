"""A transformers config from a GGUF file's metadata."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import transformers

from offload.base.errors import CheckpointError
from offload.loading.failures import failing_as
from offload.loading.gguf.families.family import Family, Setting
from offload.loading.gguf.families.llama3_rope import llama3_rope
from offload.loading.gguf.families.settings import COMMON
from offload.loading.gguf.keys import refuse_unknown_keys, require_fixed_keys
from offload.loading.gguf.metadata import Metadata

_MOST_SIZE = 2**24  # of any count or width in a config
_OF_VOCABULARY = {"vocab_size", "tie_word_embeddings"}
_STOPPED = 1e20  # a rotary factor that stands for no rotation


def _original_context(m: Metadata) -> int:
    return m.get("rope.scaling.original_context_length") or m["context_length"]


_YARN: dict[str, Setting] = {
    "original_max_position_embeddings": _original_context,
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}
_LLAMA3: dict[str, Any] = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def config_of(metadata: Metadata, family: Family) -> Any:
    with failing_as(f"{metadata.name} does not describe a usable model"):
        named = family.model_type
        model_type = named(metadata) if callable(named) else named
        if model_type not in transformers.CONFIG_MAPPING:
            raise CheckpointError(
                f"{metadata.name} has the architecture {metadata.architecture!r}, which is "
                f"transformers' {model_type}, and transformers {transformers.__version__} lacks "
                "that. Run `pip install --upgrade transformers`."
            )
        require_fixed_keys(metadata, family)
        config = _build(metadata, family, transformers.CONFIG_MAPPING[model_type])
    refuse_unknown_keys(metadata, family, has_config=False)
    return config


def rebuilt_names(config: Any, family: Family) -> set[str]:
    """Returns the names of the settings that `config_of` gives, other than the vocabulary's."""
    names = {*COMMON, *family.settings, "rope_parameters"} & settings_of(type(config), family)
    return {name for name in names if not name.endswith("_token_id")} - _OF_VOCABULARY


def settings_of(config_class: Any, family: Family) -> set[str]:
    """Returns the names of the settings that the class takes."""
    listed = {each.name for each in dataclasses.fields(config_class)}
    return {*listed, "head_dim", *family.unlisted, *config_class.attribute_map}


def _build(metadata: Metadata, family: Family, config_class: Any) -> Any:
    known = settings_of(config_class, family)
    # A key counts as followed once it is read, so a setting that the class lacks is not resolved.
    wanted = {name: each for name, each in {**COMMON, **family.settings}.items() if name in known}
    settings = resolve(metadata, wanted)
    for name, value in settings.items():
        if type(value) is int and value > _MOST_SIZE and not re.search("position|ngram", name):
            raise ValueError(f"its {name} of {value} passes the limit of {_MOST_SIZE}")
    if "rope_parameters" in known and "rope_parameters" not in settings:
        settings["rope_parameters"] = rope_parameters(metadata, family)
    layer_types = list(settings.get("layer_types") or ())
    config = config_class(**vocabulary_settings(metadata, family) | settings)
    if layer_types and config.layer_types != layer_types:  # Gemma 4's last layer has no window
        raise ValueError(
            f"transformers' {config.model_type} cannot have its sliding_window_pattern"
        )
    return config


def vocabulary_settings(metadata: Metadata, family: Family) -> dict[str, Any]:
    """Returns the settings of the vocabulary, which are the file's even with `config=`."""
    size = metadata.shape_of("token_embd.weight")[0]
    is_tied = "output.weight" not in metadata.tensors
    settings: dict[str, Any] = {"vocab_size": size, "tie_word_embeddings": is_tied}
    for ours, theirs in (("bos", "bos"), ("eos", "eos"), ("pad", "padding")):
        token = metadata.get(f"tokenizer.ggml.{theirs}_token_id")
        settings[f"{ours}_token_id"] = token if type(token) is int and 0 <= token < size else None
    own = {name: each for name, each in family.settings.items() if name in settings}
    return settings | resolve(metadata, own)


def resolve(metadata: Metadata, settings: Mapping[str, Setting]) -> dict[str, Any]:
    resolved = {}
    for name, setting in settings.items():
        if not isinstance(setting, str):
            resolved[name] = setting(metadata) if callable(setting) else setting
        elif (value := metadata.uniform(setting)) is not None:
            resolved[name] = value
    return resolved


def rope_parameters(metadata: Metadata, family: Family) -> dict[str, Any]:
    rope = _rope(metadata, family)
    if not (default := _local_base(metadata, family)):
        return rope
    local = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base_swa", default)}
    local |= _given(metadata, family.local_rope)
    return {"full_attention": rope, "sliding_attention": local}


def _local_base(metadata: Metadata, family: Family) -> float | None:
    base = family.local_rope_base
    return base(metadata) if callable(base) else base


def _given(metadata: Metadata, settings: Mapping[str, Setting]) -> dict[str, Any]:
    return {name: each for name, each in resolve(metadata, settings).items() if each is not None}


def _rope(metadata: Metadata, family: Family) -> dict[str, Any]:
    base = float(metadata.get("rope.freq_base", 10000))
    rope = {"rope_type": "default", "rope_theta": base, **_scaling(metadata, base)}
    rope |= _given(metadata, family.rope)
    # llama.cpp applies this key on top of YaRN's own scale, and never reads yarn_attn_factor. It
    # also applies it to DeepSeek's whole keys and to Gemma's local layers, so there it is refused.
    is_plain = not (rope.get("mscale") or _local_base(metadata, family))
    is_scalable = is_plain and rope["rope_type"] == "yarn"
    if is_scalable and (extra := metadata.get("rope.scaling.attn_factor")):
        rope["attention_factor"] = (1 + 0.1 * math.log(max(1, rope["factor"]))) * extra
    return rope


def _scaling(metadata: Metadata, base: float) -> dict[str, Any]:
    """llama.cpp would apply a scaling factor on top of a tensor of factors. transformers cannot,
    so beside such a tensor the factor stays unread, and is refused."""
    kind = metadata.get("rope.scaling.type", "linear")
    long, short, fixed = (
        metadata.factors(f"rope_{name}.weight")
        for name in ("factors_long", "factors_short", "freqs")
    )
    if kind not in ("none", "linear", "yarn") and not (kind == "longrope" and long):
        raise metadata.refusal(f"{metadata.architecture}.rope.scaling.type")
    if bool(long) != bool(short) or (long and fixed):
        raise ValueError("it must have rope_factors_long and rope_factors_short, or rope_freqs")
    if long:
        return {
            "rope_type": "longrope",
            "long_factor": long,
            "short_factor": short,
            "original_max_position_embeddings": _original_context(metadata),
            "attention_factor": metadata.get("rope.scaling.attn_factor", 1.0),
        }
    if fixed:
        return _rope_of_factors(fixed, base, metadata["context_length"])
    factor = metadata.get("rope.scaling.factor", metadata.get("rope.scale_linear"))
    if not factor or kind == "none":
        return {}
    yarn = resolve(metadata, _YARN) if kind == "yarn" else {}
    return {"rope_type": kind, "factor": factor, **yarn}


def _rope_of_factors(factors: list[float], base: float, context: int) -> dict[str, Any]:
    """Returns the rope type that gives these factors. longrope fits any, but costs more."""
    if all(each == 1 or each > _STOPPED for each in factors):
        share = factors.count(1) / len(factors)
        return {"rope_type": "proportional", "partial_rotary_factor": share} if share < 1 else {}
    llama3 = {"rope_type": "llama3", "factor": max(factors), **_LLAMA3}
    usual = llama3_factors(llama3 | {"rope_theta": base}, len(factors))
    if all(math.isclose(*each, rel_tol=1e-4) for each in zip(factors, usual, strict=True)):
        return llama3
    return llama3_rope(factors, base, context // 2) or {
        "rope_type": "longrope",
        "original_max_position_embeddings": context,
        **dict.fromkeys(("long_factor", "short_factor"), factors),
        "factor": 1.0,
        "attention_factor": 1.0,
    }


def llama3_factors(rope: Mapping[str, Any], count: int) -> list[float]:
    """Returns the factor by which Llama 3's rule slows each of `count` frequencies."""
    low, high, original = (rope[name] for name in _LLAMA3)
    factors = []
    for index in range(count):
        turns = original * rope["rope_theta"] ** (-index / count) / (2 * math.pi)
        kept = min(1, max(0, (turns - low) / (high - low))) if high > low else turns > low
        factors.append(1 / (kept + (1 - kept) / rope["factor"]))
    return factors
