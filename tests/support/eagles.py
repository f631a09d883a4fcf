"""Tiny EAGLE-3 drafters, and their formulas written out in plain torch."""

import json

import torch
import transformers
from safetensors.torch import save_file
from support.gguf_cases import fill_by_name
from support.tiny import VOCABULARY, write_tiny
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

SIZE, HEADS, KEY_HEADS, HEAD_SIZE, LAYERS = 64, 4, 2, 16, 8
TOKENS = torch.arange(0, VOCABULARY, 2)  # the drafter's own vocabulary
CONFIG = {"model_type": "llama", "hidden_size": SIZE, "intermediate_size": 96, "rms_norm_eps": 1e-5}
CONFIG |= {"num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS, "num_hidden_layers": 1}
CONFIG |= {"vocab_size": VOCABULARY, "rope_theta": 500.0, "max_position_embeddings": 16}
UNUSUAL = {"norm_before_residual": True, "norm_before_fc": True}
UNUSUAL |= {"eagle_aux_hidden_state_layer_ids": [1, 3, 7]}
# The layer's name, the settings and the type of each GGUF that make_head_samples.py has made.
SAMPLED = {"eagle3": ("midlayer", {}, "f32"), "eagle3-normed": ("layers.0", UNUSUAL, "q8_0")}


def write_target(folder):
    write_tiny(folder, dtype=torch.float32, num_hidden_layers=LAYERS)
    return folder


def write_eagle(folder, layer="midlayer", **settings):
    shapes = {"fc": (SIZE, 3 * SIZE), "lm_head": (len(TOKENS), SIZE), "norm": (SIZE,)}
    inner = {f"self_attn.{each}_proj": (KEY_HEADS * HEAD_SIZE, 2 * SIZE) for each in "kv"}
    inner |= {"self_attn.q_proj": (SIZE, 2 * SIZE)}
    inner |= {"self_attn.o_proj": (SIZE, SIZE), "mlp.down_proj": (SIZE, 96)}
    inner |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (96, SIZE))
    inner |= dict.fromkeys(("hidden_norm", "input_layernorm", "post_attention_layernorm"), (SIZE,))
    shapes |= {"input_norm": (3 * SIZE,)} if settings.get("norm_before_fc") else {}
    weights = {name: torch.empty(shape) for name, shape in (shapes | inner).items()}
    fill_by_name(weights)
    # Q8_0 holds such matrices exactly.
    weights = {
        k: each.sign() * 127 / 1024 if each.ndim == 2 else each for k, each in weights.items()
    }
    tensors = {
        f"{layer}.{k}.weight" if k in inner else f"{k}.weight": v for k, v in weights.items()
    }
    tensors |= {"d2t": TOKENS - torch.arange(len(TOKENS)), "t2d": torch.arange(VOCABULARY) % 2 == 0}
    save_file(tensors, folder / "model.safetensors")
    own = CONFIG if layer == "midlayer" else {"transformer_layer_config": CONFIG}
    own = own | {"draft_vocab_size": len(TOKENS), "architectures": ["LlamaForCausalLMEagle3"]}
    own |= settings
    (folder / "config.json").write_text(json.dumps(own))
    return weights


@torch.no_grad()
def reference(target, weights, settings, ids, line=()):
    """Returns the logits after each token but the first, and then those of a drafted `line`."""
    model = transformers.AutoModelForCausalLM.from_pretrained(target)
    inputs = model(ids, output_hidden_states=True).hidden_states
    layers = settings.get("eagle_aux_hidden_state_layer_ids", [2, LAYERS // 2, LAYERS - 3])

    def norm(x, name):
        return rms_norm(x, x.shape[-1:], weights[name], 1e-5)

    def rotated(x):
        angles = torch.arange(x.shape[1])[:, None] / 500 ** (torch.arange(8) / 8)
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(()), angles)
        return torch.cat([turned.real, turned.imag], -1)

    def layer(tokens, states):
        normed = norm(states, "hidden_norm")
        x = torch.cat([norm(model.model.embed_tokens(tokens), "input_layernorm"), normed], -1)
        q, k, v = (x @ weights[f"self_attn.{each}_proj"].T for each in "qkv")
        q, k, v = (each.unflatten(-1, (-1, HEAD_SIZE)).transpose(0, 1) for each in (q, k, v))
        seen = scaled_dot_product_attention(
            rotated(q), rotated(k), v, is_causal=True, enable_gqa=True
        )
        x = normed if settings.get("norm_before_residual") else states
        x = x + seen.transpose(0, 1).flatten(1) @ weights["self_attn.o_proj"].T
        y = norm(x, "post_attention_layernorm")
        y = silu(y @ weights["mlp.gate_proj"].T) * (y @ weights["mlp.up_proj"].T)
        return x + y @ weights["mlp.down_proj"].T

    states = torch.cat([inputs[each][0, :-1] for each in layers], -1)
    states = norm(states, "input_norm") if settings.get("norm_before_fc") else states
    tokens, states = ids[0, 1:], states @ weights["fc"].T
    for token in line:
        states = torch.cat([states, layer(tokens, states)[-1:]])
        tokens = torch.cat([tokens, torch.tensor([token])])
    return norm(layer(tokens, states), "norm") @ weights["lm_head"].T
