"""Checks that time and memory grow no faster than the work. Linux only.

    python -m benchmarks.scaling.growth plan     # `offload plan` on a DeepSeek-V3 of sparse files
    python -m benchmarks.scaling.growth scale    # narrow models at 1x and 10x the usual size

`scale` is judged in CPU seconds, which other programs disturb least.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

from benchmarks import module_command

Row = dict[str, Any]

MOST_SECONDS, MOST_BYTES = 20, 1.5e9
# The first plan also probes the machine, and the second finds those rates in the cache.
PLANS = {"this machine, unprobed": [], "this machine": [], "rtx4090": ["--machine", "rtx4090"]}


def plan() -> list[Row]:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        # A child's peak starts from its parent's size, so this process imports nothing large.
        writer = [*module_command("models.sparse_deepseek"), folder]
        tensors = int(subprocess.run(writer, stdout=subprocess.PIPE, check=True).stdout)
        for name, flags in PLANS.items():
            row = {"name": name, "tensors": tensors} | _time_plan(folder, flags)
            is_met = row["seconds"] < MOST_SECONDS and row["peak_bytes"] < MOST_BYTES
            rows.append(row | {"is_met": is_met})
    return rows


def _time_plan(folder: str, flags: list[str]) -> Row:
    command = [sys.executable, "-m", "offload", "plan", folder, "--json", *flags]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        assert child.stdout
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return {
        "weight_bytes": json.loads(output)["weight_bytes"],
        "seconds": time.perf_counter() - start,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_bytes": 1024 * usage.ru_maxrss,
    }


def describe_plan(row: Row) -> str:
    return (
        f"{row['tensors']:,} tensors, for {row['name']}: {row['cpu_seconds']:.1f} s of CPU, "
        f"{row['seconds']:.1f} s in all, {row['peak_bytes'] / 1e9:.2f} GB "
        f"(target: under {MOST_SECONDS} s and {MOST_BYTES / 1e9} GB)"
    )


def describe_growth(row: Row) -> str:
    one, ten = row["usual"], row["tenfold"]
    return (
        f"{row['name']:<36} CPU {one['cpu_seconds']:7.3f} to {ten['cpu_seconds']:7.3f} s: "
        f"{row['time_ratio']:5.1f}x for {row['work_ratio']:5.1f}x the work; "
        f"{one['peak_bytes'] / 1e6:4.0f} to {ten['peak_bytes'] / 1e6:4.0f} MB: "
        f"{row['memory_ratio']:4.1f}x for {row['data_ratio']:2.0f}x the data"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mode", choices=("plan", "scale"))
    parser.add_argument("--only", default="", help="for `scale`: the cases whose names start so")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["OFFLOAD_CACHE"] = cache
        if options.mode == "plan":
            found, describe = iter(plan()), describe_plan
        else:
            from benchmarks.scaling.tenfold import compare_all

            found, describe = compare_all(options.only), describe_growth
        rows = []
        for row in found:
            rows.append(row)
            if not options.json:
                print(f"{'met' if row['is_met'] else 'MISSED':>6}  {describe(row)}", flush=True)
    if not rows:
        parser.error(f"no case's name starts with {options.only!r}")
    if options.json:
        print(json.dumps({"results": rows}))
    sys.exit(not all(row["is_met"] for row in rows))


if __name__ == "__main__":
    main()
