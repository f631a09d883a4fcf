"""Modules that only resemble a known block, and changes that a recording must notice."""

import copy
from functools import partial

import pytest
import torch
from support.decoding import decode, write_decoder
from support.tiny import relative_error, token_ids
from support.versions import CACHE
from transformers import AttentionInterface, DynamicCache
from transformers.models.llama import modeling_llama

import offload
from offload.graph import lowering

WHOLE = ("LlamaForCausalLM",)


def as_a_models_own(function):
    """As if it had come with the model, so that it is recorded and not just left alone."""
    return type(function)(function.__code__, globals() | {"__name__": "transformers_modules.odd"})


def gated(mlp, x):
    return mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x))


def extra_scale(mlp, x):
    return gated(mlp, x) * 1.01


def swapped(mlp, x):
    return mlp.down_proj(mlp.act_fn(mlp.up_proj(x)) * mlp.gate_proj(x))


def unknown_activation(mlp, x):
    return mlp.down_proj(torch.special.erfc(mlp.gate_proj(x)) * mlp.up_proj(x))


def rarely_clamped(mlp, x):
    return gated(mlp, x).clamp(-0.2, 0.2)


def branching(mlp, x):
    return gated(mlp, x) * (2 if x.sum() > 0 else 1)


def offset_norm(norm, x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + norm.weight)


def centred_norm(norm, x):
    return (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True) * norm.weight


def stateful_norm(norm, x):
    norm.calls = getattr(norm, "calls", 0) + 1
    return x * norm.weight * norm.calls / 8


@pytest.fixture
def pair(llama, reference):
    return offload.load(llama, dtype=torch.float32), copy.deepcopy(reference)


def require_the_same(pair, **options):
    assert relative_error(*(decode(model, **options) for model in pair)) < 2e-5
    return offload.stats(pair[0]).fusion


@pytest.mark.parametrize(
    ("forward", "is_fused"),
    [
        *((each, True) for each in (extra_scale, swapped, unknown_activation, rarely_clamped)),
        *((each, True) for each in (offset_norm, centred_norm)),
        (branching, False),
        (stateful_norm, False),
    ],
)
def test_a_look_alike(pair, reference, forward, is_fused):
    name = "input_layernorm" if "norm" in forward.__name__ else "mlp"
    require_the_same(pair)
    for model in pair:
        module = getattr(model.model.layers[1], name)
        known = type(module)
        module.__class__ = type(known.__name__, (known,), {"forward": as_a_models_own(forward)})
    fusion = require_the_same(pair)
    assert relative_error(decode(pair[1]), decode(reference)) > 1e-3
    assert (fusion.fused == WHOLE) == is_fused
    assert is_fused or "model.layers.0" in fusion.fused


def patch_an_instance(model):
    mlp = model.model.layers[1].mlp
    mlp.forward = partial(extra_scale, mlp)


def change_the_activation(model):
    model.model.layers[1].mlp.act_fn = torch.nn.GELU()


def change_a_number(model):
    model.model.layers[1].self_attn.scaling *= 2


def change_a_norms_weight(model):
    model.model.norm.weight.data.mul_(2)


def replace_a_norms_weight(model):
    model.model.norm.weight.data = model.model.norm.weight.data * 2


def change_a_matrix(model):
    model.model.layers[0].mlp.up_proj.weight.data.mul_(2)


def drop_a_layer(model):
    model.config.num_hidden_layers = 1


@pytest.mark.parametrize(
    "change",
    [
        *(patch_an_instance, change_the_activation, change_a_number, drop_a_layer),
        *(change_a_norms_weight, replace_a_norms_weight, change_a_matrix),
    ],
)
def test_a_change_after_fusing(pair, reference, change):
    assert require_the_same(pair).fused == WHOLE
    for model in pair:
        change(model)
    require_the_same(pair)
    assert relative_error(decode(pair[1]), decode(reference)) > 1e-3


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (modeling_llama.LlamaMLP, "forward", extra_scale),
        (modeling_llama, "rotate_half", lambda x: x.flip(-1)),
    ],
)
def test_a_patch_of_the_models_code(pair, monkeypatch, owner, name, replacement):
    before = decode(pair[0])
    monkeypatch.setattr(owner, name, replacement)
    require_the_same(pair)
    assert relative_error(decode(pair[0]), before) > 1e-3


USUAL = modeling_llama.eager_attention_forward


def sharper(module, query, *args, **kwargs):
    return USUAL(module, 2 * query, *args, **kwargs)


def sharper_when_long(module, query, keys, *args, **kwargs):
    return USUAL(module, query * (1 + (keys.shape[2] > 16)), keys, *args, **kwargs)


@pytest.mark.parametrize("function", [as_a_models_own(sharper), sharper_when_long])
def test_another_attention_keeps_its_own_code(pair, monkeypatch, function):
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", function)
    for model in pair:
        model.set_attn_implementation("eager")
    fusion = require_the_same(pair, prompt=20)
    assert "attention" in fusion.unfused
    assert "model.layers.0.mlp" in fusion.fused


def test_an_attention_that_is_registered_after_fusing(pair, request):
    assert require_the_same(pair).fused == WHOLE
    usual = AttentionInterface()["sdpa"]
    request.addfinalizer(lambda: AttentionInterface.register("sdpa", usual))
    AttentionInterface.register("sdpa", lambda m, q, *a, **k: usual(m, 3 * q, *a, **k))
    assert "attention" in require_the_same(pair).unfused


def test_a_patch_around_eager_attention_gets_its_weights(pair):
    pair[0].set_attn_implementation("eager")
    module, weights = pair[0].model.layers[0].self_attn, []

    def spying(*args, forward=module.forward, **kwargs):
        weights.append((outputs := forward(*args, **kwargs))[1].shape[-1])
        return outputs

    module.forward = spying
    decode(pair[0], prompt=5, steps=2)
    assert weights == [5, 6, 7]


