"""The second step of loading: chooses a model's device and dtype, and sets its budgets."""

import logging
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

import torch

from offload.base.errors import BudgetError, OffloadError
from offload.base.notices import say_once
from offload.base.sizes import ProcessSize, Size
from offload.hybrid.planning.gpu_use import GpuUse
from offload.hybrid.planning.needs import Needs
from offload.hybrid.planning.pass_seconds import PassSeconds
from offload.hybrid.planning.plan import Plan
from offload.hybrid.planning.planner import make_plan
from offload.hybrid.planning.speculation import FIRST_ACCEPTANCE
from offload.integrations.compiler_deferral import deferred_bytes
from offload.loading import architecture
from offload.loading.budgets import budget_for, choose_use, rates_for
from offload.loading.drafting import DraftShare, whole_in_vram
from offload.loading.hardware import open_hardware
from offload.loading.inspection import Inspection
from offload.loading.mirroring import Mirroring
from offload.loading.model_spec import ModelSpec, build_spec
from offload.loading.needs import DEFAULT_CONTEXT
from offload.loading.options import parse_options
from offload.machine.description import Card
from offload.machine.prefault import stop_prefaulting
from offload.machine.rates import Rates
from offload.machine.system import process_bytes, system_memory, trim_heap
from offload.memory.budget import Budget
from offload.storage.files import LocalFile

_LEAST_ANSWER_TOKENS = 32
_MARGIN = 1.1  # The cost model is no surer than this factor.
_HARMLESS = 1.03  # A step that is slower by no more than this factor counts as unchanged.
_TOKENIZER_BYTES = 1000  # for each vocabulary entry; a little more than was measured
_Sketch = tuple[Needs, tuple[LocalFile, ...]]
Sketches = dict[tuple[torch.dtype, Card | None], _Sketch]  # of one model, built without data


class Purpose(Enum):
    """What a plan is made for."""

    SHOW = "The budgets are taken as given, even if this machine lacks the memory."
    LOAD = "The budgets are cut to what is free."
    LOAD_AT_ONCE = "Like LOAD, but the plan may hold the built model, and can be loaded only once."
    DRAFT = "The target's budgets pay for the model."


@dataclass(frozen=True)
class Workload:
    """What a command knows of its work before the model is loaded."""

    prompt_tokens: int = 0  # The budget must hold this prompt, and the start of its answer.
    dtype: torch.dtype | None = None  # replaces the fastest one, unless the user named one
    has_gradients: bool = False  # for training an adapter, which `train` does not tell
    decodes: bool = True  # If it never will, the checkpoint's head is not loaded unasked.


