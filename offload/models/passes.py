"""What happens around a model's forward: its memory is claimed, and a long prompt is split."""

import functools
import inspect
import threading
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from offload.base.errors import UsageError
from offload.models import kv_cache
from offload.models.footprint import Call, Footprint, default_cache_layers, generates
from offload.models.workspace import Workspace

CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by transformers' version
_TOKEN_AXES = {"input_ids": 1, "inputs_embeds": 1, "position_ids": -1, "cache_position": -1}
_CHUNKABLE = {
    *_TOKEN_AXES,
    *CACHE_NAMES,
    *("attention_mask", "use_cache", "logits_to_keep", "return_dict", "output_hidden_states"),
}
_APPENDING_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer, kv_cache.GrowingLayer)


def context_limit(config: Any) -> int | None:
    """The most tokens that a decoder was built for."""
    text = config.get_text_config(decoder=True)
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    if type(limit) is not int or limit <= 0 or config.is_encoder_decoder:
        return None
    for rope in _rope_settings(text):
        if rope.get("rope_type") in ("linear", "dynamic", "yarn") and rope.get("factor"):
            base = rope.get("original_max_position_embeddings") or text.max_position_embeddings
            limit = max(limit, int(base * rope["factor"]))
    return limit


def _rope_settings(config: Any) -> list[dict[str, Any]]:
    settings = getattr(config, "rope_parameters", None) or {}
    return [each for each in (settings, *settings.values()) if isinstance(each, dict)]


def chunkable_length(model: Any) -> float:
    """Up to what context a prompt gives the same answer in chunks as whole; 0 if it never does."""
    if not generates(model) or model.config.is_encoder_decoder:
        return 0
    text, layers = model.config.get_text_config(decoder=True), default_cache_layers(model.config)
    names = inspect.signature(type(model).forward).parameters
    decoder = model.get_decoder().modules()
    is_causal = getattr(text, "is_decoder", True) and all(
        getattr(each, "is_causal", True) for each in (text, *decoder)
    )
    # Older models mask in their own ways, and some take only one token after a cache.
    is_modern = (
        model._supports_sdpa or model._supports_attention_backend or model._can_compile_fullgraph
    )
    if (
        not (is_causal and is_modern and model._supports_default_dynamic_cache())
        or not (layers and all(type(layer) in _APPENDING_LAYERS for layer in layers))
        or not ("cache" in names or "past_key_values" in names)
        or getattr(model, "_is_stateful", False)
    ):
        return 0
    # These rotary embeddings change with the longest position of each call.
    switches = [
        rope.get("original_max_position_embeddings") or text.max_position_embeddings
        for rope in _rope_settings(text)
        if rope.get("rope_type") in ("dynamic", "longrope")
    ]
    return min(switches, default=float("inf"))


