"""Where no layer changes the residual, a prediction of the next layer's experts must be exact."""

import pytest
import torch
import transformers
from support.causal_lms import write_causal_lm
from support.decoding import is_one_program
from support.pressure import prefetch_from
from support.tiny import token_ids

import offload
from offload.experts.runner import ExpertRunner

OUTPUTS = ("o_proj", "o_b_proj", "out_proj", "down_proj", "fc2_latent_proj", "ple.value_proj")
SETTINGS = {
    "qwen4_moe_text": {},
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "hash_moe", "moe", "moe"]},
    "nemotron_h": {"moe_latent_size": 32, "layers_block_type": ["full_attention", *["moe"] * 3]},
    "afmoe": {},
    "longcat_flash": {},
}


def write_idle_mixture(folder, name):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {name}")
    kind = write_causal_lm(folder, name, lambda _: SETTINGS[name])
    model = kind.from_pretrained(folder, dtype=torch.float32)
    for key, tensor in model.state_dict().items():
        if any(each in key for each in OUTPUTS):
            tensor.zero_()
        elif key.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 8).topk(tensor.shape[1]).indices)
        elif "input_mix_weight" in key:  # Each layer reads the streams in a way of its own.
            tensor.mul_(10)
    model.save_pretrained(folder / "idle")
    return folder / "idle", model


@pytest.mark.parametrize("fuse", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SETTINGS)
def test_each_kind_of_router_is_predicted(tmp_path, monkeypatch, slots, name, fuse):
    folder, reference = write_idle_mixture(tmp_path, name)
    slots(6)
    model = offload.load(folder, dtype=torch.float32, fuse=fuse)
    prefetch_from(model, 0.5)
    in_python, run = [], ExpertRunner.run
    monkeypatch.setattr(ExpertRunner, "run", lambda *given: in_python.append(1) or run(*given))
    options = {"max_new_tokens": 20, "min_new_tokens": 20, "no_repeat_ngram_size": 1}
    ids = token_ids(1, 1) % 190 + 4
    assert torch.equal(model.generate(ids, **options), reference.generate(ids, **options))
    experts = offload.stats(model).experts
    assert experts.prefetches >= 10
    if fuse and is_one_program(model):
        assert len(in_python) < 10  # Only the first token or two return to Python for experts.
    if name != "longcat_flash":  # Its experts that only pass their input on change the residual.
        assert experts.prefetch_hits == experts.prefetches
