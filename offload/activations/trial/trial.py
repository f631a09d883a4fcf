"""The memory that a decoder's own code takes for one sequence, found by running a meta copy."""

import copy
import inspect
import logging
import threading
from collections import Counter
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from offload.activations.trial.allocations import META, AllocationLog, TooManyOperatorsError
from offload.activations.trial.meta_copy import make_meta_copy, pass_through
from offload.base.errors import one_line
from offload.integrations.blocks import find_blocks
from offload.integrations.keywords import CACHE_NAMES
from offload.integrations.patching import Forward, with_forwards
from offload.integrations.quiet import without_one_time_warnings

_SHORTEST_PROMPT, _SHORTEST_PAST = 16, 256
_SIGNIFICANT_BITS = 3  # So a length is rounded up by at most a quarter.
_lock = threading.RLock()  # A trial changes settings of the whole process while it runs.


class _Pass(NamedTuple):
    tokens: int
    past: int = 0
    uses_cache: bool = True
    has_backward: bool = False
    left_out: frozenset[type] = frozenset()
    is_native: bool = True  # Our kernels run in the place of what they have taken over.

    @property
    def way(self) -> tuple[bool, bool]:
        """Passes that have this in common run as many operators for each token."""
        return self.has_backward, self.is_native


class _Result(NamedTuple):
    peak: int = 0
    state: int = 0  # what the cache holds afterwards besides keys and values, in all layers
    made: int = 0  # all that the layers allocate, one thing after another
    cache: Any = None


