"""Runs a model's recurrent layers on our kernels, wherever those have matched the model's own code.

A layer keeps its own forward. It runs as a copy in which the functions that we recognise are
replaced, so the projections, the masks and the cache's bookkeeping remain the model's. A scan
that would forget the layer's state is replaced in the same way, by one that continues it.
"""

import inspect
from collections.abc import Hashable, Mapping
from types import MethodType
from typing import Any

from torch import nn
from transformers.cache_utils import Cache

from offload.integrations.forgetful_scans import continuing_substitutes, run_continuing
from offload.integrations.hooks import is_users_code
from offload.integrations.patching import (
    Around,
    Forward,
    replaced_forward,
    surround,
)
from offload.integrations.rebinding import (
    Function,
    Rebound,
    definition_of,
    globals_used,
    keywords_known,
)
from offload.kernels import recurrent as kernels
from offload.kernels import recurrent_gradients as with_gradients
from offload.kernels.isa import Isa
from offload.layers.recurrent_functions import running_layer, state_space, updatable_layer
from offload.layers.recurrent_probes import NormForm, counterpart_of, form_of_norm

_SETTINGS = (bool, int, float, str)
_PACKING_KEYWORDS = ("seq_idx", "cu_seqlens")  # Only a function's decorator may know of these.


class OwnRecurrence:
    """offload's convolutions, delta rules, state spaces and gated norms. It refers to no module."""

    def __init__(self, isa: Isa) -> None:
        self._isa = isa
        self._copies: dict[Function, Rebound] = {}  # by the class's forward
        self._forgetful: set[Function] = set()  # those of them whose scans have to be continued
        self._norms: dict[Hashable, NormForm | None] = {}

    def install(self, model: nn.Module) -> None:
        """Takes over the model's recurrent layers for good."""
        for module, around in self._find(model).items():
            surround(module, "forward", around)

    def forwards_for(self, model: nn.Module) -> dict[nn.Module, Forward]:
        """Returns the forwards that `install` would give the model's modules."""
        return {each: _bound(each, around) for each, around in self._find(model).items()}

    def _find(self, model: nn.Module) -> dict[nn.Module, Around]:
        found: dict[nn.Module, Around] = {}
        for module in model.modules():
            forward = getattr(type(module), "forward", None)  # A scripted module's class has none.
            if forward and self._copy_of(forward):
                found[module] = self._run_mixer
                if self._isa.index is not None:
                    norms = filter(_may_be_gated_norm, module.children())
                    found |= dict.fromkeys(norms, self._run_norm)
        return {each: around for each, around in found.items() if not replaced_forward(each)}

    def _copy_of(self, forward: Function) -> Function | None:
        """Returns the forward with our functions in it, or None if it calls none that we know."""
        known = self._copies.get(forward)
        if known is None or not known.is_current():
            used = {} if is_users_code(forward) else globals_used(forward)
            substitutes = {} if self._isa.index is None else self._substitutes_for(used)
            if scans := continuing_substitutes(used):
                self._forgetful.add(forward)
            substitutes |= scans
            known = self._copies[forward] = Rebound(forward, substitutes)
        return known.function

    def _substitutes_for(self, used: Mapping[str, Any]) -> dict[str, Function]:
        ours = {
            name: own for name, each in used.items() if (own := counterpart_of(self._isa, each))
        }
        found: dict[str, Function] = {
            name: _ours_or_theirs(own, used[name]) for name, own in ours.items()
        }
        if any(own.func is state_space for own in ours.values()):
            found |= {name: _decline for name, each in used.items() if _is_placeholder(each)}
        return found

    def _run_mixer(self, module: Any, forward: Forward, args: Any, kwargs: Any) -> Any:
        if (own := self._copy_of(type(module).forward)) is None:
            return forward(*args, **kwargs)
        cache = next((e for e in (*args, *kwargs.values()) if isinstance(e, Cache)), None)
        token = running_layer.set(updatable_layer(cache, getattr(module, "layer_idx", None)))
        try:
            if cache is not None and type(module).forward in self._forgetful:
                return run_continuing(own, module, cache, args, kwargs)
            return own(module, *args, **kwargs)
        finally:
            running_layer.reset(token)

    def _run_norm(self, module: Any, forward: Forward, args: Any, kwargs: Any) -> Any:
        weight = module.weight
        if kwargs or len(args) != 2 or args[1] is None or not kernels.can_take(*args, weight):
            return forward(*args, **kwargs)
        x, gate = args
        # Models differ in whether a wider weight widens the result.
        fits = x.shape == gate.shape and x.shape[-1:] == weight.shape
        if not (fits and weight.itemsize <= x.itemsize and (form := self._form_of(module))):
            return forward(*args)
        weight = weight.view(form.groups, -1)
        rows, gates = (each.reshape(-1, *weight.shape) for each in args)
        call = kernels.gated_norm(rows, gates, weight, form.gating)
        return with_gradients.run(self._isa, call).view(x.shape) if call else forward(*args)

    def _form_of(self, norm: Any) -> NormForm | None:
        forward = type(norm).forward
        settings = (each for each in vars(norm).items() if type(each[1]) in _SETTINGS)
        if (key := (forward, norm.weight.shape, *settings)) not in self._norms:
            self._norms[key] = None if is_users_code(forward) else form_of_norm(self._isa, norm)
        return self._norms[key]


def _ours_or_theirs(ours: Function, theirs: Function) -> Function:
    """A layer passes on all of the model's keywords, such as a batch's other columns. Ours is not
    given those that theirs would ignore, since it declines any that it does not understand."""
    heeded = keywords_known(theirs).union(_PACKING_KEYWORDS)

    def run(*args: Any, **kwargs: Any) -> Any:
        result = ours(*args, **{name: each for name, each in kwargs.items() if name in heeded})
        return theirs(*args, **kwargs) if result is None else result

    return run


def _is_placeholder(function: Any) -> bool:
    """Whether its code only returns None. Mamba-2 trains through such a function if another package
    provides it, and otherwise through the separate ones."""
    written = definition_of(function)
    if written is None or is_users_code(written):
        return False
    code, empty = written.__code__, (lambda: None).__code__
    return (code.co_code, code.co_consts) == (empty.co_code, empty.co_consts)


def _decline(*args: Any, **kwargs: Any) -> None:
    """Stands for a placeholder, which would refuse packed sequences and warn of a slow path."""


def _bound(module: nn.Module, around: Around) -> Forward:
    forward = MethodType(type(module).forward, module)
    return lambda *args, **kwargs: around(module, forward, args, kwargs)


def _may_be_gated_norm(module: nn.Module) -> bool:
    """Whether it takes two operands, and holds nothing but one vector of weights."""
    held = {name: each.ndim for name, each in (*module.named_parameters(), *module.named_buffers())}
    return held == {"weight": 1} and len(inspect.signature(module.forward).parameters) == 2
