"""Prints a benchmark's result, and each figure beside its target."""

import statistics
from typing import Any

from offload.benchmarking.report import format_report

Row = dict[str, Any]


def show(result: dict[str, Any]) -> list[Row]:
    """Prints the result of `offload bench`, and returns its rows."""
    print(format_report(result), end="\n\n")
    for row in result["results"]:
        rates = [f"{run['tokens_per_second']:.3g}" for run in row["runs"]]
        print(f"decode in each run, {row['engine']}, {row['memory']}: {', '.join(rates)}")
    return result["results"]


def target(name: str, value: float, least: float, most: float = float("inf")) -> None:
    """Prints whether the value lies within its bounds, in a line that rerun.py collects."""
    wanted = f"at least {least}" if most == float("inf") else f"{least} to {most}"
    verdict = "met" if least <= value <= most else "MISSED"
    print(f"{verdict:>6}  {name}: {value:.2f} (target: {wanted})", flush=True)


def show_spread(ratios: list[float]) -> float:
    """Prints the quartiles of the turns' ratios, and returns their median."""
    if len(ratios) > 1:
        quartiles = statistics.quantiles(ratios, method="inclusive")
        print(f"Quartiles of {len(ratios)} turns: {', '.join(f'{e:.3f}' for e in quartiles)}")
    return statistics.median(ratios)


def paired(row: Row, numerator: str, denominator: str) -> float:
    """Returns the median of a ratio whose two sides were measured in the same process."""
    return statistics.median(run[numerator] / run[denominator] for run in row["runs"])
