"""Recurrent layers run on our kernels where those match the model's code, and only there."""

import copy
import functools
import sys
from collections import Counter
from types import FunctionType
from unittest import mock

import pytest
import torch
import transformers
from support.causal_lms import write_causal_lm
from support.gguf_cases import case_model
from support.tiny import relative_error, token_ids
from support.versions import CACHE, require_type

import offload
from offload.kernels import recurrent, recurrent_gradients
from offload.kernels.isa import choose_isa
from offload.kernels.recurrent_calls import Kind
from offload.layers.recurrent import OwnRecurrence

_DELTA = {Kind.CONVOLUTION, Kind.DELTA_RULE, Kind.GATED_NORM}
_MAMBA2 = {Kind.CONVOLUTION, Kind.STATE_SPACE, Kind.GATED_NORM}
_QUICK = {"qwen3_5_text": _DELTA, "kimi_linear": _DELTA, "nemotron_h": _MAMBA2}
_SLOW = {
    **dict.fromkeys(["qwen3_next", "qwen3_5_moe_text", "qwen4_exp_text", "olmo_hybrid"], _DELTA),
    **dict.fromkeys(["bailing_hybrid", "glm5_next"], _DELTA),
    **dict.fromkeys(["mamba2", "bamba", "granitemoehybrid", "zamba2"], _MAMBA2),
    "falcon_h1": {Kind.CONVOLUTION, Kind.STATE_SPACE},
    **{name: {Kind.CONVOLUTION} for name in ("lfm2", "lfm2_moe", "jamba")},
}
_EVERY_TYPE = [*_QUICK, *(pytest.param(each, marks=pytest.mark.slow) for each in _SLOW)]

pytestmark = pytest.mark.skipif(
    not hasattr(transformers.Cache, "get_conv_state"),
    reason="This transformers has its layers' states handled by other functions.",
)


@pytest.fixture
def calls(monkeypatch):
    """Counts the native calls of each kind."""
    counts, native_call = Counter(), recurrent.native_call

    def counting(call, out):
        counts[call.kind] += 1
        return native_call(call, out)

    monkeypatch.setattr(recurrent, "native_call", counting)
    return counts


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Gives transformers' model of a type, and a new copy of it that has been taken over."""

    @functools.cache
    def plain(model_type):
        require_type(model_type)
        if model_type == "glm5_next":  # It is not among the causal LM types.
            return case_model(model_type)
        folder = tmp_path_factory.mktemp(model_type)
        model_class = write_causal_lm(folder, model_type)
        # As in offload's own loading. Otherwise `train` would reset the modules' forwards.
        model = model_class.from_pretrained(folder, dtype=torch.float32, use_kernels=False)
        return model.requires_grad_(False)

    def both(model_type, dtype=torch.float32):
        theirs = copy.deepcopy(plain(model_type)).to(dtype)
        OwnRecurrence(choose_isa()).install(ours := copy.deepcopy(theirs))
        ours(token_ids(1, 2))  # The probes have run after this.
        return ours, theirs

    return both


def in_parts(model, lengths=(2, 19, 1, 5, 1), padding=0):
    """Returns the logits of two sequences that come in parts. The second may start with padding."""
    ids, cache, logits, end = token_ids(2, sum(lengths)), None, [], 0
    mask = torch.ones_like(ids)
    mask[1, :padding] = 0
    for length in lengths:
        end += length
        part = {"input_ids": ids[:, end - length : end], "attention_mask": mask[:, :end]}
        output = model(**part, **{CACHE: cache}, use_cache=True)
        cache = output[CACHE]
        logits.append(output.logits)
    return torch.cat(logits, 1)[mask.bool()].float()


