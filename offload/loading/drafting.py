"""A draft model, which proposes tokens for its target: checking it, and paying for its memory."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from offload.activations.context import has_indexer, longest_split
from offload.activations.footprint import Call
from offload.base.errors import CheckpointError, UsageError
from offload.engine.parts import Parts
from offload.engine.runtime import Runtime, runtime_of
from offload.hybrid.planning.gpu_use import GpuUse
from offload.hybrid.planning.needs import Needs
from offload.hybrid.planning.plan import Plan
from offload.integrations.model_facts import default_cache_layers
from offload.kv_cache.indexed import INDEXED, SlidingIndexedLayer
from offload.kv_cache.recurrent import has_states
from offload.loading.source import Source
from offload.memory.ledger import Ledger

_MOST_DIFFERENT = 0.02  # of a vocabulary; a family's models differ in their special tokens


@dataclass(frozen=True)
class DraftShare:
    """What a draft takes of its target's budgets: its weights, and room for a short text."""

    name: str
    needs: Needs
    gpu_use: GpuUse | None

    @property
    def ram_bytes(self) -> int:
        return self.gpu_use.ram_needs.least if self.gpu_use else self.needs.most

    @property
    def vram_bytes(self) -> int:
        """Leaves out the GPU's runtime, which the two models share."""
        return whole_in_vram(self.gpu_use) - self.gpu_use.card.runtime_bytes if self.gpu_use else 0

    @property
    def fits_vram(self) -> bool:
        use = self.gpu_use
        return bool(use and use.holds_activations and whole_in_vram(use) <= use.budget.limit)

    def added_to(self, needs: Needs) -> Needs:
        name = f"{needs.name} with the draft {self.name}"
        return replace(needs, name=name, overhead=needs.overhead + self.ram_bytes)

    def shown_in(self, plan: Plan) -> Plan:
        return replace(
            plan,
            draft=self.name,
            draft_bytes=self.ram_bytes,
            draft_vram_bytes=self.vram_bytes,
            other_bytes=plan.other_bytes - self.ram_bytes,
            vram_other_bytes=max(0, plan.vram_other_bytes - self.vram_bytes),
        )


@dataclass(frozen=True)
class DraftModel:
    """A loaded draft, which borrows from its target's budget for texts beyond its share."""

    share: DraftShare
    model: Any
    pass_seconds: Callable[[int], float]
    lender: Ledger | None = None  # the target's, unless the draft has its tier to itself
    is_asked_for: bool = True
    fork_owner: object = None  # names the claim of a fork, which has no part in the share

    @property
    def ledger(self) -> Ledger:
        """Where it claims memory beyond its share."""
        return self.lender or self._runtime.parts.activation_budget.ledger

    @property
    def paid_snapshot_bytes(self) -> int:
        """The part of its share that is for a snapshot, and so need not be claimed."""
        return self.share.needs.state_bytes if self.lender else 0

    @property
    def takes_trees(self) -> bool:
        """Whether its cache can hold several lines, and give any of their tokens back."""
        config = self.model.config
        return not (has_indexer(config) or any(map(has_states, default_cache_layers(config))))

    def paid_by(self, target: Parts) -> "DraftModel":
        budget = target.activation_budget
        return replace(self, lender=budget.vram if self.share.gpu_use else budget.governor)

    def fork(self, holder: object, nbytes: int = 0) -> "DraftModel":
        """Returns the same model for one more text. It claims `nbytes` for as long as `holder`
        lives, or raises BudgetError."""
        ledger, fixed, growing = self.ledger, object(), object()
        ledger.claim(fixed, nbytes, "The draft")
        for owner in (fixed, growing):
            weakref.finalize(holder, ledger.disclaim, owner)
        return replace(self, lender=ledger, fork_owner=growing)

    def cover(self, call: Call) -> None:
        """Claims the bytes that this call needs beyond the share, or raises BudgetError."""
        footprint, itemsize = self._runtime.parts.footprint, self.model.dtype.itemsize
        paid = self.share.needs.in_vram if self.share.gpu_use else self.share.needs.in_ram
        room = 0 if self.fork_owner else paid.least - self.paid_snapshot_bytes
        needed = footprint.with_cache(call, call.length, itemsize) - room
        if self.lender and needed > self.lender.claim_of(self._owner):
            self.lender.claim(self._owner, needed, "The draft")

    def release(self) -> None:
        if self.lender:
            self.lender.disclaim(self._owner)

    @property
    def _owner(self) -> object:
        return self.fork_owner or self._runtime

    @property
    def _runtime(self) -> Runtime:
        return runtime_of(self.model)


def whole_in_vram(use: GpuUse) -> int:
    """Returns the bytes of VRAM that a model takes with all of its weights there."""
    return use.least + use.needs.demand.total + use.needs.experts.vram_total


def require_able_to_draft(draft: Source, target: Source, build: Callable[[], Any]) -> None:
    """Refuses a model that cannot be this target's draft. `build` returns it, without data."""
    name = draft.folder.name
    if draft.config.is_encoder_decoder or not draft.model_class.can_generate():
        raise UsageError(f"{name} cannot be a draft: it is not a causal language model.")
    _require_same_vocabulary(target, draft)
    kinds = (INDEXED.get(type(each)) for each in default_cache_layers(draft.config))
    if not longest_split(build()) or SlidingIndexedLayer in kinds:
        raise UsageError(
            f"{name} cannot be a draft: its state cannot give a wrong guess back. Use another "
            "model, or the draft 'ngram'."
        )


def _require_same_vocabulary(target: Source, draft: Source) -> None:
    names = f"{draft.folder.name} cannot draft for {target.folder.name}"
    hint = "Use a small model of the same family, or the draft 'ngram'."
    try:
        ours, theirs = (each.tokenizer().get_vocab() for each in (target, draft))
    except CheckpointError:  # without a tokenizer, only the sizes can be compared
        sizes = [each.config.get_text_config(decoder=True).vocab_size for each in (draft, target)]
        if sizes[0] != sizes[1]:
            raise UsageError(
                f"{names}: its vocabulary has {sizes[0]} tokens, not {sizes[1]}. {hint}"
            ) from None
        return
    if len(lacked := ours.items() - theirs.items()) > _MOST_DIFFERENT * len(ours):
        raise UsageError(
            f"{names}: it has another vocabulary, in which {len(lacked)} of the {len(ours)} tokens "
            f"are missing or have other numbers. {hint}"
        )
