"""Files that llama.cpp wrote, against the transformers models that they were made from."""

import pytest
import torch
from support.gguf_models import FAMILIES, NEED_CONFIG, dequantize, rewrite, sample, tiny_model
from support.tiny import relative_error, token_ids

import offload

FLOAT32 = {"dtype": torch.float32}
GREEDY = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "eos_token_id": 2}


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family(name, tmp_path, streaming, slots, caplog):
    slots(3)
    reference, options, ids = tiny_model(name), dict(FLOAT32), token_ids(1, 40)
    if name in NEED_CONFIG:
        reference.config.save_pretrained(tmp_path / "base")
        options["config"] = tmp_path / "base"
    model = offload.load(sample(tmp_path, name), **options)
    assert relative_error(model(ids).logits, reference(ids).logits) < 2e-5
    assert torch.equal(
        model.generate(ids[:, :5], **GREEDY), reference.generate(ids[:, :5], **GREEDY)
    )
    for key, expected in reference.state_dict().items():
        torch.testing.assert_close(model.state_dict()[key] + 0, expected, msg=key)

    path = sample(tmp_path, name, "MXFP4_MOE" if name == "gpt_oss" else "Q4_K_M")
    packed = offload.load(path, **options)
    expanded = offload.load(rewrite(path, tmp_path / "expanded.gguf", dequantize), **options)
    for tokens in (ids, ids[:, :1]):
        assert relative_error(packed(tokens).logits, expanded(tokens).logits) < 2e-5
    assert offload.stats(packed).weight_bytes < offload.stats(expanded).weight_bytes
    has_experts = any("experts.down_proj" in key for key in reference.state_dict())
    assert bool(offload.stats(packed).experts) == has_experts
    assert not [each for each in caplog.records if each.name == "offload"]
