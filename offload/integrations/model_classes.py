"""What transformers knows of its model classes, and tells only through private names."""

from typing import Any

from transformers import AutoModelForCausalLM
from transformers.models.auto import auto_factory

from offload.integrations.private import require
from offload.integrations.text_only import text_only_class


def is_auto_class(kind: Any) -> bool:
    """Whether this is an Auto class of models, such as AutoModelForCausalLM."""
    return isinstance(kind, type) and issubclass(kind, require(auto_factory, "_BaseAutoModelClass"))


def class_chosen_by(auto_class: Any, config: Any) -> Any:
    """Returns the model class that an Auto class would build for a config, or None."""
    mapping = require(auto_class, "_model_mapping")
    if type(config) not in mapping:
        return text_only_class(config.model_type) if auto_class is AutoModelForCausalLM else None
    return require(auto_factory, "_get_model_class")(config, mapping)


def stacks_experts(model_class: Any) -> bool:
    """Whether the class keeps a layer's experts in one stacked tensor."""
    return bool(require(model_class, "_can_set_experts_implementation")())
