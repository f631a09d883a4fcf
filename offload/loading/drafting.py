"""A second, small model that guesses for the first: checking it, and its part of the budgets."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from offload.activations.budget import ActivationBudget
from offload.activations.context import chunkable_length
from offload.activations.footprint import Call
from offload.base.errors import BudgetError, CheckpointError, UsageError
from offload.engine.runtime import Runtime, runtime_of
from offload.hybrid.planning.gpu_use import GpuUse
from offload.hybrid.planning.needs import Needs
from offload.hybrid.planning.plan import Plan
from offload.loading.source import Source
from offload.machine.description import Card
from offload.machine.system import system_memory, trim_heap
from offload.memory.budget import Budget
from offload.memory.ledger import Ledger

if TYPE_CHECKING:
    from offload.loading.loader import Loader

_MOST_DIFFERENT = 0.02  # of a vocabulary; a family's models differ in their special tokens


@dataclass(frozen=True)
class DraftModel:
    """Its weights, and a short text, are paid for in the target's overhead."""

    name: str
    model: Any
    pass_seconds: Callable[[int], float]
    paid: int  # besides the weights
    lender: Ledger | None  # the target's, unless the draft has its tier to itself

    def cover(self, call: Call) -> None:
        footprint, itemsize = self._runtime.parts.footprint, self.model.dtype.itemsize
        needed = footprint.with_cache(call, call.length, itemsize) - self.paid
        if self.lender and needed > self.lender.claim_of(self._runtime):
            self.lender.claim(self._runtime, needed, "The draft")

    def release(self) -> None:
        if self.lender:
            self.lender.disclaim(self._runtime)

    @property
    def _runtime(self) -> Runtime:
        return runtime_of(self.model)


class Drafting:
    """The draft lies whole in VRAM if that can be, and otherwise whole in RAM."""

    def __init__(self, target: Source, open_draft: Callable[..., "Loader"]) -> None:
        self._open = open_draft
        self._loader = loader = open_draft(gpu=0)
        self.name = loader.folder.name
        if loader.config.is_encoder_decoder or not loader.model_class.can_generate():
            raise UsageError(f"{self.name} cannot be a draft: it is not a causal language model.")
        _require_same_vocabulary(target, loader.source)
        if not chunkable_length(loader.bare_model()):
            raise UsageError(
                f"{self.name} cannot be a draft: its state cannot give a wrong guess back. Use a "
                "model whose layers all have attention, or the draft 'ngram'."
            )
        trim_heap()
        self._use: GpuUse | None = None

    @property
    def is_on_gpu(self) -> bool:
        return self._use is not None

    @property
    def ram_bytes(self) -> int:
        return self._use.ram_needs.least if self._use else self._needs.most

    @property
    def vram_bytes(self) -> int:
        return _whole_in_vram(self._use) - self._use.card.runtime_bytes if self._use else 0

    def share(
        self, card: Card, target_bytes: int | None, must_share: bool, **request: Any
    ) -> Card | None:
        """The card as the target then sees it; None if the target is left to the CPU. The target
        needs `target_bytes` of VRAM, or is to stay off it."""
        try:
            use = (loader := self._open(**request)).gpu_use
        except BudgetError:
            if target_bytes is None:
                raise
            return card
        if not use or not use.holds_activations or _whole_in_vram(use) > use.budget.limit:
            if use and target_bytes is None:
                raise use.budget.refusal(_whole_in_vram(use), f"The draft {self.name}")
            return None if target_bytes is None else card
        taken = _whole_in_vram(use) - card.runtime_bytes
        has_room = target_bytes is not None and taken + target_bytes <= use.budget.limit
        if must_share and not has_room:
            return card
        self._loader, self._use = loader, use
        return replace(card, runtime_bytes=card.runtime_bytes + taken) if has_room else None

    def added_to(self, needs: Needs) -> Needs:
        name = f"{needs.name} with the draft {self.name}"
        return replace(needs, name=name, overhead=needs.overhead + self.ram_bytes)

    def download(self) -> None:
        self._loader.download()

    def shown_in(self, plan: Plan) -> Plan:
        return replace(
            plan,
            draft_bytes=self.ram_bytes,
            draft_vram_bytes=self.vram_bytes,
            other_bytes=plan.other_bytes - self.ram_bytes,
            vram_other_bytes=max(0, plan.vram_other_bytes - self.vram_bytes),
        )

    def load(self) -> None:
        # In RAM its own budget never binds, since the target's covers all that it holds.
        limit = self.ram_bytes if self._use else max(self.ram_bytes, system_memory().total)
        seconds = self._loader.pass_seconds(budget := Budget(limit, limit))
        self._loaded = self._loader.load(budget, is_draft=True), seconds

    @property
    def runtime(self) -> Runtime:
        return runtime_of(self._loaded[0])

    def hand_to(self, activation_budget: ActivationBudget) -> DraftModel:
        """Takes the target's budget, from which the draft's longer texts are paid."""
        (model, pass_seconds), needs = self._loaded, self._needs
        del self._loaded
        paid, lender = (
            (needs.in_vram.least, activation_budget.vram)
            if self._use
            else (needs.in_ram.least, activation_budget.governor)
        )
        return DraftModel(self.name, model, pass_seconds, paid, lender)

    @property
    def _needs(self) -> Needs:
        return self._loader.needs


def _whole_in_vram(use: GpuUse) -> int:
    return use.least + use.needs.demand.total + use.needs.experts.vram_total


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
