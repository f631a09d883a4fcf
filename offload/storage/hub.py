"""A model's files on the Hugging Face Hub, and in its local cache."""

import errno
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors

from offload.base.errors import CheckpointError, OffloadError, UsageError
from offload.base.folders import require_space
from offload.base.notices import say_once
from offload.storage.cache_locks import WHOLE
from offload.storage.files import File
from offload.storage.folder import TOKENIZER_FILES, Folder, T
from offload.storage.gguf_names import first_split
from offload.storage.hub_cache import RepositoryCache, download_together, is_weight_file
from offload.storage.hub_client import (
    COMMIT_HASH,
    HubClient,
    HubFile,
    describe,
    retrying,
    status_of,
    stays_inside,
    transient_cause,
)

_SHARD_INDEX = re.compile(r"\.index(\.[^/]+)?\.json$")


@dataclass(frozen=True)
class HubOptions:
    """The arguments of `from_pretrained` that say where a model's files are."""

    revision: str | None = None
    token: str | bool | None = None
    cache_dir: str | Path | None = None
    subfolder: str = ""
    local_files_only: bool = False
    force_download: bool = False


class RemoteFile(File):
    """A file that is not downloaded. Its header is read by range requests."""

    def __init__(self, repository: "Repository", entry: HubFile) -> None:
        self.name = f"{repository.name}/{entry.path}"
        self.entry = entry
        self.size = entry.size
        self._repository = repository

    def read(self, offset: int, length: int) -> bytes:
        return self._repository.read(self.entry, offset, min(offset + length, self.size))


