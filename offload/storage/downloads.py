"""Lists the models in the Hub's cache, and removes those that are named.

hub_cache.py describes the cache, which every program that uses huggingface_hub shares.
"""

import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from huggingface_hub import constants

from offload.base.errors import UsageError, explaining_os_errors
from offload.base.sizes import MB
from offload.storage.cache_locks import WHOLE, excluding_others, lock_path
from offload.storage.gguf_names import first_split, model_sizes, suffix_of

_UNFINISHED = ":unfinished"
_MOST_LINKS = 40  # in a row, as on Linux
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
    """Removes all of these and returns them with the bytes freed. It removes none if one is absent
    or in use, or if a file that is not named would be lost with it.

    A model that is running keeps its open files, whose space is free once it ends.
    """
    named = list(dict.fromkeys(map(_find, names)))
    whole = {each.repository for each in named if each.is_whole}
    named = [each for each in named if each.is_whole or each.repository not in whole]
    with ExitStack() as held:
        for download in named:
            held.enter_context(_excluding_users(download))
        contents = {each: _Contents(each.folder) for each in named}
        leaving = {path for each in named for path in contents[each].files_of(each)}
        needed = _needed_without(leaving)
        doomed = {each: contents[each].to_delete(each, needed) for each in named}
        freed = 0
        for download, (files, blobs) in doomed.items():
            # Links go first, so that a kill leaves none dangling.
            with explaining_os_errors(f"Cannot remove {download.name}"):
                freed += sum(map(_delete, files)) + sum(map(_delete_blob, blobs))
                if download.is_whole and download.folder.is_symlink():
                    download.folder.unlink()  # Whatever else lies there is the user's.
                elif download.is_whole:
                    shutil.rmtree(download.folder)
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
        self._blobs = set(_files_under(Path(os.path.realpath(folder / "blobs"))))

    def downloads(self, repository: str) -> list[Download]:
        loose = self._loose_blobs()
        if loose:
            loose -= _needed_without(()).keys()
        found = [Download(repository, repository, _size_of([*self._files, *loose]), self._folder)]
        ggufs = sorted({first_split(e) for e in self._files.values() if e.endswith(".gguf")})
        models = model_sizes(dict.fromkeys(ggufs, 0))
        for gguf in ggufs:
            name, size = repository + suffix_of(gguf, models), _size_of(self._splits_of(gguf))
            found.append(Download(name, repository, size, self._folder, gguf))
        size = _size_of(loose)
        if size >= _LEAST_UNFINISHED_BYTES or any(each.suffix == ".incomplete" for each in loose):
            found.append(Download(repository + _UNFINISHED, repository, size, self._folder))
        return found

    def files_of(self, download: Download) -> list[Path]:
        if download.is_whole:
            return list(self._files)
        return self._splits_of(download.gguf) if download.gguf else []

    def to_delete(
        self, download: Download, needed: dict[Path, Path]
    ) -> tuple[set[Path], set[Path]]:
        """Returns the places of the download's files, and of its blobs that no other file needs."""
        files = self.files_of(download)
        places, blobs = set(map(_place_of, files)), self._blobs_of(files)
        if not download.gguf:
            blobs |= self._loose_blobs()
        lost = places & needed.keys()
        if download.is_whole and self._folder.is_symlink():
            if lost:  # The folder is another repository's, under a second name.
                return set(), set()
        elif download.is_whole:
            lost |= {each for each in needed if each.is_relative_to(self._folder)}
        if lost:
            raise UsageError(
                f"{needed[min(lost)]} links to a file of {download.name}, so nothing was removed. "
                "Remove that too, or put a copy in the link's place."
            )
        return places, blobs - needed.keys()

    def _splits_of(self, gguf: str) -> list[Path]:
        return [path for path, name in self._files.items() if first_split(name) == gguf]

    def _blobs_of(self, files: Iterable[Path]) -> set[Path]:
        """Returns this repository's blobs that these files link to, and never a file elsewhere."""
        return self._blobs & _places_behind(files).keys()

    def _loose_blobs(self) -> set[Path]:
        if (self._folder / "blobs").is_symlink():  # Others may keep their files there too.
            return set()
        return self._blobs - self._blobs_of(self._files)


def _needed_without(leaving: Collection[Path]) -> dict[Path, Path]:
    """Returns the places that the rest of the cache needs, each with a file that needs it. Users
    make links of their own, as to give a repository a second name."""
    files = (
        each for folder in hub_folder().glob("*--*/snapshots") for each in _files_under(folder)
    )
    return _places_behind(each for each in files if each not in leaving)


def _places_behind(files: Iterable[Path]) -> dict[Path, Path]:
    """Returns the place of each file and of all that it links to in turn, each with that file."""
    places, real = {}, cache(os.path.realpath)
    for file in files:
        path: Path | None = file
        for _ in range(_MOST_LINKS):
            if path is None:
                break
            places[place := Path(real(path.parent), path.name)] = file
            path = _target_of(place)
    return places


def _place_of(path: Path) -> Path:
    """Returns the one name of a file or a link that leads through no other link."""
    return Path(os.path.realpath(path.parent), path.name)


def _delete_blob(blob: Path) -> int:
    """Newer versions of huggingface_hub link a blob to content that repositories share, and know
    when its last link is gone."""
    shared, freed = _target_of(blob), _delete(blob)
    if shared:
        with suppress(ImportError):
            from huggingface_hub.utils._shared_blobs import sweep_shared_blob

            freed += sweep_shared_blob(shared, cache_dir=hub_folder())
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
