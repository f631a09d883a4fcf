"""The third step of loading: carries out a plan, and returns the running model."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from offload.engine.parts import Parts
from offload.engine.runner import Speculation, Training
from offload.engine.runtime import Extensions, runtime_of, start_runtime
from offload.engine.settings import RunSettings
from offload.experts.profile import fingerprint_of
from offload.hybrid.planning.pass_seconds import PassSeconds
from offload.loading import architecture
from offload.loading.base_record import BaseRecord
from offload.loading.budgets import budget_for
from offload.loading.drafting import DraftModel
from offload.loading.mirroring import Mirroring
from offload.loading.model_spec import ModelSpec, stored_experts
from offload.loading.planning import LoadPlan, Purpose
from offload.machine.system import is_on_windows_drive


def download(plan: LoadPlan) -> None:
    """Fetches the weights of the model and its draft. The plan shows that the budget will do."""
    if not plan.inspection.checkpoint.is_local:
        plan.inspection.source.download()
    if plan.draft:
        download(plan.draft)


def load_model(
    plan: LoadPlan,
    training: Callable[[Any, Parts], Training] | None = None,
    speculation: Callable[[Any, Parts, PassSeconds, DraftModel | None], Speculation] | None = None,
) -> Any:
    """Downloads, converts and reads the weights. `training` and `speculation` make the handlers
    that higher layers add to the model's passes."""
    inspection, options, use = plan.inspection, plan.inspection.options, plan.gpu_use
    download(plan)
    checkpoint = inspection.checkpoint
    own_files = checkpoint.local_files
    if own_files and is_on_windows_drive(own_files[0].path):
        logging.getLogger("offload").warning(
            f"{inspection.name} is on a Windows drive, which WSL2 reads far more slowly than its "
            "own. Copy it under your Linux home folder."
        )
    spec = plan.built or plan.build(has_data=True)
    plan = replace(plan, needs=spec.needs, cached_files=spec.cached_files)
    if plan.is_provisional:
        budget = budget_for(inspection.hardware, spec.needs, use, plan.ram, trains=options.train)
        plan = replace(plan, budget=budget)
    # A probe needs room, so it comes before the weights.
    seconds = plan.pass_seconds() if options.has_draft else None
    spec = replace(spec, settings=_final_settings(plan, spec))
    # The draft comes first, since the target's parts start by measuring the process.
    draft = _load_draft(plan.draft, not inspection.unasked_head) if plan.draft else None
    files = plan.files
    if mirrors := inspection.parsed.mirrors:
        files += Mirroring(own_files, mirrors).start()
    parts = spec.assemble(inspection.hardware, plan.budget, use, files)

    def speculate(model: Any, parts: Parts) -> Speculation:
        assert speculation
        assert seconds
        return speculation(model, parts, seconds, draft.paid_by(parts) if draft else None)

    extensions = Extensions(training, speculate if speculation and options.has_draft else None)
    draft_runtime = runtime_of(draft.model) if draft else None
    is_packed = bool(inspection.quant_types)
    origin = BaseRecord.of(inspection.model, checkpoint, options, is_packed, spec.quantization)
    start_runtime(spec.model, parts, spec.settings, extensions, draft_runtime, origin)
    return spec.model


def _load_draft(plan: LoadPlan, is_asked_for: bool) -> DraftModel:
    seconds = plan.pass_seconds()
    return DraftModel(plan.share, load_model(plan), seconds, is_asked_for=is_asked_for)


def _final_settings(plan: LoadPlan, spec: ModelSpec) -> RunSettings:
    """Adds the settings that depend on the budget, or that only a running model needs."""
    inspection, parsed = plan.inspection, plan.inspection.parsed
    profile: tuple[Path | None, str] | None = None
    stored_dtype = None
    if parsed.expert_profile:
        layers = (
            stored_experts(inspection).values() if parsed.quantization else spec.inventory.layers
        )
        profile = parsed.expert_profile, fingerprint_of(list(dict.fromkeys(layers)))
    elif parsed.keeps_expert_profile and spec.needs.experts:
        is_cached = plan.gpu_use is not None or spec.needs.enough > plan.budget.usable
        profile = (None, fingerprint_of(spec.inventory.layers)) if is_cached else None
    if not parsed.dtype:
        stored_dtype = architecture.stored_dtype(inspection.checkpoint, inspection.config)
    # A changed weight stays in memory only if all of them could.
    widened_bytes = sum(each.nbytes for each in spec.model.parameters())
    is_tight = spec.needs.most + widened_bytes > plan.budget.usable
    return replace(
        spec.settings,
        options=inspection.options,
        pages_writes=inspection.options.train or is_tight,
        stored_dtype=stored_dtype,
        expert_profile=profile,
        first_pass_seconds=plan.first_pass_seconds,
        is_draft=plan.purpose is Purpose.DRAFT,
    )
