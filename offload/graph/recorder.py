"""Records what a block does to one token. Matmuls, experts and attention are kept whole, so the
recording holds for any routing, any placement of the weights and any length of the context."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import embedding

from offload.graph.arguments import Role, roles_of, split
from offload.graph.cache_states import MadeUpStates, can_stand_in, fields_of, settings_of, states_in
from offload.graph.dry_run import DryRun, cache_like, is_same, unobserved
from offload.graph.latent import Expansion, absorb, halves_of
from offload.graph.past import RecordedLayer, require_whole_context, shape_of, window_of
from offload.graph.steps import (
    AddLora,
    Append,
    Attend,
    Experts,
    LookUp,
    Matmul,
    Recording,
    Recur,
    SelectKeys,
    UnfusableError,
    Value,
    WeightCall,
)
from offload.graph.taps import Sink
from offload.graph.tracer import ON_THE_PAST, Tracer
from offload.integrations.patching import Forward
from offload.kernels import recurrent
from offload.kernels.indexer import Selected
from offload.kernels.scoring import Scoring
from offload.kv_cache.layers import Form, GrowingLayer
from offload.layers.adapters import AdaptedExperts, AdaptedLinear
from offload.layers.expert_forward import call_of
from offload.layers.peft_layers import adapted_experts, is_stack_wrapper
from offload.tensor.offloaded import OffloadedTensor

_LENGTHS = (7, 11)  # The made-up context takes the first that is not the batch's size.
_SHAPE = torch.Tensor.shape.__get__  # type: ignore[attr-defined]
_CUTS = (torch.Tensor.narrow, torch.narrow, torch.Tensor.select, torch.select)


class Recorder(DryRun):
    """Makes one recording. It adds the steps that use weights or the cache, its tracer the rest."""

    def __init__(self, block: torch.nn.Module, device: torch.device, batch: int) -> None:
        super().__init__(block, seed=0)
        self._mixtures = {e for e in block.modules() if getattr(call_of(e), "layer", None)}
        wrappers = filter(is_stack_wrapper, block.modules() if device.type == "cpu" else ())
        self._adapted = {each: adapted_experts(each) for each in wrappers}
        self._recording = Recording(device)
        self._tracer = Tracer(device, self._recording.steps)
        self._length = next(each for each in _LENGTHS if each != batch)
        self._held: dict[int, list[torch.Tensor]] = {}  # each layer's keys and values
        self._counts: dict[int, torch.Tensor] = {}
        # Each mask has the index of its argument, or the settings that it was made from.
        self._masks: list[tuple[torch.Tensor, int | dict[str, Any]]] = []
        self._expansion: Expansion | None = None
        self._made_up = MadeUpStates(self.noise)
        self._stateful: dict[int, tuple[Any, dict[str, Any]]] = {}  # each with its first contents

    def record(self, forward: Forward, description: Any, leaves: list[Any]) -> Recording:
        recording, tracer = self._recording, self._tracer
        roles = enumerate(roles_of(description))
        given = [self._stand_in(index, role, leaves[index]) for index, role in roles]
        with tracer:
            result = self.run(forward, description, given)
        self._note_states()
        found: list[Any] = []
        recording.result = split(result, "", found)
        for each in found:
            place = next((index for index, own in enumerate(given) if own is each), None)
            recording.outputs.append(tracer.value(each) if place is None else place)
        return recording

    def _stand_in(self, index: int, role: Role, leaf: Any) -> Any:
        recording, tracer = self._recording, self._tracer
        if role is Role.CACHE:
            if recording.cache is not None:
                raise UnfusableError("it takes two caches")
            recording.cache = index
            return cache_like(leaf, self._layer_like)
        if role is Role.MASK:
            mask = tracer.growing(self.mask_like(leaf, self._length))
            self._masks.append((mask, index))
            return mask
        own = leaf.clone(memory_format=torch.contiguous_format)
        recording.inputs[index] = tracer.fresh(own)
        tracer.read_only.add(recording.inputs[index].buffer)
        return own

    def _note_states(self) -> None:
        used = {state.layer for step in self._recording.steps for state in step.states}
        for index, (layer, before) in self._stateful.items():
            if not is_same(vars(layer), before):
                raise UnfusableError("it does not update its cache's states in place")
            if index in used:
                self._recording.settings[index] = settings_of(layer)

    def _layer_like(self, index: int, layer: Any) -> Any:
        if can_stand_in(layer):
            own = self._made_up.layer_like(index, layer)
            for state, tensor in states_in(index, own):
                if tensor.device == self._tracer.device:
                    self._tracer.fresh(tensor, state)
            self._stateful[index] = own, fields_of(own)
            return own
        if not isinstance(layer, GrowingLayer):
            return None
        append, count = partial(self._append, index), partial(self._count, index)
        return RecordedLayer(layer, self._length, append, count)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is recurrent.run:
            return self._recur(args[1])
        if args and self._tracer.is_growing(args[0]):
            if func == _SHAPE or func is torch.Tensor.size:
                shape, dims = shape_of(args[0], self._length), (*args[1:], *(kwargs or {}).values())
                return shape[dims[0]] if dims else shape
            if func is torch.Tensor.__getitem__:
                require_whole_context(args[1], args[0], self._length)
            elif func in _CUTS:
                raise UnfusableError(ON_THE_PAST)
        elif func in (torch.Tensor.tolist, torch.Tensor.numpy):
            raise UnfusableError("it decides by a tensor's value")
        return super().__torch_function__(func, types, args, kwargs)

    def multiply(self, x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        tracer, shape = self._tracer, (*x.shape[:-1], weight.shape[0])
        with unobserved():
            out = self.noise(shape, x.dtype, x.device)
            if tracer.is_growing(x):
                if bias is not None or (layer := self._layer_with(x)) is None:
                    raise UnfusableError(ON_THE_PAST)
                self._expansion = Expansion(layer, weight, out)
                return tracer.growing(out)
            own_bias = None if bias is None else tracer.contiguous(tracer.value(bias))
            own_x = tracer.contiguous(tracer.value(x))
            tracer.steps.append(Matmul.of(tracer.fresh(out), own_x, self._fixed(weight), own_bias))
        return out

    def adapt(self, x: torch.Tensor, base: torch.Tensor, adapted: AdaptedLinear) -> torch.Tensor:
        tracer = self._tracer
        with unobserved():
            out = self.noise(base.shape, base.dtype, base.device)
            ins = tuple(tracer.contiguous(tracer.value(each)) for each in (x, base))
            tracer.steps.append(AddLora((tracer.fresh(out),), ins, adapted.add, adapted))
        return out

    def look_up(self, indices: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        tracer, shape = self._tracer, (*indices.shape, table.shape[1])
        with unobserved():
            out = self.noise(shape, table.dtype, indices.device)
            table = self._fixed(table)
            compute = partial(embedding, weight=table)
            rows = tracer.contiguous(tracer.value(indices))
            tracer.steps.append(LookUp((tracer.fresh(out),), (rows,), compute, table))
        return out

    def run_experts(self, module: Any, args: tuple[Any, ...], hints: tuple[Any, ...]) -> Any:
        tracer, dtypes = self._tracer, (None, torch.int64, torch.float32)
        with unobserved():
            out = self.noise(args[0].shape, args[0].dtype, args[0].device)
            ins: tuple[Any, ...] = tuple(map(tracer.contiguous, map(tracer.value, args), dtypes))
            noted = (None if each is None else tracer.value(each) for each in hints)
            # Those from outside the block reach the module by themselves.
            ins += tuple(each if each and each.buffer.is_in_arena else None for each in noted)
            outs = (tracer.fresh(out),)
            tracer.steps.append(self._experts_step(module, outs, ins))
        return out

    def _experts_step(self, module: Any, outs: Any, ins: Any) -> WeightCall:
        if module in self._mixtures:
            return Experts(outs, ins, module, module)
        if module not in self._adapted:
            return WeightCall(outs, ins, module)
        experts = module.get_base_layer()
        if adapted := self._adapted[module]:
            return Experts(outs, ins, partial(_run_adapted, experts, adapted), experts, adapted)
        return Experts(outs, ins, module, experts, needs_host=True)

    def tap(self, states: torch.Tensor, sink: Sink) -> None:
        value = self._tracer.value(states)  # Later steps may change it in place.
        copy = self._tracer.copy(Value.new(value.shape, value.dtype), value)
        self._recording.taps.append((sink, copy))

    def _recur(self, call: recurrent.RecurrentCall) -> torch.Tensor:
        tracer = self._tracer
        with unobserved():
            out = call.new_output().zero_()
            ins = [None if e is None else tracer.value(e) for e in (*call.inputs, call.state)]
            written = [tracer.writable(ins[-1])] if ins[-1] else []
            tracer.steps.append(
                Recur((tracer.fresh(out), *written), (*ins,), int(call.kind), call.settings)
            )
        return out

    def attend(self, get_scoring: Callable[[], Scoring | None], sinks: Any, *operands: Any) -> Any:
        (query, keys, values, mask), tracer = operands, self._tracer
        with unobserved():
            if not (scoring := get_scoring()):
                raise UnfusableError("its attention is not of a kind that offload knows")
            batch, heads, queries, _ = query.shape
            layer, expansion = self._layer_with(keys, values), self._expansion
            if layer is None and expansion:
                rest = self._held[expansion.layer][1]
                layer = expansion.layer if expansion.gave(rest, keys, values) else None
            else:
                expansion = None
            if layer is None or queries != 1 or query.dtype is not keys.dtype:
                raise UnfusableError("it attends to something other than its cache")
            out = self.noise((batch, 1, heads, values.shape[-1]), query.dtype, query.device)
            own_sinks = None if sinks is None else tracer.value(sinks)
            selected = None
            if isinstance(mask, Selected):
                selected, mask = tracer.value(mask.indices), None
                if not any(type(e) is SelectKeys and selected in e.outs for e in tracer.steps):
                    raise UnfusableError("it attends to keys that were selected outside it")
            ins = tracer.contiguous(tracer.value(query)), own_sinks, selected
            outs = (tracer.fresh(out).permute(0, 2, 1, 3),)
            scoring = scoring._replace(is_causal=False)
            step = Attend(outs, ins, layer, scoring, *self._mask_use(mask), is_latent=False)
        if expansion:
            rank, rest_size = (form.shape[-1] for form in self._recording.forms[layer])
            key_size = query.shape[-1] - rest_size
            absorb(tracer, step, halves_of(expansion.weight, heads, key_size), rank, key_size)
        else:
            tracer.steps.append(step)
        return out

    def make_mask(self, **settings: Any) -> Any:
        with unobserved():
            shape = (settings["batch_size"], 1, 1, self._length)
            mask = self._tracer.growing(self.noise(shape, torch.float32, self._tracer.device))
        self._masks.append((mask, settings))
        return mask

    def _mask_use(self, mask: Any) -> tuple[int | None, int | None]:
        """Returns the index of the argument that the mask comes from, and its window."""
        if mask is None:
            return None, None
        source = self._source_of(mask, 4)
        if not isinstance(source, dict):
            return source, None
        if "window" not in source:
            source["window"] = window_of(source["mask_function"], source.get("local_size"))
        padding = source.get("attention_mask")
        return None if padding is None else self._source_of(padding, 2), source["window"]

    def _source_of(self, mask: Any, ndim: int) -> Any:
        for known, source in self._masks if self._tracer.is_growing(mask) else ():
            own = known.bool() if ndim == 2 else known
            if (mask.ndim, mask.dtype) == (ndim, own.dtype) and torch.equal(mask, own):
                return source
        raise UnfusableError("it makes a mask of its own")

    def _append(self, layer: int, *states: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tracer = self._tracer
        with unobserved():
            if layer in self._held or any(e.ndim != 4 or e.shape[2] != 1 for e in states):
                raise UnfusableError("it caches more than one token's keys and values")
            if states[0].dtype is not states[1].dtype or not states[0].numel():
                raise UnfusableError("its keys and values are unalike")
            for side, each in enumerate(states):
                if each.numel():  # Latent attention without a rotary part has empty values.
                    tracer.steps.append(Append((), (tracer.value(each),), layer, bool(side)))
            self._recording.forms[layer] = tuple(map(Form.of, states))
            self._held[layer] = [
                tracer.growing(
                    self.noise((*e.shape[:2], self._length, e.shape[3]), e.dtype, e.device)
                )
                for e in states
            ]
        return tuple(self._held[layer])

    def _count(self, layer: int) -> torch.Tensor:
        if layer in self._held:
            raise UnfusableError("it depends on the length of the context")
        if layer not in self._counts:
            with unobserved():
                self._counts[layer] = torch.tensor(self._length - 1).to(self._tracer.device)
                self._recording.lengths[layer] = self._tracer.fresh(self._counts[layer])
        return self._counts[layer]

    def _layer_with(self, *states: torch.Tensor) -> int | None:
        """Returns the layer whose made-up cache equals these states, if need be with repeated
        heads. Only views and copies are made of it, so equal values prove where they came from."""

        def is_from(found: torch.Tensor, held: torch.Tensor) -> bool:
            repeats = max(1, found.shape[1] // held.shape[1]) if found.ndim == 4 else 1
            repeated = held.repeat_interleave(repeats, 1)
            return found.dtype is held.dtype and torch.equal(found, repeated)

        latest = reversed(self._held.items())
        return next((layer for layer, held in latest if all(map(is_from, states, held))), None)

    def _fixed(self, weight: torch.Tensor) -> torch.Tensor:
        if isinstance(weight, OffloadedTensor):
            return weight
        value = self._tracer.value(weight)
        if value.buffer.constant is None and value not in self._tracer.widened:
            raise UnfusableError("it computes a weight")
        return self._tracer.widened.get(value, weight)


def _run_adapted(experts: Any, adapted: AdaptedExperts, *args: Any) -> Any:
    """Runs the experts past PEFT's wrappers, so that their cache predicts and prefetches."""
    call = call_of(experts)
    before = call.adapted
    try:
        call.adapted = adapted
        return experts(*args)
    finally:
        call.adapted = before
