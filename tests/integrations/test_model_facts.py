"""What is read from transformers' private names agrees with what the models do."""

import peft
import pytest
import transformers

from offload.activations.context import chunkable_length
from offload.integrations import model_facts

SIZES = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3}


def tiny(kind, **settings):
    config = transformers.AutoConfig.for_model(kind, num_attention_heads=2, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(
    ("kind", "is_stateful"),
    [("llama", False), ("gpt2", False), ("mamba", True), ("recurrent_gemma", True)],
)
def test_recurrent_models_are_stateful(kind, is_stateful):
    assert model_facts.is_stateful(tiny(kind)) == is_stateful


def test_a_state_that_the_cache_does_not_show_forbids_chunks():
    model = tiny("llama")
    assert chunkable_length(model) > 0
    model.model.layers[1].mixer = tiny("recurrent_gemma").model.layers[0].temporal_block
    assert chunkable_length(model) == 0


def test_an_added_adapter_is_noticed():
    model = tiny("llama")
    assert not model_facts.has_added_adapter(model)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    assert model_facts.has_added_adapter(model)


def test_a_model_with_a_cache_of_its_own_takes_no_dynamic_one():
    assert model_facts.takes_dynamic_cache(tiny("llama"))
    assert not model_facts.takes_dynamic_cache(tiny("rwkv"))
