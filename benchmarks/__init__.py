"""The benchmarks, grouped by what they measure. README.md in this folder lists them."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# `python -m` puts the clone first, where its sources would hide an installed offload and its native
# core. The tests' folder gives `support`, which has the GPU stand-in and the reference checks.
sys.path[:] = [each for each in sys.path if Path(each).resolve() != ROOT]
sys.path += [str(ROOT), str(ROOT / "tests")]


def module_command(name: str) -> list[str]:
    """Returns a command that acts as `python -m benchmarks.NAME` does, but from any folder."""
    run = f"runpy.run_module('benchmarks.{name}', run_name='__main__', alter_sys=True)"
    script = f"import runpy, sys; sys.path.append({str(ROOT)!r}); {run}"
    return [sys.executable, "-P", "-u", "-c", script]
