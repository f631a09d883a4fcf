"""The path of one pass: its memory is claimed, and then it runs whole, in chunks or fused."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch

from offload.activations.budget import TRAINING
from offload.activations.footprint import Call
from offload.activations.generation import RetainedOutputs
from offload.base import tracing
from offload.devices.interface import CPU
from offload.engine.calls import CallGate, retrying
from offload.engine.chunks import ChunkedPrefill
from offload.engine.generating import GenerateRunner, Speculation
from offload.engine.inputs import InputReader, Invocation
from offload.engine.kv_tiers import KvTiers
from offload.engine.packed_batch import PackedBatch
from offload.engine.parts import Parts
from offload.engine.rate_monitor import RateMonitor
from offload.engine.settings import RunSettings
from offload.engine.steady import SteadySteps
from offload.engine.training_claims import TrainingClaims
from offload.graph.cpu_packs import PackExecutor
from offload.graph.fuser import Fuser, Fusers
from offload.graph.gpu.executor import GpuExecutor
from offload.graph.gpu.shared import GpuShared
from offload.graph.on_cpu import CpuExecutor
from offload.graph.state import Target
from offload.hybrid.planning.speculation import DRAFT_PASS_TOKENS
from offload.integrations.keywords import cache_in, positional_names, takes_any_keyword
from offload.integrations.model_facts import generates
from offload.integrations.patching import Forward
from offload.integrations.vision import ENCODED
from offload.kernels.widening import widened
from offload.kv_cache import caches
from offload.kv_cache.deferral import deferral_of
from offload.kv_cache.recurrent import updating
from offload.machine.threads import decoding_threads

_SHORT_TOKENS = 32  # A pass of up to so many has parallel loops shorter than a time slice.


class Training(Protocol):
    """Gives a function that runs a call as a training pass, or None if it is not one."""

    def take(self, module: Any, given: dict[str, Any]) -> Callable[[Any], Any] | None: ...


class ModelRunner:
    """Wraps a model's `forward` and `generate`, and keeps each pass within the budget."""

    def __init__(
        self,
        model: Any,
        parts: Parts,
        settings: RunSettings,
        training: Training | None,
        speculation: Speculation | None,
    ) -> None:
        self.training, self.speculation = training, speculation
        self.steady_length = 0  # While a batch drafts, passes of up to so many tokens alternate.
        self.monitor = RateMonitor(parts)
        self._activation_budget = budget = parts.activation_budget
        self._footprint = footprint = parts.footprint
        self._tensors, self._is_draft = parts.context, settings.is_draft
        self._splitter = parts.gpu.splitter if parts.gpu else None
        self._generates = generates(model)
        self._inputs = inputs = InputReader(model, footprint, settings)
        self._retained = RetainedOutputs(budget, footprint)
        self._steady = SteadySteps(budget)
        self.training_claims = TrainingClaims(budget)
        self._gate = CallGate(parts, self._retained)
        self._generating = GenerateRunner(budget, footprint, inputs, self._retained, speculation)
        self.cache_name, self.accepted = inputs.cache_name, inputs.accepted
        self.fusers = _make_fusers(parts, settings.options.fuse) if self._generates else None
        self.kv_tiers = KvTiers(model, parts, settings.kv_cache_mode.is_rounded)
        self._chunks = ChunkedPrefill(model, self.cache_name, budget, self.kv_tiers)

    def install(self, model: Any) -> None:
        """Routes the model's calls through this runner."""
        self.surround_forward(model)
        if self._generates and hasattr(model, "generate"):
            self._gate.surround(model, "generate", self._generating.generate)
            if model.config.is_encoder_decoder and (encoder := model.get_encoder()) is not model:
                self._gate.surround(encoder, "forward", self._generating.encode)
        if (base := getattr(model, "base_model", model)) is not model:
            self._gate.surround(base, "forward", self._forward_of_base)

    def surround_forward(self, model: Any) -> None:
        self._gate.surround(model, "forward", self._forward)

    def exclusive_use(self) -> AbstractContextManager[None]:
        """Keeps other threads out for several calls, between which nothing may change the model."""
        return self._gate.held()

    def hold_only_caches(self) -> None:
        """Gives back the last pass's activations, for work between a batch's passes."""
        budget = self._activation_budget
        budget.hold_only(budget.held_bytes(None), "The KV cache")

    def run_tower(self, model: Any, tower: Forward, given: dict[str, Any]) -> Any:
        """Runs a vision tower between a batch's passes, within `exclusive_use`."""
        budget = self._activation_budget
        tower = widened(tower, next(model.parameters(), None))

        def run() -> Any:
            try:
                budget.enter_pass()
                budget.begin(tuple(each.shape for each in given.values()))
                budget.begin_unsized_pass(budget.held_bytes(None))
                return tower(**given)
            finally:
                budget.leave_pass()

        with tracing.span("pass"):
            return retrying(budget.vram, run, lambda: True) if budget.vram else run()

    def _forward(self, model: Any, forward: Forward, args: Any, kwargs: Any) -> Any:
        before, kwargs = self.monitor.counters(), self._inputs.without_tokenizer(kwargs)
        given = dict(zip(self._inputs.positional, args, strict=False)) | kwargs
        invocation = Invocation(model, forward, args, kwargs, given)
        if self.training and (train := self.training.take(model, given)):
            output = self._train(train, invocation)
        else:
            self.training_claims.before_inference()
            if not self._steady.expects(cache := cache_in(given)):
                caches.grow_in_place(cache)
            output = self._speculate(invocation, cache) if self.speculation else None
            if output is None:
                output = self._run_with_retries(invocation, cache)
        self.monitor.note_pass(args[0] if args else kwargs.get("input_ids"), before)
        return output

    def _run_with_retries(self, invocation: Invocation, cache: Any) -> Any:
        """Runs the pass, and runs it again with fewer weights in VRAM if that runs out."""
        budget, call = self._activation_budget, None
        known = cache if hasattr(cache, "get_seq_length") or type(cache) is PackedBatch else None
        if self._generates:
            model, given = invocation.model, invocation.given
            call = self._inputs.describe(model, given, known, budget.is_answering)
        is_claimed = self._steady.covers(known, call) and not deferral_of(cache)
        run = functools.partial(self._run_once, invocation, known, call, is_claimed)
        with tracing.span("pass"):
            if not budget.vram:
                return run()
            if call and is_claimed:
                undo: Callable[[], bool] = functools.partial(caches.undo_step, cache, call.past)
            else:
                undo = caches.prepare_undo(cache)
            output = retrying(budget.vram, run, undo)
        if call and call.is_step and self._footprint.is_on_gpu:
            self._steady.note(cache, call, is_claimed)
        return output

    def _run_once(
        self, invocation: Invocation, cache: Any, call: Call | None, is_claimed: bool
    ) -> Any:
        """Chooses the pass's attention, claims its memory unless it `is_claimed`, and runs it."""
        budget, model, given = self._activation_budget, invocation.model, invocation.given
        decoding_threads.begin_pass(call is not None and call.batch * call.length <= _SHORT_TOKENS)
        try:
            budget.enter_pass()
            if call is None:
                return self._run_unsized(_widened(invocation))
            fuser = self.fusers.of(model) if self.fusers else None
            epoch = self._gate.outermost_calls + self._tensors.changes
            with fuser.around_pass(given, call, epoch) if fuser else nullcontext():
                has_own_attention = bool(fuser and fuser.tiles_attention)
                budget.begin(self._signature(call), has_own_attention)
                self._retained.add_step(call, model.dtype.itemsize)
                with self.kv_tiers.around_pass(model, has_own_attention):
                    if not is_claimed:
                        return self._run_text(invocation, cache, call, fuser)
                    with updating(cache):
                        return self._run_whole(invocation, cache, call, fuser, False)
        finally:
            budget.leave_pass()
            decoding_threads.end_pass()

    def _run_text(self, invocation: Invocation, cache: Any, call: Call, fuser: Fuser | None) -> Any:
        """Claims the pass's memory, and runs it in chunks, packed, fused or as it is."""
        model, given = invocation.model, invocation.given
        tiers, itemsize = self.kv_tiers, model.dtype.itemsize
        can_chunk = call.length > 1 and self._chunks.can_split(model, given, call, cache)
        own = tiers.new_cache(model, call, itemsize) if cache is None and can_chunk else None
        held = cache if own is None else own
        chunk, is_in_kv_blocks = tiers.claim_pass(held, call, itemsize, can_chunk)
        is_whole = not (is_in_kv_blocks or self._footprint.input_size)
        if given.get(ENCODED) is not None and not isinstance(cache, PackedBatch):
            fuser = None  # A recording is of a step over text.
        if isinstance(cache, PackedBatch):
            may_fuse = fuser and is_whole and not self._splitter
            if fuser and may_fuse and (fused := cache.run_fused(fuser, invocation.forward, given)):
                return fused[0]
            cache.before_update()
        elif deferred := deferral_of(cache):
            is_chain = can_chunk and is_whole and call.past and chunk == call.length
            if (
                fuser
                and is_chain
                and (fused := fuser.run_chain(invocation.forward, given, deferred))
            ):
                return fused[0]
            deferred.before_update()
        if not call.is_step:
            invocation = _widened(invocation)
        if fuser and can_chunk and is_whole and self._footprint.is_on_gpu:
            run = functools.partial(fuser.run_prompt, invocation.forward)
            invocation = invocation._replace(forward=run, args=(), kwargs=given)
        with updating(held):  # A claim that is refused leaves the cache as it was.
            if chunk < call.length or own is not None:
                return self._chunks.run(invocation, call, held, chunk, cache is not None)
            return self._run_whole(invocation, cache, call, fuser, is_in_kv_blocks)

    def _run_whole(
        self,
        invocation: Invocation,
        cache: Any,
        call: Call,
        fuser: Fuser | None,
        is_in_kv_blocks: bool,
    ) -> Any:
        _, forward, args, kwargs, _ = invocation
        run = forward
        if isinstance(cache, PackedBatch):
            run = functools.partial(self.kv_tiers.run_packed, cache, fuser, forward)
        elif fuser and not (is_in_kv_blocks or self._footprint.input_size):
            run = functools.partial(fuser.run, forward)
        if not (self._splitter and call.past and self._splitter.divides):
            return run(*args, **kwargs)
        self._splitter.begin_pass()
        output = run(*args, **kwargs)
        self._activation_budget.governor.run(self._splitter.end_pass, call.batch * call.length)
        return output

    def _run_unsized(self, invocation: Invocation) -> Any:
        """Runs a pass whose memory is claimed as it goes, operation by operation."""
        _, forward, args, kwargs, given = invocation
        self._inputs.check_ids(given)
        shapes = tuple(getattr(each, "shape", None) for each in given.values())
        self._activation_budget.begin(shapes)
        self._activation_budget.begin_unsized_pass()
        with updating(cache_in(given)):
            return forward(*args, **kwargs)

    def _signature(self, call: Call) -> tuple[int, ...]:
        """Passes with one signature share a claim, so that few weights come and go."""
        steady = DRAFT_PASS_TOKENS if self._is_draft else self.steady_length
        if call.sequences:
            return (-max(call.length, steady).bit_length(),)
        steady = max(steady, self.speculation.steady_length if self.speculation else 0)
        return call.batch, max(call.length, steady), max(call.logit_rows, steady), call.past == 0

    def _speculate(self, invocation: Invocation, cache: Any) -> Any:
        """Returns this step's output by way of draft tokens, or None where they do not apply."""
        assert self.speculation
        model, passes = invocation.model, self._activation_budget.passes

        def run(given: dict[str, Any]) -> Any:
            own = Invocation(model, invocation.forward, (), given, given)
            return self._run_with_retries(own, cache)

        output = self.speculation.take(model, invocation.given, cache, run)
        is_from_earlier_pass = output is not None and self._activation_budget.passes == passes
        if is_from_earlier_pass:
            self._retained.add_step(Call(1, 1, 1), model.dtype.itemsize)
        return output

    def _forward_of_base(self, base: Any, forward: Forward, args: Any, kwargs: Any) -> Any:
        """Runs a direct call of the base model, as TRL makes, as a training pass if it is one."""
        if self.training and not self._activation_budget.is_in_pass:
            given = dict(zip(positional_names(forward), args, strict=False)) | kwargs
            if train := self.training.take(base, given):
                return self._train(train, Invocation(base, forward, args, kwargs, given))
            is_scoring = given.get("use_cache") is False and cache_in(given) is None
            if is_scoring and self._generates and not torch.is_grad_enabled():
                return self._score(Invocation(base, forward, args, kwargs, given))
        return forward(*args, **kwargs)

    def _score(self, invocation: Invocation) -> Any:
        """Runs the base model without gradients or a cache, as for a reference's scores. Such
        passes alternate with training passes, whose claim they therefore share."""
        base, forward, args, kwargs, given = _widened(invocation)
        budget, call = self._activation_budget, self._inputs.describe(base, given, None, False)
        if call is None:
            return forward(*args, **kwargs)
        footprint, itemsize = self._footprint, base.dtype.itemsize
        nbytes = footprint.activations(call, call.length, itemsize)
        nbytes += footprint.extra_outputs(call, itemsize)
        try:
            budget.enter_pass()
            budget.begin(TRAINING)
            budget.begin_unsized_pass()
            budget.claim_more(f"Scoring {call.batch} x {call.length} tokens", nbytes)
            with tracing.span("pass"):
                return forward(*args, **kwargs)
        finally:
            budget.leave_pass()

    def _train(self, train: Callable[[Any], Any], invocation: Invocation) -> Any:
        _, forward, args, kwargs, given = invocation
        if given.get("position_ids") is None:  # With them, a row may hold several sequences.
            self._inputs.check_ids(given)
        takes_any = self._generates and takes_any_keyword(forward)
        takes_option = takes_any or "use_cache" in inspect.signature(forward).parameters
        has_cache_option = takes_option and "use_cache" not in given.keys() - kwargs
        self.training_claims.before_training()
        with tracing.span("pass"):
            output = train(
                lambda options: forward(*args, **kwargs | (options if has_cache_option else {}))
            )
        self.training_claims.after_forward(output)
        return output


def _widened(invocation: Invocation) -> Invocation:
    like = next(invocation.model.parameters(), None)
    return invocation._replace(forward=widened(invocation.forward, like))


def _make_fusers(parts: Parts, is_on: bool) -> Fusers:
    isa, matmul, governor = parts.context.isa, parts.context.matmul, parts.governor
    experts, shared = parts.mixture.runner if parts.mixture else None, None
    if (gpu := parts.gpu) and parts.footprint.is_on_gpu:
        shared = GpuShared(isa, gpu.splitter, gpu.vram.tier, matmul.stream, experts)

    def make_executor(recording: Any, allocate: Any) -> CpuExecutor | GpuExecutor:
        if shared:
            return GpuExecutor(recording, governor, shared, allocate)
        kind = PackExecutor if recording.is_packed else CpuExecutor
        return kind(recording, allocate, governor, isa, matmul, experts)

    device = shared.gpu.device if shared else CPU
    return Fusers(Target(device, isa, parts.activation_budget, make_executor, shared), is_on)
