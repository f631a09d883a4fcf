"""How `offload plan` shows several quantizations, or several budgets."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from offload.base.errors import BudgetError
from offload.base.sizes import format_size
from offload.hybrid.planning.outlook import READ_TOKENS, Outlook
from offload.hybrid.planning.plan import Plan, describe_busy_probe
from offload.loading.comparing import Budgets, Candidate, ranked
from offload.memory.budget import RefusalError

_PROMPT = f"{READ_TOKENS:,} tokens"
_NO_READS = "No reads at"


def describe_outlook(outlook: Outlook, plan: Plan) -> list[str]:
    """Returns the lines that a single plan gains."""
    lines = []
    if outlook.prompt_seconds:
        lines.append(f"Reading {_PROMPT} takes about {_duration(outlook.prompt_seconds)}")
    if _reads_drive(plan):
        enough = format_size(outlook.enough_budget_bytes)
        lines.append(f"A budget of {enough} would end the drive's reads")
    return lines


def ranking_as_json(model: str, candidates: Sequence[Candidate]) -> dict[str, Any]:
    rows = [
        {
            "model": each.name,
            "file_bytes": each.file_bytes,
            **each.budgets._asdict(),
            "plan": asdict(each.plan) | asdict(each.outlook)
            if each.plan and each.outlook
            else None,
            "error": str(each.error) if each.error else None,
        }
        for group in _by_budgets(candidates).values()
        for each in group
    ]
    return {"model": model, "candidates": rows}


def ranking_as_text(model: str, candidates: Sequence[Candidate]) -> str:
    plans = [each.plan for each in candidates if each.plan]
    lines = [f"{model}: {plans[0].architecture}" if plans else model]
    if plans and plans[0].machine:
        lines.append(f"Simulated for {plans[0].machine}: {plans[0].host}")
    if plans and plans[0].no_gpu_reason and not any(each.gpu for each in plans):
        lines.append(f"No GPU is used. {plans[0].no_gpu_reason}")
    if len({each.name for each in candidates}) == 1:
        lines += ["", *_table("Budget", [(_budget_of([each]), each) for each in candidates])]
    else:
        lines += _quantization_tables(model.rstrip("/"), candidates)
    if plans:
        lines += [
            "",
            f"Speeds are predicted, without a draft and at {plans[0].context_tokens} tokens of "
            f'context. "{_NO_READS}" is the --ram that ends the drive\'s reads.',
        ]
    if busy := max((each.busy_cores or 0 for each in plans), default=0):
        lines.append(describe_busy_probe(busy, plans[0].machine))
    return "\n".join(lines)


def _quantization_tables(model: str, candidates: Sequence[Candidate]) -> list[str]:
    lines = []
    refused = {e.name: e for e in candidates if e.error and not isinstance(e.error, BudgetError)}
    for group in _by_budgets(candidates).values():
        shown = [each for each in group if each.plan or isinstance(each.error, BudgetError)]
        rows = [(each.name.removeprefix(model).lstrip(":/"), each) for each in shown]
        lines += ["", _budget_of(group), *_table("Quantization", rows)]
        if fitting := [each for each in group if each.plan and not _reads_drive(each.plan)]:
            largest = max(fitting, key=lambda each: each.file_bytes)
            lines.append(f"The largest that needs no reads: {largest.name}")
    if refused:
        lines += ["", "Not planned:"]
        lines += [f"  {e.name} ({format_size(e.file_bytes)}): {e.error}" for e in refused.values()]
    return lines


def _by_budgets(candidates: Sequence[Candidate]) -> dict[Budgets, list[Candidate]]:
    choices = dict.fromkeys(each.budgets for each in candidates)
    return {key: ranked([each for each in candidates if each.budgets == key]) for key in choices}


def _budget_of(group: Sequence[Candidate]) -> str:
    """Describes the budgets of these candidates. An automatic one differs a little among them."""
    ram, gpu = group[0].budgets
    if plans := [each.plan for each in group if each.plan]:
        ram = format_size(max(each.budget_bytes for each in plans))
        vram = max(each.gpu_budget_bytes for each in plans)
        gpu = format_size(vram) if vram else None
    return f"RAM {ram or 'as is free'}" + (f", VRAM {gpu}" if gpu else "")


def _table(heading: str, rows: Sequence[tuple[str, Candidate]]) -> list[str]:
    plans = [each.plan for _, each in rows if each.plan]
    tiers = [
        tier
        for tier in ("VRAM", "RAM", "CXL", "Drive")
        if tier in ("RAM", "Drive") or any(_tiers(each)[tier] for each in plans)
    ]
    headings = [heading, "Size", *tiers, "Tokens/s", _PROMPT, _NO_READS]
    cells = [[label, format_size(e.file_bytes), *_figures(e, tiers)] for label, e in rows]
    widths = [
        max(len(row[column]) for row in (headings, *cells) if column < len(row))
        for column in range(len(headings))
    ]

    def line(row: list[str], remark: str) -> str:
        others = (cell.rjust(width) for cell, width in zip(row[1:], widths[1:], strict=False))
        return "  ".join((row[0].ljust(widths[0]), *others, remark)).rstrip()

    remarks = [each.plan.bottleneck if each.plan else _shortage(each) for _, each in rows]
    return [line(headings, "Bound by"), *map(line, cells, remarks)]


def _figures(candidate: Candidate, tiers: Sequence[str]) -> list[str]:
    plan, outlook = candidate.plan, candidate.outlook
    if not (plan and outlook):
        return []
    held = _tiers(plan)
    return [
        *(format_size(held[tier]) if held[tier] else "-" for tier in tiers),
        f"{float(f'{plan.tokens_per_second:.3g}'):g}" if plan.tokens_per_second else "?",
        _duration(outlook.prompt_seconds) if outlook.prompt_seconds else "-",
        format_size(outlook.enough_budget_bytes),
    ]


def _shortage(candidate: Candidate) -> str:
    if isinstance(error := candidate.error, RefusalError):
        return f"needs at least {format_size(error.least_bytes)} of {error.tier}"
    return str(error)


def _tiers(plan: Plan) -> dict[str, int]:
    on_drive = plan.streamed_bytes + plan.on_demand_bytes
    held = plan.vram_bytes, plan.resident_bytes, plan.cxl_bytes, on_drive
    return dict(zip(("VRAM", "RAM", "CXL", "Drive"), held, strict=True))


def _reads_drive(plan: Plan) -> bool:
    return bool(plan.streamed_bytes or plan.expert_drive_bytes)


def _duration(seconds: float) -> str:
    for unit, scale in (("h", 3600), ("min", 60)):
        if seconds >= 1.65 * scale:
            return f"{float(f'{seconds / scale:.2g}'):g} {unit}"
    return f"{float(f'{seconds:.2g}'):g} s"
