"""Reads a blob of Ollama's as the text model that llama.cpp's converter would have written."""

import re
from dataclasses import replace
from typing import Any

from offload.loading.gguf.ollama_layers import with_layers
from offload.storage.checkpoint import Checkpoint
from offload.storage.ollama_store import OllamaModel

# The vision and audio towers, their projector, and the head that predicts further tokens.
_UNUSED_TENSORS = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")
_TENSOR_NAMES = {
    "ssm_dt": "ssm_dt.bias",
    "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
}
_KEY_NAMES = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.mrope_section": "rope.dimension_sections",
    "mrope_sections": "rope.dimension_sections",
    "norm_top_k_prob": "expert_weights_norm",
}
_MISTRAL3_KEY_NAMES = {
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_GEMMA3_LONG_CONTEXT = 131072  # the models that have it scale their rotary embedding by 8


def translate(checkpoint: Checkpoint) -> Checkpoint:
    """Returns the checkpoint with llama.cpp's names, and with what its manifest says, if it has
    one. A file of llama.cpp's own is unchanged."""
    keys = dict(checkpoint.metadata)
    if isinstance(checkpoint.folder, OllamaModel):
        keys = with_layers(keys, checkpoint.folder)
    architecture = str(keys.get("general.architecture"))
    names = _KEY_NAMES | (_MISTRAL3_KEY_NAMES if architecture == "mistral3" else {})
    for theirs, usual in names.items():
        if (value := keys.pop(f"{architecture}.{theirs}", None)) is not None:
            keys.setdefault(f"{architecture}.{usual}", value)
    if architecture == "gemma3" and "gemma3.attention.layer_norm_rms_epsilon" not in keys:
        keys = _gemma3_defaults(keys) | keys
    if architecture == "gemma4" and str(keys.get("tokenizer.ggml.model")) == "llama":
        keys["tokenizer.ggml.model"] = "gemma4"
    if architecture == "mistral3" and str(keys.get("tokenizer.ggml.pre")) == "default":
        keys["tokenizer.ggml.pre"] = "tekken"
    tensors = {
        usual_name(name): tensor
        for name, tensor in checkpoint.tensors.items()
        if not name.startswith(_UNUSED_TENSORS)
    }
    return replace(checkpoint, tensors=tensors, metadata=keys)


def _gemma3_defaults(keys: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that Ollama has in its code, and so leaves out of the file."""
    defaults = {
        "gemma3.attention.layer_norm_rms_epsilon": 1e-6,
        "gemma3.rope.freq_base": 1e6,
        "tokenizer.ggml.add_space_prefix": False,
    }
    context = keys.get("gemma3.context_length")
    if isinstance(context, int) and context >= _GEMMA3_LONG_CONTEXT:
        defaults["gemma3.rope.scaling.factor"] = 8.0
    return defaults


def usual_name(name: str) -> str:
    """Returns llama.cpp's name for a tensor that Ollama may name otherwise."""
    match = re.fullmatch(r"(blk\.\d+\.)(.+)", name)
    return match[1] + _TENSOR_NAMES.get(match[2], match[2]) if match else name
