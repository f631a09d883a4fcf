"""Where offload keeps its own files, and what room a folder has."""

import os
import shutil
import tempfile
from pathlib import Path

from offload.base.errors import OffloadError
from offload.base.sizes import format_size


def cache_folder() -> Path:
    if chosen := os.environ.get("OFFLOAD_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "offload"


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.absolute().parents) if folder.exists())


def require_space(folder: Path, needed: int, purpose: str, mend: str) -> None:
    free = shutil.disk_usage(nearest_existing(folder)).free
    if needed > free:
        raise OffloadError(
            f"{purpose} needs {format_size(needed)} in {folder}, which has {format_size(free)} "
            f"free. Free some space, or {mend}."
        )


def replace_text(path: Path, text: str) -> None:
    """A reader, or a crash, finds the old file or the new one, whole."""
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        (draft := Path(staging, "draft")).write_text(text)
        draft.replace(path)
