"""A repository's folder in huggingface_hub's cache, and downloads into it that can be resumed.

The folder holds each content once, as blobs/ETAG. snapshots/COMMIT/PATH is a link to a blob, and
refs/BRANCH names the commit that is loaded offline.

`hf_hub_download` cannot do the downloading. From version 1.18 it starts every file anew, its Xet
path never resumed, and it moves the ref before the first byte has arrived. The library
has no public way to write to its cache, so only this file and downloads.py know the layout.
"""

import glob
import hashlib
import json
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from uuid import uuid4

from huggingface_hub import constants
from huggingface_hub.file_download import are_symlinks_supported, repo_folder_name
from huggingface_hub.utils import WeakFileLock, tqdm

from offload.base.errors import CheckpointError
from offload.base.folders import replace_text
from offload.base.sizes import MB, MIB
from offload.storage.cache_locks import Claims
from offload.storage.hub_client import COMMIT_HASH, HubFile

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf", ".pt", ".pth", ".onnx", ".h5", ".msgpack")
_MOST_SMALL_BYTES = 64 * MB
_FILES_AT_ONCE = 8


def is_weight_file(path: str, size: int) -> bool:
    return path.lower().endswith(_WEIGHT_SUFFIXES) or size > _MOST_SMALL_BYTES


def snapshot_if_cached(path: Path, revision: str) -> Path:
    """Returns the revision's snapshot if `path` is a repository in a Hub cache, and else `path`."""
    if not os.path.isdir(path / "snapshots") or os.path.exists(path / "config.json"):
        return path
    reference = path / "refs" / revision
    return path / "snapshots" / (reference.read_text().strip() if reference.exists() else revision)


class _Checksum:
    """Checks content against its ETag. That is a large file's SHA-256, and a small one's hash as a
    git object or, on some mirrors, its plain SHA-1. Any other ETag leaves only the size."""

    def __init__(self, file: HubFile) -> None:
        self._etag = file.etag
        self._hashes = []
        if re.fullmatch("[0-9a-f]{64}", file.etag):
            self._hashes = [hashlib.sha256()]
        elif re.fullmatch("[0-9a-f]{40}", file.etag):
            starts = (b"blob %d\0" % file.size, b"")
            self._hashes = [hashlib.sha1(each, usedforsecurity=False) for each in starts]

    def update(self, chunk: bytes) -> None:
        for each in self._hashes:
            each.update(chunk)

    @property
    def is_known(self) -> bool:
        return bool(self._hashes)

    @property
    def matches(self) -> bool:
        return any(each.hexdigest() == self._etag for each in self._hashes)


