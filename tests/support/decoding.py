"""Decoding given tokens one at a time, so that a tie cannot send two models different ways."""

import torch
from support.mixtures import MIXTURES, write_mixture
from support.tiny import token_ids, write_tiny

import offload
from offload.integrations.keywords import CACHE_NAMES

_BOTH_KINDS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {},
    "mistral": {"sliding_window": 8},
    "mixtral": {},
    "gemma": {},
    "gemma2": _BOTH_KINDS | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": _BOTH_KINDS,
    "gpt_oss": {"sliding_window": 8},
    "glm4": {},
    "glm4_moe": {},
    "deepseek_v2": {},
    "deepseek_v3": {},
}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
HYBRIDS = {
    "qwen3_5_text": _LINEAR,
    "qwen3_next": _LINEAR | {"num_hidden_layers": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "qwen3_5_moe_text": _LINEAR | {"num_hidden_layers": 2},
    "nemotron_h": {},
    "olmo_hybrid": {},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
}


def write_decoder(folder, name, **overrides):
    """Returns the class."""
    write = write_mixture if name in MIXTURES else write_tiny
    return write(folder, name, **(FAMILIES | HYBRIDS).get(name, {}) | overrides)


def is_one_program(model):
    """Whether the latest token was one recording, which left no operator to torch."""
    fusion = offload.stats(model).fusion
    return fusion.fused == (type(model).__name__,) and not fusion.in_torch


@torch.no_grad()
def decode(model, batch=2, prompt=6, steps=8, between=lambda step: None, **options):
    """The logits after the prompt and after each step. The last sequence of several is padded."""
    ids = (token_ids(batch, prompt + steps) % 190 + 4).to(model.device)
    mask = torch.ones_like(ids)
    mask[1:][-1:, :3] = 0
    kwargs = {"attention_mask": mask[:, :prompt], "use_cache": True, **options}
    output = model(ids[:, :prompt], **kwargs)
    logits = [output.logits[:, -1]]
    for end in range(prompt + 1, prompt + steps + 1):
        between(end - prompt - 1)
        kwargs |= {name: output[name] for name in output if name in CACHE_NAMES}
        output = model(ids[:, end - 1 : end], **kwargs | {"attention_mask": mask[:, :end]})
        logits.append(output.logits[:, -1])
    return torch.stack(logits).float().cpu()
