"""Digests of every byte of a file. Those of large files are remembered until the file changes."""

import hashlib
import json
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Event

from tqdm import tqdm

from offload.base.errors import CheckpointError
from offload.base.folders import private_cache, replace_text
from offload.base.sizes import MIB
from offload.storage.files import LocalFile

FORMAT_VERSION = 1

_FOLDER = "digests"
_PIECE_BYTES = MIB  # hashed between two checks for Ctrl-C
_THREADS = 4
_LEAST_REMEMBERED_BYTES = 64 * MIB  # A smaller file is hashed each time.
_SETTLED_NS = 2 * 10**9  # A file that changed more recently can change again in the same tick.


def digest_of_files(files: Sequence[LocalFile]) -> str:
    """Returns a SHA-256 that depends on the files' contents and order, and not on their names."""
    total, stop = sum(file.size for file in files), Event()
    options = {"unit": "B", "unit_scale": True, "disable": None, "leave": False, "delay": 1}
    with (
        tqdm(desc="Identifying the model", total=total, **options) as bar,
        ThreadPoolExecutor(_THREADS, "offload-digest") as pool,
    ):
        try:
            digests = [*pool.map(lambda file: _digest_of(file, bar, stop), files)]
        finally:
            stop.set()  # After Ctrl-C or an error, the other threads end at once.
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()


def _digest_of(file: LocalFile, bar: tqdm, stop: Event) -> str:
    state = _state_of(file)
    name = hashlib.sha256(os.fsencode(file.path.resolve())).hexdigest()[:24] + ".json"
    is_large = file.size >= _LEAST_REMEMBERED_BYTES
    if is_large and (known := _remembered(name, state)):
        bar.update(file.size)
        return known
    is_settled = time.time_ns() - state[-1] > _SETTLED_NS
    digest, memory = hashlib.sha256(), memoryview(bytearray(min(file.size, _PIECE_BYTES)))
    for start in range(0, file.size, _PIECE_BYTES):
        if stop.is_set():
            raise CheckpointError(f"Reading {file.name} was stopped.")
        piece = memory[: file.size - start]
        file.read_into(start, piece)
        digest.update(piece)
        if is_large:
            file.forget_cached(start, len(piece))
        bar.update(len(piece))
    if is_large and is_settled and _state_of(file) == state:
        stored = {"version": FORMAT_VERSION, "state": state, "sha256": digest.hexdigest()}
        with suppress(OSError):  # Without a writable cache, the file is read each time.
            replace_text(_path_of(name), json.dumps(stored), is_private=True)
    return digest.hexdigest()


def _state_of(file: LocalFile) -> list[int]:
    """Returns what shows a file's changes. The last item is ctime, which cannot be set back."""
    status = os.fstat(file.descriptor)
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _remembered(name: str, state: list[int]) -> str | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads(_path_of(name).read_bytes())
        if stored["version"] == FORMAT_VERSION and stored["state"] == state:
            return str(stored["sha256"])
    return None


def _path_of(name: str) -> Path:
    return private_cache(_FOLDER) / name
