"""Times offload's reads beside fio's io_uring and fio's threads, on one large file.

    python -m benchmarks.machine.read_engines FILE

All three read 4 MiB pieces directly, eight at a time, into huge pages.
"""

import argparse
import json
import os
import statistics
import subprocess
from pathlib import Path

from offload.base.sizes import MIB
from offload.machine.probes.host import read_rate
from offload.storage.files import LocalFile

SECONDS = 2
REPEATS = 7


def fio(file: LocalFile, *options: str) -> float:
    command = ["fio", "--name=read", "--filename=" + file.name.replace(":", r"\:"), "--readonly"]
    command += ["--direct=1", "--rw=read", "--bs=4M", f"--runtime={SECONDS}", "--time_based"]
    command += ["--iomem_align=2M", "--thread", "--group_reporting", "--output-format=json"]
    huge_pages = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    output = subprocess.check_output([*command, *options], env=huge_pages)
    return json.loads(output)["jobs"][0]["read"]["bw_bytes"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    file = LocalFile(parser.parse_args().file)
    share = f"{file.size // 8 // MIB}M"
    threads = ("--ioengine=psync", "--numjobs=8", f"--size={share}", f"--offset_increment={share}")
    engines = {
        "offload": lambda: read_rate([file], 64 * MIB, SECONDS),
        "fio, io_uring": lambda: fio(file, "--ioengine=io_uring", "--iodepth=8"),
        "fio, threads": lambda: fio(file, *threads),
    }
    rounds = [[measure() / 1e9 for measure in engines.values()] for _ in range(REPEATS)]
    for name, rates in zip(engines, zip(*rounds, strict=True), strict=True):
        print(
            f"{name:<14} {statistics.median(rates):.2f} GB/s ({min(rates):.2f} to {max(rates):.2f})"
        )


if __name__ == "__main__":
    main()
