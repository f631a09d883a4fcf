"""Checks the peak RSS of every causal LM type against its budget. Linux only.

    python -m benchmarks.reliability.peaks [TYPE ...] [--json]

Each type is a tiny model whose recurrent states and vocabulary have real sizes. It answers a batch,
a long prompt and beams, and takes a training step, each in the budget that its first refusal names.
The jobs are in tests/support/peaks.py. It needs the `dev` extra.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from support.peaks import JOBS, measure, write_with_real_states

from benchmarks.reliability.architectures import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, prepare_to_fork
from offload.base.errors import one_line


def measure_type(name: str) -> dict[str, Any]:
    """Returns each job's peak as a share of its budget and its refusals, or else its error."""
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        for job in ("writing", *JOBS):
            try:
                if job == "writing":
                    write_with_real_states(folder, name)
                else:
                    peak = measure(folder, job)
                    results[job] = {"share": round(peak.share, 2), "refusals": peak.refusals}
            except Exception as error:
                results[job] = {"error": f"{type(error).__name__}: {one_line(error)[:150]}"}
                if job == "writing":
                    break
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*", metavar="TYPE", help="by default, all of them")
    parser.add_argument("--json", action="store_true", help="print one object")
    arguments = parser.parse_args()
    prepare_to_fork()
    jobs = {}
    for name in arguments.types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys():
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            results = child.submit(measure_type, name).result()
        print(name, results, file=sys.stderr, flush=True)
        jobs |= {f"{name}: {job}": each for job, each in results.items()}
    measured = {name: each for name, each in jobs.items() if "share" in each}
    report = {
        "measured": len(measured),
        "over the budget": [name for name, each in measured.items() if each["share"] > 1],
        "refused again": [name for name, each in measured.items() if each["refusals"] > 1],
        "cannot run": sorted(jobs.keys() - measured.keys()),
    }
    is_met = bool(measured) and not (report["over the budget"] or report["refused again"])
    if arguments.json:
        print(json.dumps(report | {"target_met": is_met, "jobs": jobs}))
    else:
        print(*(f"{name}: {value}" for name, value in report.items()), sep="\n")
        print(f"{'met' if is_met else 'MISSED'}: each job keeps to its named budget")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
