"""Refuses a GGUF file that has a key which offload does not follow.

A key is followed if building or checking the config has read it. Any other key must be listed here:
as a note about the file, as one that cannot change an answer, or with the value at which it changes
nothing.
"""

import re
from collections.abc import Callable
from typing import Any

from offload.loading.gguf.families.family import Family
from offload.loading.gguf.families.settings import head_size
from offload.loading.gguf.metadata import Metadata

# The tokenizer and the generation config check `tokenizer.*` and `general.sampling.*` themselves.
_NOTES = re.compile(
    r"(general|tokenizer|split|quantize|imatrix|training|clip|vision|mradermacher|nicoboss)\..*"
    r"|unsloth\.version|.*\.(quantized|converted|created)_(by|at|on)"
)
_INERT = re.compile(
    # The tensors' names and shapes say the same, and they are checked.
    r"vocab_size|feed_forward_length|attention\.head_count_kv|tensor_data_layout"
    r"|expert_(count|used_count|shared_count|(shared_)?feed_forward_length)"
    r"|leading_dense_block_count|full_attention_interval|attention\.recurrent_layers"
    r"|ssm\.(conv_kernel|state_size|group_count|inner_size|time_step_rank)"
    # These act only on images and sound.
    r"|(vision|audio|mm)\..*|(image|video|audio|vision_start|vision_end)_token_id"
    r"|n_deepstack_layers|deepstack_mapping|rope\.mrope_interleaved"
    # These act only together with another key, which is followed or refused.
    r"|rope\.scaling\.(original_context_length|yarn_(beta_fast|beta_slow|truncate))"
    r"|expert_group_used_count|attention\.temperature_length"
    # llama.cpp does not use these for any of the architectures whose config we build.
    r"|rope\.scaling\.(finetuned|yarn_attn_factor|yarn_ext_factor)"
    r"|attention\.layer_norm_epsilon"
    # Older converters wrote this for many architectures. Only GPT-NeoX's loader reads it.
    r"|use_parallel_residual"
)
# With `config=` these are not compared: they give the tensors' shapes, which are checked, or the
# limit of the context, which is the config's.
_OF_SHAPES = re.compile(
    r"block_count|nextn_predict_layers|interleave_moe_layer_step|context_length"
    r"|embedding_length(_per_layer_input)?|shortconv\.l_cache"
    r"|attention\.((key|value)_length(_mla|_swa)?|(q|kv)_lora_rank)"
)


def _one_of(*values: Any) -> Callable[[Metadata, Any], bool]:
    return lambda _, value: value in values


def _same_as(key: str) -> Callable[[Metadata, Any], bool]:
    return lambda metadata, value: value == metadata.get(key)


_IS_NEUTRAL: dict[str, Callable[[Metadata, Any], bool]] = {
    "attention.causal": _one_of(True),
    "attention.compress_ratios": lambda _, ratios: not any(ratios),
    "attention.value_length": lambda m, size: size == head_size(m),
    "attention.value_length_swa": _same_as("attention.key_length_swa"),
    "attention.sliding_window": lambda m, size: size == 0 or size >= m["context_length"],
    "attention.rope_pattern": lambda _, rotates: all(rotates),
    "embedding_length_out": _same_as("embedding_length"),
    "pooling_type": _one_of(0, 1, 2, 3),  # it pools hidden states and leaves the logits alone
    "rope.dimension_count": lambda m, size: size == head_size(m),
    "rope.dimension_count_swa": _same_as("attention.key_length_swa"),
    # On text, the first three rotary axes all hold the position. The fourth does not.
    "rope.dimension_sections": lambda _, sections: not any(sections[3:]),
    "rope.section_order": _one_of("tyxz"),
    "rope.freq_base_swa": _same_as("rope.freq_base"),
    "rope.scaling.attn_factor": _one_of(1),
    "rope.scaling.mscale": _one_of(1),
    **dict.fromkeys(
        ("rope.scaling.factor", "rope.scale_linear", "expert_group_count", "expert_weights_scale"),
        _one_of(0, 1),
    ),
    **dict.fromkeys(
        ("attention.max_alibi_bias", "attention.clamp_kqv", "attention.temperature_scale"),
        _one_of(0),
    ),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), _one_of(0)),
}


def refuse_unknown_keys(metadata: Metadata, family: Family, has_config: bool) -> None:
    """Checks the unread keys, once the config is built, or compared if the user `has_config`."""
    for key in unknown_keys(metadata, family, has_config):
        raise metadata.refusal(key)


def unknown_keys(metadata: Metadata, family: Family, has_config: bool) -> list[str]:
    """Returns the keys, in full, that nothing has read and that may change an answer."""
    unread = (key for key in metadata.unread_keys() if not _NOTES.fullmatch(key))
    # Judging a key reads it, which must not count.
    return [key for key in unread if not _is_harmless(metadata.afresh(), family, key, has_config)]


def require_fixed_keys(metadata: Metadata, family: Family) -> None:
    for name in family.fixed_keys:
        if not _is_followed(metadata, family, name):
            raise metadata.refusal(f"{metadata.architecture}.{name}")


def _is_followed(metadata: Metadata, family: Family, name: str) -> bool:
    value, allowed = metadata.get(name), family.fixed_keys[name]
    if name.startswith("expert_") and not metadata.has_tensor("ffn_gate_inp.weight"):
        return True
    return value in (None, *(allowed(metadata) if callable(allowed) else allowed))


def _is_harmless(metadata: Metadata, family: Family, key: str, has_config: bool) -> bool:
    name = key.removeprefix(f"{metadata.architecture}.")
    if family.inert_keys and re.fullmatch(family.inert_keys, name):
        return True
    if name == key:
        return False
    if _INERT.fullmatch(name) or (has_config and _OF_SHAPES.fullmatch(name)):
        return True
    if name in family.fixed_keys:
        return _is_followed(metadata, family, name)
    try:
        return name in _IS_NEUTRAL and _IS_NEUTRAL[name](metadata, metadata.get(name))
    except TypeError:  # the value is of another type than usual
        return False
