"""Tiny models with sparse attention, whose budgets are far below the length of a test's prompt."""

import pytest
import torch
import transformers
from support.causal_lms import OVERRIDES, small_settings
from support.tiny import tiny_config
from support.versions import require_type
from transformers import cache_utils

# Those whose selection and attention are both offload's.
TAKEN_OVER = (
    *("qwen4_moe_text", "glm_moe_dsa", "deepseek_v32", "qwen4_text", "qwen4_exp_text"),
    *("glm5_next", "axk2", "hy_v4", "mistral_large4", "dots3_note_text"),
)
OTHERS = ("deepseek_v4", "minimax_m3_vl_text", "kolibri1_1", "mistral_large4 sharing")
_QUICK = ("qwen4_moe_text",)
_WITH_VISION = ("glm5_next", "mistral_large4")
_FOUR_LAYERS = {
    "num_hidden_layers": 4,
    "indexer_types": ["full", "full", "full", "shared"],
    "no_rope_layers": [1, 1, 0, 0],
    **dict.fromkeys(("layer_types", "mlp_layer_types")),
}
_SETTINGS = {
    "glm_moe_dsa": {"indexer_types": ["full", "shared"] * 2},
    "glm5_next": {"qk_rope_head_dim": 0, "head_dim": 0, "index_kpool": 4},
    "mistral_large4": _FOUR_LAYERS | {"kv_source_layers": [0, 1, 2, 3]},
    "mistral_large4 sharing": _FOUR_LAYERS | {"kv_source_layers": [0, 0, 2, 2]},
    "deepseek_v4": {"index_topk": 3},  # It counts groups.
    "minimax_m3_vl_text": {
        "index_n_heads": 2,
        "layer_types": ["full_attention", "indexed_attention"] * 2,
    },
    "kolibri1_1": {"index_n_heads": 2},
}


def cases(names):
    slow = pytest.mark.slow
    return [each if each in _QUICK else pytest.param(each, marks=slow) for each in names]


def write_indexed(folder, case, heads=24):
    """Returns the reference. A case's name starts with its model type.

    With few `heads`, many scores tie at zero, and which of them win depends on a pass's length."""
    if not hasattr(cache_utils, "DynamicCompressedLayer"):
        pytest.skip("this transformers has no cache layer for indexers")
    require_type(name := case.split()[0])
    own = {"indexer_n_heads" if "qwen4" in name else "index_n_heads": heads}
    settings = OVERRIDES.get(name, {}) | own | _SETTINGS.get(case, {})
    auto = transformers.AutoModelForCausalLM
    if name in _WITH_VISION:
        auto, settings = transformers.AutoModelForImageTextToText, {"text_config": settings}
    torch.manual_seed(0)
    model = auto.from_config(tiny_config(name, small_settings, **settings))
    for each in model.parameters():
        each.data.add_(torch.randn_like(each), alpha=0.2 if each.ndim < 2 else 0.05)
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder, dtype=torch.float32)
