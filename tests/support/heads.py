"""Tiny models with draft heads, stored as their publishers store them."""

import copy
import json
import lzma
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.causal_lms import OVERRIDES, small_settings
from support.gguf_cases import fill_by_name
from support.gguf_models import SAMPLES, tiny_model, with_known_weights
from support.qwen4 import tiny_qwen4
from support.tiny import write_tiny
from support.versions import require_type
from transformers import modeling_layers

from offload.decoding.speculation.head import HeadDrafter
from offload.loading import inspection

_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_SETTINGS = dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), _HYBRID)
_SETTINGS |= {each: {"first_k_dense_replace": 1} for each in ("deepseek_v3", "glm4_moe")}
_SETTINGS |= {
    each: {"num_hidden_layers": 4, "mlp_layer_types": ["dense", "dense", "dense", "sparse"]}
    for each in ("deepseek_v32", "glm4_moe_lite", "glm_moe_dsa")
}


def require_mtp():
    if not hasattr(modeling_layers, "MtpLayer"):
        pytest.skip("this transformers has no MTP modules")


def write_with_head(folder, model_type, **overrides):
    """Large embeddings decide much of the next token, so an untrained head is often right."""
    require_mtp()
    require_type(model_type)
    own = {"num_hidden_layers": 2} | _SETTINGS[model_type] if model_type in _SETTINGS else {}
    settings = OVERRIDES.get(model_type, {}) | own | overrides
    if "qwen4" in model_type or model_type in ("deepseek_v32", "glm_moe_dsa"):
        settings["indexer_n_heads" if "qwen4" in model_type else "index_n_heads"] = 24
    write_tiny(folder, model_type, dtype=torch.float32, refine=small_settings, **settings)
    tensors = load_file(folder / "model.safetensors")
    next(each for name, each in tensors.items() if "embed_tokens" in name).mul_(12)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    add_head(folder)
    return folder


def add_head(folder, by_name=False):
    """Its layer is a changed copy of the model's last. `by_name` gives values that compress."""
    tensors, config = load_file(folder / "model.safetensors"), _read_config(folder)
    size, count = config["hidden_size"], config["num_hidden_layers"]
    is_qwen, streams = config["model_type"].startswith("qwen"), config.get("hc_count")
    generator = torch.Generator().manual_seed(1)

    def near(values, spread):
        return values + spread * torch.randn(values.shape, generator=generator)

    def copied(own, new):
        found = {new + k.partition(own)[2]: v for k, v in tensors.items() if own in k}
        return {name: near(each, 0.02) for name, each in found.items()}

    one = torch.zeros(size) if is_qwen else torch.ones(size)
    of_token, of_state = near(torch.eye(size), 0.01), near(torch.zeros(size, size), 0.03)
    if streams:
        head = copied("hyper_connection_mixer.", "hyper_connection_mixer.")
        head |= {"fc_embedding.weight": of_token, "fc_hidden.weight": of_state}
    else:
        head = {"fc.weight" if is_qwen else "eh_proj.weight": torch.cat([of_token, of_state], 1)}
        head["norm.weight" if is_qwen else "shared_head.norm.weight"] = near(one, 0.1)
    norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden") if is_qwen else ("enorm", "hnorm")
    for name, repeats in zip(norms, (1, streams or 1), strict=True):
        head[f"{name}.weight"] = near(one.repeat(repeats), 0.1)
    head |= copied(f".layers.{count - 1}.", "layers.0." if is_qwen else "")
    if by_name:
        fill_by_name(head)
    if not is_qwen:
        head["embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        head["shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    prefix = "mtp." if is_qwen else f"model.layers.{count}."
    tensors |= {prefix + name: each for name, each in head.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config["mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers"] = 1
    (folder / "config.json").write_text(json.dumps(config))


def write_sampled(folder, name):
    """Writes the model from which make_head_samples.py has made a GGUF."""
    if name == "glm4_moe_lite":
        settings = tiny_model("deepseek_v3").config.to_dict()
        dropped = ("model_type", "rope_parameters", "head_dim", "qk_head_dim")
        config = transformers.Glm4MoeLiteConfig(
            **{k: v for k, v in settings.items() if k not in dropped}
        )
        model = with_known_weights(transformers.AutoModelForCausalLM.from_config(config))
    else:
        model = tiny_qwen4() if name == "qwen4exp" else tiny_model(name)
    model.save_pretrained(folder)
    add_head(folder, by_name=True)
    return folder


def head_sample(folder, name, kind="F32"):
    if not name.startswith("eagle3"):
        require_mtp()
    path = folder / f"{name}-{kind}.gguf"
    path.write_bytes(lzma.decompress((SAMPLES / "heads" / f"{path.name}.xz").read_bytes()))
    return path


def _read_config(folder):
    return json.loads((folder / "config.json").read_text())


def reference_head(folder):
    """Returns the model, and the head as transformers' `use_mtp` loads it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    own = model.config
    model.config = config = copy.deepcopy(own)
    config.num_mtp_layers, config.mtp_mlp_layer_types = 1, ["sparse"]
    config.mtp_layer_types = (getattr(config, "layer_types", None) or [])[-1:]
    model._keys_to_ignore_on_load_unexpected = [r"^mtp", rf"layers\.{own.num_hidden_layers}\."]
    head = modeling_layers.MtpModel.from_pretrained(model).eval()
    if own.model_type == "glm_moe_dsa":  # Its layer also returns the keys that it chose.
        head.layers[0].mtp_block.register_forward_hook(lambda *given: given[-1][0])
    return model, head


@torch.no_grad()
def reference_logits(folder, ids, first=1, without=None):
    """Returns the head's logits after each token from the `first` on, by its position."""
    model, head = reference_head(folder)
    streams = {"tie_last_hidden_states": False} if hasattr(model.config, "hc_count") else {}
    states = model(ids, output_hidden_states=True, **streams).hidden_states[-1]
    places = torch.tensor([each for each in range(first, ids.shape[1]) if each != without])
    cache = None if streams else transformers.DynamicCache(config=head.config)
    normed = head.forward_layer(0, states[:, places - 1], places[None], cache, ids[:, places])
    return dict(zip(places.tolist(), model.lm_head(normed)[0], strict=True))


def draft_in_float32(monkeypatch):
    """A quantized head would otherwise round its activations, whatever its target's dtype."""
    usual = inspection._options_of_draft
    monkeypatch.setattr(
        inspection, "_options_of_draft", lambda e: replace(usual(e), dtype="float32")
    )


def record_logits(monkeypatch):
    """Returns a dictionary that gets the head's logits after the root of each tree, by position."""
    found, catch_up = {}, HeadDrafter._catch_up

    def recording(drafter):
        if output := catch_up(drafter):
            found[len(drafter._text) - 1] = output.logits.float().cpu()
        return output

    monkeypatch.setattr(HeadDrafter, "_catch_up", recording)
    return found


def worst_error(found, expected):
    assert len(found) > 3
    pairs = [(ours, expected[place][: len(ours)]) for place, ours in found.items()]
    return max(((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in pairs)