class Trial:
    """Measures a model's own allocations, in bytes, for each length when it is first asked for.

    The sizes leave out weights, the cache's keys and values, and the insides of attention and of
    experts. A model whose code cannot run without data gives 0.
    """

    def __init__(
        self,
        model: Any,
        experts: Collection[nn.Module],
        find_native: Callable[[nn.Module], dict[nn.Module, Forward]] = lambda _: {},
        is_native_on_cpu: bool = True,
        is_native_on_gpu: bool = True,
    ) -> None:
        """`find_native` gives the forwards by which a model's modules use our kernels. The flags
        say where those kernels will run."""
        self._meta_copy = meta_copy = make_meta_copy(model, experts)
        self._native_forwards = find_native(meta_copy)
        self._is_native_on_cpu = is_native_on_cpu or not self._native_forwards
        self._is_native_on_gpu = is_native_on_gpu or not self._native_forwards
        self._weights = [*meta_copy.parameters(), *meta_copy.buffers()]
        self._blocks = find_blocks(meta_copy)
        names = inspect.signature(meta_copy.forward).parameters
        self._cache_name = next((each for each in (*CACHE_NAMES, "state") if each in names), "")
        self._results: dict[_Pass, _Result] = {}
        self._too_long: dict[tuple[bool, bool], int] = {}  # the least length that failed, by way

    def __deepcopy__(self, memo: dict[int, Any]) -> "Trial":
        return self

    def pass_bytes(self, tokens: int, past: int, is_on_gpu: bool = False) -> int:
        """Returns the peak while so many tokens follow `past` earlier ones."""
        tokens = 1 if tokens == 1 and past else _rounded(tokens, _SHORTEST_PROMPT)
        past = _rounded(past, _SHORTEST_PAST) if past else 0
        is_native = self._is_native_on_gpu if is_on_gpu else self._is_native_on_cpu
        return self._result(_Pass(tokens, past, is_native=is_native)).peak

    def training_bytes(
        self, tokens: int, has_backward: bool, left_out: frozenset[type], is_on_gpu: bool = False
    ) -> int:
        """Returns a block's peak in training, without the insides of the `left_out` classes."""
        tokens = _rounded(tokens, _SHORTEST_PROMPT)
        is_native = self._is_native_on_gpu if is_on_gpu else self._is_native_on_cpu
        return self._result(_Pass(tokens, 0, False, has_backward, left_out, is_native)).peak

    def state_bytes(self, tokens: int) -> int:
        """Returns what the cache holds besides keys and values, such as recurrent states."""
        fixed, for_each_token = self._state
        return fixed + tokens * for_each_token if tokens else 0

    @property
    def traffic(self) -> int:
        """The bytes that the layers' own code writes for each token of a prompt."""
        half, on_cpu = _SHORTEST_PAST // 2, partial(_Pass, is_native=self._is_native_on_cpu)
        short, long = (self._result(on_cpu(each)).made for each in (half, 2 * half))
        return max(0, long - short) // half

    @cached_property
    def _state(self) -> tuple[int, int]:
        half = _SHORTEST_PAST // 2
        short, long = (self._result(_Pass(each)).state for each in (half, 2 * half))
        for_each_token = max(0, -(-(long - short) // half))
        return max(0, short - half * for_each_token), for_each_token

    def _result(self, asked: _Pass) -> _Result:
        if asked not in self._results:
            with _lock:
                self._results[asked] = self._find(asked)
        return self._results[asked]

    def _find(self, asked: _Pass) -> _Result:
        """A model that loops over its tokens is tried only on few of them, and extrapolated."""
        earlier = _Pass(asked.past)
        cache = self._result(earlier).cache if asked.past else None
        if asked.past and cache is None:
            if asked.past < self._too_long.get(earlier.way, 2**62) or asked.past < _SHORTEST_PROMPT:
                return self._result(asked._replace(past=0))  # The model gives no cache.
            return self._extrapolated(asked, "past")
        try:
            if asked.tokens < self._too_long.get(asked.way, 2**62):
                # A new thread has none of the caller's autograd hooks, autocast or other modes.
                with ThreadPoolExecutor(1) as thread:
                    return thread.submit(self._run, asked, cache).result()
        except TooManyOperatorsError:
            self._too_long[asked.way] = asked.tokens
        except Exception as error:  # Each architecture fails in its own way.
            name = type(self._meta_copy).__name__
            logging.getLogger("offload").debug(f"{name} needs data to run: {one_line(error)}")
            return self._result(asked._replace(past=0)) if asked.past else _Result()
        return self._extrapolated(asked, "tokens") if asked.tokens >= 4 else _Result()

    def _extrapolated(self, asked: _Pass, length: str) -> _Result:
        """Extends a straight line through a quarter and a half of the field named `length`."""
        quarter, half = (
            self._result(asked._replace(**{length: getattr(asked, length) // part}))
            for part in (4, 2)
        )
        return _Result(
            half.peak + 2 * max(0, half.peak - quarter.peak),
            half.state + 2 * max(0, half.state - quarter.state),
            half.made + 2 * max(0, half.made - quarter.made),
        )

    def _run(self, asked: _Pass, cache: Any) -> _Result:
        log, calls, outputs = AllocationLog(self._weights), Counter[object](), {}

        def run_once(block: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            calls[block] += 1
            if block not in outputs:
                log.owner = block
                run = partial(_with_backward, forward) if asked.has_backward else forward
                outputs[block] = run(*args, **kwargs)
                log.owner = None
            return outputs[block]

        forwards = dict(self._native_forwards) if asked.is_native else {}
        forwards |= {
            each: pass_through for each in self._meta_copy.modules() if type(each) in asked.left_out
        }
        forwards |= {each: partial(run_once, each, each.forward) for each in self._blocks}
        given = {"use_cache": asked.uses_cache, "return_dict": True}
        if cache is not None:
            given[self._cache_name] = copy.deepcopy(cache)
        self._meta_copy.train(asked.has_backward)
        # The trial uses up neither the caller's random numbers nor a warning that is given once.
        with (
            torch.no_grad(),
            torch.random.fork_rng([]),
            without_one_time_warnings(),
            with_forwards(forwards),
        ):
            ids = torch.empty(1, asked.tokens, dtype=torch.long, device=META)
            with log.recording():
                cache = self._meta_copy(input_ids=ids, **given).get(self._cache_name)
        outputs.clear()
        keys_and_values = [
            log.live.get(id(each.untyped_storage()))
            for layer in getattr(cache, "layers", ())
            for each in (getattr(layer, "keys", None), getattr(layer, "values", None))
            if torch.is_tensor(each)
        ]
        kept = {*log.live.values()}.difference(keys_and_values)
        state = sum(each.nbytes * calls.get(each.owner, 1) for each in kept)
        made = sum(log.made[block] * count for block, count in calls.items())
        return _Result(
            log.peak_without(keys_and_values), state, made, None if asked.past else cache
        )


def _with_backward(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    hidden = args[0] if args else kwargs.get("hidden_states")
    if not (torch.is_tensor(hidden) and hidden.is_floating_point()):
        return forward(*args, **kwargs)
    hidden = hidden.detach().requires_grad_()
    with torch.enable_grad():
        if args:
            output = forward(hidden, *args[1:], **kwargs)
        else:
            output = forward(**kwargs | {"hidden_states": hidden})
    result = output if torch.is_tensor(output) else output[0]
    torch.autograd.grad(result, hidden, torch.empty_like(result))
    return tree_map_only(torch.Tensor, torch.detach, output)


def _rounded(length: int, least: int) -> int:
    step = 1 << max(0, length.bit_length() - _SIGNIFICANT_BITS)
    return max(least, -(-length // step) * step)
