"""Puts our attention in the place of `sdpa` and `eager` for the length of a pass.

A module gets it only after it has matched the function that it replaces.
"""

import math
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

import torch
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from offload.activations.budget import ActivationBudget
from offload.devices.registry import is_out_of_memory
from offload.integrations.attention_names import (
    AttentionBackend,
    attention_name,
    looks_attention_up,
    names_in,
    set_attention_name,
)
from offload.integrations.hooks import has_users_forward, has_users_hooks, is_users_code
from offload.integrations.indexers import find_indexers, hook_indexers
from offload.kernels import attention as kernels
from offload.kernels.deferred import computed
from offload.kernels.indexer import Selected, attend_selected
from offload.kernels.isa import Isa
from offload.kernels.matmul import MATRIX_UNIT_TOKENS
from offload.kernels.scoring import Operands, Scoring
from offload.kv_cache.attention import attend_to_cache
from offload.kv_cache.tiered import BlockedStates, gathered
from offload.layers.indexer import IndexInterceptor, OwnIndexing

_EAGER = "eager_attention_forward"
_SINKS = "s_aux"
_HARMLESS_TENSORS = ("position_ids", "cache_position", "indices", "block_indices", _SINKS)
_CHECKED_KEYS, _CHECKED_SIZE = 12, 16


class Interceptor(Protocol):
    """Takes attention's calls while a block is recorded or a packed batch runs."""

    def attend(
        self, get_scoring: Callable[[], Scoring | None], sinks: Any, *operands: Any
    ) -> Any: ...

    def make_mask(self, **settings: Any) -> Any: ...


_current: ContextVar["OwnAttention | None"] = ContextVar("attention", default=None)


