"""A benchmark's result as a picture: speed against memory, with the peers and the limit."""

import importlib.util
import os
from pathlib import Path
from typing import Any

from offload.base.errors import OffloadError, UsageError
from offload.base.folders import replacing
from offload.base.sizes import format_size

_FORMATS = (".png", ".svg", ".pdf")
_COLOURS = {"offload": "#0b6fc2", "llama.cpp": "#d9730d", "accelerate": "#2f9e44"}


def check_plot(path: Path) -> Path:
    """Returns the expanded path, or refuses it before the minutes that a benchmark takes."""
    path = path.expanduser()
    if path.suffix.lower() not in _FORMATS:
        raise UsageError(
            f"--plot takes a name that ends in {', '.join(_FORMATS)}, not {path.name}."
        )
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise UsageError(f"--plot {path} is not a file that can be written.")
    if not importlib.util.find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib: run `pip install matplotlib`.")
    return path


def write_plot(result: dict[str, Any], path: Path) -> None:
    try:
        with replacing(path) as output:
            draw(result).savefig(output, format=path.suffix[1:].lower(), dpi=130)
    except OSError as error:
        raise OffloadError(f"Cannot write {path}: {error.strerror or error}.") from None


def draw(result: dict[str, Any]) -> Any:
    """Returns the figure. A run without a limit stands at the memory that it took."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.9), layout="constrained")
    axes, lines = figure.subplots(), dict[str, list[dict[str, Any]]]()
    for row in sorted((row for row in result["results"] if not row["error"]), key=_gigabytes):
        lines.setdefault(row["engine"], []).append(row)
    for engine, rows in sorted(lines.items(), key=lambda line: line[0] != "offload"):
        places, colour = [*map(_gigabytes, rows)], _COLOURS.get(engine, "#7048a8")
        axes.plot(places, [row["tokens_per_second"] for row in rows], "o-", c=colour, label=engine)
        runs = [[run["tokens_per_second"] for run in row["runs"]] for row in rows]
        axes.vlines(places, [*map(min, runs)], [*map(max, runs)], colors=colour, alpha=0.5)
    if known := [row for row in lines.get("offload", ()) if row["limit_tokens_per_second"]]:
        limits = [row["limit_tokens_per_second"] for row in known]
        label = "the limit for offload's bytes, at the probed rates"
        axes.plot([*map(_gigabytes, known)], limits, "_--", c="gray", ms=12, label=label)
    title = f"{_short_name(result['model'])}, {format_size(result['weight_bytes'])}"
    machine = f"{result['cpu']}, {result['threads']} threads; median of {result['repeats']}"
    axes.set_title(f"{title}\n{machine}", fontsize=10, parse_math=False)
    axes.set(xlabel="Memory, GB", ylabel="Decoding, tokens/s")
    axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if lines:
        axes.legend(frameon=False)
    return figure


def _short_name(model: str) -> str:
    """A folder in the Hub's cache is named after its commit."""
    path = Path(model)
    is_cached = path.parent.name == "snapshots"
    return path.parent.parent.name.split("--")[-1] if is_cached else path.name


def _gigabytes(row: dict[str, Any]) -> float:
    return float(row["memory_bytes"] or row["peak_rss_bytes"]) / 1e9
