"""Refuses a config that the user has named, if it is not that of the GGUF file's model.

Whatever the file states must be what the config states. What the file leaves out is taken from the
config, unless the converter leaves it out to say that the model has none.
"""

import math
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from offload.base.errors import CheckpointError
from offload.loading.failures import failing_as
from offload.loading.gguf.config import (
    config_of,
    llama3_factors,
    rebuilt_names,
    resolve,
    settings_of,
    vocabulary_settings,
)
from offload.loading.gguf.families.family import Family
from offload.loading.gguf.families.settings import head_size, windowed
from offload.loading.gguf.keys import refuse_unknown_keys, unknown_keys
from offload.loading.gguf.metadata import Metadata

# A key of the file, its value there, the name of the config's setting, and its value there.
Pair = tuple[str, Any, str, Any]

_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
_NORM_EPSILONS = ("layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon")
# For each key: the names that configs have for it, and the value of a model that has none of them.
_SETTINGS: dict[str, tuple[tuple[str, ...], Any]] = {
    "attention.head_count": (("num_attention_heads",), None),
    "attention.layer_norm_rms_epsilon": (("rms_norm_eps", *_NORM_EPSILONS), None),
    "attention.layer_norm_epsilon": (_NORM_EPSILONS, None),
    "attention.clamp_kqv": (("clip_qkv",), 0),
    "attention.shared_kv_layers": (("num_kv_shared_layers",), 0),
    "attn_logit_softcapping": (("attn_logit_softcapping",), 0),
    "final_logit_softcapping": (("final_logit_softcapping",), 0),
    "logit_scale": (("logit_scale", "logits_scaling"), 1),
    "embedding_scale": (("embedding_multiplier",), 1),
    "residual_scale": (("residual_multiplier",), 1),
    "expert_used_count": (("num_experts_per_tok", "top_k_experts", "moe_topk"), None),
    "expert_group_count": (("n_group",), 1),
    "expert_group_used_count": (("topk_group",), 1),
    "expert_weights_scale": (("routed_scaling_factor",), 1),
    "expert_weights_norm": (("norm_topk_prob",), True),
}
_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}  # with transformers' defaults
_ROTARY_DEFAULTS = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1}
_LLAMA3_BOUNDS = ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_SOFTMAX, _SIGMOID = 1, 2
_SIGMOID_ROUTERS = (
    *("deepseek_v3", "dots1", "exaone_moe", "glm4_moe", "glm4_moe_lite", "kimi_k2", "solar_open"),
)
# Whatever the config says, the converter writes these keys with one value.
_UNRELIABLE = {"chatglm": ("attention.layer_norm_rms_epsilon", "rope.freq_base")}


def check_given_config(metadata: Metadata, family: Family, config: Any) -> None:
    if config.model_type not in family.model_types:
        raise CheckpointError(
            f"{metadata.name} has the architecture {metadata.architecture!r}, whose conversion "
            f"offload knows only from {' or '.join(family.model_types)} models. The config is "
            f"that of a {config.model_type} model. Open the file without config= (--config)."
        )
    if name := family.folded_in(config):
        raise CheckpointError(
            f"The weights of {metadata.name} already hold its model's {name}, which the config "
            "would apply again. Open the file without config= (--config)."
        )
    differences = _differences_from_the_files_own(metadata.afresh(), family, config)
    if differences == []:
        return
    try:
        with failing_as(f"Cannot compare {metadata.name} with its config"):
            pairs = [
                *_plain_settings(metadata, family, config),
                *_attention(metadata, family, config),
                *_rotation(metadata, family, config),
            ]
            pairs += _family_settings(metadata, family, config)
    except CheckpointError:  # Some models' settings differ by layer, and fit no single key.
        if differences:
            raise _disagreement(metadata, *differences[0]) from None
        raise
    for key, stated, name, given in pairs:
        is_compared = stated is not None and key not in _UNRELIABLE.get(metadata.architecture, ())
        if is_compared and not _agree(stated, given):
            full = key if key in metadata.tensors else f"{metadata.architecture}.{key}"
            raise _disagreement(metadata, full, stated, name, given)
    refuse_unknown_keys(metadata, family, has_config=True)


def _disagreement(m: Metadata, key: str, stated: Any, name: str, given: Any) -> CheckpointError:
    return CheckpointError(
        f"{m.name} has {key} = {reprlib.repr(stated)}, but the config has {name} = "
        f"{reprlib.repr(given)}. Name the very model that the file was made from, or a folder "
        "with a config.json that agrees."
    )


def _differences_from_the_files_own(m: Metadata, family: Family, config: Any) -> list[Pair] | None:
    """Compares with the config that the file alone gives, or returns None if it gives none of this
    type."""
    try:
        own = config_of(m, family)
    except CheckpointError:
        return None
    if own.model_type != config.model_type:
        return None
    settings, given = own.to_dict(), config.to_dict()
    names = {own.attribute_map.get(name, name) for name in rebuilt_names(own, family)}
    names -= set(family.uncompared)
    if set(settings.get("layer_types") or ()) == {"full_attention"}:
        names.discard("sliding_window")
    pairs: list[tuple[str, Any, Any]] = []
    for name in sorted(names & given.keys()):
        values = settings.get(name), given[name]
        pairs += _rotary_pairs(m, name, *values) if name == "rope_parameters" else [(name, *values)]
    return [(name, one, name, other) for name, one, other in pairs if not _agree(one, other)]


