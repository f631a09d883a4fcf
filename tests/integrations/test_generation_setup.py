"""The private steps of `generate` that offload calls give what `generate` itself gives."""

import pytest
import torch
import transformers

from offload.base.errors import OffloadError
from offload.integrations.generation_setup import logits_processors, merged_generation_config

PROMPT = torch.tensor([[3, 4, 5]])
OVERRIDES = {"min_new_tokens": 2, "forced_eos_token_id": 2, "eos_token_id": 2}


@pytest.fixture
def model():
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
    )
    model = transformers.LlamaForCausalLM(config)
    model.generation_config.repetition_penalty = 1.5
    return model


def test_the_processors_give_the_scores_of_generate(model):
    outputs = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    generated = model.generate(PROMPT, max_new_tokens=3, **OVERRIDES, **outputs)
    config = merged_generation_config(model, OVERRIDES)
    processors = logits_processors(model, config, PROMPT, 3)
    assert len(generated.scores) == 3
    for step, (logits, scores) in enumerate(zip(generated.logits, generated.scores, strict=True)):
        assert not torch.equal(logits, scores)
        assert torch.equal(processors(generated.sequences[:, : 3 + step], logits), scores)
    assert config.max_new_tokens is None


@pytest.mark.parametrize(
    "name",
    [
        "_prepare_generation_config",
        "_prepare_special_tokens",
        "_prepare_generated_length",
        "_get_logits_processor",
    ],
)
def test_a_step_that_transformers_has_dropped_is_named(model, monkeypatch, name):
    monkeypatch.delattr(transformers.GenerationMixin, name)
    with pytest.raises(OffloadError, match=f"{name}, which transformers"):
        logits_processors(model, merged_generation_config(model, {}), PROMPT, 3)