def test_a_patched_helper_that_reads_a_switch(pair, monkeypatch):
    usual, switch = modeling_llama.rotate_half, []
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x if switch else usual(x))
    assert "model.layers.0.mlp" in require_the_same(pair).fused
    switch.append(1)
    require_the_same(pair)


def test_a_function_mode_is_not_recorded(pair):
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            return 2 * out if func is torch.nn.functional.silu else out

    with Doubling():
        require_the_same(pair)
    with torch.device("cpu"):
        assert require_the_same(pair).fused == WHOLE


def test_a_list_in_the_config_that_changes(tmp_path):
    reference = write_decoder(tmp_path, "gemma2").from_pretrained(tmp_path, dtype=torch.float32)
    pair, found = (offload.load(tmp_path, dtype=torch.float32), reference), []
    for model in pair:
        for kind in ("sliding_attention", "full_attention"):
            model.config.layer_types[0] = kind
            options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
            found.append(
                model.generate(token_ids(), **{CACHE: DynamicCache()}, **options).logits[-1]
            )
    assert relative_error(found[1], found[3]) < 2e-5 < relative_error(found[0], found[3])


def multiplied(table, ids):
    return torch.nn.functional.embedding((ids * 100003 + 7) % 200, table.weight)


def shifted(table, ids):
    return torch.nn.functional.embedding((ids + 2**24 - 100) % 200, table.weight)


@pytest.mark.parametrize("forward", [multiplied, shifted])
def test_large_integers_stay_exact(pair, forward):
    hashed, found = type("Hashed", (torch.nn.Embedding,), {"forward": as_a_models_own(forward)}), []
    for model in pair:
        model.model.embed_tokens.__class__ = hashed
        with torch.no_grad():
            cache = model(token_ids())[CACHE]
            steps = [
                model(torch.tensor([[n]]), **{CACHE: cache}).logits for n in (9, 10, 190, 191, 193)
            ]
        found.append(torch.cat(steps))
    assert relative_error(*found) < 2e-5
    assert offload.stats(pair[0]).fusion.fused == WHOLE


@pytest.mark.parametrize("fuse", [True, False])
def test_wrap_has_the_switch(reference, fuse):
    pair = offload.wrap(copy.deepcopy(reference), fuse=fuse), reference
    assert require_the_same(pair).fused == WHOLE * fuse


def test_a_step_that_is_wrong_is_caught_by_the_check(pair, monkeypatch):
    def lower_wrongly(name, *rest):
        return lowering.lower("clone" if name == "neg" else name, *rest)

    monkeypatch.setattr("offload.graph.tracer.lower", lower_wrongly)
    fusion = require_the_same(pair)
    assert fusion.unfused[WHOLE[0]] == "its fused form gives other values"
    assert "model.layers.0.mlp" in fusion.fused


def test_a_hook_runs_for_every_token_and_fusing_resumes(pair):
    model, seen = pair[0], []
    module = model.model.layers[1].mlp.act_fn

    def hook_at_the_third(ids, scores):
        if ids.shape[1] == 12 + 2:
            seen.append(module.register_forward_hook(lambda *_: seen.append(1)))
        return scores

    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    found = model.generate(token_ids(), logits_processor=[hook_at_the_third], **options)
    assert torch.equal(found, pair[1].generate(token_ids(), **options))
    assert seen[1:] == [1] * 3
    fusion = offload.stats(model).fusion
    assert fusion.unfused[WHOLE[0]] == "model.layers.1.mlp.act_fn has a hook"
    assert "model.layers.0" in fusion.fused
    seen[0].remove()
    assert require_the_same(pair).fused == WHOLE


@pytest.mark.parametrize("change", [change_a_norms_weight, replace_a_norms_weight, change_a_matrix])
def test_a_write_in_the_middle_of_an_answer(pair, change):
    def logits_of(model):
        def at_the_third(ids, scores):
            if ids.shape[1] == 12 + 2:
                change(model)
            return scores

        options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
        options |= {"output_logits": True, "return_dict_in_generate": True}
        return torch.cat(
            model.generate(token_ids(), logits_processor=[at_the_third], **options).logits
        )

    assert relative_error(*map(logits_of, pair)) < 1e-5


def test_a_hook_on_one_attention_leaves_the_other_layers_fused(pair):
    pair[0].model.layers[1].self_attn.register_forward_hook(lambda *_: None)
    assert "model.layers.0" in require_the_same(pair).fused


def test_an_adapter(pair):
    peft = pytest.importorskip("peft")
    require_the_same(pair)
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    for model in pair:
        torch.manual_seed(0)
        model.add_adapter(copy.deepcopy(config))
        model.eval()
    assert require_the_same(pair).fused == WHOLE


@pytest.mark.parametrize("option", ["output_attentions", "output_hidden_states"])
def test_more_outputs(pair, option):
    options = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True}
    for model in pair:
        model.set_attn_implementation("eager")
    found, expected = (model.generate(token_ids(), **options, **{option: True}) for model in pair)
    name = option.removeprefix("output_")
    torch.testing.assert_close(found[name], expected[name], atol=1e-4, rtol=1e-4)
    assert offload.stats(pair[0]).fusion.unfused[WHOLE[0]] == f"{option} is set"


def test_gradients_through_a_step(pair):
    gradients = []
    for model in pair:
        decode(model)
        with torch.no_grad():
            cache = model(token_ids())[CACHE]
        x = torch.ones(1, 1, 64, requires_grad=True)
        model(inputs_embeds=x, **{CACHE: cache}).logits.square().sum().backward()
        gradients.append(x.grad)
    assert relative_error(*gradients) < 1e-4
