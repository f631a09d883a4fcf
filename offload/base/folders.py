"""Where offload keeps its own files, and what room a folder has."""

import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from offload.base.errors import OffloadError, UsageError
from offload.base.sizes import format_size


def cache_folder() -> Path:
    if chosen := os.environ.get("OFFLOAD_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "offload"


def parse_paths(name: str, value: object) -> tuple[Path, ...]:
    """One path or several, as a user gives them, without repeats."""
    is_several = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    given = [*cast(Iterable[object], value)] if is_several else [] if value is None else [value]
    paths = [each for each in given if isinstance(each, str | os.PathLike)]
    if len(paths) < len(given):
        raise UsageError(f"{name} must be a path or a list of paths, not {value!r}.")
    return tuple(dict.fromkeys(Path(each).expanduser().resolve() for each in paths if each))


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.absolute().parents) if folder.exists())


def require_space(folder: Path, needed: int, purpose: str, mend: str) -> None:
    free = shutil.disk_usage(nearest_existing(folder)).free
    if needed > free:
        raise OffloadError(
            f"{purpose} needs {format_size(needed)} in {folder}, which has {format_size(free)} "
            f"free. Free some space, or {mend}."
        )


def require_spaces(uses: Iterable[tuple[Path, int, str]], purpose: str, mend: str) -> None:
    """Each use is a folder, its bytes and its name. They are added up for each file system."""
    by_device = defaultdict(list)
    for use in uses:
        by_device[nearest_existing(use[0]).stat().st_dev].append(use)
    for shared in by_device.values():
        parts = ", ".join(f"{format_size(size)} for {name}" for _, size, name in shared if size)
        require_space(shared[0][0], sum(use[1] for use in shared), f"{purpose} ({parts})", mend)


def replace_text(path: Path, text: str) -> None:
    with replacing(path) as output:
        output.write(text.encode())


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A reader, or a crash, finds the old file or the new one, whole."""
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        with (draft := Path(staging, "draft")).open("wb") as output:
            yield output
            output.flush()
            os.fsync(output.fileno())
        draft.replace(path)