@dataclass(frozen=True)
class LoadPlan:
    """Where a model will run, and within which budgets. `load_model` carries it out."""

    inspection: Inspection
    purpose: Purpose
    dtype: torch.dtype
    context: int | None  # the tokens that the budget must hold, if not the default
    needs: Needs  # with the draft's
    gpu_use: GpuUse | None
    no_gpu_reason: str | None
    ram: Size | ProcessSize | None  # as asked, with the rest of the process measured
    budget: Budget
    is_provisional: bool  # `load_model` sets the budget again, from what is free by then
    cached_files: tuple[LocalFile, ...]  # converted weights that an earlier load has left
    draft: "LoadPlan | None"
    built: ModelSpec | None  # the model with its data, if the needs were taken from that
    first_pass_seconds: float = 0  # for a pass that follows at once, and overlaps the last reads

    @property
    def files(self) -> list[LocalFile]:
        """The files that weights are read from, the busiest first."""
        return [*self.cached_files, *self.inspection.checkpoint.local_files]

    @property
    def share(self) -> DraftShare:
        """What this model takes of its target's budgets, as a draft."""
        return DraftShare(self.inspection.name, self.needs, self.gpu_use)

    def build(self, has_data: bool) -> ModelSpec:
        """Builds the model as planned. With data, this converts the weights that need it."""
        card = self.gpu_use.card if self.gpu_use else None
        room = self.budget.usable - self.needs.overhead
        spec = build_spec(self.inspection, self.dtype, card, self.context, has_data, room)
        return replace(
            spec, needs=_with_draft(spec.needs, self.draft, self.inspection, self.purpose)
        )

    def rates(self, refresh: bool = False) -> Rates:
        """Returns the machine's rates. A probe needs room, so call this before loading."""
        inspection, mirrors = self.inspection, self.inspection.parsed.mirrors
        folder, checkpoint = inspection.source.folder.path, inspection.checkpoint
        rates = rates_for(
            inspection.hardware, self.needs, self.budget, self.gpu_use, folder, self.files, refresh
        )
        if rates.drive and checkpoint.is_local and mirrors:
            gain = Mirroring(checkpoint.local_files, mirrors).gain
            return replace(rates, drive=rates.drive * gain)
        return rates

    def pass_seconds(self) -> PassSeconds:
        """Returns the predictor of a pass's time. Like `rates`, it comes before loading."""
        return PassSeconds(self.needs, self.budget, self.rates(), self.gpu_use)

    def report(self, refresh: bool = False) -> Plan:
        """Returns the plan as users see it, with its tiers and predicted speed."""
        machine, options = self.inspection.hardware.machine, self.inspection.options
        plan = replace(
            make_plan(self.needs, self.budget, self.rates(refresh), self.gpu_use),
            model=self.inspection.name,
            draft=str(options.draft) if options.has_draft else None,
            machine=machine.name if machine else None,
            host=machine.host if machine else None,
            no_gpu_reason=self.no_gpu_reason,
        )
        return self.draft.share.shown_in(plan) if self.draft else plan


def plan_load(
    inspection: Inspection,
    purpose: Purpose = Purpose.LOAD,
    workload: Workload | None = None,
    sketches: Sketches | None = None,
) -> LoadPlan:
    """Raises BudgetError for budgets that cannot work. A budget for the whole process counts what
    the process holds now, so first import and read whatever must stay in memory. Plans that
    differ only in their budgets may share `sketches`, so that the model is built once."""
    workload = workload or Workload()
    planner = _Planner(inspection, purpose, workload, {} if sketches is None else sketches)
    plan = planner.plan()
    if inspection.unasked_head and workload.decodes and not workload.has_gradients:
        try:
            return planner.with_head(plan) or plan
        except OffloadError as error:  # The head does not fit, or is not as offload knows it.
            logging.getLogger("offload").debug(f"The head is not used: {error}")
    return plan


def _pays(plain: LoadPlan, drafted: LoadPlan) -> bool:
    """Whether one draft token in each pass is predicted to be faster than no draft. Decoding stops
    drafting where that loses, so only a head that takes memory from the weights needs a margin."""
    assert drafted.draft
    step, seconds = plain.pass_seconds().of_chain(1), drafted.pass_seconds()
    a_round = seconds.of_chain(2) + drafted.draft.pass_seconds().of_chain(2)
    margin = _MARGIN if seconds.of_chain(1) > _HARMLESS * step else 1
    return (1 + FIRST_ACCEPTANCE) * step > margin * a_round


