"""PEFT's prefix and prompt tuning, whose trained tensors lie outside the model."""

import peft
import pytest
import torch
from support.tiny import token_ids, write_tiny
from support.training import FLOAT32, assert_same_weights, batch, ours, plain, torchs, train

import offload


def tuned(model, kind, **options):
    torch.manual_seed(1)
    config = kind(task_type="CAUSAL_LM", num_virtual_tokens=4, **options)
    return peft.get_peft_model(model, config).train()


@pytest.mark.parametrize(
    ("name", "settings", "kind", "options"),
    [
        ("llama", {}, peft.PrefixTuningConfig, {}),
        ("gemma2", {"sliding_window": 8}, peft.PrefixTuningConfig, {"prefix_projection": True}),
        ("llama", {}, peft.PromptTuningConfig, {}),
    ],
)
def test_the_updates_and_answers_are_those_on_a_plain_model(
    name, settings, kind, options, tmp_path
):
    write_tiny(tmp_path, name, **settings)
    models = [
        tuned(e, kind, **options) for e in (offload.load(tmp_path, **FLOAT32), plain(tmp_path))
    ]
    torch.testing.assert_close(train(models[0], ours), train(models[1], torchs), atol=1e-4, rtol=0)
    assert_same_weights(*models, 1e-4)
    ids = token_ids(2)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 5}
    assert torch.equal(*(each.eval().generate(**inputs, do_sample=False) for each in models))


def test_blocks_are_recomputed_after_a_prefix(llama):
    model, calls = tuned(offload.load(llama), peft.PrefixTuningConfig), []
    model.base_model.model.layers[0].self_attn.register_forward_hook(lambda *_: calls.append(1))
    model(**batch(0)).loss.backward()
    assert len(calls) == 2
