"""Weights that were quantized or transposed on load, kept for the next run. An entry is one
safetensors file of bytes, which gets its name only when it is whole.

Only their owner can read entries, whoever can read the model: its mode may be tightened later.
"""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch

from offload.base.errors import CheckpointError, OffloadError, ReadError, explaining_os_errors
from offload.base.folders import cache_folder, private_cache, require_space
from offload.base.privacy import PRIVATE_FILE, make_private
from offload.formats.encodings import QUANT_TYPES, Encoding, row_bytes
from offload.storage import safetensors_format
from offload.storage.files import ALIGNMENT, Extent, LocalFile, StoredTensor, Unwritten

FORMAT_VERSION = 1

_KIND, _FOLDER = "offload quantized weights", "quantized"
_FINISHED, _UNFINISHED = ".safetensors", ".unfinished"

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_ENCODINGS: dict[str, Encoding] = {**{str(dtype): dtype for dtype in _FLOATS}, **QUANT_TYPES}

Shapes = Mapping[str, tuple[Encoding, tuple[int, ...]]]  # each tensor's encoding and shape


class Listed(NamedTuple):
    """An entry as `offload cache` lists it."""

    path: Path
    size: int
    model: str
    method: str


class Entry:
    """One cached copy of a model. A new `state` of the same `identity` replaces the old one."""

    def __init__(self, model: str, method: str, identity: str, state: str) -> None:
        digest = hashlib.sha256(f"{FORMAT_VERSION} {method} {identity}".encode(errors="replace"))
        self.path = _folder() / (digest.hexdigest()[:24] + _FINISHED)
        self._names = {"model": model, "method": method}
        state = hashlib.sha256(state.encode(errors="replace")).hexdigest()
        self._stamp = {"kind": _KIND, "version": str(FORMAT_VERSION), "state": state}

    def open(self) -> tuple[LocalFile, dict[str, StoredTensor]] | None:
        """Returns the file and its tensors, or None if it is absent, damaged or out of date."""
        _tighten()
        try:
            file = LocalFile(self.path)
            metadata, stored = safetensors_format.read_header(file)
            if any(metadata[name] != value for name, value in self._stamp.items()):
                return None
            tensors = {}
            for key, (name, length) in json.loads(metadata["packings"]).items():
                encoding, tensor = _ENCODINGS[name], stored[key]
                *outer, size = tensor.shape
                if size != row_bytes(encoding, length) or tensor.encoding is not torch.uint8:
                    return None
                tensors[key] = StoredTensor.contiguous(tensor.extent, encoding, (*outer, length))
        except ReadError:
            raise
        except (CheckpointError, ValueError, TypeError, LookupError, AttributeError):
            return None
        return file, tensors

    def write_and_open(
        self, contents: Shapes, data: Iterable[memoryview]
    ) -> tuple[LocalFile, dict[str, StoredTensor]]:
        self.write(contents, data)
        if (opened := self.open()) is None:
            raise OffloadError(f"{self.path} was removed while it was being made.")
        return opened

    def write(self, contents: Shapes, data: Iterable[memoryview]) -> None:
        """Writes the entry. `data` is not consumed if another process has made it meanwhile."""
        placeholders = _meta_tensors(contents)
        encodings = {key: (str(encoding), shape[-1]) for key, (encoding, shape) in contents.items()}
        metadata = self._stamp | self._names | {"packings": json.dumps(encodings)}
        header = safetensors_format.encode_header(placeholders, metadata, ALIGNMENT)
        draft = self.path.with_suffix(_UNFINISHED)
        failure = f"Cannot write the converted weights in {draft.parent}"
        remedy = "Set OFFLOAD_CACHE to choose another folder."
        with explaining_os_errors(failure, remedy), _locked():
            for stale in _folder().glob(f"*{_UNFINISHED}"):
                stale.unlink(missing_ok=True)
            if self.open():
                return
            self.path.unlink(missing_ok=True)
            needed = sum(placeholder.nbytes for placeholder in placeholders.values())
            hint = "run `offload cache --clear`, or set OFFLOAD_CACHE to another drive"
            purpose = f"A copy of {self._names['model']} ({self._names['method']})"
            require_space(draft.parent, needed, purpose, hint)
            try:
                draft.touch(PRIVATE_FILE)
                with draft.open("wb") as output:
                    output.write(header)
                    output.writelines(data)
                    output.flush()
                    os.fsync(output.fileno())
                draft.replace(self.path)
            finally:
                draft.unlink(missing_ok=True)


def planned_tensors(contents: Shapes) -> dict[str, StoredTensor]:
    """Returns the tensors that an entry would have, for a plan. Nothing is written."""
    file, offset, tensors = Unwritten("weights that are not converted yet"), ALIGNMENT, {}
    for key, placeholder in _meta_tensors(contents).items():
        extent = Extent(file, offset, placeholder.nbytes)
        tensors[key] = StoredTensor.contiguous(extent, *contents[key])
        offset += placeholder.nbytes
    return tensors


def list_entries(model: str | None = None) -> list[Listed]:
    _tighten()
    entries = []
    for path in sorted(_folder().glob("*")):
        if path.suffix not in (_FINISHED, _UNFINISHED) or not path.is_file():
            continue
        try:
            metadata = safetensors_format.read_header(LocalFile(path))[0]
            names = str(metadata["model"]), str(metadata["method"])
        except (CheckpointError, TypeError, LookupError):
            names = "(unfinished or damaged)", ""
        if model in (None, names[0], path.stem):
            entries.append(Listed(path, path.stat().st_size, *names))
    return entries


def clear(model: str | None = None) -> list[Listed]:
    """Removes entries and returns them, after any write has ended. Open models keep running."""
    with _locked():
        removed = list_entries(model)
        for entry in removed:
            entry.path.unlink(missing_ok=True)
    return removed


def _folder() -> Path:
    return cache_folder() / _FOLDER


def _tighten() -> None:
    """Makes entries private, since the first release wrote some that other users could read."""
    with suppress(OSError):
        if _folder().is_dir():
            for path in private_cache(_FOLDER).iterdir():
                if path.suffix in (_FINISHED, _UNFINISHED) and not path.is_symlink():
                    make_private(path)


def _meta_tensors(contents: Shapes) -> dict[str, torch.Tensor]:
    sizes = {
        key: (*shape[:-1], row_bytes(kind, shape[-1])) for key, (kind, shape) in contents.items()
    }
    return {key: torch.empty(size, dtype=torch.uint8, device="meta") for key, size in sizes.items()}


@contextmanager
def _locked() -> Iterator[None]:
    path = private_cache(_FOLDER) / "lock"
    path.touch(PRIVATE_FILE)
    with path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
