"""Imports transformers without its scan of every model's source, by keeping the scan's result.

transformers learns which file exports which name by reading some thousands of files, twice, in each
process. Nothing here imports it at the top, and it is left just as a plain import leaves it.
"""

import hashlib
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from offload.base.errors import OffloadError
from offload.base.folders import cache_folder, keep_newest, private_cache, replace_text

_VERSION = 1
_FOLDER = "imports"
_MOST_FILES = 4  # one for each installation that is in use
_SCANNER, _SCAN = "transformers.utils.import_utils", "define_import_structure"

# For each set of optional packages, the modules that need it, and the names that those export.
Structure = dict[frozenset[str], dict[str, set[str]]]
_Rows = list[tuple[list[str], dict[str, list[str]]]]  # a structure as JSON holds it


@contextmanager
def remembering_scans() -> Iterator[None]:
    """Surrounds the first imports from transformers. It does nothing for later ones."""
    if (table := _open_table()) is None:
        yield
        return
    # Each is a new list, since another thread's import may be walking through the old one.
    sys.meta_path = [table, *sys.meta_path]
    try:
        yield
    finally:
        sys.meta_path = [each for each in sys.meta_path if each is not table]
        table.step_aside()
    table.save()


def _open_table() -> "_Table | None":
    spec = None if "transformers" in sys.modules else importlib.util.find_spec("transformers")
    with suppress(OSError, RuntimeError):  # a package in an archive, or a user without a home
        if spec and spec.origin:
            return _Table(Path(spec.origin).parent)
    return None


class _Table:
    """Answers the scans of the folder of models, from the cache or else by making them."""

    def __init__(self, package: Path) -> None:
        self._models = package / "models"
        self._path = cache_folder() / _FOLDER / f"{_fingerprint(package)}.json"
        self._known = _read(self._path)
        self._is_changed = False
        self._scan: Callable[..., Structure] | None = None

    def find_spec(self, *_: Any) -> None:
        """Finds no module. It is only called in time to take the place of the scan."""
        names = getattr(sys.modules.get(_SCANNER), "__dict__", {})
        if self._scan is None and _SCAN in names:
            self._scan, names[_SCAN] = names[_SCAN], self._answer

    def step_aside(self) -> None:
        if self._scan and _SCANNER in sys.modules:
            setattr(sys.modules[_SCANNER], _SCAN, self._scan)

    def save(self) -> None:
        if not self._is_changed:
            return
        text = json.dumps(self._known)
        with suppress(OSError, OffloadError):  # Without a cache, the next start scans again.
            folder = private_cache(_FOLDER)
            replace_text(self._path, f"{_digest(text.encode())}\n{text}", is_private=True)
            keep_newest(folder, _MOST_FILES)

    def _answer(self, path: str | Path, *args: Any, **kwargs: Any) -> Structure:
        assert self._scan
        if Path(path) not in (self._models, self._models / "__init__.py"):
            return self._scan(path, *args, **kwargs)
        call = repr((Path(path).name, args, kwargs))
        if (rows := self._known.get(call)) is not None:
            return {
                frozenset(packages): {module: set(names) for module, names in modules.items()}
                for packages, modules in rows
            }
        found = self._scan(path, *args, **kwargs)
        if _is_structure(found):
            self._is_changed = True
            self._known[call] = [
                (sorted(packages), {module: sorted(names) for module, names in modules.items()})
                for packages, modules in found.items()
            ]
        return found


def _is_structure(found: Any) -> bool:
    """Whether a scan's result has the one form that is kept."""
    return isinstance(found, dict) and all(
        isinstance(packages, frozenset)
        and isinstance(modules, dict)
        and all(isinstance(names, set) for names in modules.values())
        for packages, modules in found.items()
    )


def _fingerprint(package: Path) -> str:
    """Changes with any file that the scan reads or runs, judged as Python judges its bytecode."""
    scanner = package / "utils" / "import_utils.py"
    facts: list[object] = [_VERSION, _digest(scanner.read_bytes())]
    folders = [str(package / "models")]
    while folders:
        with os.scandir(folders.pop()) as entries:
            for entry in entries:
                if entry.name.endswith(".py"):
                    status = entry.stat()
                    facts.append((entry.path, status.st_size, status.st_mtime_ns))
                elif entry.name != "__pycache__" and entry.is_dir():
                    folders.append(entry.path)
    return _digest(repr(facts).encode())


def _read(path: Path) -> dict[str, _Rows]:
    """Returns nothing for a file that is missing or damaged."""
    with suppress(OSError, ValueError):
        digest, _, text = path.read_bytes().partition(b"\n")
        if digest.decode() == _digest(text):
            return dict(json.loads(text))
    return {}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