class _Planner:
    """Lasts for one call of `plan_load`. It builds each variant of the model at most once."""

    def __init__(
        self, inspection: Inspection, purpose: Purpose, workload: Workload, sketches: Sketches
    ) -> None:
        self._inspection, self._purpose, self._workload = inspection, purpose, workload
        self._hardware, self._parsed = inspection.hardware, inspection.parsed
        self._is_real = purpose in (Purpose.LOAD, Purpose.LOAD_AT_ONCE)
        self._has_gradients = inspection.options.train or workload.has_gradients
        self._context = inspection.options.ctx_size
        tokens = workload.prompt_tokens + _LEAST_ANSWER_TOKENS
        if tokens > DEFAULT_CONTEXT and not self._context:
            self._context = min(tokens, inspection.context or tokens)
        self._sketches = sketches
        self._built: ModelSpec | None = None

    def with_head(self, plain: LoadPlan) -> LoadPlan | None:
        """Returns the plan with the checkpoint's head as its draft, if that is the faster one."""
        inspection = self._inspection.with_head()
        planner = _Planner(inspection, self._purpose, self._workload, self._sketches)
        planner._built = self._built
        if plain.gpu_use and self._parsed.ram is not None:
            # Too little RAM for both would cost the model its GPU.
            head = planner._draft_in_ram
            if not head or plain.gpu_use.ram_needs.least + head.needs.most > plain.budget.usable:
                return None
        drafted = planner.plan()
        is_on_same_device = bool(drafted.gpu_use) == bool(plain.gpu_use)
        return drafted if is_on_same_device and _pays(plain, drafted) else None

    def plan(self) -> LoadPlan:
        inspection, hardware = self._inspection, self._hardware
        card, draft = self._share_card(self._find_card())
        use = self._choose_use(card, draft) if card else None
        is_taken = bool(not card and draft and draft.gpu_use)
        card = use.card if use else None
        dtype = self._dtype(card, bool(use and use.holds_activations))
        has_long_work = self._parsed.quantization or inspection.profiled or not inspection.is_local
        built, files = None, tuple[LocalFile, ...]()
        if self._purpose is Purpose.LOAD_AT_ONCE and not (has_long_work or self._sketches):
            # A build takes long, and nothing is lost by refusing the budget after this one.
            self._built = self._built or build_spec(inspection, dtype, card, self._context, True)
            needs = _with_draft(self._built.needs, draft, inspection, self._purpose)
            built = replace(self._built, needs=needs)
        else:
            needs, files = self._sketch(dtype, card)
            needs = _with_draft(needs, draft, inspection, self._purpose)
        ram = self._measure_process(uses_gpu=bool(use or (draft and draft.gpu_use)))
        if self._purpose is Purpose.DRAFT:
            # In RAM its own budget never binds, since the target's covers all that it holds.
            limit = DraftShare(inspection.name, needs, use).ram_bytes
            limit = limit if use else max(limit, system_memory().total)
            budget, is_provisional = Budget(limit, limit), False
        else:
            budget = budget_for(hardware, needs, use, ram, self._is_real, inspection.options.train)
            is_provisional = bool(has_long_work) or not self._is_real
        return LoadPlan(
            inspection=inspection,
            purpose=self._purpose,
            dtype=dtype,
            context=self._context,
            needs=needs,
            gpu_use=use,
            no_gpu_reason="The draft has it." if is_taken else hardware.no_gpu_reason,
            ram=ram,
            budget=budget,
            is_provisional=is_provisional,
            cached_files=files,
            draft=draft,
            built=built,
        )

    def _find_card(self) -> Card | None:
        def least_ram() -> int:
            return self._needs(None, False, self._draft_in_ram).least

        return self._hardware.find_card(self._parsed.ram, least_ram)

    def _choose_use(self, card: Card, draft: LoadPlan | None) -> GpuUse | None:
        """Keeps the activations on the GPU if they fit, and otherwise lends it only matmuls."""
        hardware, ram = self._hardware, self._parsed.ram
        needs = self._needs(card, True, draft)
        if not (use := choose_use(hardware, card, needs, ram, self._is_real)):
            return None
        lacks_kernels = not hardware.test_gpu(needs.quant_types)
        # Without kernels the CPU decodes, and its activations are best kept beside it.
        leaves_gpu = lacks_kernels and not (self._parsed.gpu.is_named or self._has_gradients)
        if leaves_gpu or not use.holds_activations:
            needs = self._needs(card, False, draft)
            use = choose_use(hardware, card, needs, ram, self._is_real, may_hold_activations=False)
        return replace(use, lacks_kernels=lacks_kernels) if use else None

    @cached_property
    def _draft_in_ram(self) -> LoadPlan | None:
        draft = self._inspection.draft
        return plan_load(draft, Purpose.DRAFT) if draft else None

    def _share_card(self, card: Card | None) -> tuple[Card | None, LoadPlan | None]:
        """Puts the draft whole in VRAM if that can be, and otherwise whole in RAM. Returns the card
        as the target then sees it, or None if it is left to the CPU, and the draft's plan."""
        if not (card and (draft := self._inspection.draft)):
            return card, self._draft_in_ram
        request = self._parsed.gpu
        options = replace(draft.options, gpu=request.size, device=self._hardware.device_name)
        parsed = parse_options(options)
        hardware = open_hardware(options, parsed, self._hardware.machine)
        draft = replace(draft, options=options, parsed=parsed, hardware=hardware)
        if self._parsed.drafts_alone_on_gpu:
            plan = plan_load(draft, Purpose.DRAFT)
            if plan.gpu_use and not plan.share.fits_vram:
                needed = whole_in_vram(plan.gpu_use)
                raise plan.gpu_use.budget.refusal(needed, f"The draft {draft.name}")
            return None, plan if plan.gpu_use else self._draft_in_ram
        least = GpuUse(self._needs(card, True, None), card, Budget(0, 0), request.is_named).least
        try:
            plan = plan_load(draft, Purpose.DRAFT)
        except BudgetError:
            return card, self._draft_in_ram
        if not (plan.gpu_use and plan.share.fits_vram):
            return card, self._draft_in_ram
        if plan.share.vram_bytes + least <= plan.gpu_use.budget.limit:
            return replace(card, runtime_bytes=card.runtime_bytes + plan.share.vram_bytes), plan
        return (card, self._draft_in_ram) if request.is_named else (None, plan)

    def _measure_process(self, uses_gpu: bool) -> Size | ProcessSize | None:
        """Adds to a budget for the whole process the bytes that are not the model's."""
        stop_prefaulting()
        inspection, ram = self._inspection, self._parsed.ram
        if not isinstance(ram, ProcessSize):
            return ram
        to_come = deferred_bytes(uses_gpu) + (self._hardware.host_bytes_to_come if uses_gpu else 0)
        if not inspection.holds_tokenizer:
            text_config = inspection.config.get_text_config(decoder=True)
            to_come += _TOKENIZER_BYTES * (getattr(text_config, "vocab_size", None) or 0)
        trim_heap()
        return replace(ram, outside=process_bytes() + to_come)

    def _dtype(self, card: Card | None, is_on_gpu: bool) -> torch.dtype:
        asked = self._parsed.dtype or self._workload.dtype
        if card and not card.has_bf16 and asked is torch.bfloat16:
            say_once(f"{card.name} has no bfloat16, so activations are float32.")
            return torch.float32
        stored = torch.bfloat16
        if not self._parsed.quantization:
            stored = architecture.stored_dtype(self._inspection.checkpoint, self._inspection.config)
        has_bf16 = (is_on_gpu or self._hardware.cpu_has_bf16) and (not card or card.has_bf16)
        has_float16 = is_on_gpu and not self._has_gradients  # Gradients underflow in float16.
        return asked or architecture.fastest_dtype(stored, has_bf16, has_float16)

    def _needs(self, card: Card | None, is_on_gpu: bool, draft: LoadPlan | None) -> Needs:
        needs, _ = self._sketch(self._dtype(card, is_on_gpu), card)
        return _with_draft(needs, draft, self._inspection, self._purpose)

    def _sketch(self, dtype: torch.dtype, card: Card | None) -> _Sketch:
        """Builds the model without data, and keeps only its needs and its files in the cache."""
        if (dtype, card) not in self._sketches:
            spec = build_spec(self._inspection, dtype, card, self._context, has_data=False)
            self._sketches[dtype, card] = spec.needs, spec.cached_files
        return self._sketches[dtype, card]


def _with_draft(needs: Needs, draft: LoadPlan | None, model: Inspection, purpose: Purpose) -> Needs:
    """Adds what speculation takes. A hybrid needs a snapshot, whether it drafts or verifies."""
    if model.options.has_draft or purpose is Purpose.DRAFT:
        needs = needs.with_snapshot()
    return draft.share.added_to(needs) if draft else needs
