"""Each fast path of a GPU passes a short test on the user's card before it is used.

The tests run in a child process, because a kernel that faults leaves the GPU unusable in its
process, and a compiler may crash or hang. Their outcomes are kept in the cache folder.
"""

import contextlib
import hashlib
import inspect
import json
import logging
import os
import pickle
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from offload.base.errors import one_line
from offload.base.folders import cache_folder, replace_text
from offload.base.notices import say_once
from offload.devices.interface import Gpu

FORMAT_VERSION = 1
SECONDS_FOR_A_STEP = 180  # to open the card, or for one test; after that it is taken to hang

_FAILURE_SECONDS = 24 * 3600  # a failure is tested again after this, since its cause may be gone
_MOST_SETUPS = 16  # the file forgets the oldest setups beyond this number
_CHILD = "from offload.devices.self_test import _serve; _serve()"


class FastPath(NamedTuple):
    """A quicker way to use a GPU, which offload can do without if its test fails."""

    name: str  # shown in notices, and its key in the cache
    check: Callable[[Gpu], None]  # raises unless the path works; it must be picklable
    fallback: str  # a sentence that says what happens without it
    needs: tuple[str, ...] = ()  # names of earlier paths, whose failure it shares without a test


class _Outcome(NamedTuple):
    failure: str | None = None
    is_conclusive: bool = True  # not if the test lacked memory, which says nothing of the card


def failure_of(gpu: Gpu, path: FastPath) -> str | None:
    """Returns why the path must not be used on this GPU, or None if it has passed."""
    if path.name not in gpu.tested:
        run_tests(gpu, [path])
    return gpu.tested[path.name]


def run_tests(gpu: Gpu, paths: Iterable[FastPath], refresh: bool = False) -> None:
    """Fills in `gpu.tested`, and tells of failures. One call for many paths saves processes.

    `refresh` discards every outcome that is known for this GPU.
    """
    if refresh:
        gpu.tested.clear()
    if not (new := {path.name: path for path in paths if path.name not in gpu.tested}):
        return
    setup = _setup(gpu)
    kept = {} if refresh else _read().get(setup, {})
    outcomes = {name: _Outcome(kept[name]["failure"]) for name in new if name in kept}
    if untested := [path for name, path in new.items() if name not in outcomes]:
        logging.getLogger("offload").info(f"Testing offload's fast paths on {gpu.name}, once.")
        known = {name: _Outcome(failure) for name, failure in gpu.tested.items()}
        found = _test(gpu, untested, known | outcomes)
        outcomes |= found
        for name, outcome in found.items():
            if outcome.is_conclusive:
                kept[name] = {"failure": outcome.failure, "time": time.time()}
        _write(setup, kept)
    failed = defaultdict(list)
    for name, path in new.items():
        gpu.tested[name] = failure = outcomes[name].failure
        if failure and not any(map(gpu.tested.get, path.needs)):
            failed[failure, path.fallback].append(name)
    for (failure, fallback), names in failed.items():
        say_once(
            f"On {gpu.name}, the self-test of {', '.join(names)} failed: {failure}. {fallback} "
            "After a repair, `offload probe` has it tested again."
        )


def _test(gpu: Gpu, paths: Sequence[FastPath], known: dict[str, _Outcome]) -> dict[str, _Outcome]:
    """Tests the paths. A child that dies is replaced, so that each gets its own outcome."""
    outcomes: dict[str, _Outcome] = {}
    while rest := paths[len(outcomes) :]:
        so_far = known | outcomes
        found = _test_in_child(gpu, rest, so_far) or _test_in_turn(gpu, rest, so_far)
        outcomes |= {path.name: outcome for path, outcome in zip(rest, found, strict=False)}
    return outcomes


def _test_in_turn(
    gpu: Gpu, paths: Sequence[FastPath], known: dict[str, _Outcome]
) -> Iterator[_Outcome]:
    for path in paths:
        failed = (known[name] for name in path.needs if name in known and known[name].failure)
        known[path.name] = next(failed, None) or _test_one(gpu, path)
        yield known[path.name]


def _test_one(gpu: Gpu, path: FastPath) -> _Outcome:
    try:
        with gpu.as_current(), torch.inference_mode(False), torch.no_grad():
            path.check(gpu)
            gpu.drain()  # a kernel's fault is reported only to whoever waits for it
    except Exception as error:  # compilers and drivers fail in many ways
        return _Outcome(one_line(error), is_conclusive=not gpu.kind.is_out_of_memory(error))
    return _Outcome()


