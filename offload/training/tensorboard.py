"""Copies a run's metrics into event files for TensorBoard."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from offload.base.errors import UsageError

_HELD_OUT = "held_out_"


def require_tensorboard() -> Any:
    """Returns torch's writer of events. Call it before the plan, which counts what is imported."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise UsageError("--tensorboard needs TensorBoard: pip install tensorboard.") from None
    return SummaryWriter


class EventLog:
    """Writes rows of metrics as scalars, under train/ and eval/."""

    def __init__(self, folder: Path, earlier: Iterable[Mapping[str, Any]], next_step: int) -> None:
        """TensorBoard hides what a stopped run had logged from `next_step` on. If that run wrote no
        events, its `earlier` rows are written first."""
        is_first = not any(folder.glob("*tfevents*"))
        self._writer = require_tensorboard()(str(folder), purge_step=0 if is_first else next_step)
        for row in earlier if is_first else ():
            self.add(row)

    def add(self, row: Mapping[str, Any]) -> None:
        for name, value in row.items():
            if name != "step" and value is not None:
                part = "eval" if name.startswith(_HELD_OUT) else "train"
                self._writer.add_scalar(
                    f"{part}/{name.removeprefix(_HELD_OUT)}", value, row["step"]
                )
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
