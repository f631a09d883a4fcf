"""Reads the size of a pass from the arguments of `forward`, and refuses one that is too long."""

import inspect
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache

from offload.activations.context import context_limit, position_limit
from offload.activations.footprint import Call, Footprint
from offload.base.errors import UsageError
from offload.engine.packed_batch import PackedBatch
from offload.engine.settings import RunSettings
from offload.integrations.keywords import first_asked, positional_names
from offload.integrations.model_facts import generates
from offload.integrations.patching import Forward
from offload.kv_cache.layers import GrowingLayer
from offload.kv_cache.recurrent import holds_states, is_recurrent


class Invocation(NamedTuple):
    """A module, its own forward, and what that was called with."""

    model: Any
    forward: Forward
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    given: dict[str, Any]  # `args` and `kwargs` together, by name


class InputReader:
    """Knows which arguments one model's `forward` takes, and how many tokens."""

    def __init__(self, model: Any, footprint: Footprint, settings: RunSettings) -> None:
        self._footprint, self._is_draft = footprint, settings.is_draft
        self._parameters = inspect.signature(model.forward).parameters
        self.positional = positional_names(model.forward)
        self.cache_name = "cache" if "cache" in self._parameters else "past_key_values"
        self._positions = position_limit(model)
        own_limit = context_limit(model.config) if generates(model) else None
        self._context = settings.options.ctx_size or own_limit

    def accepted(self, given: dict[str, Any]) -> dict[str, Any]:
        """Returns `given` without the optional arguments that this model does not take."""
        optional = {"position_ids", "logits_to_keep"} - self._parameters.keys()
        return {name: value for name, value in given.items() if name not in optional}

    def without_tokenizer(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """`generate` hands the tokenizer for its `stop_strings` on to every pass. As an unknown
        argument, that would rule out fusing, chunks and draft tokens."""
        if "tokenizer" not in kwargs or "tokenizer" in self._parameters:
            return kwargs
        return {name: value for name, value in kwargs.items() if name != "tokenizer"}

    def check_ids(self, given: dict[str, Any]) -> None:
        """Refuses input ids that a model with a table of positions has no rows for."""
        if self._positions and torch.is_tensor(ids := given.get("input_ids")):
            self.check_length(ids.shape[-1], is_prompt=True)

    def check_length(self, tokens: int, is_prompt: bool) -> None:
        if self._is_draft:  # Its cache holds more draft tokens than positions.
            return
        limits = (self._positions, self._context) if is_prompt else (self._positions,)
        limit = min(filter(None, limits), default=tokens)
        if tokens > limit and is_prompt:
            raise UsageError(
                f"The prompt has {tokens} tokens, and the context holds {limit}. Shorten it."
            )
        if tokens > limit:
            raise UsageError(f"The context of {limit} tokens is full. Lower max_new_tokens.")

    def describe(
        self, model: Any, given: dict[str, Any], cache: Any, is_answering: bool
    ) -> Call | None:
        """Returns the size of the pass, or None if its input is not text."""
        if isinstance(cache, PackedBatch):
            sequences = tuple(Call(1, each.tokens, each.past) for each in cache.sequences)
            length, past = sum(e.length for e in sequences), max(e.past for e in sequences)
            return Call(1, length, past, logit_rows=cache.logit_rows, sequences=sequences)
        config = model.config
        prefix = "decoder_" if config.is_encoder_decoder else ""
        inputs = map(given.get, (f"{prefix}inputs_embeds", f"{prefix}input_ids", "labels"))
        tokens = next((each for each in inputs if isinstance(each, torch.Tensor)), None)
        if tokens is None or tokens.ndim < 2:
            return None
        batch, length = tokens.shape[:2]
        past = _past_length(cache)
        is_prompt = (length > 1 or not past) and not is_answering
        self.check_length(past + length, is_prompt)
        kept = given.get("logits_to_keep", 0) if "logits_to_keep" in self._parameters else 0
        return Call(
            batch,
            length,
            past,
            logit_rows=len(kept) if isinstance(kept, torch.Tensor) else min(kept or length, length),
            source_length=self._source_length(given) if prefix and not past else 0,
            has_encoded=given.get("encoder_outputs") is not None,
            has_state=not past and holds_states(cache),
            computes_loss=given.get("labels") is not None,
            keeps_hidden_states=bool(first_asked(model, given, ("output_hidden_states",))),
            keeps_attentions=bool(first_asked(model, given, ("output_attentions",))),
        )

    def _source_length(self, given: dict[str, Any]) -> int:
        if (encoded := given.get("encoder_outputs")) is not None:
            return int(encoded[0].shape[-2])
        source = given.get("input_ids")
        return self._footprint.encoder_length if source is None else source.shape[-1]


def _past_length(cache: Any) -> int:
    """A recurrent layer counts its tokens on its device, so a GPU would have to be waited for."""
    if type(cache) is DynamicCache and is_recurrent(cache):
        for layer in cache.layers:
            if type(layer) is GrowingLayer and layer.held:
                return layer.get_seq_length()
    try:
        return 0 if cache is None else int(cache.get_seq_length())
    except ValueError:  # a purely recurrent cache does not count its tokens
        return 0