@pytest.mark.parametrize("model_type", _EVERY_TYPE)
def test_prompts_steps_and_padding_match_transformers(models, calls, model_type):
    ours, theirs = models(model_type)
    calls.clear()
    # transformers' Jamba would forget its states, so it gets the text whole.
    lengths = [(28,), (14,)] if model_type == "jamba" else [(2, 19, 1, 5, 1), (9, 1, 4)]
    expected = in_parts(theirs, lengths[0]), in_parts(theirs, lengths[1], padding=3)
    assert not calls
    assert relative_error(in_parts(ours), expected[0]) < 1e-4
    assert relative_error(in_parts(ours, (9, 1, 4), padding=3), expected[1]) < 1e-4
    assert set(calls) == (_QUICK | _SLOW)[model_type]
    assert len(set(calls.values())) == 1  # No kind was left to the model's code for some passes.
    ids = token_ids(1, 30)
    assert relative_error(*(e(ids, use_cache=False).logits for e in (ours, theirs))) < 1e-4


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "nemotron_h"])
def test_bfloat16_is_as_near_to_float32_as_transformers_is(models, calls, model_type):
    exact = in_parts(models(model_type)[1])
    ours, theirs = models(model_type, torch.bfloat16)
    calls.clear()
    assert (in_parts(ours) - exact).norm() < 1.5 * (in_parts(theirs) - exact).norm()
    assert set(calls) == _QUICK[model_type]


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "nemotron_h"])
def test_a_cache_that_keeps_its_past_can_be_rolled_back(models, model_type):
    ours, theirs = models(model_type)
    ids, cache = token_ids(1, 16), transformers.DynamicCache(config=ours.config)
    expected = theirs(ids).logits
    cache.activate_past_recording(recurrent_states_to_keep=3)
    ours(ids[:, :9], cache=cache)
    cache.crop(-2)
    ours(ids[:, 7:8], cache=cache)
    cache.crop(-1)
    ours(ids[:, 7:13], cache=cache)
    cache.crop(-3)
    assert relative_error(ours(ids[:, 10:], cache=cache).logits, expected[:, 10:]) < 1e-4


def gradients_of(model, loss_of):
    model.requires_grad_().train().zero_grad()
    torch.manual_seed(0)
    loss_of(model).backward()
    return {name: e.grad for name, e in model.named_parameters() if e.grad is not None}


def expected_gradients_of(model, loss_of):
    """transformers' chunked delta rule loses digits of a strong decay's gradient, so its function
    for single steps takes its place."""
    source = vars(sys.modules[type(first_mixer(model)).__module__])
    steps = source.get("torch_recurrent_gated_delta_rule")
    with mock.patch.dict(source, {"torch_chunk_gated_delta_rule": steps} if steps else {}):
        return gradients_of(model, loss_of)


def assert_same_gradients(found, expected):
    """A gradient that is all but zero is held to the rounding of the others."""
    assert found.keys() == expected.keys()
    least = 1e-4 * max(each.norm() for each in expected.values())
    for name, each in expected.items():
        assert (found[name] - each).norm() < 1e-4 * max(each.norm(), least), name


@pytest.mark.parametrize("model_type", _EVERY_TYPE)
def test_every_gradient_matches_transformers(models, calls, monkeypatch, model_type):
    monkeypatch.setattr(recurrent_gradients, "SPAN_TOKENS", 24)
    ours, theirs = models(model_type)
    mask = torch.ones_like(ids := token_ids(2, 43))
    mask[1, 37:] = 0

    def loss_of(model):  # transformers' Trainer gives the count.
        given = {"use_cache": False, "num_items_in_batch": mask.sum()}
        return model(input_ids=ids, attention_mask=mask, labels=ids, **given).loss

    calls.clear()
    assert_same_gradients(gradients_of(ours, loss_of), expected_gradients_of(theirs, loss_of))
    kinds = (_QUICK | _SLOW)[model_type]
    assert set(calls) == {Kind.LINEAR_ATTENTION if e is Kind.STATE_SPACE else e for e in kinds}


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "nemotron_h"])
def test_gradients_pass_through_a_caches_states(models, model_type):
    def loss_of(model, lengths):
        mixer, cache = first_mixer(model), transformers.DynamicCache(config=model.config)
        parts = torch.randn(2, sum(lengths), model.config.hidden_size).split(lengths, 1)
        return torch.cat([mixer(each, cache=cache) for each in parts], 1).sin().sum()

    ours, theirs = models(model_type)
    found = gradients_of(ours, lambda model: loss_of(model, [2, 19, 5]))
    assert_same_gradients(found, expected_gradients_of(theirs, lambda model: loss_of(model, [26])))


def first_mixer(model):
    taken = OwnRecurrence(choose_isa())._copy_of
    return next(each for each in model.modules() if taken(type(each).forward))


@pytest.mark.parametrize("model_type", [each for each in _EVERY_TYPE if "jamba" not in str(each)])
def test_packed_sequences_do_not_see_each_other(models, model_type):
    ours, theirs = models(model_type)
    lengths = [[5, 1, 2, 19], [17, 10]]
    numbers = torch.stack([torch.repeat_interleave(torch.tensor(each)) for each in lengths])
    x = torch.randn(2, 27, ours.config.get_text_config().hidden_size)

    def packed(model):
        return first_mixer(model)(x, seq_idx=numbers.int())

    def apart(model):
        parts = (e for row, own in zip(x, lengths, strict=True) for e in row.split(own))
        return torch.cat([first_mixer(model)(each[None]) for each in parts], 1).view(x.shape)

    assert relative_error(packed(ours), apart(theirs)) < 1e-4
    found = gradients_of(ours, lambda model: packed(model).sin().sum())
    assert_same_gradients(
        found, expected_gradients_of(theirs, lambda model: apart(model).sin().sum())
    )


