"""What transformers tells of its model classes through private names."""

import pytest
import transformers

from offload import OffloadError
from offload.integrations import model_classes


def test_an_auto_class_chooses_by_the_config():
    auto = transformers.AutoModelForCausalLM
    assert model_classes.is_auto_class(auto)
    assert not model_classes.is_auto_class(transformers.AutoTokenizer)
    chosen = model_classes.class_chosen_by(auto, transformers.LlamaConfig())
    assert chosen is transformers.LlamaForCausalLM
    assert model_classes.class_chosen_by(auto, transformers.ViTConfig()) is None


def test_only_a_mixture_stacks_experts():
    assert model_classes.stacks_experts(transformers.MixtralForCausalLM)
    assert not model_classes.stacks_experts(transformers.LlamaForCausalLM)


def test_a_missing_name_is_an_error():
    with pytest.raises(OffloadError, match="_can_set_experts_implementation"):
        model_classes.stacks_experts(object)