class OwnAttention:
    """offload's attention for one model's text decoder."""

    def __init__(self, model: Any, isa: Isa, activation_budget: ActivationBudget) -> None:
        self._isa, self._activation_budget = isa, activation_budget
        self._config = model.config.get_text_config(decoder=True)
        self._modules = _looking_attention_up(model)
        self._is_known = has_replaceable_attention(model)
        self._one_of_each = {type(each): each for each in self._modules}.values()
        self._verdicts = weakref.WeakKeyDictionary[Any, dict[Any, bool]]()
        self._interceptor: Interceptor | None = None
        self.indexing = OwnIndexing(isa, find_indexers(model))
        self.has_failed = False  # whether some module has had to keep the model's function

    def register(self) -> None:
        """Lets transformers find this attention, for as long as it lives."""
        _BACKEND.register_for(self)
        hook_indexers(self, self._one_of_each, _current_indexing)

    def redirect(self, interceptor: Interceptor, run: Callable[..., Any], *args: Any) -> Any:
        """Returns `run(*args)`, during which the interceptor takes attention's and masks' calls."""
        try:
            self._interceptor = interceptor
            if isinstance(interceptor, IndexInterceptor):
                self.indexing.interceptor = interceptor
            return run(*args)
        finally:
            self._interceptor = self.indexing.interceptor = None

    def obstacle(self) -> str | None:
        """Returns why the model must keep its own attention, or None."""
        if not self._is_known:
            return "the model does not call it through transformers' interface"
        if (name := attention_name(self._config)) is None or name not in _BACKEND.aliases:
            return f"attn_implementation is {name}"
        functions = [original_function(name, each) for each in self._one_of_each]
        if any(map(is_users_code, (*functions, ALL_MASK_ATTENTION_FUNCTIONS[name]))):
            return "its function, or its mask's, is not the model's own"
        seen = (has_users_hooks(each) or has_users_forward(each) for each in self._modules)
        if name == "eager" and any(seen):  # sdpa gives no weights
            return "a hook or a patch may want its weights"
        return None

    @contextmanager
    def chosen(self, is_ours: bool = True) -> Iterator[None]:
        """Within it the model calls our attention, or its own again if not `is_ours`."""
        name = attention_name(self._config)
        alias = _BACKEND.aliases.get(name, name)
        was_ours = _current.get() is self
        token = _current.set(self if is_ours else None)
        try:
            set_attention_name(self._config, alias if is_ours else name)
            yield
        finally:
            _current.reset(token)
            set_attention_name(self._config, alias if was_ours else name)

    def make_mask(self, name: str, settings: dict[str, Any]) -> Any:
        if self._interceptor:
            return self._interceptor.make_mask(**settings)
        return ALL_MASK_ATTENTION_FUNCTIONS[name](**settings)

    def attend(self, name: str, module: Any, operands: Operands, options: Any) -> Any:
        """Returns attention's output, or None where the model's own function is to run."""
        query, keys, _, mask = operands
        sinks = options.get(_SINKS) if name == "eager" else None
        get_scoring = partial(self._get_scoring, name, module, operands, sinks, options)
        if self._interceptor:
            return self._interceptor.attend(get_scoring, sinks, *operands)
        if isinstance(mask, Selected):
            if _can_gather(self._isa, operands, sinks) and (scoring := get_scoring()):
                return attend_selected(self._isa, operands[:3], mask.indices, sinks, scoring)
            operands = *operands[:3], computed(mask)
        is_plain = name == "sdpa" and not isinstance(keys, BlockedStates)
        if is_plain and self._prefers_torch(query) and not _wastes_vram(operands):
            if query.is_cpu:  # This is claimed already, unless the model was cast after it loaded.
                self._claim_for_theirs(query, keys)
            return None
        if _is_usual(operands) and (scoring := get_scoring()):
            is_causal = scoring.is_causal and mask is None and query.shape[2] > 1
            scoring = scoring._replace(is_causal=is_causal)
            return attend_to_cache(self._isa, operands, sinks, scoring)
        self.has_failed = True
        if name == "eager" or query.is_cpu:
            self._claim_for_theirs(query, keys)
        return None

    def _claim_for_theirs(self, query: torch.Tensor, keys: Any) -> None:
        """The model's own function may build the scores, and repeat the keys for each head."""
        sizes = len(query), query.shape[-2], keys.shape[-2], query.itemsize
        self._activation_budget.claim_scores(*sizes)

    def attend_causally(
        self, query: torch.Tensor, keys: Any, values: Any, sinks: Any, scoring: Scoring
    ) -> torch.Tensor:
        """Attends for one sequence of a packed batch."""
        is_plain = sinks is None and not scoring.softcap and not isinstance(keys, BlockedStates)
        if is_plain and self._prefers_torch(query):
            out = kernels.attend_by_torch(query, keys, values, scoring)
            if out is not None:
                return out
        return attend_to_cache(self._isa, (query, keys, values, None), sinks, scoring)

    def _prefers_torch(self, query: torch.Tensor) -> bool:
        """Whether torch's kernel is the faster one. It is tiled too, and uses AMX."""
        return not query.is_cpu or query.shape[-2] > native_queries(self._isa, query.dtype)

    def _get_scoring(
        self, name: str, module: Any, operands: Operands, sinks: Any, options: dict[str, Any]
    ) -> Scoring | None:
        """Returns how the module scores, or None if its function does more than ours."""
        tensors = (key for key, value in options.items() if isinstance(value, torch.Tensor))
        if options.get("dropout") or not set(tensors).issubset(_HARMLESS_TENSORS):
            return None
        if (is_causal := options.get("is_causal")) is None:
            is_causal = getattr(module, "is_causal", True)
        query, scaling = operands[0], options.get("scaling")
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        softcap = options.get("softcap") if name == "eager" else 0
        scoring = Scoring(scale, softcap or 0, name == "sdpa" and bool(is_causal))
        original, verdicts = original_function(name, module), self._verdicts.setdefault(module, {})
        key = original, scoring, sinks is None
        if (verdict := verdicts.get(key)) is None:
            theirs = partial(original, module, **options | {"scaling": scale})
            verdict = verdicts[key] = _agrees(self._isa, theirs, operands, sinks, scoring)
        return scoring if verdict else None


def has_replaceable_attention(model: Any) -> bool:
    """Whether it is a decoder that calls attention through transformers' interface."""
    modules = _looking_attention_up(model)
    is_known = bool(modules) and all(_EAGER in names_in(each) for each in modules)
    return is_known and not model.config.is_encoder_decoder


def _looking_attention_up(model: Any) -> list[Any]:
    config = model.config.get_text_config(decoder=True)
    own = (each for each in model.modules() if vars(each).get("config") is config)
    return [each for each in own if looks_attention_up(each)]


def native_queries(isa: Isa, dtype: torch.dtype) -> float:
    """Returns up to how many queries the native kernel takes the place of `sdpa` on the CPU."""
    if not kernels.is_native(isa, dtype):
        return 0
    return MATRIX_UNIT_TOKENS - 1 if dtype is torch.bfloat16 and isa.has_matrix_unit else math.inf


