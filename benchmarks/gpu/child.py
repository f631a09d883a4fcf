"""Runs one part in this process. Its arguments are MODULE:FUNCTION WORK_DIR OUT_DIR gpu|cpu."""

import faulthandler
import os
import pkgutil
import signal
import sys
import threading
from pathlib import Path

from benchmarks.gpu.runner import kill_descendants


def end_with_the_runner() -> None:
    """The runner holds our input open. If it is killed, we must not go on holding the GPU."""
    os.read(sys.stdin.fileno(), 1)
    kill_descendants(os.getpid())
    os._exit(1)


def main() -> None:
    function, work, out, device = sys.argv[1:]
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGTERM, chain=True)
    threading.Thread(target=end_with_the_runner, daemon=True).start()

    from benchmarks.gpu.context import open_context  # This imports torch, which may crash or hang.

    with open_context(Path(work), Path(out), uses_gpu=device == "gpu") as context:
        pkgutil.resolve_name(function)(context)
    sys.exit(1 if context.failures else 0)


if __name__ == "__main__":
    main()
