"""Weights that were quantized or bundled on load, kept for the next run. An entry is one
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

from offload.base.errors import CheckpointError, OffloadError, ReadError
from offload.base.folders import cache_folder, private_cache, require_space
from offload.base.privacy import PRIVATE_FILE, make_private
from offload.formats.encodings import QUANT_TYPES, Encoding, row_bytes
from offload.storage import safetensors_format
from offload.storage.files import ALIGNMENT, Extent, LocalFile, StoredTensor, Unwritten

FORMAT_VERSION = 1

_KIND, _FOLDER = "offload quantized weights", "quantized"
_WHOLE, _UNFINISHED = ".safetensors", ".unfinished"

_ENCODINGS: dict[str, Encoding] = {
    str(e): e for e in (torch.float32, torch.float16, torch.bfloat16)
}
_ENCODINGS |= QUANT_TYPES

OffloadedStorage = Mapping[str, tuple[Encoding, tuple[int, ...]]]  # with each tensor's shape


class Listed(NamedTuple):
    path: Path
    size: int
    model: str
    method: str


class Entry:
    def __init__(self, model: str, method: str, identity: str, state: str) -> None:
        """A new `state` of the same `identity`, such as a file that was changed, replaces it."""
        digest = hashlib.sha256(f"{FORMAT_VERSION} {method} {identity}".encode(errors="replace"))
        self.path = _folder() / (digest.hexdigest()[:24] + _WHOLE)
        self._names = {"model": model, "method": method}
        state = hashlib.sha256(state.encode(errors="replace")).hexdigest()
        self._stamp = {"kind": _KIND, "version": str(FORMAT_VERSION), "state": state}

    def open(self) -> tuple[LocalFile, dict[str, StoredTensor]] | None:
        """None unless it is there, whole, and made from the model as it is now."""
        _tighten()
        try:
            metadata, stored = safetensors_format.read_header(file := LocalFile(self.path))
            if any(metadata[name] != value for name, value in self._stamp.items()):
                return None
            tensors = {}
            for key, (name, length) in json.loads(metadata["packings"]).items():
                quant_type, (*outer, size) = _ENCODINGS[name], stored[key].shape
                if size != row_bytes(quant_type, length) or stored[key].encoding is not torch.uint8:
                    return None
                tensors[key] = StoredTensor.contiguous(
                    stored[key].extent, quant_type, (*outer, length)
                )
        except ReadError:
            raise
        except (CheckpointError, ValueError, TypeError, LookupError, AttributeError):
            return None
        return file, tensors

    def write(self, contents: OffloadedStorage, data: Iterable[memoryview]) -> None:
        """`data` is not taken if another process has made the entry meanwhile."""
        shells = _shells(contents)
        names = {encoding: name for name, encoding in _ENCODINGS.items()}
        quant_types = {
            key: (names[encoding], shape[-1]) for key, (encoding, shape) in contents.items()
        }
        metadata = self._stamp | self._names | {"packings": json.dumps(quant_types)}
        draft = self.path.with_suffix(_UNFINISHED)
        try:
            with _locked():
                for stale in _folder().glob(f"*{_UNFINISHED}"):
                    stale.unlink(missing_ok=True)
                if self.open():
                    return
                self.path.unlink(missing_ok=True)
                needed = sum(shell.nbytes for shell in shells.values())
                hint = "run `offload cache --clear`, or set OFFLOAD_CACHE to another drive"
                require_space(
                    draft.parent,
                    needed,
                    f"A copy of {self._names['model']} ({self._names['method']})",
                    hint,
                )
                try:
                    draft.touch(PRIVATE_FILE)
                    with draft.open("wb") as output:
                        output.write(safetensors_format.encode_header(shells, metadata, ALIGNMENT))
                        output.writelines(data)
                        output.flush()
                        os.fsync(output.fileno())
                    draft.replace(self.path)
                finally:
                    draft.unlink(missing_ok=True)
        except OSError as error:
            raise OffloadError(
                f"Cannot write the converted weights in {draft.parent}: {error.strerror}. Set "
                "OFFLOAD_CACHE to choose another folder."
            ) from error


def imagine(contents: OffloadedStorage) -> dict[str, StoredTensor]:
    """The tensors that an entry would have, for a plan."""
    file, offset, tensors = Unwritten("weights that are not converted yet"), ALIGNMENT, {}
    for key, shell in _shells(contents).items():
        tensors[key] = StoredTensor.contiguous(Extent(file, offset, shell.nbytes), *contents[key])
        offset += shell.nbytes
    return tensors


def list_entries(model: str | None = None) -> list[Listed]:
    _tighten()
    entries = []
    for path in sorted(_folder().glob("*")):
        if path.suffix not in (_WHOLE, _UNFINISHED) or not path.is_file():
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
    """Waits for an entry that is being written. A model that is open keeps running."""
    with _locked():
        for entry in (removed := list_entries(model)):
            entry.path.unlink(missing_ok=True)
    return removed


def _folder() -> Path:
    return cache_folder() / _FOLDER


def _tighten() -> None:
    """The first release wrote entries that other users could read."""
    with suppress(OSError):
        if _folder().is_dir():
            for path in private_cache(_FOLDER).iterdir():
                if path.suffix in (_WHOLE, _UNFINISHED) and not path.is_symlink():
                    make_private(path)


def _shells(contents: OffloadedStorage) -> dict[str, torch.Tensor]:
    return {
        key: torch.empty(
            (*shape[:-1], row_bytes(quant_type, shape[-1])), dtype=torch.uint8, device="meta"
        )
        for key, (quant_type, shape) in contents.items()
    }


@contextmanager
def _locked() -> Iterator[None]:
    (path := private_cache(_FOLDER) / "lock").touch(PRIVATE_FILE)
    with path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
