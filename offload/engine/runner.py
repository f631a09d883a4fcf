"""What happens around a model's forward: its memory is claimed, and a long prompt is split.

Calls take turns: the lock is held for a whole forward or a whole `generate`.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch

from offload.activations.context import context_limit, position_limit
from offload.activations.footprint import Call, generates
from offload.activations.generation import describe_generation, least_bytes
from offload.activations.retained import Retained
from offload.base import tracing
from offload.base.errors import BudgetError, UsageError
from offload.base.forks import Locked
from offload.devices.interface import CPU
from offload.engine.chunks import Chunks
from offload.engine.kv_tiers import KvTiers
from offload.engine.moving import CALLBACKS, call_at
from offload.engine.out_of_memory import retrying
from offload.engine.packed_batch import PackedBatch, holds_states
from offload.engine.parts import Parts
from offload.engine.rate_watch import RateWatch
from offload.engine.settings import RunSettings
from offload.engine.stats import SpeculationStats
from offload.graph.fuser import Fuser, Fusers
from offload.graph.on_cpu import CpuExecutor
from offload.graph.on_gpu import CaptureStatus, GpuExecutor
from offload.graph.state import Target
from offload.hybrid.planning.speculation import DRAFT_PASS_TOKENS
from offload.integrations.keywords import asks, cache_in
from offload.integrations.patching import Forward, surround
from offload.kv_cache import caches
from offload.machine.threads import decoding_threads
from offload.memory.budget import RefusalError

_SOURCES = ("input_ids", "inputs_embeds", "input_features", "pixel_values")
_LEAST_MARGIN = 1.01
_SHORT_TOKENS = 32  # The loops of a pass with no more are brief beside a time slice.


class Training(Protocol):
    def take(self, module: Any, given: dict[str, Any]) -> Callable[[Any], Any] | None: ...


class Speculation(Protocol):
    """Answers decoding steps from draft tokens that were checked ahead."""

    @property
    def steady_length(self) -> int:
        """Passes of up to so many tokens alternate now, and so share one claim."""

    def answering(
        self, model: Any, inputs: Any, setting: Callable[[str], Any]
    ) -> AbstractContextManager[None]: ...

    def take(
        self, model: Any, given: dict[str, Any], cache: Any, run: Callable[[dict[str, Any]], Any]
    ) -> Any: ...

    def stats(self) -> SpeculationStats: ...


class _Invocation(NamedTuple):
    """A forward, and what it was called with."""

    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    given: dict[str, Any]  # both of those, by name


class ModelRunner(Locked):
    """Stands around a model's `forward` and `generate`."""

    def __init__(
        self,
        model: Any,
        parts: Parts,
        settings: RunSettings,
        watch: RateWatch,
        training: Training | None,
        speculation: Speculation | None,
    ) -> None:
        super().__init__()
        self.training, self.speculation, self._watch = training, speculation, watch
        self._activation_budget = activation_budget = parts.activation_budget
        self._footprint = footprint = parts.footprint
        self._tensors, self._is_draft = parts.context, settings.is_draft
        self._gpu = parts.gpu.gpu if parts.gpu else None
        self._splitter = parts.gpu.splitter if parts.gpu else None
        self._device = self._gpu and (self._gpu.device if footprint.is_on_gpu else CPU)
        self.fusers = _make_fusers(parts, settings.fuses) if generates(model) else None
        self._outermost = threading.Lock()  # as a flag that Ctrl-C cannot leave set
        self._parameters = inspect.signature(model.forward).parameters
        self.cache_name = "cache" if "cache" in self._parameters else "past_key_values"
        self.keys = KvTiers(
            model,
            footprint,
            activation_budget,
            parts.paging,
            parts.context.isa,
            parts.rates,
            settings.kv_cache_mode.is_rounded,
        )
        self._chunks = Chunks(model, self.cache_name, activation_budget, self.keys)
        self._positional = _positional(model.forward)
        self._generates = generates(model)
        self._positions = position_limit(model)
        own_limit = context_limit(model.config) if self._generates else None
        self._context = settings.ctx_size or own_limit
        self._retained = Retained(activation_budget, footprint)
        self._prompts = 0  # that `generate` has been given
        self._turn = 0  # counts the outermost calls

    def install(self, model: Any) -> None:
        self._surround(model, "forward", self._run_watched)
        if self._generates and hasattr(model, "generate"):
            self._surround(model, "generate", self._generate)
            if model.config.is_encoder_decoder and (encoder := model.get_encoder()) is not model:
                self._surround(encoder, "forward", self._encode)
        if (base := getattr(model, "base_model", model)) is not model:
            self._surround(base, "forward", self._run_base)

    def accepted(self, given: dict[str, Any]) -> dict[str, Any]:
        """Less the arguments that only some models take, if this is not one."""
        optional = {"position_ids", "logits_to_keep"} - self._parameters.keys()
        return {name: value for name, value in given.items() if name not in optional}

    @contextmanager
    def in_one_turn(self) -> Iterator[None]:
        """For calls between which nothing changes the model, as within a `generate`."""
        with (
            self._lock,
            self._outermost,
            decoding_threads.around_call(),
            nullcontext() if self._gpu is None else self._gpu.running_a_model(),
        ):
            self._turn += 1
            yield

    def _surround(self, module: torch.nn.Module, name: str, around: Callable[..., Any]) -> None:
        def in_turn(bound: Any, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            run = functools.partial(around, bound, method)
            call = functools.partial(run, args, kwargs)
            if self._device and not (name == "generate" and any(map(kwargs.get, CALLBACKS))):
                call = functools.partial(
                    call_at, self._device, self._activation_budget.governor, run, args, kwargs
                )
            with self._lock:
                if self._outermost.locked():
                    return call()
                with self._outermost, decoding_threads.around_call():
                    try:
                        self._retained.reset()
                        self._turn += 1
                        return self._call_outermost(call, kwargs.get("streamer") is not None)
                    finally:
                        self._retained.reset()

        surround(module, name, in_turn)

    def _call_outermost(self, call: Callable[[], Any], has_streamer: bool) -> Any:
        activation_budget = self._activation_budget
        if not (vram := activation_budget.vram):
            return call()
        passes, prompts = activation_budget.passes, self._prompts

        def has_left_no_trace() -> bool:
            return activation_budget.passes == passes and not (
                has_streamer and self._prompts != prompts
            )

        with vram.tier.gpu.running_a_model():
            return retrying(vram, call, has_left_no_trace)

    def _generate(
        self,
        model: Any,
        generate: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        inputs = args[0] if args else kwargs.get(model.main_input_name, kwargs.get("inputs"))
        setting = functools.partial(
            _setting, model, dict(zip(_positional(generate), args, strict=False)) | kwargs
        )
        self._retained.begin_generation(model, inputs, setting)
        self._prompts += 1
        try:
            with (
                self.speculation.answering(model, inputs, setting)
                if self.speculation
                else nullcontext()
            ):
                return generate(*args, **kwargs)
        except RefusalError as error:
            tokens = kwargs.get("inputs_embeds") if inputs is None else inputs
            raise self._for_whole_generation(error, model, tokens, setting) from None

    def _for_whole_generation(
        self, error: RefusalError, model: Any, tokens: Any, setting: Callable[[str], Any]
    ) -> BudgetError:
        """Memory is claimed pass by pass, but a refusal must name a budget for them all."""
        activation_budget, itemsize = self._activation_budget, model.dtype.itemsize
        ledger, job = activation_budget.ledger, describe_generation(model, tokens, setting)
        if job is None or error.tier != ledger.budget.tier:
            return error
        busiest = ledger.needed_with(activation_budget, least_bytes(self._footprint, job, itemsize))
        later = self._footprint.fetched + self._retained.bytes_to_come(job, setting, itemsize)
        sequences = f"{job.sequences} sequences" if job.sequences > 1 else "A sequence"
        purpose = f"{sequences} of up to {job.total} tokens"
        # A real cache can be a little larger than its formula, as when it keeps a view.
        needed = int(_LEAST_MARGIN * (max(error.needed, busiest) + later))
        return ledger.budget.refusal(needed, purpose, error.hint)

    def _encode(
        self,
        encoder: Any,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """`generate` calls the encoder by itself, outside any pass."""
        inputs = next((each for each in (*args, *kwargs.values()) if torch.is_tensor(each)), None)
        inputs = next((kwargs[name] for name in _SOURCES if kwargs.get(name) is not None), inputs)
        if inputs is not None and inputs.ndim > 1:
            if not inputs.is_floating_point():
                self._check_length(inputs.shape[1], is_prompt=True)
            self._retained.add_encoding(encoder, inputs, kwargs)
        return forward(*args, **kwargs)

    def _check_length(self, tokens: int, is_prompt: bool) -> None:
        if self._is_draft:  # Its cache holds more draft tokens than positions.
            return
        limit = min(filter(None, (self._positions, is_prompt and self._context)), default=tokens)
        if tokens > limit and is_prompt:
            raise UsageError(
                f"The prompt has {tokens} tokens, and the context holds {limit}. Shorten it."
            )
        if tokens > limit:
            raise UsageError(f"The context of {limit} tokens is full. Lower max_new_tokens.")

    def _run_watched(self, model: Any, forward: Forward, args: Any, kwargs: Any) -> Any:
        before = self._watch.counters()
        output = self._run(model, forward, args, kwargs)
        self._watch.note_pass(args[0] if args else kwargs.get("input_ids"), before)
        return output

    def _run(
        self, model: Any, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        given = dict(zip(self._positional, args, strict=False)) | kwargs
        invocation = _Invocation(forward, args, kwargs, given)
        if self.training and (train := self.training.take(model, given)):
            return self._train(train, invocation)
        cache = cache_in(given)
        caches.grow_in_place(cache)
        if self.speculation and not args:
            passes = self._activation_budget.passes

            def run(own: dict[str, Any]) -> Any:
                return self._run_surely(model, _Invocation(forward, (), own, own), cache)

            if (output := self.speculation.take(model, given, cache, run)) is not None:
                if self._activation_budget.passes == passes:  # it was checked ahead
                    self._retained.add_step(Call(1, 1, 1), model.dtype.itemsize)
                return output
        return self._run_surely(model, invocation, cache)

    def _run_surely(self, model: Any, invocation: _Invocation, cache: Any) -> Any:
        """Again, if the GPU runs out of memory."""
        run = functools.partial(self._run_once, model, invocation, cache)
        vram = self._activation_budget.vram
        with tracing.span("pass"):
            return retrying(vram, run, caches.prepare_undo(cache)) if vram else run()

    def _run_base(
        self, base: Any, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """A caller that computes its own loss, as TRL does, skips the model's forward."""
        if self.training and not self._activation_budget.is_in_pass:
            given = dict(zip(_positional(forward), args, strict=False)) | kwargs
            if train := self.training.take(base, given):
                return self._train(train, _Invocation(forward, args, kwargs, given))
        return forward(*args, **kwargs)

    def _train(self, train: Callable[[Any], Any], invocation: _Invocation) -> Any:
        forward, args, kwargs, given = invocation
        if self._positions and torch.is_tensor(ids := given.get("input_ids")):
            is_packed = given.get("position_ids") is not None
            self._check_length(1 if is_packed else ids.shape[-1], is_prompt=True)
        accepted = inspect.signature(forward).parameters
        takes_any = self._generates and any(p.kind is p.VAR_KEYWORD for p in accepted.values())
        is_positional = "use_cache" in given.keys() - kwargs
        has_cache_option = ("use_cache" in accepted or takes_any) and not is_positional
        with tracing.span("pass"):
            return train(
                lambda options: forward(*args, **kwargs | (options if has_cache_option else {}))
            )

    def _run_once(self, model: Any, invocation: _Invocation, cache: Any) -> Any:
        forward, args, kwargs, given = invocation
        activation_budget = self._activation_budget
        cache = cache if hasattr(cache, "get_seq_length") else None
        call = self._describe(model, given, cache) if self._generates else None
        decoding_threads.begin_pass(call is not None and call.batch * call.length <= _SHORT_TOKENS)
        try:
            activation_budget.is_in_pass = True
            if call is None:
                if self._positions and torch.is_tensor(ids := given.get("input_ids")):
                    self._check_length(ids.shape[-1], is_prompt=True)
                activation_budget.begin(
                    tuple(getattr(each, "shape", None) for each in given.values())
                )
                activation_budget.cover_other_call()
                return forward(*args, **kwargs)
            fuser = self.fusers.of(model) if self.fusers else None
            turn = self._turn + self._tensors.changes
            with fuser.around_pass(given, call, turn) if fuser else nullcontext():
                is_ours = bool(fuser and fuser.tiles_attention)
                activation_budget.begin(self._signature(call), is_ours)
                self._retained.add_step(call, model.dtype.itemsize)
                with self.keys.around_pass(model, is_ours):
                    return self._run_text(model, invocation, cache, call, fuser)
        finally:
            activation_budget.is_in_pass = False
            decoding_threads.end_pass()

    def _signature(self, call: Call) -> tuple[int, ...]:
        """Packs of about the same size share a claim, so that few weights come and go."""
        if call.sequences:
            return (-call.length.bit_length(),)
        steady = DRAFT_PASS_TOKENS if self._is_draft else 0
        steady = self.speculation.steady_length if self.speculation else steady
        return call.batch, max(call.length, steady), max(call.logit_rows, steady), call.past == 0

    def _run_text(
        self, model: Any, invocation: _Invocation, cache: Any, call: Call, fuser: Fuser | None
    ) -> Any:
        forward, args, kwargs, given = invocation
        activation_budget, keys, itemsize = self._activation_budget, self.keys, model.dtype.itemsize
        can_chunk = call.length > 1 and self._chunks.can_split(model, given, call, cache)
        own = keys.new_cache(model, call, itemsize) if cache is None and can_chunk else None
        held = cache if own is None else own
        chunk, is_in_kv_blocks = keys.cover(held, call, itemsize, can_chunk)
        if chunk < call.length or own is not None:
            return self._chunks.run(model, forward, given, call, held, chunk, cache is not None)
        run = forward
        if isinstance(cache, PackedBatch):
            run = functools.partial(keys.run_pack, cache, fuser, forward)
        elif fuser and not (is_in_kv_blocks or self._footprint.input_size):
            run = functools.partial(fuser.run, forward)
        if not (self._splitter and call.past):
            return run(*args, **kwargs)
        self._splitter.begin_pass()
        output = run(*args, **kwargs)
        activation_budget.governor.run(self._splitter.end_pass, call.batch * call.length)
        return output

    def _describe(self, model: Any, given: dict[str, Any], cache: Any) -> Call | None:
        if isinstance(cache, PackedBatch):
            sequences = tuple(Call(1, each.tokens, each.past) for each in cache.sequences)
            length, past = sum(e.length for e in sequences), max(e.past for e in sequences)
            return Call(1, length, past, logit_rows=len(sequences), sequences=sequences)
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
        is_prompt = (length > 1 or not past) and not self._activation_budget.is_answering
        self._check_length(past + length, is_prompt)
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
            keeps_hidden_states=asks(model, given, "output_hidden_states"),
            keeps_attentions=asks(model, given, "output_attentions"),
        )

    def _source_length(self, given: dict[str, Any]) -> int:
        if (encoded := given.get("encoder_outputs")) is not None:
            return int(encoded[0].shape[-2])
        source = given.get("input_ids")
        return self._footprint.encoder_length if source is None else source.shape[-1]


def _make_fusers(parts: Parts, is_on: bool) -> Fusers:
    isa, gpu, status = parts.context.isa, parts.gpu, CaptureStatus()

    def make_executor(recording: Any, arena: torch.Tensor) -> CpuExecutor | GpuExecutor:
        if gpu and parts.footprint.is_on_gpu:
            tier = gpu.vram.tier
            return GpuExecutor(recording, arena, parts.governor, gpu.splitter, tier, status)
        experts = parts.mixture.runner if parts.mixture else None
        return CpuExecutor(recording, arena, parts.governor, isa, parts.context.matmul, experts)

    device = gpu.gpu.device if gpu and parts.footprint.is_on_gpu else CPU
    return Fusers(Target(device, isa, parts.activation_budget, make_executor), status, is_on)


def _positional(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters
    return [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]


def _setting(model: Any, options: dict[str, Any], name: str) -> Any:
    """Of a call of `generate`."""
    configs = (options.get("generation_config"), model.generation_config)
    values = (options.get(name), *(getattr(config, name, None) for config in configs))
    return next((value for value in values if value is not None), None)


def _past_length(cache: Any) -> int:
    try:
        return 0 if cache is None else int(cache.get_seq_length())
    except ValueError:  # a purely recurrent cache does not count its tokens
        return 0