def _rotary_pairs(m: Metadata, name: str, own: Any, given: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yields each rotary setting with its two values. A config may leave out a default, and many
    settings of Llama 3's rule give the same factors."""
    if not (isinstance(own, dict) and isinstance(given, dict)):
        yield name, own, given
        return
    given = _ROTARY_DEFAULTS | given
    if own.get("rope_type") == given.get("rope_type") == "llama3":
        count = int(head_size(m) * own.get("partial_rotary_factor", 1)) // 2
        if not _are_close(*(factors := [llama3_factors(each, count) for each in (own, given)])):
            yield f"the factors of {name}", factors[0], factors[1]
        own = {key: value for key, value in own.items() if key not in _LLAMA3_BOUNDS}
    for key, value in own.items():
        yield from _rotary_pairs(m, f"{name}.{key}", value, given.get(key))


def _are_close(stated: list[float], given: list[float]) -> bool:
    """The converter computes rotary factors in float32."""
    return all(math.isclose(*each, rel_tol=1e-3) for each in zip(stated, given, strict=False))


def _pair(m: Metadata, key: str, name: str, given: Any) -> Pair:
    return key, m.get(key), name, given


def _agree(stated: Any, given: Any) -> bool:
    """Whether two values agree. One value agrees with a list that has it for every layer."""
    stated, given = (list(each) if isinstance(each, tuple) else each for each in (stated, given))
    if isinstance(stated, dict) and isinstance(given, dict):
        return all(_agree(value, given.get(name)) for name, value in stated.items())
    if isinstance(stated, list) and isinstance(given, list):
        return len(stated) == len(given) and all(map(_agree, stated, given))
    if isinstance(given, list):
        return all(_agree(stated, each) for each in given)
    if isinstance(stated, int | float) and isinstance(given, int | float):
        return math.isclose(stated, given, rel_tol=1e-5)
    return bool(stated == given)


def _plain_settings(m: Metadata, family: Family, config: Any) -> Iterator[Pair]:
    """Yields the keys that have a setting. Any other stays unread, and may later be refused."""
    has_experts = m.has_tensor("ffn_gate_inp.weight")
    for key, (names, usual) in _SETTINGS.items():
        name = next((each for each in names if getattr(config, each, None) is not None), None)
        given = getattr(config, name) if name else usual
        if given is None:
            continue
        stated = m.uniform(key)
        if stated == 0 and type(usual) is int:  # llama.cpp takes 0 for what is turned off
            stated = usual
        if has_experts or not key.startswith("expert_"):
            yield key, stated, name or names[0], given
    if isinstance(family.fixed_keys.get("expert_gating_func"), tuple):  # Its models all route so.
        return
    functions = [getattr(config, name, None) for name in ("scoring_func", "expert_selection_fn")]
    is_sigmoid = config.model_type in _SIGMOID_ROUTERS or "sigmoid" in functions
    if (stated := m.get("expert_gating_func")) and has_experts:
        yield "expert_gating_func", stated, "a router of kind", _SIGMOID if is_sigmoid else _SOFTMAX


def _family_settings(m: Metadata, family: Family, config: Any) -> Iterator[Pair]:
    """Yields the settings that the family makes from keys which nothing else has compared."""
    known = settings_of(type(config), family) - vocabulary_settings(m, family).keys()
    unknown = set(unknown_keys(m, family, has_config=True))
    given = config.to_dict()  # An attribute that may differ by layer cannot be read from a config.
    for name, setting in family.settings.items():
        listed = config.attribute_map.get(name, name)
        if name not in known or listed not in given:
            continue
        trial = m.afresh()
        # A setting that cannot be made leaves its keys unread, so they are refused by name.
        with suppress(CheckpointError):
            resolve(trial, {name: setting})
            if keys := sorted(trial.read_keys() & unknown):
                unknown.difference_update(keys)
                key = keys[0].removeprefix(f"{m.architecture}.")
                yield key, resolve(m, {name: setting}).get(name), name, given[listed]


def _attention(m: Metadata, family: Family, config: Any) -> Iterator[Pair]:
    if (scale := getattr(config, "attention_multiplier", None)) is not None:
        key = "attention.scale"
        stated = m.get(key)
        yield key, head_size(m) ** -0.5 if stated == 0 else stated, "attention_multiplier", scale
    window, context = getattr(config, "sliding_window", None), m["context_length"]
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * m.layers
    has_window = [bool(window) and each == "sliding_attention" for each in kinds]
    stated = m.get(_WINDOW, 0 if family.always_states_window else None)
    if stated is not None and (any(has_window) or stated != window):
        given = window if any(has_window) else None
        if min(stated or context, context) != min(given or context, context):
            yield _WINDOW, stated, "sliding_window", given
    if m.get(_PATTERN) is not None and stated != 0:
        yield _PATTERN, windowed(m, 0, window), "layer_types with a window", has_window


def _rotation(m: Metadata, family: Family, config: Any) -> Iterator[Pair]:
    by_kind = getattr(config, "rope_parameters", None) or {}
    rope, local = (by_kind.get(kind) or by_kind for kind in ("full_attention", "sliding_attention"))
    if "rope_theta" not in rope:
        return
    head = getattr(config, "qk_rope_head_dim", None) or head_size(m)
    base = rope["rope_theta"]
    if alpha := rope.get("alpha"):  # The converter works Hunyuan's scaling into the base.
        base *= alpha ** (head / (head - 2))
    yield _pair(m, "rope.freq_base", "rope_theta", base)
    yield _pair(m, "rope.freq_base_swa", "rope_theta", local.get("rope_theta"))
    is_whole = rope.get("rope_type") == "proportional" or hasattr(config, "qk_rope_head_dim")
    size = head if is_whole else int(head * rope.get("partial_rotary_factor", 1))
    yield _pair(m, "rope.dimension_count", "a rotary size", size)
    for name in ("no_rope_layers", "layer_rope_theta"):
        if (layers := getattr(config, name, None)) and (stated := m.get("attention.rope_pattern")):
            yield "attention.rope_pattern", stated, name, list(map(bool, layers[: m.layers]))
    if m.architecture in ("granite", "granitemoe"):  # The key is their switch for the rotation.
        rotates = getattr(config, "position_embedding_type", "rope") == "rope"
        yield _pair(m, "rope.scaling.finetuned", "a rotary embedding", rotates)
    name = "llama_4_scaling_beta"
    yield _pair(m, "attention.temperature_scale", name, rope.get(name) or 0)
    yield from _scaling(m, family, config, rope)
    yield from _factor_tensors(m, rope)


def _scaling(m: Metadata, family: Family, config: Any, rope: dict[str, Any]) -> Iterator[Pair]:
    kind = rope.get("rope_type")
    is_stretched = kind in ("linear", "yarn")
    factor = rope["factor"] if is_stretched else 1.0
    stated_kind = m.get("rope.scaling.type")
    key = "rope.scaling.factor" if m.get("rope.scale_linear") is None else "rope.scale_linear"
    stated = m.get("rope.scaling.factor", m.get("rope.scale_linear"))
    if not stated or stated_kind == "none":
        stated = 1.0
    yield key, stated, "factor", factor
    if stated != 1:
        yield "rope.scaling.type", stated_kind or "linear", "rope_type", kind
    elif stated_kind not in (None, "none", "linear", "yarn"):
        yield "rope.scaling.type", stated_kind, "rope_type", kind
    if kind not in ("yarn", "longrope"):
        return
    name = "original_max_position_embeddings"
    original, key = rope[name], "rope.scaling.original_context_length"
    yield key, m.get(key) or None, name, original
    if kind == "longrope":
        stretch = max(1, config.max_position_embeddings / original)
        usual = math.sqrt(1 + math.log(stretch) / math.log(original))
        given = rope.get("attention_factor") or usual
        yield _pair(m, "rope.scaling.attn_factor", "attention_factor", given)
        return
    for name, default in _YARN.items():
        given = default if rope.get(name) is None else rope[name]
        yield _pair(m, f"rope.scaling.yarn_{name}", name, given)
    if given := rope.get("attention_factor"):
        extra = given / (1 + 0.1 * math.log(max(1, factor)))
        key = "rope.scaling.attn_factor"
        stated = m.get(key)
        if not _agree(stated, given):  # Older converters stored the whole factor for Olmo 3.
            yield key, stated, "an extra attention_factor", extra
    share = 0.1 if "kv_lora_rank" in family.settings else 1  # The converter stores this part.
    given = share * (rope.get("mscale_all_dim") or 0)
    yield _pair(m, "rope.scaling.yarn_log_multiplier", f"{share} * mscale_all_dim", given)


def _factor_tensors(m: Metadata, rope: dict[str, Any]) -> Iterator[Pair]:
    for length in ("long", "short"):
        key, name = f"rope_factors_{length}.weight", f"{length}_factor"
        yield key, m.factors(key), name, rope.get(name)
    key = "rope_freqs.weight"
    if not (stated := m.factors(key)):
        return
    if rope.get("rope_type") == "proportional":
        share = stated.count(1) / len(stated)
        yield key, share, "partial_rotary_factor", rope.get("partial_rotary_factor", 1)
    else:
        is_llama3 = rope.get("rope_type") == "llama3"
        given = llama3_factors(rope, len(stated)) if is_llama3 else rope.get("short_factor")
        given = given or [1.0] * len(stated)
        if not _are_close(stated, given):
            yield key, stated, "rope_parameters with the factors", given
