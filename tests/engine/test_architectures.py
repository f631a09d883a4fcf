"""The same answer as transformers, on tiny random checkpoints that it wrote."""

import pytest
import torch
from support.architectures import CASES, text
from support.pressure import split_prompts
from support.tiny import relative_error, write_tiny

import offload


@pytest.mark.parametrize(
    ("name", "auto", "settings", "make_inputs"), CASES, ids=[case[0] for case in CASES]
)
@torch.no_grad()
def test_same_answer(tmp_path, request, monkeypatch, name, auto, settings, make_inputs):
    model_class = write_tiny(tmp_path, name, auto, **settings)
    reference, inputs = model_class.from_pretrained(tmp_path, dtype=torch.float32), make_inputs()
    expected = reference(**inputs)[0]

    def error(model):
        ours = model(**inputs)[0]
        if make_inputs is text:  # what is computed at padding is arbitrary
            return relative_error(ours[:, 5:], expected[:, 5:])
        return relative_error(ours, expected)

    resident = offload.load(tmp_path, dtype=torch.float32)
    assert type(resident) is model_class
    assert error(resident) < 1e-4
    assert offload.stats(resident).hit_rate == 1

    least = offload.plan(tmp_path, dtype=torch.float32).least_budget_bytes
    request.getfixturevalue("streaming")
    model = offload.load(tmp_path, dtype=torch.float32, ram=int(least * 1.02))
    assert error(model) < 1e-4
    assert offload.stats(model).hit_rate < 0.8

    split_prompts(monkeypatch)
    assert error(model) < 1e-4
    if model.can_generate():
        options = {"max_new_tokens": 4, "do_sample": False}
        assert torch.equal(
            model.generate(**inputs, **options), reference.generate(**inputs, **options)
        )

    model.save_pretrained(tmp_path / "saved")
    assert error(model_class.from_pretrained(tmp_path / "saved", dtype=torch.float32)) < 1e-5
