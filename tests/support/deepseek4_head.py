"""A tiny DeepSeek-V4 with an MTP head, under the names that DeepSeek publishes, and a reference.

transformers has no such head. The reference runs transformers' own layer, and joins the token to
the streams as llama.cpp's graph does.
"""

import copy

import torch
import transformers
from safetensors.torch import load_file, save_file
from support.gguf_cases import case_model, case_of, fill_by_name
from support.heads import require_mtp
from support.versions import require_type
from torch.nn.functional import rms_norm

PREFIX = "mtp.0."
_JOINING = ("e_proj.weight", "h_proj.weight", "enorm.weight", "hnorm.weight")


def write_deepseek4(folder, is_published=False):
    """Returns the model and its head's tensors. A published one has its experts in FP4."""
    require_mtp()
    require_type("deepseek_v4")
    (model := case_model("deepseek_v4")).save_pretrained(folder)
    tensors, size = load_file(folder / "model.safetensors"), model.config.hidden_size
    shapes = {name: (size, size) if "proj" in name else (size,) for name in _JOINING}
    shapes["norm.weight"] = (size,)
    for name, each in tensors.items():
        name = name.removeprefix("model.").replace("hc_head.hc_", "hc_head_")
        # The first layer has only a window, and the second routes by state.
        layer = "layers.1." if "ffn" in name else "layers.0."
        if name.startswith((layer, "hc_head_")):
            shapes[name.removeprefix(layer).replace("attn.norm.", "attn.kv_norm.")] = each.shape
    head = {name: torch.empty(shape) for name, shape in shapes.items()}
    fill_by_name(head)
    for name in _JOINING[:2]:  # The converter makes these Q8_0, which holds such values exactly.
        head[name] = head[name].sign() * 127 / 1024
    tensors |= {PREFIX + name: each for name, each in head.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if is_published:
        case_of("deepseek_v4").publish(folder)
    return model, head


@torch.no_grad()
def reference_logits(model, head, ids, line=()):
    """Returns the head's logits after each token but the first, and then along a drafted `line`."""
    config, streams = copy.deepcopy(model.config), []
    config.num_hidden_layers = 1
    config.layer_types, config.mlp_layer_types = ["sliding_attention"], ["moe"]
    weights = {
        name if name.startswith(("norm", "hc_head")) else f"layers.0.{name}": each
        for name, each in head.items()
        if name not in _JOINING
    }
    weights |= {
        "embed.weight": model.model.embed_tokens.weight,
        "head.weight": model.lm_head.weight,
    }
    own, report = transformers.DeepseekV4ForCausalLM.from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())

    def norm(x, name):
        return rms_norm(x, x.shape[-1:], head[name], config.rms_norm_eps)

    def join(_, args):
        tokens = norm(args[0], "enorm.weight") @ head["e_proj.weight"].T
        return (tokens + norm(before, "hnorm.weight") @ head["h_proj.weight"].T,)

    def run(which, tokens):
        with which.model.hc_head.register_forward_pre_hook(lambda _, args: streams.append(args[0])):
            return which(tokens).logits[0]

    run(model, ids)
    own.model.layers[0].register_forward_pre_hook(join)
    tokens, before = ids[:, 1:], streams[0][:, :-1]
    logits = run(own, tokens)
    for token in line:
        tokens = torch.cat([tokens, torch.tensor([[token]])], 1)
        before = torch.cat([before, streams[-1][:, -1:]], 1)
        logits = run(own, tokens)
    return logits