class Repository(Folder):
    """One commit of a repository. Only what is asked for is downloaded.

    The cache's ref decides which commit every program loads offline. It stays on a commit that has
    weights until `mark_loaded` says that this one can take its place.
    """

    _commit: str

    def __init__(self, name: str, options: HubOptions) -> None:
        self.name = name
        self._options, self._revision = options, options.revision or "main"
        self._is_turned_off = options.local_files_only or hub.is_offline_mode()
        if self._is_turned_off and options.force_download:
            raise UsageError("force_download needs the Hub, which is turned off.")
        if not (stays_inside(self._revision) and stays_inside(options.subfolder)):
            raise UsageError(f"The revision and the subfolder of {name} must lie inside it.")
        self._client = HubClient(name, options.token)
        self._cache = RepositoryCache(name, options.cache_dir)
        self._headers: Path | None = None  # the folder of `keeping_headers`
        with self._explained("config.json"):
            self._resolve(is_brief=not options.force_download)

    def _resolve(self, is_brief: bool) -> None:
        """Finds the commit. With `is_brief`, a failing Hub soon gives way to a cached commit."""
        self._outage: Exception | None = None  # why the cache stands in for the Hub
        self._entries: dict[str, HubFile | None] = {}
        self._listing: dict[str, int] | None = None
        self._fresh: set[str] = set()  # the ETags that force_download has fetched again
        self._unlinked: list[HubFile] = []
        self._cached_commit = commit = self._cache.read_ref(self._revision)
        self._is_brief = is_brief and bool(self._cache.files_of(commit))
        config = self._path_of("config.json")
        if not self._is_turned_off:
            try:
                entry = self._client.stat(config, self._revision, self._is_brief)
                commit, self._entries[config] = entry.commit, entry
            except Exception as error:
                if named := _commit_that_lacks_file(error):  # a repository of GGUFs has no config
                    commit, self._entries[config] = named, None
                elif self._can_do_without_hub(error):
                    self._use_cache(error)
                else:
                    raise
        self._commit = commit or ""
        self.path = self._cache.snapshot(self._commit) / self._options.subfolder
        if commit:
            self._cache.claims.add(WHOLE)
        if not self._is_offline:
            self.path.mkdir(parents=True, exist_ok=True)
            if not self._cache.has_weights(self._cached_commit):
                self._move_ref()
        elif not (commit and self._cache.files_of(commit)):
            raise self.missing("config.json")

    def _use_cache(self, outage: Exception) -> None:
        self._outage = outage
        say_once(f"Using the cache for {self.name}, since {_failure(outage)}.")

    def _can_do_without_hub(self, error: Exception) -> bool:
        if self._options.force_download or isinstance(error, errors.RevisionNotFoundError):
            return False
        return bool(self._cache.files_of(self._cached_commit))

    @property
    def _is_offline(self) -> bool:
        return self._is_turned_off or self._outage is not None

    @property
    def _has_no_config(self) -> bool:
        return not self._is_offline and self._entry("config.json") is None

    def reconnect(self) -> bool:
        if not (self._is_brief and transient_cause(self._outage)):
            return False
        with self._explained("config.json"):
            self._resolve(is_brief=False)
        return True

    def fall_back(self, error: Exception) -> bool:
        cause, cached = transient_cause(error), self._cached_commit
        if not (isinstance(cause, Exception) and self._can_do_without_hub(cause)):
            return False
        if not cached or cached == self._commit or not self._cache.has_weights(cached):
            return False
        self._commit, self._entries, self._listing, self._unlinked = cached, {}, None, []
        self.path = self._cache.snapshot(cached) / self._options.subfolder
        self._use_cache(cause)
        return True

    def find(self, candidates: list[str]) -> str | None:
        if cached := super().find(candidates):
            return cached
        if self._has_no_config or (self._is_offline and self.list_files(".gguf")):
            return None
        if self._is_offline:
            raise self.missing("weights")
        # The format that the cache holds of the last commit is probably unchanged.
        held = self._cache.files_of(self._cached_commit)
        ordered = sorted(candidates, key=lambda name: self._path_of(name) not in held)
        return next(filter(self._entry, ordered), None)

    def list_files(self, suffix: str) -> dict[str, int]:
        """Returns the bytes of each file on the Hub, or in the cache if the Hub cannot be asked."""
        cached = super().list_files(suffix)
        if self._listing is None and not self._is_offline:
            is_brief = self._is_brief and suffix == ".gguf" and bool(cached)
            is_brief = is_brief and self._commit == self._cached_commit
            try:
                self._listing = self._client.list_files(self._commit, is_brief)
            except Exception as error:  # some mirrors serve files, and no list of them
                if transient_cause(error) and not is_brief:
                    raise self._explain("the list of files", error) from error
                self._outage = error if transient_cause(error) else None
        if self._listing is None:
            return cached
        paths = {PurePosixPath(path): size for path, size in self._listing.items()}
        return {
            str(path.relative_to(self._options.subfolder)): size
            for path, size in paths.items()
            if path.is_relative_to(self._options.subfolder) and path.name.endswith(suffix)
        }

    def fetch(self, filename: str) -> Path | None:
        if self._is_cached(filename):
            return self.path / filename
        if self._is_offline or (entry := self._entry(filename)) is None:
            return None
        self._download([entry])
        if _SHARD_INDEX.search(filename) and not self._is_here(filename):
            # In the snapshot, an index without its shards would hide the weights of another format.
            self._unlinked.append(entry)
            return self._cache.blob(entry)
        self._link([entry])
        return self.path / filename

    def prefetch(self, patterns: tuple[str, ...]) -> None:
        if any(_matches(name, patterns) for name in super().list_files("")):
            return
        if self._is_brief and transient_cause(self._outage):  # now the Hub is worth the wait
            self._outage = None
        if not (self._is_offline or self._options.force_download):
            wanted = self._small_files(patterns)
            entries = list(filter(None, map(self._entry, wanted)))
            self._download(entries)
            self._link(entries)

    def open(self, filename: str) -> File:
        if filename.endswith(".gguf"):
            self._cache.claims.add(first_split(self._path_of(filename)))
        if not self._is_cached(filename):
            if self._is_offline:
                raise self.missing(filename)
            if (entry := self._entry(filename)) is None:
                raise CheckpointError(f"{filename} is missing from {self.name}.")
            if not self._has_blob(entry):
                return RemoteFile(self, entry)
            self._link([entry])
        file = super().open(filename)
        file.claims = self._cache.claims  # A loaded model keeps its files, and not this object.
        return file

    def download(self, files: list[File]) -> None:
        entries = [each.entry for each in files if isinstance(each, RemoteFile)]
        self._download(entries)
        self._link(entries + self._unlinked)
        self._unlinked = []

    def mark_loaded(self) -> None:
        self.download([])
        if not self._is_offline:
            self._move_ref()

    def source(self) -> tuple[str, dict[str, Any]]:
        pinned = replace(self._options, revision=self._commit, local_files_only=self._is_offline)
        return self.name, asdict(pinned)

    def load_with(self, from_pretrained: Callable[..., T]) -> T:
        # A Mistral tokenizer asks for main's config whatever the revision, which moves that ref.
        name, options = self.source()
        with self._cache.keeping_ref("main"):
            return retrying(partial(from_pretrained, name, **options))

    def missing(self, filename: str) -> CheckpointError:
        if filename == "config.json" and self._has_no_config:
            return CheckpointError(
                f"{self.name} has no config.json and no GGUF, so it is not a checkpoint."
            )
        if not self._is_offline:
            return CheckpointError(f"{self.name} has no {filename}.")
        if self._outage is None:
            reason = "the Hub is turned off (HF_HUB_OFFLINE, local_files_only)"
        elif transient_cause(self._outage):
            reason = _failure(self._outage)
        else:
            return self._explain("config.json", self._outage)
        others = (each for each in self._cache.commits() if each != self._commit)
        message = f"The local cache lacks {filename} of {self.name}, and {reason}. "
        message += "Run once online to download it."
        if other := next(filter(self._cache.has_weights, others), None):
            message += f" It has weights of another commit: revision={other} (--revision)."
        return CheckpointError(message)

    @contextmanager
    def keeping_headers(self) -> Iterator[None]:
        """They lie in temporary files, since a plan counts the memory that its process holds."""
        with TemporaryDirectory(prefix="offload-headers-", ignore_cleanup_errors=True) as folder:
            self._headers = Path(folder)
            try:
                yield
            finally:
                self._headers = None

    def read(self, entry: HubFile, start: int, end: int) -> bytes:
        kept = self._headers / entry.etag if self._headers else None
        if kept:
            with suppress(OSError), kept.open("rb") as file:
                file.seek(start)
                if len(data := file.read(end - start)) == end - start:
                    return data
        with self._explained(entry.path):
            data = b"".join(self._client.stream(entry, start, end))
        if kept:
            with suppress(OSError):  # A full disk costs only time.
                _extend(kept, start, data)
        return data

    def _small_files(self, patterns: tuple[str, ...]) -> list[str]:
        listed = self.list_files("").items()
        return [n for n, size in listed if _matches(n, patterns) and not is_weight_file(n, size)]

    def _path_of(self, filename: str) -> str:
        return str(PurePosixPath(self._options.subfolder, filename))

    def _entry(self, filename: str) -> HubFile | None:
        return self._entry_at(self._path_of(filename))

    def _entry_at(self, path: str) -> HubFile | None:
        """Returns what the Hub says of a file, or None if this commit lacks it."""
        if path not in self._entries:
            with self._explained(path):
                try:
                    entry = self._client.stat(path, self._commit)
                    self._entries[path] = replace(entry, commit=self._commit)
                except errors.HfHubHTTPError as error:
                    if not _says_absent(error):
                        raise
                    self._entries[path] = None
        return self._entries[path]

    def _is_cached(self, filename: str) -> bool:
        return not self._options.force_download and self._is_here(filename)

    def _has_blob(self, entry: HubFile) -> bool:
        if self._options.force_download:
            return entry.etag in self._fresh
        return self._cache.has_blob(entry)

    def _link(self, entries: list[HubFile]) -> None:
        with self._explained("the files"):
            self._cache.link(entries)

    def _download(self, entries: list[HubFile]) -> None:
        """Brings the blobs of these files into the cache."""
        if not self._options.force_download:
            for entry in entries:
                with self._explained(entry.path):
                    self._reuse(entry)
        wanted = list({each.etag: each for each in entries if not self._has_blob(each)}.values())
        if not wanted:
            return
        needed = sum(map(self._cache.bytes_to_come, wanted))
        require_space(self.path, needed, f"Downloading {self.name}", "set HF_HOME to another drive")

        def download_one(entry: HubFile, report: Callable[[int], None]) -> None:
            stream_from = partial(self._client.stream, entry, end=entry.size)
            with self._explained(entry.path):
                self._cache.download(entry, stream_from, report, self._options.force_download)
            self._fresh.add(entry.etag)

        download_together(f"Downloading {self.name}", wanted, download_one)

    def _reuse(self, entry: HubFile) -> None:
        """Looks for the content elsewhere in the cache."""
        if not self._cache.has_blob(entry):
            self._cache.recover_blob(entry)
        # Newer versions of huggingface_hub share Xet's files among repositories.
        if entry.is_in_xet and self._cache.has_shared_blobs() and not self._has_blob(entry):
            link: Callable[..., Any] = partial(
                hub.hf_hub_download,
                self.name,
                entry.path,
                revision=entry.commit,
                token=self._options.token,
                cache_dir=self._cache.root,
            )
            with suppress(errors.DryRunError, errors.LocalEntryNotFoundError):
                if retrying(partial(link, dry_run=True)).is_cached:
                    retrying(link)

    def _move_ref(self) -> None:
        """Points the ref at this commit, after fetching what the cache held of the last one, so
        that all that loaded offline still does. Only other weights that have changed are left out.
        """
        if self._cached_commit == self._commit or COMMIT_HASH.fullmatch(self._revision):
            return
        held = self._cache.files_of(self._cached_commit)
        try:
            paths = set(held)
            if any(_matches(path, tuple(map(self._path_of, TOKENIZER_FILES))) for path in held):
                paths.update(map(self._path_of, self._small_files(TOKENIZER_FILES)))
            paths -= self._cache.files_of(self._commit).keys()
            entries = list(filter(None, map(self._entry_at, sorted(paths))))
            self._download([each for each in entries if not is_weight_file(each.path, each.size)])
            entries = list(filter(self._cache.has_blob, entries))
            indexes = [each for each in entries if _SHARD_INDEX.search(each.path)]
            self._link([each for each in entries if each not in indexes])
            self._link(list(filter(self._cache.has_shards_of, indexes)))
            self._cache.write_ref(self._revision, self._commit)
            self._cached_commit = self._commit
        except (OffloadError, OSError) as error:
            logging.getLogger("offload").warning(
                f"Offline, {self.name} will still load as it was before its last commit: {error}"
            )

    @contextmanager
    def _explained(self, filename: str) -> Iterator[None]:
        try:
            yield
        except OffloadError:
            raise
        except Exception as error:  # the Hub client's errors and its HTTP library's share no base
            raise self._explain(filename, error) from error

    def _explain(self, filename: str, error: Exception) -> CheckpointError:
        is_refused = filename == "config.json" and status_of(error) in (401, 403, 404)
        if isinstance(error, errors.GatedRepoError):
            message = (
                f"{self.name} is gated. Ask for access at https://huggingface.co/{self.name}, "
                "then run `hf auth login` or set HF_TOKEN."
            )
        elif isinstance(error, errors.RevisionNotFoundError):
            message = f"{self.name} has no revision {self._revision!r}."
        elif isinstance(error, errors.RemoteEntryNotFoundError):
            message = f"{self.name} has no {filename}, so it is not a transformers checkpoint."
        elif isinstance(error, errors.RepositoryNotFoundError) or is_refused:
            message = (
                f"{self.name} is neither a folder nor a Hub model that you can read. Check the "
                "spelling; for a private model, run `hf auth login` or set HF_TOKEN."
            )
        elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            message = (
                f"The disk filled while downloading {self.name}. Free some space and run again: "
                "the download goes on where it stopped."
            )
        else:
            message = f"Fetching {filename} of {self.name} failed: {describe(error)}."
            if transient_cause(error):
                message += " Try again later: what has been downloaded is kept."
        return CheckpointError(message)


def _extend(path: Path, offset: int, data: bytes) -> None:
    """Writes the data unless that would leave a gap. Files of equal content may race to do so."""
    path.touch()
    with path.open("r+b") as file:
        if offset <= path.stat().st_size:
            file.seek(offset)
            file.write(data)


def _failure(error: Exception) -> str:
    return describe(error) if status_of(error) else f"the Hub is out of reach ({describe(error)})"


def _says_absent(error: errors.HfHubHTTPError) -> bool:
    """Whether the error means that the file is absent, which a mirror may say by status alone."""
    is_bare = type(error) is errors.HfHubHTTPError and status_of(error) in (403, 404)
    return is_bare or isinstance(error, errors.RemoteEntryNotFoundError)


def _commit_that_lacks_file(error: Exception) -> str | None:
    if not isinstance(error, errors.RemoteEntryNotFoundError):
        return None
    commit = error.response.headers.get("X-Repo-Commit", "")
    return commit if COMMIT_HASH.fullmatch(commit) else None


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    """Whether a pattern matches the name. As in a shell, a star does not reach into a folder."""
    return any(fnmatchcase(name, e) and name.count("/") == e.count("/") for e in patterns)
