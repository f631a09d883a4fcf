"""The folder of a fine-tuning run: its settings, metrics, checkpoints and result."""

import json
import math
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from offload.base.errors import UsageError
from offload.base.folders import cache_folder, replace_text, require_spaces
from offload.base.staging import contents_of, lock_folder, remove_abandoned
from offload.memory.paging.stripes import Scratch
from offload.training.checkpoint.checkpoints import list_checkpoints, remove_unfinished, step_of
from offload.training.plan import TrainingPlan
from offload.training.result import has_result
from offload.training.tensorboard import EventLog

_VERSION = 1
_RECORD, _METRICS, _PLOT, _EVENTS = "finetune.json", "metrics.jsonl", "loss.png", "tensorboard"
_CHANGES = {"data": "other data, or with another chat template", "model": "another model"}


class Output:
    """Checks and locks a run's folder, and keeps its record. Nothing is written before `begin`."""

    def __init__(self, folder: Path, resumes: bool) -> None:
        self.folder, self.checkpoints = folder, folder / "checkpoints"
        self._lock: int | None = None
        self._events: EventLog | None = None
        self.record: dict[str, Any] = {}  # an earlier run's, if it left something to continue
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"{folder} is a file. --output takes a folder.")
        if not (folder / _RECORD).exists():
            remove_abandoned(folder)
            if others := [each.name for each in contents_of(folder) if _is_content(each)]:
                raise UsageError(f"{folder} already holds {others[0]}. Choose an empty --output.")
            return
        self._take_lock()
        try:
            record = self._read_record()
            if record["finished_steps"] or list_checkpoints(self.checkpoints):
                self.record = record
            if self.record and not resumes:
                raise UsageError(
                    f"{folder} holds another run. Pass --resume, or choose another --output."
                )
            remove_abandoned(folder)
            remove_unfinished(self.checkpoints)
        except BaseException:
            self.close()
            raise

    @property
    def finished_steps(self) -> int:
        return self.record.get("finished_steps", 0)

    def latest_checkpoint(self) -> Path | None:
        """Returns the checkpoint to resume from, unless the saved result is of a later step."""
        found = list_checkpoints(self.checkpoints)
        return found[-1] if found and step_of(found[-1]) >= self.finished_steps else None

    def check_settings(self, settings: dict[str, Any], optional: Iterable[str], steps: int) -> None:
        """Refuses to resume a run with other settings, or with fewer steps than it has done.
        A run records the `optional` settings only if they were given."""
        earlier = self.record.get("settings", {})
        if earlier:  # The first release had one optimizer, and did not record it.
            earlier = {"--optimizer": "adamw"} | earlier
            # Other data may only follow from another flag, so that is named first.
            earlier = dict.fromkeys(["model", "--method", *optional]) | earlier
        for name, old in earlier.items():
            if settings.get(name) != old:
                change = _describe_change(name, old, settings.get(name))
                raise UsageError(
                    f"The run in {self.folder} was started with {change}. Resume it as it was, or "
                    "choose another --output."
                )
        if steps < (finished := self.finished_steps):
            raise UsageError(
                f"The run in {self.folder} has finished {finished} steps, and this one has "
                f"{steps}. Ask for more, or choose another --output."
            )
        if finished and not (self.latest_checkpoint() or has_result(self.folder)):
            raise UsageError(
                f"The run in {self.folder} has finished {finished} steps, but its result and its "
                "last checkpoint are gone. Put either back, or choose another --output."
            )

    def check_space(self, plan: TrainingPlan, scratch: Scratch, keep: int, sharers: int) -> None:
        """Refuses a run that would fill a drive. While a checkpoint is written, there is one more
        than `keep`. `sharers` is the number of ranks that use the same scratch drives."""
        scratch.require_drives(plan.scratch_bytes, "--scratch")
        checkpoints = max(1, min(plan.saves, keep + 1 - len(list_checkpoints(self.checkpoints))))
        uses = [
            *scratch.uses(sharers * plan.scratch_bytes),
            (self.folder, checkpoints * plan.checkpoint_bytes, "checkpoints"),
            (self.folder, plan.output_bytes, "the result"),
            (cache_folder(), plan.cached_bytes, "the quantized model"),
        ]
        hint = "choose another --scratch or --output, or lower --keep-checkpoints"
        require_spaces(uses, "This run", hint)

    def begin(self, settings: dict[str, Any], arithmetic: dict[str, Any]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        is_new = self._lock is None
        self._take_lock()
        if is_new and (self.folder / _RECORD).exists():
            raise UsageError(f"Another run has begun in {self.folder}. Choose another --output.")
        (self.folder / _RECORD).touch()
        record = {"version": _VERSION, "settings": settings, "arithmetic": arithmetic}
        self.record = record | {"finished_steps": self.finished_steps}
        self._write_record()

    def finish(self, steps: int) -> None:
        self.record["finished_steps"] = steps
        self._write_record()

    def discard_checkpoint(self, step: int) -> None:
        if (folder := self.checkpoints / f"step-{step}").exists():
            shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}")))

    def close(self) -> None:
        if self._events:
            self._events.close()
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def log_after(self, step: int, has_events: bool) -> None:
        """Forgets the metrics of later steps. With `has_events`, TensorBoard gets them too."""
        kept = [row for row in self.metrics() if row["step"] <= step]
        replace_text(self.folder / _METRICS, "".join(json.dumps(row) + "\n" for row in kept))
        if has_events:
            self._events = EventLog(self.folder / _EVENTS, kept, step + 1)

    def log(self, **row: Any) -> None:
        finite = {key: value if math.isfinite(value) else None for key, value in row.items()}
        with (self.folder / _METRICS).open("a") as output:
            output.write(json.dumps(finite) + "\n")
        if self._events:
            self._events.add(finite)

    def metrics(self) -> list[dict[str, Any]]:
        path, rows = self.folder / _METRICS, []
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError):  # A power cut may have left the last line unfinished.
                rows.append(json.loads(line))
        return rows

    def plot(self) -> bool:
        try:
            from matplotlib.figure import Figure
        except ImportError:
            return False
        figure, rows = Figure(figsize=(7, 4), layout="constrained"), self.metrics()
        axes = figure.subplots()
        for key, label, style in (("loss", "training", "-"), ("held_out_loss", "held out", "o-")):
            if points := [(row["step"], row[key]) for row in rows if row.get(key) is not None]:
                axes.plot(*zip(*points, strict=True), style, label=label)
        axes.set(xlabel="step", ylabel="loss")
        axes.legend()
        figure.savefig(self.folder / _PLOT, dpi=120)
        return True

    def _read_record(self) -> dict[str, Any]:
        path = self.folder / _RECORD
        try:
            text = path.read_bytes()
            record = json.loads(text) if text else {"version": _VERSION, "finished_steps": 0}
            version, _ = record["version"], record["finished_steps"]
        except (ValueError, KeyError, TypeError):
            raise UsageError(
                f"{path} is not the record of a run. Choose another --output or, if it was one, "
                "empty it and resume with the same flags."
            ) from None
        if version != _VERSION:
            raise UsageError(f"{path} has version {version} of the format. Upgrade offload.")
        return record

    def _write_record(self) -> None:
        replace_text(self.folder / _RECORD, json.dumps(self.record, indent=2) + "\n")

    def _take_lock(self) -> None:
        if self._lock is None:
            self._lock = lock_folder(self.folder)


