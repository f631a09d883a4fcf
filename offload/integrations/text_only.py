"""Causal language models for the text models that transformers has only inside a vision model.

A GGUF file holds a model's text part alone, so the class with both parts cannot be built from it.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import transformers
from torch import nn

# A text config's model type, and the classes of its decoder and of that decoder's base.
_DECODERS = {
    "glm5_next_text": ("Glm5NextTextModel", "Glm5NextPreTrainedModel"),
    "step3p5": ("Step3p7TextModel", "Step3p7PreTrainedModel"),
    "muse_glimmer_text": ("MuseGlimmerTextModel", "MuseGlimmerPreTrainedModel"),
    "muse_spark_text": ("MuseSparkTextModel", "MuseSparkPreTrainedModel"),
    "mistral_large4_text": ("MistralLarge4TextModel", "MistralLarge4PreTrainedModel"),
}
_WITH_CAPPED_LOGITS = ("mistral_large4_text", "muse_glimmer_text", "muse_spark_text")
# These have such a class, which AutoModelForCausalLM does not know.
_UNMAPPED = {"mistral4": "Mistral4ForCausalLM"}


def _capped(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Adds a soft cap on the logits, which Muse scales first."""

    @wraps(forward)
    def capped(self: Any, *args: Any, labels: Any = None, **kwargs: Any) -> Any:
        config, is_tuple = self.config, kwargs.pop("return_dict", None) is False
        output, cap = forward(self, *args, **kwargs), config.final_logit_softcapping
        logits = (output.logits * getattr(config, "output_multiplier", 1) / cap).tanh() * cap
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, config.vocab_size, **kwargs)
        output = type(output)(**{**output, "logits": logits, "loss": loss})
        return output.to_tuple() if is_tuple else output

    return capped


@cache
def text_only_class(model_type: str) -> Any:
    """Returns a class that puts a head on this type's decoder, or None for any other type."""
    if model_type in _UNMAPPED:
        return getattr(transformers, _UNMAPPED[model_type])
    if model_type not in _DECODERS:
        return None
    decoder, base = (getattr(transformers, name) for name in _DECODERS[model_type])

    def initialize(self: Any, config: Any) -> None:
        base.__init__(self, config)
        self.model = decoder(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    forward = transformers.LlamaForCausalLM.forward  # It only calls the decoder, head and loss.
    members = {
        "__init__": initialize,
        "forward": _capped(forward) if model_type in _WITH_CAPPED_LOGITS else forward,
        "config_class": decoder.config_class,
        "_tied_weights_keys": {"lm_head.weight": "model.embed_tokens.weight"},
        # transformers reads a class's module to see how its attention and its experts may be run.
        "__module__": decoder.__module__,
    }
    name = decoder.__name__.removesuffix("Model") + "ForCausalLM"
    return type(name, (base, transformers.GenerationMixin), members)