def _test_in_child(
    gpu: Gpu, paths: Sequence[FastPath], known: dict[str, _Outcome]
) -> list[_Outcome]:
    """Returns the outcomes of the paths that one child got to. There are none if a second process
    cannot use the card, as in its exclusive mode."""
    opener = gpu.opener()
    if opener is None or not sys.executable or getattr(sys, "frozen", False):
        return []
    try:
        with tempfile.TemporaryDirectory() as folder:
            request, answers = Path(folder, "request"), Path(folder, "answers")
            request.write_bytes(pickle.dumps((opener, paths, known)))
            answers.touch()
            status = _run_child(request, answers)
            lines = answers.read_text().split("\n")[:-1]
    except OSError:
        return []
    outcomes = [_Outcome(*json.loads(line)) for line in lines[1:]]
    if not lines or status == 0 or len(outcomes) == len(paths):
        return outcomes
    if status is None:
        return [*outcomes, _Outcome(f"it did not end within {SECONDS_FOR_A_STEP} seconds")]
    cause = signal.strsignal(-status) if status < 0 else f"status {status}"
    is_stopped = -status in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)  # from outside
    return [*outcomes, _Outcome(f"its process died ({cause})", is_conclusive=not is_stopped)]


def _run_child(request: Path, answers: Path) -> int | None:
    """Returns the child's exit status, or None if it stopped answering."""
    child = subprocess.Popen(
        [sys.executable, "-P", "-c", _CHILD, request, answers],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        process_group=0,
    )
    try:
        answered = -1
        while (size := answers.stat().st_size) > answered:
            answered = size
            with contextlib.suppress(subprocess.TimeoutExpired):
                return child.wait(SECONDS_FOR_A_STEP)
        return None
    finally:
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGKILL)  # with any compiler that it has started
            child.wait()


def _serve() -> None:
    """Runs in the child. Writes an empty line once it has the card, then a line for each path."""
    request, answers = map(Path, sys.argv[1:])
    opener, paths, known = pickle.loads(request.read_bytes())
    gpu = opener()
    with answers.open("w", buffering=1) as output:
        output.write("\n")
        for path, outcome in zip(paths, _test_in_turn(gpu, paths, known), strict=True):
            output.write(json.dumps(outcome) + "\n")
            if outcome.failure and _test_one(gpu, path._replace(check=_add)).failure:
                break  # the error is sticky, and every later test would fail of it
    os._exit(0)  # tearing down a broken context may crash, which would be laid to the next path


def _add(gpu: Gpu) -> None:
    torch.ones(1, device=gpu.device).add_(1).item()


def _setup(gpu: Gpu) -> str:
    """Describes all that an outcome depends on."""
    kind = gpu.kind
    versions = _versions(f"{kind.name} {kind.version()}", Path(inspect.getfile(type(kind))))
    return f"{gpu.identity}; {versions}; Python {platform.python_version()}"


@cache
def _versions(runtime: str, kind_source: Path) -> str:
    """Returns the versions under which outcomes are cached. They include a digest of the kernels'
    source, since offload's version stays the same within a clone."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    folders = ("kernels/**", "formats", "devices", "graph/gpu")
    patterns = ("kernels/cuda/*.cuh", *(f"{each}/*.py" for each in folders))
    sources = {kind_source, *(path for each in patterns for path in package.glob(each))}
    for source in sorted(sources):
        with contextlib.suppress(OSError):
            digest.update(source.read_bytes())
    found = [f"torch {torch.__version__}", runtime]
    for name in ("cuda-bindings", "offload"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return f"{', '.join(found)}, kernels {digest.hexdigest()[:12]}"


def _file() -> Path:
    return cache_folder() / "self_test.json"


def _read() -> dict[str, dict[str, Any]]:
    """Returns each setup's outcomes that still hold. A file that is not understood has none."""

    def holds(entry: Any) -> bool:
        is_recent = 0 <= time.time() - entry["time"] < _FAILURE_SECONDS
        failure = entry["failure"]
        return failure is None or (is_recent and isinstance(failure, str) and bool(failure))

    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        stored = json.loads(_file().read_bytes())
        if stored["version"] == FORMAT_VERSION:
            return {
                setup: {name: entry for name, entry in entries.items() if holds(entry)}
                for setup, entries in stored["setups"].items()
            }
    return {}


def _write(setup: str, entries: dict[str, Any]) -> None:
    others = [each for each in _read().items() if each[0] != setup]
    setups = dict([*others, (setup, entries)][-_MOST_SETUPS:])
    with contextlib.suppress(OSError):  # without a writable cache, each process tests for itself
        _file().parent.mkdir(parents=True, exist_ok=True)
        replace_text(_file(), json.dumps({"version": FORMAT_VERSION, "setups": setups}, indent=1))
