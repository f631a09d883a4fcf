"""A model's files in a local folder."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

from offload.base.errors import CheckpointError, explaining_os_errors
from offload.storage.files import File, LocalFile

# What browsers and download tools leave beside a file that they have not finished.
_UNFINISHED_SUFFIXES = (".part", ".partial", ".crdownload", ".download", ".incomplete", ".aria2")
# What transformers' tokenizers read.
TOKENIZER_FILES = (
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "normalizer.json"),
    *("vocab*.json", "vocab*.txt", "merges.txt", "*.model", "*.spm", "*.tiktoken"),
    *("chat_template.jinja", "chat_template.json", "processor_config.json"),
    "additional_chat_templates/*.jinja",
)

T = TypeVar("T")


class Folder:
    """A model's files. `name` is what the user calls the model, and `path` is where they lie."""

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.path = path

    def find(self, candidates: list[str]) -> str | None:
        """Returns the first of these files that the model has."""
        return next((name for name in candidates if self._is_here(name)), None)

    def fetch(self, filename: str) -> Path | None:
        """Returns the path of a small file, if the model has it."""
        return self.path / filename if self._is_here(filename) else None

    def list_files(self, suffix: str) -> dict[str, int]:
        """Returns the bytes of each file with this suffix, here and one folder down."""
        paths = (path for depth in ("*", "*/*") for path in self.path.glob(depth + suffix))
        return {str(e.relative_to(self.path)): e.stat().st_size for e in paths if e.is_file()}

    def open(self, filename: str) -> File:
        path = self.path / filename
        # aria2 allocates the whole file first, so only its control file tells.
        if self._is_here(filename) and not self._is_here(filename + ".aria2"):
            return LocalFile(path)
        raise self.missing(filename)

    def download(self, files: list[File]) -> None:
        """Makes every one of these a local file."""

    def prefetch(self, patterns: tuple[str, ...]) -> None:
        """Fetches the small files that transformers is about to ask for, unless some are here."""

    def keeping_headers(self) -> AbstractContextManager[None]:
        """Within this, the start of a file that is not downloaded is fetched only once."""
        return nullcontext()

    def mark_loaded(self) -> None:
        """Says that these files have made a whole model, which is now the one to load offline."""

    def reconnect(self) -> bool:
        """If the cache has been standing in for a busy Hub, waits for the Hub and returns True.
        The folder may then be another commit's."""
        return False

    def fall_back(self, error: Exception) -> bool:
        """If the Hub's failure kept a new commit from opening, turns to the cached commit and
        returns True. The caller must then drop all that it has read."""
        return False

    def source(self) -> tuple[str, dict[str, Any]]:
        """Returns the arguments with which `from_pretrained` finds the same files."""
        return str(self.path), {}

    def load_with(self, from_pretrained: Callable[..., T]) -> T:
        """Calls a loader of transformers' on these files."""
        return from_pretrained(str(self.path))

    def missing(self, filename: str) -> CheckpointError:
        path = self.path / filename
        if any(self._is_here(filename + suffix) for suffix in _UNFINISHED_SUFFIXES):
            return CheckpointError(f"{path} is still downloading. Try again when it has finished.")
        if path.is_symlink():
            return CheckpointError(f"{path} is a link to a missing file. Download it again.")
        return CheckpointError(f"{path} is missing. Download it, or wait for its download to end.")

    def _is_here(self, filename: str) -> bool:
        with explaining_os_errors(f"Cannot read {self.path / filename}", kind=CheckpointError):
            return (self.path / filename).exists()
