"""Hot neurons in VRAM, and the others streamed to it or run by the CPU."""

import copy

import pytest
import torch
from support.decoding import decode
from support.profiles import mask_llama, write_profile
from support.tiny import relative_error, write_tiny

import offload

FLOAT32 = {"dtype": torch.float32}


@pytest.mark.parametrize("holds_activations", [True, False])
@pytest.mark.parametrize("activation", ["silu", "relu"])
def test_the_split_loses_nothing(gpu, force, streaming, tmp_path, activation, holds_activations):
    model_class = write_tiny(tmp_path, hidden_act=activation, mlp_bias=True)
    profile = write_profile(tmp_path, tmp_path / "p")
    force(resident=0.4, streamed=0.3, holds_activations=holds_activations)
    model = offload.load(tmp_path, profile=profile, **FLOAT32)
    expected = decode(model_class.from_pretrained(tmp_path, **FLOAT32), batch=1, steps=4)
    assert relative_error(decode(model, batch=1, steps=4), expected) < 1e-4
    stats = offload.stats(model)
    assert stats.gpu_kernel_bytes
    assert stats.kernel_bytes


@pytest.mark.parametrize("resident", [0, 0.4, 1])
def test_sparsity(gpu, force, streaming, llama, reference, profile, resident):
    force(resident=resident)
    model = offload.load(llama, profile=profile, sparsity=0.5, **FLOAT32)
    expected = decode(mask_llama(copy.deepcopy(reference), profile, 50), batch=1, steps=4)
    assert relative_error(decode(model, batch=1, steps=4), expected) < 1e-4
