"""Runs pytest on the core that was built in the folder which the first argument names."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch

KERNEL_THREADS = 3


def load_core(folder):
    (path,) = folder.glob("_native.*.so")
    spec = importlib.util.spec_from_file_location("offload._native", path)
    sys.modules[spec.name] = core = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(core)

    from offload.base import native

    assert native.core is core


def give_threads_only_to_the_kernels():
    """torch is not instrumented, so it gets one thread. The kernels ask it how many to use."""
    torch.set_num_threads(1)
    counts = [KERNEL_THREADS]
    torch.get_num_threads, torch.set_num_threads = lambda: counts[-1], counts.append


if __name__ == "__main__":
    os.environ.pop("LD_PRELOAD", None)  # not for the programs that tests start
    give_threads_only_to_the_kernels()
    load_core(Path(sys.argv[1]))
    sys.exit(pytest.main(sys.argv[2:]))
