"""Published checkpoints, against transformers in float32."""

import json

import pytest
import torch
import transformers
from support.commands import python
from support.tiny import relative_error

import offload

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "translate English to German: The sky is blue because air scatters short wavelengths."


def text(name):
    return dict(transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt"))


def speech(name):
    chirp = torch.sin(torch.arange(32000) ** 1.5 / 900).numpy()
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    return dict(extractor(chirp, sampling_rate=16000, return_tensors="pt"))


def picture(_):
    return {"pixel_values": torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))}


@pytest.mark.parametrize(
    ("name", "make_inputs"),
    [
        (SMALL, text),
        pytest.param("openai-community/gpt2", text, marks=pytest.mark.slow),
        ("google-t5/t5-small", text),
        pytest.param("openai/whisper-tiny", speech, marks=pytest.mark.slow),
        ("google/vit-base-patch16-224", picture),
    ],
)
@torch.no_grad()
def test_same_answer_at_the_least_budget_and_resident(from_hub, name, make_inputs):
    plan = offload.plan(from_hub(name), dtype=torch.float32)
    reference = getattr(transformers, plan.architecture).from_pretrained(name, dtype=torch.float32)
    inputs, options = make_inputs(name), {"max_new_tokens": 5, "do_sample": False}
    extra = (
        {"decoder_input_ids": torch.tensor([[0, 7, 99]])}
        if reference.config.is_encoder_decoder
        else {}
    )
    expected = reference(**inputs, **extra).logits
    for ram in (plan.least_budget_bytes, None):
        model = offload.load(name, dtype=torch.float32, ram=ram)
        assert relative_error(model(**inputs, **extra).logits, expected) < 1e-4
        assert (offload.stats(model).hit_rate == 1) == (ram is None)
        if model.can_generate():
            assert torch.equal(
                model.generate(**inputs, **options), reference.generate(**inputs, **options)
            )
        offload.close(model)


MEASURE = """
import sys, torch, offload
from transformers import LlamaForCausalLM
from offload.machine.system import peak_process_bytes, process_bytes
load, before = offload.load, process_bytes()
model = load(sys.argv[1], ram=int(sys.argv[2]), quantize=sys.argv[5] or None)
model.generate(torch.randint(9, 999, (1, int(sys.argv[3]))), max_new_tokens=6, do_sample=True)
model.save_pretrained(sys.argv[4])
print(peak_process_bytes() - before)
"""


@pytest.mark.parametrize(
    ("budget", "tokens", "quantize"),
    [pytest.param(90e6, 20, "q8_0", marks=pytest.mark.slow), (200e6, 2000, "")],
)
def test_the_budget_bounds_what_the_model_adds(from_hub, tmp_path, budget, tokens, quantize):
    outcome = python("-c", MEASURE, from_hub(SMALL), int(budget), tokens, tmp_path, quantize)
    (tmp_path / "model.safetensors").unlink(missing_ok=True)
    assert outcome.status == 0, outcome.err
    assert 0.7 * budget < int(outcome.out) <= budget


@pytest.mark.slow
def test_the_command_holds_the_least_budget_that_it_names(from_hub):
    command = ("-m", "offload", "run", from_hub(SMALL), "Why is the sky blue?", "-n", 12, "--json")
    refused = python(*command, "--ram", "100MB")
    assert refused.status == 1
    least = refused.err.partition("at least ")[2].partition(" of RAM")[0]
    result = json.loads(python(*command, "--ram", least).out)
    assert "sky" in result["text"]
    assert 0.85 < result["peak_rss_bytes"] / result["stats"]["budget_bytes"] <= 1
