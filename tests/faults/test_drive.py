"""Runs under_shim.py in a process whose reads and writes can be made to fail."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import python

HERE = Path(__file__).parent


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="it needs LD_PRELOAD")
@pytest.mark.timeout(1200)
@pytest.mark.slow
def test_a_failing_drive(tmp_path):
    shim = tmp_path / "shim.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, HERE / "shim.c", "-ldl"], check=True)
    preloaded = f"{os.environ.get('LD_PRELOAD', '')} {shim}"  # a sanitizer must come first
    env = os.environ | {"LD_PRELOAD": preloaded}
    options = ["-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "files"]
    done = python("-m", "pytest", HERE / "under_shim.py", *options, env=env)
    assert done.status == 0, done.out + done.err