class Passes:
    def __init__(
        self, model: Any, workspace: Workspace, footprint: Footprint, ctx_size: int | None
    ) -> None:
        self._workspace = workspace
        self._footprint = footprint
        self._lock = threading.RLock()
        self._parameters = inspect.signature(model.forward).parameters
        self._positional = [
            name
            for name, each in self._parameters.items()
            if each.kind is each.POSITIONAL_OR_KEYWORD
        ]
        self._generates = generates(model)
        self._chunkable_length = chunkable_length(model)
        self.context = ctx_size or (context_limit(model.config) if self._generates else None)

    def install(self, model: torch.nn.Module) -> None:
        own = vars(model).get("forward")
        inner: Callable[..., Any] = type(model).forward

        # `wraps` keeps the signature, which `generate` and the pipelines inspect.
        @functools.wraps(inner)
        def forward(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            with self._lock:
                return self._run(module, own or MethodType(inner, module), args, kwargs)

        model.forward = MethodType(forward, model)

    def _run(
        self, model: Any, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        workspace = self._workspace
        given = dict(zip(self._positional, args, strict=False)) | kwargs
        cache = next((given[name] for name in CACHE_NAMES if given.get(name) is not None), None)
        cache = cache if hasattr(cache, "get_seq_length") else None
        call = self._describe(model, given, cache) if self._generates else None
        try:
            workspace.is_in_pass = True
            if call is None:
                workspace.begin(tuple(getattr(each, "shape", None) for each in given.values()))
                workspace.cover_other_call()
                return forward(*args, **kwargs)
            kv_cache.grow_in_place(cache)
            workspace.begin((call.batch, call.length, call.logit_rows, call.past == 0))
            can_chunk = call.length > 1 and self._can_chunk(model, given, call, cache)
            chunk = workspace.cover_call(call, cache, model.dtype.itemsize, can_chunk)
            if chunk < call.length:
                return self._run_in_chunks(model, forward, given, call, cache, chunk)
            return forward(*args, **kwargs)
        finally:
            workspace.is_in_pass = False

    def _describe(self, model: Any, given: dict[str, Any], cache: Any) -> Call | None:
        config = model.config
        prefix = "decoder_" if config.is_encoder_decoder else ""
        inputs = (
            given.get(name) for name in (f"{prefix}inputs_embeds", f"{prefix}input_ids", "labels")
        )
        tokens = next((each for each in inputs if isinstance(each, torch.Tensor)), None)
        if tokens is None or tokens.ndim < 2:
            return None
        batch, length = tokens.shape[:2]
        past = _past_length(cache)
        if self.context and past + length > self.context and (length > 1 or not past):
            raise UsageError(
                f"The prompt has {past + length} tokens, and the context holds {self.context}. "
                "Shorten it."
            )
        kept = given.get("logits_to_keep", 0) if "logits_to_keep" in self._parameters else 0
        return Call(
            batch,
            length,
            past,
            logit_rows=len(kept) if isinstance(kept, torch.Tensor) else min(kept or length, length),
            source_length=self._source_length(given) if prefix and not past else 0,
            computes_loss=given.get("labels") is not None,
            keeps_hidden_states=_asks(model, given, "output_hidden_states"),
            keeps_attentions=_asks(model, given, "output_attentions"),
        )

    def _source_length(self, given: dict[str, Any]) -> int:
        if (encoded := given.get("encoder_outputs")) is not None:
            return int(encoded[0].shape[-2])
        source = given.get("input_ids")
        return self._footprint.encoder_length if source is None else source.shape[-1]

    def _can_chunk(self, model: Any, given: dict[str, Any], call: Call, cache: Any) -> bool:
        used = {name for name, value in given.items() if value is not None and value is not False}
        mask, positions = given.get("attention_mask"), given.get("position_ids")
        return (
            call.past + call.length <= self._chunkable_length
            and used <= _CHUNKABLE
            and not call.keeps_attentions
            and not _asks(model, given, "output_router_logits")
            and not model.training
            and not isinstance(given.get("logits_to_keep"), torch.Tensor)
            and (
                mask is None or getattr(mask, "shape", ()) == (call.batch, call.past + call.length)
            )
            and all(type(layer) in _APPENDING_LAYERS for layer in kv_cache.layers_of(cache))
            # A multimodal model works out positions from the whole input.
            and (positions is not None or not model.config.sub_configs)
            # Without a mask, positions that restart mark sequences that are packed together.
            and (mask is not None or positions is None or bool((positions.diff() == 1).all()))
        )

    def _run_in_chunks(
        self,
        model: Any,
        forward: Callable[..., Any],
        given: dict[str, Any],
        call: Call,
        cache: Any,
        chunk: int,
    ) -> Any:
        cache_name = "cache" if "cache" in self._parameters else "past_key_values"
        common = {name: value for name, value in given.items() if name not in CACHE_NAMES}
        common |= {"use_cache": True, "return_dict": True}
        first_kept = call.length - call.logit_rows
        logits, states = _Joined(call.logit_rows), list[_Joined]()
        returns_cache = cache is not None or _asks(model, given, "use_cache")
        for start in range(0, call.length, chunk):
            count = min(chunk, call.length - start)
            part = common | {cache_name: cache}
            for name, axis in _TOKEN_AXES.items():
                if given.get(name) is not None:
                    part[name] = given[name].narrow(axis, start, count)
            if given.get("attention_mask") is not None:
                part["attention_mask"] = given["attention_mask"][:, : call.past + start + count]
            if "logits_to_keep" in self._parameters:
                # With no index at all, the head's weight is not read.
                part["logits_to_keep"] = torch.arange(count)[max(0, first_kept - start) :]
            output = forward(**part)
            cache = output[cache_name]
            kv_cache.grow_in_place(cache)
            logits.append(output.logits)
            for index, state in enumerate(output.get("hidden_states") or ()):
                states += [_Joined(call.length)] * (index == len(states))
                states[index].append(state)
        fields = dict(output) | {
            "logits": logits.whole,
            cache_name: cache if returns_cache else None,
        }
        if states:
            fields["hidden_states"] = tuple(state.whole for state in states)
        output = type(output)(**fields)
        return output if _asks(model, given, "return_dict") else output.to_tuple()


class _Joined:
    """Joins chunks along the token axis without holding them twice."""

    whole: torch.Tensor

    def __init__(self, length: int) -> None:
        self._length = length
        self._filled = 0

    def append(self, part: torch.Tensor) -> None:
        if not self._filled:
            self.whole = part.new_empty((*part.shape[:-2], self._length, part.shape[-1]))
        self.whole[..., self._filled : self._filled + part.shape[-2], :] = part
        self._filled += part.shape[-2]


def _asks(model: Any, given: dict[str, Any], option: str) -> bool:
    value = given.get(option)
    return bool(getattr(model.config, option, False) if value is None else value)


def _past_length(cache: Any) -> int:
    try:
        return 0 if cache is None else int(cache.get_seq_length())
    except ValueError:  # a purely recurrent cache does not count its tokens
        return 0
