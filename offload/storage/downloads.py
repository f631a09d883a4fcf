"""Lists the models in the Hub's cache, and removes those that are named.

hub_cache.py describes the cache, which every program that uses huggingface_hub shares.
"""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

from offload.base.errors import UsageError, explaining_os_errors
from offload.base.sizes import MB
from offload.storage.cache_locks import WHOLE, excluding_others, lock_path
from offload.storage.gguf_names import first_split, model_sizes, suffix_of

_UNFINISHED = ":unfinished"
_LEAST_UNFINISHED_BYTES = MB  # A plan leaves a small index of shards that no snapshot links to.


@dataclass(frozen=True)
class Download:
    """A repository, one GGUF of it in all cached revisions, or its unfinished files."""

    name: str  # as `remove` takes it
    repository: str
    size: int  # Content that several files share is counted once.
    folder: Path
    gguf: str | None = None  # the path of its first split

    @property
    def is_whole(self) -> bool:
        return self.name == self.repository


def hub_folder() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().resolve()


def list_downloads(name: str | None = None) -> list[Download]:
    """Returns each repository, followed by its parts. A name keeps one of either."""
    found: list[Download] = []
    for folder in sorted(hub_folder().glob("models--*/")):
        repository = folder.name.removeprefix("models--").replace("--", "/")
        if name is None or name.startswith(repository):
            found += _Contents(folder).downloads(repository)
    return [each for each in found if name is None or _is_named(each, name, with_parts=True)]


def remove(names: Sequence[str]) -> tuple[list[Download], int]:
    """Removes all of these or, if one is absent or in use, none. Returns them and the bytes freed.

    A model that is running keeps its open files, whose space is free once it ends.
    """
    named = list(dict.fromkeys(map(_find, names)))
    whole = {each.repository for each in named if each.is_whole}
    named = [each for each in named if each.is_whole or each.repository not in whole]
    with ExitStack() as held:
        for download in named:
            held.enter_context(_excluding_users(download))
        freed = 0
        for download in named:
            with explaining_os_errors(f"Cannot remove {download.name}"):
                freed += _Contents(download.folder).remove(download)
    return named, freed


def _is_named(download: Download, name: str, with_parts: bool = False) -> bool:
    """A tag must be the whole listed one, so Q4_K_M never removes UD-Q4_K_M."""
    if not name.startswith(download.repository):
        return False
    part, listed = (each.removeprefix(download.repository) for each in (name, download.name))
    if part.startswith(":"):
        return part.lower() == listed.lower()
    if part.startswith("/"):
        return first_split(part[1:]) == download.gguf
    return not part and (with_parts or download.is_whole)


def _find(name: str) -> Download:
    if found := [each for each in list_downloads(name) if _is_named(each, name)]:
        return found[0]
    if name.startswith("ollama:"):
        raise UsageError(f"{name} is Ollama's to remove, with `ollama rm`.")
    related = list_downloads("/".join(name.partition(":")[0].split("/")[:2]))
    hint = f"There are {', '.join(each.name for each in related)}."
    raise UsageError(
        f"{name} is not among the downloads, so nothing was removed. "
        + (hint if related else "`offload cache` lists them.")
    )


@contextmanager
def _excluding_users(download: Download) -> Iterator[None]:
    locks = [lock_path(download.folder, download.gguf or WHOLE)]
    if not download.gguf:  # Any other program that downloads a file holds huggingface_hub's lock.
        etags = {each.name.partition(".")[0] for each in download.folder.glob("blobs/*.incomplete")}
        locks += filter(Path.exists, (locks[0].with_name(f"{etag}.lock") for etag in etags))
    with ExitStack() as held:
        with explaining_os_errors(f"Cannot lock {download.name}"):
            try:
                held.enter_context(excluding_others(locks))
            except BlockingIOError:
                used = download.name if download.gguf else download.repository
                raise UsageError(
                    f"Another process is downloading or using {used}, so nothing was removed. "
                    "Try again when it has ended."
                ) from None
        yield


class _Contents:
    """A repository's folder as it is now."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files = {
            path: "/".join(path.relative_to(folder).parts[2:])
            for path in _files_under(folder / "snapshots")
        }
        self._blobs = set(_files_under(folder / "blobs"))

    def downloads(self, repository: str) -> list[Download]:
        size = _size_of([*self._files, *self._blobs])
        found = [Download(repository, repository, size, self._folder)]
        ggufs = sorted({first_split(e) for e in self._files.values() if e.endswith(".gguf")})
        models = model_sizes(dict.fromkeys(ggufs, 0))
        for gguf in ggufs:
            name, size = repository + suffix_of(gguf, models), _size_of(self._splits_of(gguf))
            found.append(Download(name, repository, size, self._folder, gguf))
        loose = self._loose_blobs()
        size = _size_of(loose)
        if size >= _LEAST_UNFINISHED_BYTES or any(each.suffix == ".incomplete" for each in loose):
            found.append(Download(repository + _UNFINISHED, repository, size, self._folder))
        return found

    def remove(self, download: Download) -> int:
        """Returns the bytes freed. Links go first, so that a kill leaves none dangling."""
        if download.is_whole:
            files, blobs = list(self._files), self._blobs
        elif download.gguf:
            files = self._splits_of(download.gguf)
            kept = self._blobs_of(self._files.keys() - files)
            blobs = self._blobs_of(files) - kept
        else:
            files, blobs = [], self._loose_blobs()
        freed = sum(map(_delete, files)) + sum(map(self._delete_blob, blobs))
        if download.is_whole:
            for each in self._folder.iterdir():
                if each.is_dir() and not each.is_symlink():
                    shutil.rmtree(each)
                else:
                    each.unlink()
            if self._folder.is_symlink():  # The repository was moved to another drive.
                self._folder.unlink()
            else:
                self._folder.rmdir()
        return freed

    def _splits_of(self, gguf: str) -> list[Path]:
        return [path for path, name in self._files.items() if first_split(name) == gguf]

    def _blobs_of(self, files: Iterable[Path]) -> set[Path]:
        """Returns this repository's blobs that these files link to, and never a file elsewhere."""
        targets = (_target_of(each) for each in files)
        own = (self._folder / "blobs").resolve()
        names = {each.name for each in targets if each and each.parent.resolve() == own}
        return {each for each in self._blobs if each.name in names}

    def _loose_blobs(self) -> set[Path]:
        return self._blobs - self._blobs_of(self._files)

    def _delete_blob(self, blob: Path) -> int:
        """Newer versions of huggingface_hub link a blob to content that repositories share, and
        know when its last link is gone."""
        shared, freed = _target_of(blob), _delete(blob)
        if shared:
            with suppress(ImportError):
                from huggingface_hub.utils._shared_blobs import sweep_shared_blob

                freed += sweep_shared_blob(shared, cache_dir=self._folder.parent)
        return freed


def _files_under(folder: Path) -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def _target_of(path: Path) -> Path | None:
    try:
        return path.parent / path.readlink()
    except OSError:  # It is no link, or another process has removed it.
        return None


def _size_of(paths: Iterable[Path]) -> int:
    sizes = {}
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            sizes[status.st_dev, status.st_ino] = status.st_size
    return sum(sizes.values())


def _delete(path: Path) -> int:
    """Returns the bytes that this frees. A link, or content with another name, frees none."""
    with suppress(FileNotFoundError):
        status, is_link = path.lstat(), path.is_symlink()
        path.unlink()
        return 0 if is_link or status.st_nlink > 1 else status.st_size
    return 0
