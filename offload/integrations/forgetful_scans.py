"""Lets a selective scan that always starts from a zero state, as Mamba's does, continue one.

The scan is linear in its state. So the model's own function still runs, and what is left of the
earlier state at each token is added to its results.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from offload.integrations.hooks import is_users_code
from offload.integrations.patching import around_forward, replaced_forward
from offload.integrations.probing import is_close, probing, seeded_noise
from offload.integrations.rebinding import Function, Rebound, definition_of, globals_used

_OPERANDS = ["hidden_states", "dt", "A", "B", "C"]
_OPTIONS = {"D", "z", "delta_bias", "delta_softplus", "return_last_state"}
_LEAST_EXPONENT = -60.0  # Nothing is left of a state by then, and denormal numbers are slow.

_states: ContextVar[Iterator[Tensor] | None] = ContextVar("states", default=None)


def has_continued_scans(model: nn.Module) -> bool:
    """Whether the model has mixers with such a scan, and offload can take over all of them."""
    mixers = [each for each in model.modules() if "layer_idx" in vars(each)]
    kinds = set(filter(_calls_such_a_scan, set(map(type, mixers))))
    forgetful = [each for each in mixers if type(each) in kinds]
    return bool(forgetful) and all(around_forward(e) or not replaced_forward(e) for e in forgetful)


def continuing_substitutes(used: Mapping[str, Any]) -> dict[str, Function]:
    """Takes the globals of a forward. Returns substitutes for such scans, and for their callers."""
    substitutes = _for_scans(used)
    for name, function in used.items():
        inner = _for_scans(globals_used(function)) if name not in substitutes else None
        written = definition_of(function)
        if inner and written and (caller := Rebound(written, inner).function):
            substitutes[name] = partial(_call_while_carrying, caller, function)
    return substitutes


def run_continuing(forward: Function, mixer: Any, cache: Any, args: Any, kwargs: Any) -> Any:
    """Runs a mixer's forward, which has the `continuing_substitutes`, from its cached state."""
    state, mask = cache.get_recurrent_state(mixer.layer_idx), kwargs.get("attention_mask")
    if state is not None and getattr(mask, "ndim", 0) == 2:  # Mamba hands on the whole text's.
        tokens = (args[0] if args else kwargs["hidden_states"]).shape[1]
        kwargs = kwargs | {"attention_mask": mask[:, -tokens:]}
    with _carrying(state):
        return forward(mixer, *args, **kwargs)


def _calls_such_a_scan(kind: type) -> bool:
    forward = getattr(kind, "forward", None)
    if forward is None or is_users_code(forward):
        return False
    return Rebound(forward, continuing_substitutes(globals_used(forward))).function is not None


@contextmanager
def _carrying(state: Tensor | None) -> Iterator[None]:
    """Surrounds a mixer, whose scans start from this state. One with heads scans each in turn."""
    heads = () if state is None else state.unbind(1) if state.ndim == 4 else (state,)
    token = _states.set(iter(heads) if heads else None)
    try:
        yield
    finally:
        _states.reset(token)


def _for_scans(used: Mapping[str, Any]) -> dict[str, Function]:
    scans = ((name, each, definition_of(each)) for name, each in used.items())
    return {
        name: partial(_call_while_carrying, partial(_continued, each), each)
        for name, each, written in scans
        if written and _can_be_continued(written)
    }


def _call_while_carrying(ours: Function, theirs: Function, /, *args: Any, **kwargs: Any) -> Any:
    return (theirs if _states.get() is None else ours)(*args, **kwargs)


def _continued(
    scan: Function, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, **options: Any
) -> Any:
    """`x` and `dt` are [batch, channels, tokens], and `B` and `C` [batch, state size, tokens]."""
    states = _states.get()
    assert states
    state = next(states).to(torch.float32, copy=True)  # The cache overwrites its own.
    output, last = scan(x, dt, A, B, C, **options | {"return_last_state": True})
    steps = dt.float()
    if (bias := options.get("delta_bias")) is not None:
        steps = steps + bias[:, None]
    elapsed = (softplus(steps) if options.get("delta_softplus") else steps).cumsum(-1)
    # This is [batch, tokens, channels, state size].
    left = (elapsed.mT[..., None] * A).clamp(min=_LEAST_EXPONENT).exp() * state[:, None]
    added = (left @ C.mT[..., None].float()).squeeze(-1).mT
    if (gate := options.get("z")) is not None:
        added = added * silu(gate.float())
    output, last = (output + added).to(output.dtype), (last + left[:, -1]).to(last.dtype)
    return (output, last) if options.get("return_last_state") else output


@lru_cache(maxsize=256)
def _can_be_continued(function: Function) -> bool:
    """Whether it is a scan whose second half, continued from the first, is that of the whole."""
    names = [*inspect.signature(function).parameters]
    if names[: len(_OPERANDS)] != _OPERANDS or not set(names) >= _OPTIONS:
        return False
    with probing():
        noise = seeded_noise()
        x, dt, z, b, c = (noise(2, width, 9) for width in (6, 6, 6, 5, 5))
        decay = -noise(6, 5).exp() / 8
        fixed = {"D": noise(6), "delta_bias": noise(6), "delta_softplus": True}

        def run(scan: Function, tokens: slice) -> Any:
            x_, dt_, b_, c_, z_ = (each[..., tokens] for each in (x, dt, b, c, z))
            return scan(x_, dt_, decay, b_, c_, z=z_, return_last_state=True, **fixed)

        try:
            whole, last = run(function, slice(None))
            with _carrying(run(function, slice(4))[1]):
                found = run(partial(_continued, function), slice(4, None))
        except Exception:  # It wants other operands than these.
            return False
        return all(map(is_close, found, (whole[..., 4:], last)))