def test_a_users_patch_of_an_inner_function_runs_until_it_is_undone(models, calls, monkeypatch):
    ours, theirs = models("qwen3_5_text")
    source = sys.modules[type(ours).__module__]
    with monkeypatch.context() as patch:
        patch.setattr(source, "l2norm", lambda x, dim, eps: x / 8)
        calls.clear()
        assert relative_error(in_parts(ours), in_parts(theirs)) < 1e-4
        assert set(calls) == _DELTA - {Kind.DELTA_RULE}
    assert relative_error(in_parts(ours), in_parts(theirs)) < 1e-4
    assert set(calls) == _DELTA


def test_a_users_spy_is_called_though_it_changes_nothing(models):
    ours, _ = models("qwen3_5_text")
    source = sys.modules[type(ours).__module__]
    with mock.patch.object(source, "causal_conv1d_fn", wraps=source.causal_conv1d_fn) as spy:
        ours(token_ids(1, 5))
    assert spy.call_count == ours.config.layer_types.count("linear_attention")


def test_a_function_that_computes_something_else_is_not_taken(models, calls, monkeypatch):
    ours, theirs = models("qwen3_5_text")
    source = sys.modules[type(ours).__module__]
    # It is still transformers' own code, with the same signature, but its epsilon is another.
    code = (lambda x, dim, eps: x / ((x * x).sum(dim, True) + 1e-5).sqrt()).__code__
    monkeypatch.setattr(source, "l2norm", FunctionType(code, vars(source)))
    assert relative_error(in_parts(ours), in_parts(theirs)) < 1e-4
    calls.clear()
    in_parts(ours)
    assert set(calls) == _DELTA - {Kind.DELTA_RULE}


def test_a_norm_follows_its_modules_settings(models):
    both = models("qwen3_5_text")
    for model in both:
        first, second = (each.linear_attn.norm for each in model.model.layers[:2])
        first.variance_epsilon, second.activation = 0.3, "relu"
    assert relative_error(*map(in_parts, both)) < 1e-4


@pytest.mark.parametrize("model_type", _QUICK)
def test_keywords_that_the_models_functions_ignore_leave_the_kernels_on(models, calls, model_type):
    ours, theirs = models(model_type)
    ids = token_ids(2, 9)
    given = {"token_type_ids": torch.zeros_like(ids), "source": "web", "use_cache": False}
    calls.clear()
    assert relative_error(ours(ids, **given).logits, theirs(ids, **given).logits) < 1e-4
    assert set(calls) == _QUICK[model_type]


def test_packing_that_we_cannot_honour_is_left_to_the_model_which_refuses_it(models):
    ours, _ = models("qwen3_5_text")
    mixer = ours.model.layers[0].linear_attn
    with pytest.raises(ValueError, match="packed sequences"):
        mixer(torch.randn(1, 6, ours.config.hidden_size), cu_seq_lens_q=torch.tensor([0, 2, 6]))
    x, numbers = torch.randn(1, 6, ours.config.hidden_size), torch.arange(6)[None] // 2
    with pytest.raises(ValueError, match="packed sequences"):
        mixer.half()(x.half(), seq_idx=numbers)


def test_a_loaded_model_uses_the_kernels_and_transformers_is_left_as_it_was(models, calls):
    _, theirs = models("qwen3_5_text")
    source = vars(sys.modules[type(theirs).__module__])
    before, forward = dict(source), source["Qwen3_5GatedDeltaNet"].forward
    model = offload.load(theirs.name_or_path, dtype=torch.float32, gpu=0)
    calls.clear()
    with torch.no_grad():
        assert relative_error(in_parts(model), in_parts(theirs)) < 1e-4
    assert set(calls) == _DELTA
    assert source == before
    assert source["Qwen3_5GatedDeltaNet"].forward is forward
    offload.close(model)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "nemotron_h"])
def test_training_under_autocast_is_as_near_to_float32_as_transformers(models, calls, model_type):
    def gradient(model, is_cast):
        def loss_of(model):
            with torch.autocast("cpu", enabled=is_cast):
                return model(ids := token_ids(2, 30), labels=ids, use_cache=False).loss

        return torch.cat([each.flatten() for each in gradients_of(model, loss_of).values()])

    ours, theirs = models(model_type)
    exact = gradient(theirs, False)
    calls.clear()
    assert (gradient(ours, True) - exact).norm() < 1.5 * (gradient(theirs, True) - exact).norm()
    assert Kind.CONVOLUTION in calls
    assert calls.keys() & {Kind.DELTA_RULE, Kind.LINEAR_ATTENTION}
