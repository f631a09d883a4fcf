"""Checks the CXL tier on a real kernel, in a QEMU guest with an emulated CXL card.

    apt-get install qemu-system-x86 busybox-static cpio e2fsprogs cxl daxctl ndctl
    apt-get download "$(apt-cache depends linux-image-amd64 | awk '/Depends/ {print $2}')"
    python tests/guest/run.py --kernel linux-image-*.deb

It takes Debian 13's packages: Debian 12's qemu, kernel and cxl tool have no volatile regions.
The guest has no network, and sees this machine's files read-only, so it runs this same Python,
checkout and tools. Emulation says where pages lie and what they hold, and nothing about speed.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path[0] = str(TESTS)

from guest.boot_files import DRIVE, make_boot_files  # noqa: E402
from guest.hardware import qemu_command  # noqa: E402
from support.sysfs import RECORDINGS  # noqa: E402

PARTS = ("discovery", "binding", "inference", "training", "probe")
TOOLS = ("busybox", "cpio", "dpkg-deb", "mke2fs", "cxl", "daxctl", "ndctl")
MODEL_BYTES, TRAINED_BYTES = 64_000_000, 12_000_000


def main():
    options = _parse_arguments()
    version = subprocess.check_output([options.qemu, "--version"], text=True)
    print(version.splitlines()[0], flush=True)
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="offload-guest-") as folder:
        exchange = Path(folder, "exchange")
        (exchange / "recordings").mkdir(parents=True)
        if set(options.only) - {"discovery", "binding"}:
            from offload.benchmarking.synthetic import write_synthetic

            write_synthetic(exchange / "model", MODEL_BYTES)
            write_synthetic(exchange / "trained", TRAINED_BYTES)
        _boot(options, Path(folder), exchange)
        if not (exchange / "result.json").exists():
            sys.exit("The guest stopped before the end of its checks.")
        result = json.loads((exchange / "result.json").read_text())
        if options.record and not result["failed"]:
            shutil.copytree(exchange / "recordings", RECORDINGS, dirs_exist_ok=True)
    print(f"{result['passed']} checks passed in {time.monotonic() - start:.0f} s.")
    if result["failed"]:
        sys.exit(f"Failed: {'; '.join(result['failed'])}")


def _parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kernel", type=Path, required=True, help="a Debian linux-image package")
    parser.add_argument("--qemu", default="qemu-system-x86_64", help="installed, or unpacked")
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=PARTS, help="discovery always runs"
    )
    parser.add_argument("--record", action="store_true", help="renew tests/machine/sysfs")
    parser.add_argument("--timeout", type=float, default=3600, help="for the guest, in seconds")
    options = parser.parse_args()
    if not options.kernel.is_file():
        parser.error(f"there is no file {options.kernel}")
    if missing := [tool for tool in (options.qemu, *TOOLS) if not shutil.which(tool)]:
        parser.error(f"not found: {', '.join(missing)}. --help names the packages")
    return options


def _boot(options, folder, exchange):
    environment = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": TESTS,
        "HOME": DRIVE,
        "TMPDIR": DRIVE,
        "HF_HUB_OFFLINE": 1,
        "TERM": "dumb",
    }
    settings = [f"{name}={value}" for name, value in environment.items()]
    command = ["/usr/bin/env", *settings, sys.executable, "-Bum", "guest.inside", *options.only]
    kernel, initramfs = make_boot_files(options.kernel, command, folder)
    (drive := folder / "drive").touch()
    subprocess.run(["mke2fs", "-q", "-t", "ext4", drive, "8G"], check=True)
    qemu = qemu_command(options.qemu, kernel, initramfs, drive, exchange)
    try:
        subprocess.run(qemu, stdin=subprocess.DEVNULL, timeout=options.timeout)
    except subprocess.TimeoutExpired:
        sys.exit(f"The guest was stopped after {options.timeout:.0f} s. Raise --timeout.")


if __name__ == "__main__":
    main()