class RepositoryCache:
    """The blobs, snapshots and refs of one repository."""

    def __init__(self, name: str, cache_dir: str | Path | None) -> None:
        self._name = name
        self.root = Path(cache_dir or constants.HF_HUB_CACHE).expanduser().resolve()
        self._folder = self.root / repo_folder_name(repo_id=name, repo_type="model")
        self.claims = Claims(self._folder)

    def snapshot(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def files_of(self, commit: str | None) -> dict[str, int]:
        """Returns the bytes of each file of this commit that the cache holds."""
        if commit is None:
            return {}
        snapshot = self.snapshot(commit)
        paths = filter(Path.is_file, snapshot.rglob("*"))
        return {str(each.relative_to(snapshot)): each.stat().st_size for each in paths}

    def has_weights(self, commit: str | None) -> bool:
        return any(is_weight_file(*each) for each in self.files_of(commit).items())

    def commits(self) -> list[str]:
        """Returns the commits that have a snapshot, the latest to change first."""
        snapshots = sorted(self._folder.glob("snapshots/*/"), key=os.path.getmtime, reverse=True)
        return [each.name for each in snapshots]

    def read_ref(self, revision: str) -> str | None:
        if COMMIT_HASH.fullmatch(revision):
            return revision
        with suppress(OSError, ValueError):
            commit = (self._folder / "refs" / revision).read_text().strip()
            return commit if COMMIT_HASH.fullmatch(commit) else None
        return None

    def write_ref(self, revision: str, commit: str) -> None:
        path = self._folder / "refs" / revision
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_text(path, commit)

    @contextmanager
    def keeping_ref(self, revision: str) -> Iterator[None]:
        """Puts the ref back if it is moved from a commit that has weights."""
        before = self.read_ref(revision)
        try:
            yield
        finally:
            if before and self.read_ref(revision) != before and self.has_weights(before):
                self.write_ref(revision, before)

    def blob(self, file: HubFile) -> Path:
        return self._folder / "blobs" / file.etag

    def has_blob(self, file: HubFile) -> bool:
        return _size_of(self.blob(file)) == file.size

    def has_shared_blobs(self) -> bool:
        return (self.root / "blobs").is_dir()

    def has_shards_of(self, index: HubFile) -> bool:
        """Whether the snapshot holds every file that this downloaded index lists."""
        folder = (self.snapshot(index.commit) / index.path).parent
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            shards = set(json.loads(self.blob(index).read_bytes())["weight_map"].values())
            return all((folder / each).exists() for each in shards)
        return False

    def bytes_to_come(self, file: HubFile) -> int:
        return file.size - (_size_of(self._best_partial(file)) or 0)

    def link(self, files: list[HubFile]) -> None:
        """Puts blobs into their snapshot. Without symbolic links, they are moved there."""
        moved: dict[str, Path] = {}
        for file in files:
            pointer, blob = self.snapshot(file.commit) / file.path, self.blob(file)
            pointer.parent.mkdir(parents=True, exist_ok=True)
            draft = blob.with_name(f"{uuid4().hex}.incomplete")
            if are_symlinks_supported(self._folder):
                draft.symlink_to(os.path.relpath(blob, pointer.parent))
                draft.replace(pointer)
            elif moved.get(file.etag, pointer) != pointer:  # two files have the same content
                shutil.copyfile(moved[file.etag], draft).replace(pointer)
            elif blob.is_symlink():  # its content is another repository's too
                shutil.copyfile(blob, draft).replace(pointer)
            elif blob.exists() or not pointer.exists():  # another process may have moved it
                moved[file.etag] = blob.replace(pointer)

    def recover_blob(self, file: HubFile) -> None:
        """A cache without symbolic links has no blobs, so an unchanged file is sought in the other
        snapshots, by its checksum. A hard link then shares it."""
        for commit in self.commits():
            path, checksum = self.snapshot(commit) / file.path, _Checksum(file)
            if checksum.is_known and not path.is_symlink() and _size_of(path) == file.size:
                for chunk in _chunks_of(path):
                    checksum.update(chunk)
                if checksum.matches:
                    with suppress(OSError):  # the file system has no hard links either
                        self.blob(file).parent.mkdir(exist_ok=True)
                        self.blob(file).hardlink_to(path)
                    return

    def download(
        self,
        file: HubFile,
        stream_from: Callable[[int], Iterable[bytes]],
        report: Callable[[int], None],
        replaces: bool,
    ) -> None:
        """Completes the blob, under huggingface_hub's own lock. It appears whole and verified, or
        not at all. `report` is told of each number of bytes done, and may raise to stop."""
        lock = self.root / ".locks" / self._folder.name / f"{file.etag}.lock"
        for folder in (lock.parent, self.blob(file).parent):
            folder.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(lock):
            is_there = self.has_blob(file) or (self.snapshot(file.commit) / file.path).exists()
            if is_there and not replaces:
                return report(file.size)
            incomplete, best = self._incomplete(file), self._best_partial(file)
            if best:
                best.replace(incomplete)
            else:
                incomplete.write_bytes(b"")
            is_right = _complete(incomplete, file, stream_from, report)
            if best and not is_right:  # what was there had been damaged
                incomplete.write_bytes(b"")
                report(-file.size)
                is_right = _complete(incomplete, file, stream_from, report)
            if not is_right:
                incomplete.unlink()
                raise CheckpointError(
                    f"{file.path} of {self._name} arrived with another checksum than the Hub "
                    "states, and was deleted. Try again, and check your proxy or HF_ENDPOINT."
                )
            incomplete.replace(self.blob(file))

    def _incomplete(self, file: HubFile) -> Path:
        return self.blob(file).with_name(f"{file.etag}.incomplete")

    def _best_partial(self, file: HubFile) -> Path | None:
        """Returns the longest partial download: ours, or one that huggingface_hub has left."""
        paths = [self._incomplete(file)]
        if _Checksum(file).is_known:
            paths += self._folder.glob(f"blobs/{glob.escape(file.etag)}.*.incomplete")
        sizes = {each: size for each in paths if 0 < (size := _size_of(each) or 0) <= file.size}
        return max(sizes, key=sizes.__getitem__, default=None)


def download_together(
    title: str, files: list[HubFile], download: Callable[[HubFile, Callable[[int], None]], None]
) -> None:
    """Downloads several files at once under one progress bar. The first error stops them all."""
    bar = tqdm(
        desc=title,
        total=sum(each.size for each in files),
        unit="B",
        unit_scale=True,
        disable=None if any(is_weight_file(each.path, each.size) for each in files) else True,
    )
    has_ended, bar_lock = threading.Event(), threading.Lock()

    def report(count: int) -> None:
        if has_ended.is_set():
            raise CancelledError
        with bar_lock:
            bar.update(count)

    # This pool does not wait for its threads, so a stalled connection cannot hold up Ctrl-C.
    with bar, ThreadPool(min(len(files), _FILES_AT_ONCE)) as pool:
        try:
            list(pool.imap_unordered(lambda file: download(file, report), files))
        finally:
            has_ended.set()


def _complete(
    path: Path,
    file: HubFile,
    stream_from: Callable[[int], Iterable[bytes]],
    report: Callable[[int], None],
) -> bool:
    """Appends the rest of the file to its start, and returns whether the whole is right."""
    checksum = _Checksum(file)
    for chunk in _chunks_of(path):
        checksum.update(chunk)
        report(len(chunk))
    with path.open("ab") as output:
        for chunk in stream_from(output.tell()):
            output.write(chunk)
            output.flush()  # so that a killed process loses nothing
            checksum.update(chunk)
            report(len(chunk))
        os.fsync(output.fileno())
    # The size also shows a second writer, on a file system whose locks do nothing.
    return _size_of(path) == file.size and (checksum.matches or not checksum.is_known)


def _chunks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as stored:
        yield from iter(partial(stored.read, MIB), b"")


def _size_of(path: Path | None) -> int | None:
    try:
        return path.stat().st_size if path else None
    except OSError:
        return None
