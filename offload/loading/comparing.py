"""Plans models under several budgets, so that one can be chosen before it is downloaded."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from offload.base.errors import BudgetError, CheckpointError, UsageError
from offload.base.sizes import ProcessSize, Size
from offload.config import Options
from offload.hybrid.planning.outlook import READ_TOKENS, Outlook, outlook_of
from offload.hybrid.planning.plan import Plan
from offload.loading.hardware import open_hardware
from offload.loading.inspection import Inspection
from offload.loading.options import parse_options
from offload.loading.planning import LoadPlan, Purpose, Sketches, Workload, plan_load
from offload.storage.quantizations import GgufModel, fetched_headers


class Budgets(NamedTuple):
    """The budgets as the user wrote them. None is automatic."""

    ram: Size | None
    gpu: Size | None

    def applied_to(self, options: Options) -> Options:
        return replace(options, ram=self.ram, gpu=self.gpu)


@dataclass(frozen=True)
class Candidate:
    """One model under one pair of budgets. It has a plan and an outlook, or else an error."""

    name: str
    file_bytes: int
    budgets: Budgets
    plan: Plan | None = None
    outlook: Outlook | None = None
    error: Exception | None = None


def outlook_for(load_plan: LoadPlan) -> Outlook:
    found = outlook_of(load_plan.needs, load_plan.budget, load_plan.rates(), load_plan.gpu_use)
    inspection = load_plan.inspection
    is_too_long = (inspection.context or READ_TOKENS) < READ_TOKENS
    if is_too_long or not inspection.source.model_class.can_generate():
        return replace(found, prompt_seconds=None)
    return found


def compare_budgets(
    inspection: Inspection, choices: Sequence[Budgets], workload: Workload | None = None
) -> list[Candidate]:
    """Returns a candidate for each of the budgets. The model is built only once."""
    size, sketches, found = sum(e.size for e in inspection.checkpoint.files), Sketches(), []
    for budgets in choices:
        candidate = Candidate(inspection.model, size, budgets)
        try:
            planned = plan_load(_under(inspection, budgets), Purpose.SHOW, workload, sketches)
            plan = replace(planned.report(), model=inspection.model)
            found.append(replace(candidate, plan=plan, outlook=outlook_for(planned)))
        except BudgetError as error:
            found.append(replace(candidate, error=_bare(error)))
    return found


def compare_quantizations(
    models: list[GgufModel], inspect: Callable[[GgufModel], Inspection], choices: Sequence[Budgets]
) -> list[Candidate]:
    """Returns a candidate for each model and budget. One that is refused does not stop the rest."""
    found: list[Candidate] = []
    with fetched_headers(models) as errors:
        for model in models:
            error: Exception | None = errors.get(model)
            if error is None:
                try:
                    found += compare_budgets(inspect(model), choices)
                except (CheckpointError, UsageError) as refusal:
                    error = _bare(refusal)
            if error:
                found += [Candidate(model.name, model.size, each, error=error) for each in choices]
            gc.collect()  # The budgets count what the process holds, and a model is in a cycle.
    return found


def ranked(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Puts the fastest first, the larger first among equals, and those with no plan last."""

    def rank(candidate: Candidate) -> tuple[bool, float, int]:
        speed = candidate.plan.tokens_per_second if candidate.plan else None
        return candidate.plan is None, -float(f"{speed or 0:.3g}"), -candidate.file_bytes

    return sorted(candidates, key=rank)


def _under(inspection: Inspection, budgets: Budgets) -> Inspection:
    options = budgets.applied_to(inspection.options)
    asked = parse_options(options, isinstance(inspection.parsed.ram, ProcessSize))
    parsed = replace(asked, quantization=inspection.parsed.quantization)
    hardware = open_hardware(options, parsed, inspection.hardware.machine)
    changed = replace(inspection, options=options, parsed=parsed, hardware=hardware)
    vars(changed).update(vars(inspection) | vars(changed))  # This keeps the cached properties.
    return changed


def _bare(error: Exception) -> Exception:
    """Returns the error without the frames, which would keep its model in memory."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)
