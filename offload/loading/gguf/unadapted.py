"""The matrices for which llama.cpp loads an adapter's factors, and then never uses them.

`python -m benchmarks.formats.gguf_export` checks this against a build of llama.cpp.
"""

import re

from offload.loading.gguf.matching import matches

_LATENT = r"attn_(q|q_a|q_b|kv_a_mqa|kv_b|k_b|v_b)|indexer\..*|output"
_DELTA = r"attn_(k|v|qkv)|ssm_([fg]_[ab]|beta)|attn_output"
# For each architecture, a regular expression for names less `blk.N.` and `.weight`.
_UNADAPTED = {
    **dict.fromkeys(("deepseek2", "deepseek32", "dots3note", "glm-dsa"), _LATENT),
    **dict.fromkeys(("mistral4", "mistral-large4"), _LATENT),
    **dict.fromkeys(("glm5-next", "kimi-linear"), f"{_LATENT}|{_DELTA}"),
    "hy_v4": f"{_LATENT}|attn_gate",
    "minicpm3": "attn_(q_a|q_b|kv_a_mqa|kv_b)",
    "deepseek4": "attn_output_a|output",
    "gemma3n": "altup_(router|proj|unembd_proj)|per_layer_model_proj",
    "gemma4": "per_layer_model_proj",
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), "ffn_latent_(down|up)"),
}


def is_adapted_by_llama_cpp(architecture: str, name: str) -> bool:
    """`name` is that of a tensor in the base's file."""
    pattern = _UNADAPTED.get(architecture)
    return not (pattern and matches(pattern, re.sub(r"^blk\.\d+\.", "", name)))
