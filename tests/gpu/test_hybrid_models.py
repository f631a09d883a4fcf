"""Hybrid models on a GPU use offload's recurrent kernels, and give transformers' results."""

import pytest
import torch
import transformers
from support.causal_lms import write_causal_lm
from support.tiny import relative_error, token_ids
from support.versions import CACHE, require_type

import offload
from offload.engine.runtime import runtime_of
from offload.kernels.cuda import recurrent, recurrent_backward
from offload.training.runner import training_runner_of

pytestmark = pytest.mark.skipif(
    not hasattr(transformers.Cache, "get_conv_state"),
    reason="This transformers has its layers' states handled by other functions.",
)
SCANS = {"qwen3_5_text": "delta_rule", "nemotron_h": "state_space"}


def in_parts(model):
    ids, cache, logits = token_ids(2, 20), None, []
    with torch.no_grad():
        for part in ids.split((11, 1, 1, 6, 1), 1):
            output = model(part, **{CACHE: cache}, use_cache=True)
            cache = output[CACHE]
            logits.append(output.logits.cpu().float())
    return torch.cat(logits, 1)


def load_and_compare(folder, model_type, dtype):
    require_type(model_type)
    reference = write_causal_lm(folder, model_type).from_pretrained(folder, dtype=torch.float32)
    model = offload.load(folder, dtype=dtype)
    assert runtime_of(model).parts.footprint.is_on_gpu
    allowed = 1e-4 if dtype is torch.float32 else 10 * torch.finfo(dtype).eps
    assert relative_error(in_parts(model), in_parts(reference)) < allowed
    return model


@pytest.mark.parametrize(
    ("model_type", "dtype"),
    [
        ("qwen3_5_text", torch.float16),
        pytest.param("qwen3_5_text", torch.float32, marks=pytest.mark.slow),
        pytest.param("qwen3_5_text", torch.bfloat16, marks=pytest.mark.slow),
        pytest.param("nemotron_h", torch.float32, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_prompts_and_steps_match_transformers(gpu, tmp_path, model_type, dtype):
    load_and_compare(tmp_path, model_type, dtype)
    if hasattr(gpu, "kernels"):  # The stand-in counts them.
        assert all(gpu.kernels[each] > 4 for each in ("convolution", SCANS[model_type]))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", SCANS)
def test_gradients_match_transformers(gpu, tmp_path, model_type):
    require_type(model_type)
    reference = write_causal_lm(tmp_path, model_type).from_pretrained(tmp_path, dtype=torch.float32)
    ids, gradients = token_ids(2, 21), []
    for model in (offload.load(tmp_path, dtype=torch.float32, train=True), reference):
        model.train()(ids, labels=ids, use_cache=False).loss.backward()
        small = (each for each in model.parameters() if each.ndim == 1 or each.shape[1] == 1)
        gradients.append(torch.cat([each.grad.cpu().flatten() for each in small]))
    assert relative_error(*gradients) < 1e-4
    if hasattr(gpu, "kernels"):
        assert gpu.kernels["reverse_rows_kernel"]


@pytest.mark.parametrize("model_type", SCANS)
def test_examples_keep_their_padding_if_the_backward_has_failed_its_self_test(
    standin, tmp_path, model_type
):
    require_type(model_type)
    write_causal_lm(tmp_path, model_type)
    standin.tested[recurrent_backward.PATH.name] = "it has failed"
    model = offload.load(tmp_path, dtype=torch.float32, train=True)
    assert not training_runner_of(model).packer.is_worth_packing(model, 99)


def test_after_a_failed_self_test_the_models_code_runs_and_is_budgeted(standin, tmp_path):
    standin.tested[recurrent.PATH.name] = "it has failed"
    model = load_and_compare(tmp_path, "qwen3_5_text", torch.float32)
    assert not standin.kernels["delta_rule"]
    trial = runtime_of(model).parts.footprint.trial
    assert trial.pass_bytes(128, 0, is_on_gpu=True) > 2 * trial.pass_bytes(128, 0)
