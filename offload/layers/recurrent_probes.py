"""Finds which native operation a model's function is, by running both on made-up inputs.

The probes have odd sizes, grouped heads and two sequences. They start a state, and continue it by
one token and by several.
"""

import copy
import inspect
import itertools
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, LinearAttentionLayer

from offload.integrations.hooks import is_users_code
from offload.integrations.probing import Noise, is_close, probing, seeded_noise
from offload.integrations.rebinding import Function, definition_of, globals_reached
from offload.kernels import recurrent as kernels
from offload.kernels.isa import Isa
from offload.kernels.recurrent_calls import NormGating
from offload.layers import recurrent_functions as native

_LENGTHS = (2, 1, 9, 1)
_BATCH, _HEADS, _GROUPS, _ROWS, _COLUMNS = 2, 4, 2, 6, 5

Probe = Callable[[Function, Noise], Iterator[Tensor]]  # It yields all that the function gives.


class NormForm(NamedTuple):
    """What a gated RMS norm computes."""

    groups: int
    gating: NormGating


def counterpart_of(isa: Isa, function: Any) -> partial[Any] | None:
    """Returns our function that gives what this one gives, or None."""
    if (written := definition_of(function)) is None:
        return None
    names = [*inspect.signature(written).parameters]
    fitting = [each for each in _CANDIDATES if _has_parameters(each.ours, names)]
    if not fitting:
        return None
    reached = globals_reached(function).values()
    helpers = tuple(each for each in reached if callable(each) and not inspect.isclass(each))
    if not all(map(_is_models_own, (function, *helpers))):
        return None
    found = next((each for each in fitting if _agrees(isa, each, function, helpers)), None)
    return partial(found.ours, isa) if found else None


def form_of_norm(isa: Isa, module: Any) -> NormForm | None:
    """Returns the form that gives the module's values. Its sizes and its epsilon must be among the
    module's own numbers."""
    width, numbers = module.weight.numel(), vars(module).values()
    divisors = {each for each in numbers if type(each) is int and each > 0 and width % each == 0}
    counts = {1, *divisors, *(width // each for each in divisors)}
    epsilons = {each for each in numbers if type(each) is float}
    with probing():
        noise = seeded_noise()
        x, gate, weight = noise(1, 4, width), 3 * noise(1, 4, width), noise(width)
        x *= torch.logspace(-4, 2, 4, dtype=torch.float32, device="cpu")[:, None]
        trial = copy.copy(module)
        trial._parameters = {"weight": weight}
        try:
            expected = type(module).forward(trial, x, gate)
        except Exception:  # It wants other operands than these.
            return None
        for groups, *fields in itertools.product(counts, epsilons, (False, True), (False, True)):
            rows, gates = (each.view(4, groups, -1) for each in (x, gate))
            call = kernels.gated_norm(rows, gates, weight.view(groups, -1), NormGating(*fields))
            if call and all(map(is_close, kernels.run(isa, call).view(4, -1), expected[0])):
                return NormForm(groups, NormGating(*fields))
    return None


def _probe_convolution(function: Function, noise: Noise) -> Iterator[Tensor]:
    for index, activation in enumerate((None, *native.SILU_NAMES)):
        taps, bias = 3 + index % 2, noise(_ROWS) if index % 2 else None
        conv = SimpleNamespace(weight=noise(_ROWS, 1, taps), bias=bias, kernel_size=(taps,))
        yield function(conv, noise(_BATCH, _ROWS, 7), None, 0, activation=activation)
        layer, which = LinearAttentionLayer(number_of_states=2), index % 2
        cache = Cache(layers=[layer])
        for length in _LENGTHS:
            x = 3 * noise(_BATCH, _ROWS, length)
            yield function(conv, x, cache, 0, activation=activation, state_idx=which)
            yield cache.get_conv_state(0, state_idx=which).clone()
            yield layer.get_seq_length().float()


def _probe_delta_rule(
    by_channel: bool, key_heads: int, function: Function, noise: Noise
) -> Iterator[Tensor]:
    state = None
    for length, normalizes in zip(_LENGTHS, (True, False, True, True), strict=True):
        # Small keys show the epsilon of their norm.
        query, key = (noise(_BATCH, length, key_heads, _ROWS) * 0.3 for _ in range(2))
        key[:, 0] *= 1e-3
        value, beta = noise(_BATCH, length, _HEADS, _COLUMNS), noise(_BATCH, length, _HEADS)
        g = -(2 * noise(*beta.shape, _ROWS) - 1).exp()
        g = g if by_channel else g[..., 0]
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": normalizes}
        out, state = function(
            query, key, value, g, 2 * beta.sigmoid(), initial_state=state, **options
        )
        yield from (out, state)


def _probe_state_space(function: Function, noise: Noise) -> Iterator[Tensor]:
    module = SimpleNamespace(
        A_log=noise(_HEADS),
        D=noise(_HEADS),
        dt_bias=noise(_HEADS),
        time_step_limit=(0.2, 1.5),
        chunk_size=4,
        layer_idx=0,
        num_heads=_HEADS,
        head_dim=_COLUMNS,
        intermediate_size=_HEADS * _COLUMNS,
        n_groups=_GROUPS,
        ssm_state_size=_ROWS,
    )
    widths = _HEADS * _COLUMNS, _GROUPS * _ROWS, _GROUPS * _ROWS, _HEADS
    yield function(module, *(noise(_BATCH, 7, each) for each in widths), None)
    cache = Cache(layers=[LinearAttentionLayer()])
    cache.update_conv_state(noise(_BATCH, 1, 1), 0)  # as the layer's convolution would have
    for length in _LENGTHS:
        yield function(module, *(noise(_BATCH, length, each) for each in widths), cache)
        yield cache.get_recurrent_state(0).clone()


class _Candidate(NamedTuple):
    ours: Function
    probe: Probe


@lru_cache(maxsize=64)
def _agrees(isa: Isa, candidate: _Candidate, theirs: Function, helpers: Any) -> bool:
    """The `helpers` that it calls are part of the key under which the verdict is kept."""
    with probing():
        try:
            expected = [*candidate.probe(theirs, seeded_noise())]
            found = [*candidate.probe(partial(candidate.ours, isa), seeded_noise())]
        except Exception:  # It wants other operands than these.
            return False
        return all(map(is_close, found, expected))


def _is_models_own(function: Any) -> bool:
    """A user's code may do more than compute, so it must run even if it gives the same values."""
    written = function if inspect.isfunction(function) else definition_of(function)
    return inspect.isbuiltin(function) or (written is not None and not is_users_code(written))


def _has_parameters(ours: Function, names: list[str]) -> bool:
    """Whether a function with these parameters takes its arguments as ours does, and no others."""
    parameters = [*inspect.signature(ours).parameters.values()][1:]
    leading = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    named = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    rest = set(names[len(leading) :]) - {"chunk_size", "kwargs"}
    return names[: len(leading)] == leading and rest == named


_CANDIDATES = (
    _Candidate(native.convolution, _probe_convolution),
    _Candidate(native.state_space, _probe_state_space),
    *(
        _Candidate(native.delta_rule, partial(_probe_delta_rule, by_channel, key_heads))
        for by_channel in (False, True)
        for key_heads in (_GROUPS, _HEADS)
    ),
)
