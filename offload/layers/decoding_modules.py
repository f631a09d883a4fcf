"""Tells the modules that run for every token from those that run once for a prompt."""

from typing import Any

from torch import nn

from offload.integrations.model_facts import generates, output_head


def decoding_modules(model: Any) -> set[nn.Module]:
    """Returns all of the model's modules but an encoder's, or a vision or audio tower's."""
    if generates(model) and (model.config.is_encoder_decoder or model.config.sub_configs):
        parts = [part for part in (model.get_decoder(), output_head(model)) if part is not None]
        return {module for part in parts for module in part.modules()}
    return set(model.modules())
