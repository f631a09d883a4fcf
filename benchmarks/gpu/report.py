"""The report: report.json holds every part's result, and report.md shows it."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

VERSION = 2
PASSED, FAILED, TIMED_OUT = "passed", "failed", "ran out of time"
UNFINISHED, NOT_RUN = "did not finish", "not run"

_SIMULATED = (
    "**Simulated: no GPU was found. This ran on the stand-in at a tiny size, so no speed means "
    "anything.**"
)


class ReportError(Exception):
    """The folder holds a report.json that cannot be added to."""


@dataclass
class Result:
    """The outcome and the findings of one part."""

    outcome: str
    seconds: int = 0
    # A finding is a text, a number, or a table given as a list of rows.
    findings: dict[str, Any] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    last_lines: list[str] = field(default_factory=list)
    setting: str = ""  # The hardware and the versions, which may differ between calls.
    is_simulated: bool = False


class Report:
    """Opens the report that the folder holds, or begins one."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._path = folder, folder / "report.json"
        self.results = _read(self._path) if self._path.exists() else {}

    def has_finished(self, name: str) -> bool:
        return name in self.results and self.results[name].outcome not in (UNFINISHED, NOT_RUN)

    def record(self, name: str, result: Result) -> None:
        self.results[name] = result
        parts = {name: asdict(result) for name, result in self.results.items()}
        write_atomically(self._path, json.dumps({"version": VERSION, "parts": parts}, indent=1))
        write_atomically(self.folder / "report.md", self.as_markdown())

    def summary(self) -> str:
        rows = [
            {"Part": _label(name, result), "Outcome": result.outcome, "Seconds": result.seconds}
            for name, result in self.results.items()
        ]
        if all(map(self.has_finished, self.results)):
            return _table(rows)
        return f"{_table(rows)}\n\n`--resume` runs the parts that have not finished."

    def as_markdown(self) -> str:
        blocks, last_setting = ["# offload's GPU check", self.summary()], ""
        for name, result in self.results.items():
            if result == Result(NOT_RUN):
                continue
            blocks.append(f"## {_label(name, result)}: {result.outcome} in {result.seconds} s")
            if result.is_simulated:
                blocks.append(_SIMULATED)
            if result.setting not in ("", last_setting):
                last_setting = result.setting
                blocks.append(last_setting)
            blocks += [f"- **Failure:** {failure}" for failure in result.failures]
            for title, value in result.findings.items():
                blocks += _finding(title, value)
            if result.last_lines:
                blocks.append(_code("\n".join(result.last_lines)))
        return "\n\n".join(blocks) + "\n"


def write_atomically(path: Path, text: str) -> None:
    """A kill at any moment leaves the old file or the new one, whole."""
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    os.replace(draft, path)


def _read(path: Path) -> dict[str, Result]:
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        if stored["version"] not in (1, VERSION):
            raise ValueError(f"its version is {stored['version']}")
        results = {name: Result(**fields) for name, fields in stored["parts"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ReportError(
            f"{path} is not a report that it can add to ({error}). Choose another OUT_DIR."
        ) from None
    # Version 1 noted the stand-in once, for all of its parts.
    if stored["version"] == 1 and "Stand-in" in results.get("machine", Result(NOT_RUN)).findings:
        for result in results.values():
            result.is_simulated = True
    return results


def _label(name: str, result: Result) -> str:
    return f"{name} (simulated)" if result.is_simulated else name


def _finding(title: str, value: Any) -> list[str]:
    if isinstance(value, list):
        return [f"{title}:", _table(value)]
    if "\n" in str(value):
        return [f"{title}:", _code(value)]
    return [f"- {title}: {value}"]


def _table(rows: list[dict[str, Any]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns)]
    lines += [[_cell(row.get(column)) for column in columns] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return "" if value is None else str(value).replace("|", "\\|")


def _code(text: str) -> str:
    return f"```\n{text}\n```"
