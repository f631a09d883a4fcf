"""Tiny models with sparse attention, whose budgets are far below the length of a test's prompt."""

import pytest
import torch
from support.causal_lms import write_causal_lm
from support.versions import require_type
from transformers import cache_utils

# Those whose selection and attention are both offload's.
TAKEN_OVER = (
    *("qwen4_moe_text", "glm_moe_dsa", "deepseek_v32", "qwen4_text", "qwen4_exp_text"),
    *("glm5_next_text", "axk2", "hy_v4", "mistral_large4_text", "dots3_note_text"),
)
OTHERS = ("deepseek_v4", "minimax_m3_vl_text", "kolibri1_1")
_QUICK = ("qwen4_moe_text", "glm_moe_dsa")


def cases(names):
    slow = pytest.mark.slow
    return [each if each in _QUICK else pytest.param(each, marks=slow) for each in names]


def write_indexed(folder, name):
    """Returns the reference. With few heads, many of an indexer's scores would tie at zero."""
    if not hasattr(cache_utils, "DynamicCompressedLayer"):
        pytest.skip("this transformers has no cache layer for indexers")
    require_type(name)
    kind = write_causal_lm(folder, name)
    config = kind.config_class.from_pretrained(folder)
    if name in TAKEN_OVER or name == "deepseek_v4":
        config.update({e: 24 for e in ("indexer_n_heads", "index_n_heads") if hasattr(config, e)})
    if name == "deepseek_v4":
        config.index_topk = 3  # It counts groups.
    if name == "glm_moe_dsa":
        config.indexer_types = ["full", "shared"] * (config.num_hidden_layers // 2)
    if name == "glm5_next_text":
        config.index_kpool = 4
    torch.manual_seed(0)
    model = kind(config)
    for each in model.parameters():
        each.data.add_(torch.randn_like(each), alpha=0.2 if each.ndim < 2 else 0.05)
    model.save_pretrained(folder)
    return kind.from_pretrained(folder, dtype=torch.float32)
