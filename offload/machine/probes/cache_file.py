"""Reading and changing probe.json, which all of a user's processes share."""

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from offload.base.folders import cache_folder, replace_text

FORMAT_VERSION = 1

LOCK_SECONDS = 5.0  # the longest wait for another writer
_LARGEST = 1e18

# What could not be written to each file. It serves this process, which would else measure again.
_unsaved: dict[Path, dict[str, Any]] = {}


@dataclass(frozen=True)
class Entry:
    """One measurement. The first release stored only `rates` and `sample_bytes`."""

    rates: dict[str, float]
    sample_bytes: float
    busy_cores: float | None = None  # 0 if nothing disturbed it, and None if that is unknown
    measured_at: float = 0  # in seconds since the epoch
    retries: float = 0  # the probes that began on a quiet machine, and were still disturbed
    disputed: dict[str, float] = field(default_factory=dict)  # a real run's rates, far from these
    dismissed: dict[str, float] = field(default_factory=dict)  # disputed rates that a probe refuted


class Entries:
    """The file's entries. One that is damaged counts as absent."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self.stored = stored

    def get(self, key: str) -> Entry | None:
        try:
            rates = dict(self.stored[key])
            found = {name: _numbers(rates.pop(name, {})) for name in ("disputed", "dismissed")}
            names = rates.keys() & {"sample_bytes", "busy_cores", "measured_at", "retries"}
            notes: dict[str, Any] = _numbers({name: rates.pop(name) for name in names}) | found
            entry = Entry(_numbers(rates), **notes)
        except (ValueError, LookupError, TypeError, OverflowError):
            return None
        return entry if all(entry.rates.values()) else None

    def put(self, key: str, entry: Entry) -> None:
        notes = {name: value for name, value in asdict(entry).items() if value not in (None, {})}
        self.stored[key] = notes.pop("rates") | notes

    def remove(self, key: str) -> None:
        self.stored.pop(key, None)


def read_entries() -> Entries:
    return Entries(_read(_path()))


@contextmanager
def changing_entries() -> Iterator[Entries]:
    """Yields the entries and writes any change. Other processes wait, so keep the block short."""
    path = _path()
    with _locked(path.parent):
        before = _read(path)
        entries = Entries(dict(before))
        yield entries
        if entries.stored == before:
            return
        try:
            replace_text(path, json.dumps({"version": FORMAT_VERSION, "entries": entries.stored}))
            _unsaved.pop(path, None)
        except OSError:
            _unsaved[path] = entries.stored


def _path() -> Path:
    return cache_folder() / "probe.json"


def _read(path: Path) -> dict[str, Any]:
    entries = {}
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        stored = json.loads(path.read_bytes())
        entries = dict(stored["entries"]) if stored["version"] == FORMAT_VERSION else {}
    return entries | _unsaved.get(path, {})


def _numbers(stored: Any) -> dict[str, float]:
    numbers = {name: float(value) for name, value in dict(stored).items()}
    if not all(0 <= value < _LARGEST for value in numbers.values()):
        raise ValueError(stored)
    return numbers


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The folder is locked, since the file is replaced. A lost entry only costs a probe, so the
    work goes on if the file system has no locks, or their holder has been suspended."""
    with ExitStack() as stack:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            deadline = time.monotonic() + LOCK_SECONDS
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    # Closing would not release it while a forked child has the descriptor.
                    stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
                    break
                time.sleep(0.01)
        yield
