"""Fused steps beside transformers, on tiny random checkpoints and on GGUF samples."""

import pytest
import torch
from support.architectures import DECODERS
from support.decoding import FAMILIES, decode, write_decoder
from support.gguf_models import sample
from support.mixtures import MIXTURES
from support.pressure import prefetch_from
from support.tiny import relative_error, token_ids
from support.versions import CACHE

import offload
from offload.kernels.isa import available_isas
from offload.kv_cache import layers as kv_layers

FLOAT32 = {"dtype": torch.float32}
# The others run as one program for the whole model.
IN_PARTS = {"bloom", "llama4_text", "mamba", "xglm", "opt", "ctrl"}
WITHOUT_STEPS = {"mpt", "openai-gpt", "rwkv"}  # they are given the whole context for each token
NAMES = sorted({*DECODERS.split(), *MIXTURES, *FAMILIES} - WITHOUT_STEPS)
QUICK = {*FAMILIES, "gpt2", "opt", "llama4_text", "qwen3_next", "granitemoe"}


def with_mask_of_new_tokens(_, args, given):
    """transformers' Mamba would repeat a token for each place in the mask."""
    return args, given | {"attention_mask": given["attention_mask"][:, -args[0].shape[1] :]}


def is_whole(model):
    return offload.stats(model).fusion.fused == (type(model).__name__,)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in NAMES]
)
def test_every_decoder(tmp_path, monkeypatch, name):
    monkeypatch.setattr(kv_layers, "PAGE_TOKENS", 4)
    monkeypatch.setattr(kv_layers, "LEAST_PAGE_TOKENS", 4)
    reference = write_decoder(tmp_path, name).from_pretrained(tmp_path, **FLOAT32)
    if name == "mamba":
        reference.register_forward_pre_hook(with_mask_of_new_tokens, with_kwargs=True)
    expected = decode(reference, steps=12)
    fused, plain = (offload.load(tmp_path, fuse=fuse, **FLOAT32) for fuse in (True, False))
    assert relative_error(decode(fused, steps=12), expected) < 2e-5
    assert relative_error(decode(plain, steps=12), expected) < 2e-5
    fusion = offload.stats(fused).fusion
    assert is_whole(fused) == (name not in IN_PARTS), str(fusion)
    assert fusion.fused
    assert not (name in FAMILIES and (fusion.in_torch or fusion.unfused)), str(fusion)
    assert str(offload.stats(plain).fusion) == "Fused: nothing.\nNot the model: fuse is off."


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "deepseek_v3"])
def test_bfloat16_is_as_near_as_transformers_is(tmp_path, name):
    """Every expert is chosen, so that no rounding changes the routing."""
    everyone = {"num_experts_per_tok": 8, "n_group": 1} if name in MIXTURES else {}
    model_class = write_decoder(tmp_path, name, **everyone)
    exact, theirs = (
        decode(model_class.from_pretrained(tmp_path, dtype=dtype))
        for dtype in (torch.float32, torch.bfloat16)
    )
    ours = decode(model := offload.load(tmp_path, dtype=torch.bfloat16))
    assert is_whole(model)
    assert (ours - exact).norm() < 1.5 * (theirs - exact).norm()


@pytest.mark.parametrize("isa", [each for each in available_isas() if each != "torch"])
def test_every_isa(monkeypatch, mixture, isa):
    monkeypatch.setenv("OFFLOAD_ISA", isa)
    model = offload.load(mixture[0], **FLOAT32)
    assert relative_error(decode(model), decode(mixture[1])) < 2e-5
    assert is_whole(model)
    assert offload.stats(model).kernels == isa


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
def test_a_gguf(tmp_path, name):
    path = sample(tmp_path, name)
    fused, plain = (offload.load(path, fuse=fuse, **FLOAT32) for fuse in (True, False))
    assert relative_error(decode(fused), decode(plain)) < 2e-5
    assert is_whole(fused)


def test_while_weights_and_experts_stream(streaming, slots, mixture):
    slots(12)
    fused, plain = (offload.load(mixture[0], fuse=fuse, **FLOAT32) for fuse in (True, False))
    for model in (fused, plain):
        prefetch_from(model, 0)
        assert relative_error(decode(model, 1, steps=20), decode(mixture[1], 1, steps=20)) < 2e-5
    assert is_whole(fused)
    ours, theirs = offload.stats(fused), offload.stats(plain)
    assert ours.hit_rate < 0.9
    assert ours.experts.prefetches > theirs.experts.prefetches / 2 > 0


def test_the_counters_count_as_before(mixture):
    found = []
    for fuse in (True, False):
        decode(model := offload.load(mixture[0], fuse=fuse, **FLOAT32))
        stats = offload.stats(model)
        found.append((stats.passes, stats.kernel_bytes, stats.experts.uses, stats.hit_rate))
    assert found[0] == found[1]


def test_rotary_embeddings_that_change_with_the_length(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model_class = write_decoder(tmp_path, "llama", rope_parameters=rope, max_position_embeddings=8)
    model = offload.load(tmp_path, **FLOAT32)
    expected = decode(model_class.from_pretrained(tmp_path, **FLOAT32))
    assert relative_error(decode(model), expected) < 2e-5
    assert "model.layers.1" in offload.stats(model).fusion.fused


def test_a_context_of_several_pages(llama, reference):
    model = offload.load(llama, **FLOAT32)
    for batch in (1, 3, 1):
        sizes = {"batch": batch, "prompt": 510, "steps": 4}
        assert relative_error(decode(model, **sizes), decode(reference, **sizes)) < 2e-5
        assert is_whole(model)


@torch.no_grad()
def test_a_result_outlives_the_next_step(llama):
    model, ids = offload.load(llama, **FLOAT32), token_ids()
    cache = model(ids)[CACHE]
    first = model(ids[:, :1], **{CACHE: cache}).logits
    kept = first.clone()
    model(ids[:, 1:2], **{CACHE: cache})
    assert is_whole(model)
    assert torch.equal(first, kept)