class Unwritten(Output):
    """The output as a rank other than the first sees it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.checkpoints = folder, folder / "checkpoints"
        self._lock, self._events, self.record = None, None, {}

    def check_space(self, plan: TrainingPlan, scratch: Scratch, keep: int, sharers: int) -> None:
        scratch.require_drives(plan.scratch_bytes, "--scratch")
        uses = scratch.uses(sharers * plan.scratch_bytes)
        require_spaces(uses, "This run", "choose another --scratch")

    def begin(self, settings: dict[str, Any], arithmetic: dict[str, Any]) -> None:
        """Checks that this rank sees the record that the first rank has written by now."""
        if not (self.folder / _RECORD).exists():
            raise UsageError(
                f"This machine does not see the first rank's {self.folder}. Choose an --output on "
                "a file system that all ranks share."
            )

    def log_after(self, step: int, has_events: bool) -> None:
        pass

    def log(self, **row: Any) -> None:
        pass

    def discard_checkpoint(self, step: int) -> None:
        pass


def _describe_change(name: str, old: Any, new: Any) -> str:
    """Returns what a run was started with. None stands for a flag that is left out."""
    if name in _CHANGES:
        return _CHANGES[name]
    if old is None:
        return (
            f"no {name}" if new is True or name == "--adapter" else f"the default {name}, not {new}"
        )
    if name == "--adapter":
        return "an --adapter" if new is None else "another --adapter"
    if old is True and new is None:
        return name
    return f"{name} {old}, not {'the default' if new is None else new}"


def _is_content(path: Path) -> bool:
    if path.name in (".DS_Store", "lost+found"):
        return False
    return not path.is_dir() or any(path.iterdir())
