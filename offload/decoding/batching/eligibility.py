"""Refuses the models that a batch cannot step through, before their weights are read."""

from typing import Any

from offload.base.errors import UsageError

_PLACEHOLDER = "predicts each token at a placeholder that only `generate` adds"
# A batch gives a model only its new tokens, and takes the logits of the last.
_OWN_STEPS = dict.fromkeys(("xlm", "flaubert", "xlnet"), _PLACEHOLDER)
_OWN_STEPS |= dict.fromkeys(("musicgen", "musicgen_melody"), "interleaves codebooks of audio")
_OWN_STEPS["cpmant"] = "needs its whole text again beside its cache"


def require_batchable(name: str, config: Any) -> None:
    reason = "has an encoder" if config.is_encoder_decoder else None
    if own := _OWN_STEPS.get(config.model_type):
        reason = f"is of the type {config.model_type}, which {own}"
    if reason:
        raise UsageError(f"{name} {reason}, and so takes one prompt at a time.")