def _agrees(
    isa: Isa, theirs: Callable[..., Any], operands: Operands, sinks: Any, scoring: Scoring
) -> bool:
    """Compares `theirs` with ours in float32, with and without a mask, at many sizes of score."""
    query, keys, _, _ = operands
    generator, count = torch.Generator().manual_seed(0), _CHECKED_KEYS

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(query.device)

    sides = (query, keys, keys)
    asked, own_keys, values = (noise(2, each.shape[1], count, _CHECKED_SIZE) for each in sides)
    asked *= torch.logspace(-1, 1.5, count, device="cpu").to(query.device)[:, None]
    asked /= (scoring.scale or 1) * _CHECKED_SIZE**0.5
    places = torch.arange(count, device=query.device)
    behind = places[:, None] - places
    is_hidden = (behind < 0) | (behind > 4) | ((noise(2, 1, 1, count) > 0.5) & (behind > 0))
    try:
        for mask in (None, is_hidden * torch.finfo(torch.float32).min):
            own = scoring._replace(is_causal=scoring.is_causal and mask is None)
            ours = kernels.attend(isa, (asked, own_keys, values, mask), sinks, own)
            expected = theirs(asked, own_keys, values, mask)[0]
            # Tensor cores may be allowed to round float32.
            if not (ours - expected).norm() <= (1e-4 if query.is_cpu else 1e-2) * expected.norm():
                return False
    except Exception as error:  # it wants other shapes than ours
        if is_out_of_memory(error):
            raise
        return False
    return True


def _wastes_vram(operands: Operands) -> bool:
    """Whether `sdpa` would do on a GPU what ours avoids: repeat the keys for each head, as it does
    under a mask, or build all scores for a prompt."""
    query, keys, values, mask = operands
    if query.is_cpu or not _is_usual(operands):
        return False
    if mask is not None and keys.shape[1] < query.shape[1] and kernels.takes_tensor_cores(operands):
        return True
    if query.shape[-2] == 1:
        return False
    return not kernels.has_fused_kernel(query, keys, values, mask if mask is None else mask[:, :1])


def _is_usual(operands: Operands) -> bool:
    query, keys, values, _ = operands
    if not all(type(each) in (torch.Tensor, BlockedStates) for each in (query, keys, values)):
        return False
    return query.dtype is keys.dtype is values.dtype and kernels.has_usual_shapes(operands)


def _can_gather(isa: Isa, operands: Any, sinks: Any) -> bool:
    """Whether the native kernel can attend to just the keys that a `Selected` mask shows."""
    *states, mask = operands
    query, keys, values = states
    if not (mask.is_pending and all(type(each) is torch.Tensor and each.is_cpu for each in states)):
        return False
    is_typed = kernels.is_native(isa, query.dtype) and (
        sinks is None or sinks.dtype in kernels.TYPES
    )
    fits = mask.shape == (len(query), 1, query.shape[2], keys.shape[2])
    return is_typed and fits and _is_usual((query, keys, values, None))


def _current_indexing() -> OwnIndexing | None:
    own = _current.get()
    return own.indexing if own else None


def original_function(name: str, module: Any) -> Any:
    """Returns the function that the module calls when its attention has this name."""
    if name != "eager":
        return ALL_ATTENTION_FUNCTIONS[name]
    sources = (vars(sys.modules[each.__module__]) for each in type(module).__mro__)
    return next(source[_EAGER] for source in sources if _EAGER in source)


def _call(
    name: str, module: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any
) -> tuple[Any, Any]:
    options = dict(kwargs)
    mask = args[0] if args else options.pop("attention_mask", None)
    own = _current.get() if len(args) <= 1 else None
    out = own.attend(name, module, (query, key, value, mask), options) if own else None
    if out is None:
        theirs = original_function(name, module)
        args = tuple(map(computed, args))
        return theirs(module, query, gathered(key), gathered(value), *args, **kwargs)
    return out, None


def _make_mask(name: str, **settings: Any) -> Any:
    own = _current.get()
    return own.make_mask(name, settings) if own else ALL_MASK_ATTENTION_FUNCTIONS[name](**settings)


_BACKEND = AttentionBackend("offload", _call, _make_mask)
