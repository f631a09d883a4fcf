"""A tiny model of each hybrid whose recurrent layers take several tokens after a state."""

import pytest
import torch
from support.causal_lms import write_causal_lm
from support.indexers import TAKEN_OVER, write_indexed
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from offload.activations.context import CONTINUING

QUICK = ("qwen3_5_moe_text", "qwen4_moe_text", "falcon_h1")
KNOWN = [each for each in CONTINUING if each in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]
KNOWN += ["glm5_next"]  # It comes only with its vision tower.
FORGETFUL = ("mamba", "falcon_mamba", "jamba", "zamba")  # offload continues their scans.
KNOWN += FORGETFUL
CASES = [pytest.param(each, marks=() if each in QUICK else pytest.mark.slow) for each in KNOWN]


def write_hybrid(folder, name):
    """Returns the reference."""
    if name in TAKEN_OVER:
        return write_indexed(folder, name)
    return write_causal_lm(folder, name).from_pretrained(folder, dtype=torch.float32)
