"""Runs the tests of the core on a build of it with sanitizers. The first report ends the run.

    python tests/native/sanitize.py address|thread [pytest's arguments, in place of the usual tests]

`address` includes UBSan. It needs Linux and GCC.
"""

import os
import subprocess
import sys

import nanobind
from builds import ROOT, build, library_path, require

# The flags, the runtime library, and its options. Python frees little at exit, so leaks are left.
SANITIZERS = {
    "address": ("address,undefined", "libasan.so", "detect_leaks=0"),
    "thread": ("thread", "libtsan.so", "halt_on_error=1"),
}
TESTS = [
    "tests/kernels",
    "tests/storage/test_reader.py",
    "tests/storage/test_read_queue.py",
    "tests/experts/test_native_cache.py",
    "tests/graph/test_steps.py",
    "tests/graph/test_streaming.py",
    "tests/graph/test_same_answer.py",
    "tests/kv_cache/test_blocks.py",
    "tests/decoding/batching/test_batches.py",
    "tests/neurons/test_answers.py",
    "tests/training/test_updates.py",
    "tests/training/test_optimizers.py",
    # It starts other processes, which would have the ordinary core.
]


def main(name, *arguments):
    flags, runtime, options = SANITIZERS[name]
    compiler = require("g++", "g++")
    folder = build(
        ROOT,
        name,
        OFFLOAD_SANITIZE=flags,
        CMAKE_CXX_COMPILER=compiler,
        Python_EXECUTABLE=sys.executable,
        nanobind_DIR=nanobind.cmake_dir(),
    )
    environment = os.environ | {
        # The runtime must find libstdc++ when it starts, or the first exception would crash it.
        "LD_PRELOAD": " ".join(library_path(compiler, each) for each in (runtime, "libstdc++.so")),
        "ASAN_OPTIONS" if name == "address" else "TSAN_OPTIONS": options,
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "OMP_NUM_THREADS": "1",
    }
    # Older runtimes cannot place their shadow memory under newer kernels' random layouts.
    command = ["setarch", "-R", sys.executable, ROOT / "tests/native/with_core.py", folder]
    # A report goes straight to the descriptor, where pytest's capture would lose it.
    command += ["--capture=sys", "--timeout=0", "-q", *(arguments or TESTS)]
    return subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in SANITIZERS:
        sys.exit(__doc__)
    sys.exit(main(*sys.argv[1:]))
