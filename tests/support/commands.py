"""Running the `offload` command, in this process or in its own."""

import io
import os
import signal
import subprocess
import sys
from contextlib import nullcontext
from typing import NamedTuple
from unittest import mock

from offload.cli.main import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def invoke(*arguments, stdin=b"", handles_signals=False):
    """In this process, which saves the seconds of importing torch."""
    out, err = io.StringIO(), io.StringIO()
    streams = {"stdin": io.TextIOWrapper(io.BytesIO(stdin)), "stdout": out, "stderr": err}
    with (
        mock.patch.multiple(sys, argv=["offload", *map(str, arguments)], **streams),
        nullcontext() if handles_signals else mock.patch.object(signal, "signal"),
    ):
        try:
            main()
        except SystemExit as leaving:
            return Outcome(leaving.code or 0, out.getvalue(), err.getvalue())
    raise AssertionError("the command did not exit")


def python(*arguments, sees_gpu=False, **options):
    command = [sys.executable, *map(str, arguments)]
    env = options.pop("env", os.environ) | ({} if sees_gpu else {"CUDA_VISIBLE_DEVICES": ""})
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=env, **options)
    return Outcome(done.returncode, done.stdout, done.stderr)
