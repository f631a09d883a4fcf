"""The same answer as transformers on the CPU, with weights in every place at once."""

import pytest
import torch
from support.architectures import CASES, text
from support.tiny import relative_error, write_tiny

import offload


@pytest.mark.parametrize(
    ("name", "auto", "settings", "make_inputs"),
    [
        pytest.param(*case, id=case[0], marks=[pytest.mark.slow] * bool(index % 6))
        for index, case in enumerate(CASES)
    ],
)
@torch.no_grad()
def test_same_answer(tmp_path, request, gpu, force, name, auto, settings, make_inputs):
    model_class = write_tiny(tmp_path, name, auto, **settings)
    reference, inputs = model_class.from_pretrained(tmp_path, dtype=torch.float32), make_inputs()
    expected = reference(**inputs)[0]

    def check(model):
        ours = model(**inputs)[0]
        start = 5 if make_inputs is text else 0  # what is computed at padding is arbitrary
        assert relative_error(ours[:, start:], expected[:, start:]) < 1e-4
        return offload.stats(model)

    resident = offload.load(tmp_path, dtype=torch.float32)
    assert resident.device == gpu.device
    stats = check(resident)
    assert (stats.kernel_bytes, stats.link_bytes) == (0, 0)
    if stats.experts:  # the host must learn each layer's choice
        assert (stats.experts.vram_hit_rate, stats.syncs) == (1, 2)
    else:
        assert (stats.resident_bytes, stats.syncs) == (0, 0)

    request.getfixturevalue("streaming")
    force(seed=len(name), holds_activations=False)
    check(helped := offload.load(tmp_path, dtype=torch.float32))
    assert helped.device.type == "cpu"

    force(seed=sum(name.encode()))
    model = offload.load(tmp_path, dtype=torch.float32)
    stats = check(model)
    assert stats.link_bytes + stats.kernel_bytes > 0 or name == "resnet"  # it has no matmuls
    if model.can_generate():
        options = {"max_new_tokens": 3, "do_sample": False}
        assert torch.equal(
            model.generate(**inputs, **options), reference.generate(**inputs, **options)
        )
