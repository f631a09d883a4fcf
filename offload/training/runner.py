"""What happens around a forward pass whose weights are being trained."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from offload.activations.budget import TRAINING
from offload.base.errors import UsageError
from offload.base.folders import require_spaces
from offload.engine.parts import Parts
from offload.engine.runtime import runtime_of
from offload.integrations.blocks import find_blocks, is_learned_prefix
from offload.integrations.keywords import cache_in
from offload.integrations.lora_linear import speed_up_lora
from offload.integrations.model_facts import has_adapters, output_head
from offload.integrations.patching import replaced_forward, with_forwards
from offload.integrations.peft_patches import adapt_experts, surround_peft_saving
from offload.integrations.trl_loss import take_over_trl_loss
from offload.layers.peft_layers import keep_trained_factors_by_rows
from offload.memory.paging.page import Role
from offload.tensor.gradients import make_trainable
from offload.tensor.offloaded import OffloadedTensor
from offload.training import logits
from offload.training.blocks import Recomputing, Saving
from offload.training.needs import Batch, TrainingNeeds, announced_needs, vram_for_pages
from offload.training.packing.packer import Layout, Packer
from offload.training.paged_adapters import page_new_adapters
from offload.training.recomputation import Costs, Spare, choose_saving, with_tile
from offload.training.token_scores import SCORER
from offload.training.trainer_support import (
    load_original_format,
    map_optimizer_state,
    record_base_of_added_adapters,
    save_peft_model,
)

_INPUTS = ("input_ids", "inputs_embeds", "decoder_input_ids", "decoder_inputs_embeds", "labels")


def allow_training(model: Any) -> None:
    """Lets Trainer and PEFT save and resume a loaded model, and unfreezes it if it is to train."""
    settings = runtime_of(model).settings
    model.register_load_state_dict_pre_hook(map_optimizer_state)
    surround_peft_saving(runtime_of(model), save_peft_model)
    record_base_of_added_adapters(model)
    page_new_adapters(runtime_of(model).parts.context)
    if settings.options.train:
        model.register_load_state_dict_pre_hook(load_original_format)
        model.train()
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in settings.trainable)


def training_runner_of(model: Any) -> "TrainingRunner":
    runner = runtime_of(model).runner.training
    assert isinstance(runner, TrainingRunner)
    return runner


class TrainingRunner:
    """Runs the passes that record gradients, and those that compute a trained model's loss."""

    def __init__(self, model: Any, parts: Parts) -> None:
        self._model = weakref.ref(model)
        self._context, self._footprint, self._gpu = parts.context, parts.footprint, parts.gpu
        self._governor, self._paging = parts.governor, parts.paging
        self._experts = parts.needs.experts
        self._activation_budget = parts.activation_budget
        self._top_k = max((layer.top_k for layer in parts.expert_layers), default=1)
        self._needs: tuple[object, TrainingNeeds] | None = None  # cached, with its key
        self._wanted: list[int] = []  # the most paged bytes so far, for each role
        context = parts.context
        self._blocks = Recomputing(context.isa, context.matmul, parts.paging, self._claim_again)
        self.packer = Packer(model, parts.footprint)
        self._together = 1  # the passes that are running in lockstep
        self._latest: tuple[str, Batch]  # a pass's purpose and batch
        self._small, self._in_vram = object(), object()  # keys of claims on the ledger
        self._prefix = object()

    def take(self, module: Any, given: dict[str, Any]) -> Callable[[Any], Any] | None:
        """Returns what runs the forward of `module`, the model or its base, in a training pass."""
        cache = cache_in(given)
        if self._activation_budget.is_decoding(cache):
            return None
        model: Any = self._model()
        model = model if getattr(model, "base_model", None) is module else module
        adapt_experts(model, OffloadedTensor)
        surround_peft_saving(self, save_peft_model)  # PEFT may have been imported since the load.
        if module is not model:  # A frozen reference model's loss takes as much memory.
            take_over_trl_loss(self, SCORER)
        has_labels = given.get("labels") is not None
        is_packed = self.packer.is_packed(given)
        if not (torch.is_grad_enabled() or has_labels or is_packed):
            return None
        if not (any(e.requires_grad for e in model.parameters()) or _has_trained_input(given)):
            checkpoints = (getattr(e, "gradient_checkpointing", False) for e in model.modules())
            if model.training and (has_labels or any(checkpoints)):
                _require_something_to_train()
            # These are scored as in training. Anything else is a prompt, for which transformers
            # makes a cache, and which it then takes for one sequence.
            is_scored = has_labels or given.get("use_cache") is False or has_adapters(model)
            if not (is_packed and is_scored):
                return None
        return lambda forward: self._run(model, module, forward, given, cache)

    @contextmanager
    def in_lockstep(self, passes: int, join: logits.Join) -> Iterator[None]:
        """Surrounds so many forward passes that take turns. Their losses go through `join`."""
        try:
            self._together = passes
            self._activation_budget.enter_pass()
            with self._lazy_logits(self._model(), join):
                yield
        finally:
            self._activation_budget.leave_pass()
            self._together = 1

    def _lazy_logits(
        self, model: Any, join: logits.Join | None = None
    ) -> AbstractContextManager[None]:
        head: Any = output_head(model)
        if not logits.has_plain_head(model) or replaced_forward(head):  # An outer pass did this.
            return nullcontext()

        def run(hidden: torch.Tensor) -> torch.Tensor:
            ledger, tile = self._activation_budget.ledger, self._blocks.saving.tile
            return logits.lazy_logits(head, ledger, tile, hidden, join)

        return with_forwards({head: run})

    def _run(self, model: Any, module: Any, forward: Any, given: dict[str, Any], cache: Any) -> Any:
        activation_budget = self._activation_budget
        has_labels = given.get("labels") is not None
        is_uncached = cache is None and not given.get("use_cache")
        recomputes = is_uncached or is_learned_prefix(cache)
        slices_loss = module is not model or (has_labels and logits.has_plain_head(model))
        whole = self._describe(model, given, slices_loss)
        layout = Layout()
        if is_uncached:
            layout = self.packer.layout_of(model, given, (whole.size, whole.length))
        options = {"use_cache": False} | layout.keywords(module, given) if is_uncached else {}
        if recomputes and not is_uncached:
            whole = replace(whole, has_mask=True)
            self._claim_prefix(whole, cache.get_seq_length())
        attention = self.packer.attention
        # Zeroth order runs one pass within another.
        is_nested = activation_budget.is_in_pass
        saving = self._prepare(model, module, _as_attended(whole, layout), recomputes)
        try:
            activation_budget.enter_pass()
            on_square = partial(self._cover_square, whole)
            with (
                self._blocks.passing(saving, attention.attending if layout.splits else nullcontext),
                attention.masking(layout.numbers, on_square) if layout.splits else nullcontext(),
                self._lazy_logits(model) if has_labels else nullcontext(),
            ):
                return forward(options)
        finally:
            activation_budget.leave_pass(is_nested)

    def _claim_prefix(self, batch: Batch, past: int) -> None:
        """Claims the cache that a learned prefix starts, which the pass's tokens are added to."""
        ledger, tokens = self._activation_budget.ledger, past + batch.length
        nbytes = self._footprint.cache(batch.size, tokens, batch.length, batch.itemsize)
        if nbytes > ledger.claim_of(self._prefix):
            ledger.claim(self._prefix, nbytes, f"The keys of {batch.size} x {tokens} tokens")

    def _describe(self, model: Any, given: dict[str, Any], slices_loss: bool) -> Batch:
        shapes = [given[name].shape for name in _INPUTS if torch.is_tensor(given.get(name))]
        shapes = [each for each in shapes if len(each) > 1]
        has_backward = torch.is_grad_enabled()
        if not (shapes and (self._footprint.hidden or self._footprint.vocabulary)):
            # As for images: each matmul's operands are claimed as they come.
            return Batch(1, max(1, self._footprint.encoder_length), 4, has_backward=has_backward)
        mask = given.get("attention_mask")
        has_mask = given.get("position_ids") is not None or model.config.is_encoder_decoder
        if mask is not None and not (torch.is_tensor(mask) and mask.ndim == 2 and mask.all()):
            has_mask = True  # transformers drops only a mask that hides nothing.
        sizes = shapes[0][0], max(shape[1] for shape in shapes), model.dtype.itemsize
        return Batch(*sizes, slices_loss, has_mask, has_backward, together=self._together)

    def _needs_of(self, model: Any) -> TrainingNeeds:
        update, untiled = announced_needs(self._context), self._blocks.untiled
        key = [id(each) for each in model.parameters() if each.requires_grad], update, len(untiled)
        if self._needs is None or self._needs[0] != key:
            needs = TrainingNeeds.of(model, self._footprint, self._top_k, update, untiled)
            self._needs = key, needs
            self._wanted = []
        return self._needs[1]

    def _prepare(self, model: Any, module: Any, batch: Batch, recomputes: bool) -> Saving:
        activation_budget, needs = self._activation_budget, self._needs_of(model)
        ledger, pager = activation_budget.ledger, self._paging.pager
        ledger.disclaim(self._in_vram)
        if recomputes:
            vram_room = ledger.room_for(activation_budget) if pager.link else None
            batch = with_tile(needs, batch, vram_room)
        purpose = f"Training on {batch.size} x {batch.length} tokens"
        self._latest = purpose, batch
        activations = needs.activations(batch, recomputes or not batch.has_backward)
        if not pager.link:
            ring = max(0, needs.ring_bytes(batch) - pager.residency.ring_bytes)
            fetched = self._footprint.fetched
            self._require_all(purpose, activations + needs.small_bytes + ring + fetched)
        # The claim only grows, so that batches of different lengths move no pages.
        activation_budget.begin(TRAINING)
        self._governor.weights.read_ahead(needs.expert_read_ahead(self._experts, pager.scratch))
        if not self._wanted:  # so that no claim makes RAM fill with weights that must leave again
            pager.plan(needs.pages(batch), 0)
        activation_budget.claim_training(purpose, activations, needs.small_bytes)
        ledger.claim(self._small, needs.small_bytes, "The trained tensors' state")
        saving = Saving(recomputes, tile=batch.tile)
        with pager.working():
            needs.fit_ring(pager, batch, None)
            activation_budget.leave_slack(needs.burst(batch))
            spare = self._spare(needs, batch)
            if spare.host < 0:
                needs.fit_ring(pager, batch, self._governor.room_for(None))
            if recomputes and batch.has_backward:
                rates = self._gpu.current_rates if self._gpu else None
                costs = Costs(model.dtype, pager.scratch, rates, bool(pager.link))
                saving = choose_saving(needs, batch, costs, spare)
            self._plan_pages(needs.pages(batch, saving))
        self._context.memory.page_all_writes()
        for parameter in model.parameters():
            if isinstance(parameter, OffloadedTensor) and parameter.requires_grad:
                make_trainable(parameter)
        keep_trained_factors_by_rows(model)
        for block in find_blocks(model):
            self._blocks.install(block)
            speed_up_lora(block)
        return saving

    def _require_all(self, purpose: str, nbytes: int) -> None:
        """Refuses a pass whose claims together exceed the budget, and names their total."""
        governor, activation_budget = self._governor, self._activation_budget
        nbytes -= governor.claim_of(self._small)
        if governor.budget.margin is None and nbytes > governor.room_for(activation_budget):
            needed = governor.needed_with(activation_budget, nbytes)
            hint = ", or use a shorter input or a smaller batch"
            raise governor.budget.refusal(needed, purpose, hint)

    def _cover_square(self, whole: Batch) -> None:
        """Claims for a pass whose attention turns out to take a mask of this whole batch."""
        purpose, batch = self._latest
        self.packer.squares += 1
        self._latest = purpose, replace(whole, has_mask=True, tile=batch.tile)
        self._claim_again()

    def _claim_again(self) -> None:
        purpose, batch = self._latest
        self._activation_budget.ledger.disclaim(self._in_vram)
        activations = self._needs_of(self._model()).activations(batch)
        self._activation_budget.claim_more(purpose, activations)
        with self._paging.pager.working():
            self._plan_pages(self._paging.pager.wanted[: Role.KEYS])

    def _spare(self, needs: TrainingNeeds, batch: Batch) -> Spare:
        governor, activation_budget = self._governor, self._activation_budget
        vram = activation_budget.vram
        vram = vram if activation_budget.ledger is vram else None
        weights = governor.prompt_bytes + (vram.tier.resident_bytes if vram else 0)
        held = sum(needs.pages(batch)) + int(needs.frozen_share * weights)
        vram_room = vram.room_for(self._in_vram) if vram else 0
        return Spare.beside(held, vram_room, governor.room_for_pages)

    def _vram_for_pages(self) -> int:
        vram, share = self._activation_budget.vram, self._needs_of(self._model()).frozen_share
        assert vram is not None
        weights = vram.tier.held_bytes + vram.tier.missing_bytes(vram.budget.limit)
        return vram_for_pages(vram.room_for(self._in_vram), int(share * weights))

    def _plan_pages(self, sizes: list[int]) -> None:
        governor, pager, ledger = self._governor, self._paging.pager, self._activation_budget.ledger
        wanted = [max(pair) for pair in zip(sizes, self._wanted or sizes, strict=True)]
        in_vram = 0 if ledger is governor else min(sum(wanted), self._vram_for_pages())
        if wanted != self._wanted:
            spilled = sum(wanted) - in_vram - governor.room_for_pages
            pager.scratch.require_drives(spilled, "`scratch`")
            uses = pager.scratch.uses(spilled - pager.scratch_bytes)
            require_spaces(uses, "The training state", "choose another `scratch`")
        self._wanted = wanted
        pager.plan(wanted, in_vram)
        governor.run(governor.rebalance)
        if in_vram:
            ledger.claim(self._in_vram, in_vram, "The training state")
        if (vram := self._activation_budget.vram) and self._needs_of(
            self._model()
        ).frozen_share == 1:
            vram.refill()


def _as_attended(whole: Batch, layout: Layout) -> Batch:
    """Returns a batch with as many tokens or more, whose rows attention takes without a mask."""
    if layout.longest:
        size = -(-whole.tokens // layout.longest)
        return replace(whole, size=size, length=layout.longest, has_mask=False)
    return replace(whole, has_mask=False) if layout.splits and layout.numbers is None else whole


def _has_trained_input(given: dict[str, Any]) -> bool:
    """Whether it is given something that needs a gradient, such as a learned prompt or prefix."""
    needs_gradient = any(torch.is_tensor(each) and each.requires_grad for each in given.values())
    return torch.is_grad_enabled() and (needs_gradient or is_learned_prefix(cache_in(given)))


def _require_something_to_train() -> None:
    """Raises if nothing needs a gradient, since a Trainer could run on and learn nothing."""
    if torch.is_grad_enabled():
        raise UsageError(
            "This model is in training mode, and all of its weights are frozen. Load it with "
            "train=True, add an adapter, or call model.eval()."
        )
