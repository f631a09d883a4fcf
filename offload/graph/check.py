"""Runs a block's own code beside its recording, on new inputs and a cache of another length.

Wherever the block asks for a weight, the two must ask with the same values, and get the same
made-up answer. So no weight is read, and no rounding builds up over the layers.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from offload.devices.registry import gpu_of
from offload.graph.arguments import Role, roles_of, split
from offload.graph.cache_states import MadeUpStates, can_stand_in, states_in
from offload.graph.dry_run import DryRun, cache_like, unobserved
from offload.graph.executor import Executor
from offload.graph.latent import Half, multiply_by_head
from offload.graph.steps import ByHead, Call, Step, UnfusableError, WeightCall
from offload.integrations.patching import Forward
from offload.kv_cache import caches
from offload.kv_cache.indexed import INDEXED, IndexedLayer, made_up_like
from offload.kv_cache.layers import Form, GrowingLayer
from offload.layers.adapters import AdaptedLinear

_PAST = 4
_DIFFERS = "its fused form gives other values"


class Check(DryRun):
    """One comparison of an executor with the block's own code."""

    def __init__(
        self,
        block: torch.nn.Module,
        executor: Executor,
        positions: int,
        dtype: torch.dtype,
        seed: int = 1,
    ) -> None:
        """`positions` is how many the model has, and `dtype` that of its activations."""
        super().__init__(block, seed)
        self._executor, self._positions = executor, positions
        self._count = executor.count  # the tokens that the block is given
        self._by_head = [step for step in executor.recording.steps if type(step) is ByHead]
        self._heads = (step.ins[0].shape[0] for step in self._by_head[::2])  # of each layer in turn
        self._projections: dict[tuple[int, ...], torch.Tensor] = {}
        self._index_rows: dict[int, tuple[dict[str, torch.Tensor], ...]] = {}
        self._past, self._made_up = _PAST, MadeUpStates(self.noise)
        self._pending: Iterator[Call] = iter(())  # the executor's remaining steps for the host
        self._calls = iter(executor.recording.weight_calls)  # those that the block has yet to make
        self._answered: dict[Step | None, tuple[list[Any], torch.Tensor]] = {}  # with the operands
        gpu = gpu_of(executor.recording.device)
        self._is_on_cpu = gpu is None
        is_rounded = gpu is not None and gpu.kind.rounds_float32()
        self._allowed = 0.05 if dtype.itemsize < 4 else 5e-3 if is_rounded else 1e-4
        self._errors: list[torch.Tensor] = []  # as shares of what is allowed

    def require_agreement(self, forward: Forward, description: Any, leaves: list[Any]) -> None:
        """Raises UnfusableError unless both give the same values."""
        self._compare_with_block(forward, description, *self._make_up(description, leaves))

    def _make_up(self, description: Any, leaves: list[Any]) -> tuple[list[Any], list[Any]]:
        """Returns new leaves for the executor, and equal ones for the block."""
        recording = self._executor.recording
        if recording.cache is not None:
            windows = (getattr(layer, "window", None) for layer in leaves[recording.cache].layers)
            self._past = max(1, min([self._past, *(window - 1 for window in windows if window)]))
        theirs = [self._vary(*pair) for pair in zip(roles_of(description), leaves, strict=True)]
        ours = list(theirs)
        if recording.cache is not None:
            cache, states = leaves[recording.cache], dict[Form, torch.Tensor]()
            for side, given in enumerate((theirs, ours)):
                given[recording.cache] = cache_like(cache, partial(self._layer_like, states, side))
            caches.grow_in_place(ours[recording.cache])
        return ours, theirs

    def _compare_with_block(
        self, forward: Forward, description: Any, ours: list[Any], theirs: list[Any]
    ) -> None:
        executor, recording = self._executor, self._executor.recording
        if not self._enter(ours):
            raise UnfusableError("its mask does not go with its cache")
        self._pending = executor.execute()
        expected = self.run(forward, description, theirs)
        self._run_up_to(None)
        if self._answered:
            raise UnfusableError(_DIFFERS)
        if recording.cache is not None:
            caches.grow_in_place(theirs[recording.cache])  # so that the two are described alike
        pairs = list[Any](), list[Any]()
        if split(self._leave(ours), "", pairs[0]) != split(expected, "", pairs[1]):
            raise UnfusableError(_DIFFERS)
        if recording.cache is not None:
            self._compare_caches(ours[recording.cache].layers, theirs[recording.cache].layers)
        for found, wanted in zip(*pairs, strict=True):
            if torch.is_tensor(wanted):
                self._compare(found, wanted)
        if self._errors and not bool((torch.stack(self._errors) <= 1).all()):
            raise UnfusableError(_DIFFERS)

    def _enter(self, ours: list[Any]) -> bool:
        return self._executor.enter(ours)

    def _leave(self, ours: list[Any]) -> Any:
        return self._executor.leave(ours)

    def _take_answer(self, step: Step) -> tuple[list[Any], torch.Tensor]:
        """Returns the operands that the executor had for the block's tokens, and its answer."""
        return self._answered.pop(step)

    def _compare_caches(self, ours: Any, theirs: Any) -> None:
        """Compares what only later tokens would read."""
        for index in {state.layer for state in self._executor.states}:
            for state, wanted in states_in(index, theirs[index]):
                self._compare(state.find(ours), wanted)
        for step in self._executor.selections:
            for name, rows in theirs[step.layer].compressed_states.items():
                self._compare(ours[step.layer].compressed_states[name], rows)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.topk, torch.Tensor.topk) and not self._is_on_cpu:
            return _first_best(*args, **kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)

    def multiply(self, x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        if self._by_head and x.ndim == 4 and x.shape[2] == self._past + self._count:
            heads = next(self._heads)
            projection = self._projection(len(weight) // heads, x.shape[-1], x)
            return (x.float() @ projection.t()).to(x.dtype).repeat(1, 1, 1, heads)
        return self._answer((*x.shape[:-1], len(weight)), x.dtype, x, bias)

    def adapt(self, x: torch.Tensor, base: torch.Tensor, adapted: AdaptedLinear) -> torch.Tensor:
        return self._answer(base.shape, base.dtype, x, base)

    def look_up(self, indices: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        return self._answer((*indices.shape, table.shape[1]), table.dtype, indices)

    def run_experts(self, module: Any, args: tuple[Any, ...], hints: tuple[Any, ...]) -> Any:
        return self._answer(args[0].shape, args[0].dtype, *args)

    def _answer(self, shape: Any, dtype: torch.dtype, *asked: Any) -> torch.Tensor:
        with unobserved():
            if (step := next(self._calls, None)) is None or len(step.ins) < len(asked):
                raise UnfusableError(_DIFFERS)
            self._run_up_to(step)
            (operands, out), is_as_recorded = self._take_answer(step), self._executor.count == 1
            if out.dtype is not dtype or (is_as_recorded and out.shape != tuple(shape)):
                raise UnfusableError(_DIFFERS)
            for found, wanted in zip(operands, asked, strict=False):
                if wanted is not None:
                    self._compare(found if is_as_recorded else found.view(wanted.shape), wanted)
            return out.view(shape)

    def _run_up_to(self, wanted: Step | None) -> None:
        """Runs the executor until it has asked for this weight, or else to its end. It may ask for
        others sooner than the block does."""
        executor = self._executor
        while wanted not in self._answered and (step := next(self._pending, None)):
            operands = executor.operands(step)
            if isinstance(step, WeightCall):
                like = executor.tensor(step.outs[0])
                out = self.noise(like.shape, like.dtype, like.device)
                self._answered[step] = [e if e is None else e.clone() for e in operands], out
            elif type(step) is ByHead:
                out = self._multiply_by_head(step, *operands)
            else:
                out = step.compute(*operands)
            executor.deliver(step, out)

    def _multiply_by_head(self, step: ByHead, x: torch.Tensor) -> torch.Tensor:
        """Runs a latent projection in which every head has the same made-up rows."""
        first = self._by_head.index(step) // 2 * 2
        keys, values = self._by_head[first : first + 2]
        key_size, rank = keys.ins[0].shape[-1], keys.outs[0].shape[-1]
        value_size = values.outs[0].shape[-1]
        rows = slice(0, key_size) if step is keys else slice(key_size, None)
        half = Half(self._projection(key_size + value_size, rank, x), rows, step is keys)
        return multiply_by_head(half, x.flatten(0, 1)[None]).view(*x.shape[:2], -1)

    def _projection(self, rows: int, rank: int, like: torch.Tensor) -> torch.Tensor:
        if (rows, rank) not in self._projections:
            noise = self.noise((rows, rank), torch.float32, like.device)
            self._projections[rows, rank] = noise / rank**0.5
        return self._projections[rows, rank]

    def _compare(self, found: Any, wanted: Any) -> None:
        """Notes the error. The verdict waits for the end, so that the host waits for a GPU once."""
        if found.shape != wanted.shape:
            raise UnfusableError(_DIFFERS)
        if wanted.is_complex():
            found, wanted = torch.view_as_real(found), torch.view_as_real(wanted)
        if not wanted.is_floating_point():
            self._errors.append(2.0 * (found != wanted).any())
            return
        error = (found.float() - wanted.float()).norm()
        self._errors.append(error / (self._allowed * wanted.float().norm() + 1e-30))

    def _vary(self, role: Role, leaf: Any) -> Any:
        if role is Role.CACHE:
            return leaf
        if role is Role.MASK and self._count > 1:
            return leaf.new_ones((1, self._past + self._count))
        if role is Role.MASK:
            return self.mask_like(leaf, self._past + 1)
        if leaf.is_floating_point() or leaf.is_complex():
            return self.noise(leaf.shape, leaf.dtype, leaf.device)
        if role is not Role.POSITIONS:
            return leaf.clone()
        if self._count == 1:
            return self.integers(self._positions, leaf)
        first = self.integers(max(1, self._positions - self._count), leaf[..., :1])
        return first + torch.arange(self._count, dtype=leaf.dtype, device=leaf.device)

    def _layer_like(self, states: dict[Form, torch.Tensor], side: int, index: int, old: Any) -> Any:
        """Returns a layer of transformers' own class, with a made-up past that all share."""
        if can_stand_in(old):
            return self._made_up.layer_like(index, old, side)
        if not isinstance(old, GrowingLayer):
            return None
        if isinstance(old, IndexedLayer):
            layer = self._indexed_like(index, old)
        else:
            layer = DynamicSlidingWindowLayer(old.window) if old.window else DynamicLayer()
        unused = Form((1, 1, 1), torch.float32, self._executor.recording.device)
        forms = self._executor.recording.forms.get(index, (unused, unused))
        for form in set(forms) - set(states):
            shape = (2, *form.shape[:2], self._past, form.shape[2])
            states[form] = self.noise(shape, form.dtype, form.device)
        past = [states[form][place] for place, form in enumerate(forms)]
        layer.lazy_initialization(*past)
        layer.keys, layer.values = past
        vars(layer)["most_tokens"] = self._past + self._count  # for when it is paged
        if old.window:
            layer.cumulative_length = self._past
        return layer

    def _indexed_like(self, index: int, old: IndexedLayer) -> Any:
        """Its unfinished groups are empty, which goes with any holes in the mask."""
        kind: Any = next(own for own, paged in INDEXED.items() if paged is type(old))
        layer = kind(sliding_window=old.window) if old.window else kind()
        if index not in self._index_rows:
            self._index_rows[index] = made_up_like(old, self._past, self.noise)
        rows, tails = self._index_rows[index]
        layer.compressed_states = {name: each.clone() for name, each in rows.items()}
        layer.compression_tails = {name: torch.zeros_like(each) for name, each in tails.items()}
        return layer


def _first_best(
    input: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    """Is `torch.topk`, with what that leaves open settled as offload's GPU kernels do: the results
    are in order, and the first of equal values wins. Scores in 16 bits often tie."""
    ordered = input.sort(dim=dim, descending=largest, stable=True)
    best, places = (each.narrow(dim, 0, k).contiguous() for each in ordered)
    return torch.return_types.topk((best, places))
