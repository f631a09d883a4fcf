"""The file of `--history`: a line that names the format, and then each entry as a JSON string."""

import json
import os
from collections import deque
from contextlib import suppress
from pathlib import Path

from offload.base.errors import UsageError
from offload.base.privacy import PRIVATE_FILE, make_private
from offload.cli.output import note

_HEADER = json.dumps({"format": "offload.history", "version": 1}).encode() + b"\n"
_MOST_ENTRIES = 1000  # that are recalled
_TAIL_BYTES = 4 * 2**20  # Only this much of the file's end is read.


class HistoryFile:
    """Keeps what is typed from one chat to the next. Several chats may share the file."""

    def __init__(self, path: Path) -> None:
        """Makes the file, or checks that the one that is there is a history."""
        self._path, self._has_failed = path.expanduser(), False
        try:
            if self._path.exists() and not self._path.is_file():
                raise UsageError(f"--history takes a plain file, and {path} is not one.")
            if not self._path.exists():
                self._path.touch(PRIVATE_FILE)
            with self._path.open("r+b") as file:
                if not (start := file.read(len(_HEADER))):
                    file.write(_HEADER)
        except OSError as error:
            raise UsageError(f"Cannot keep a history in {path}: {error.strerror}.") from error
        if start not in (b"", _HEADER):
            raise UsageError(f"{path} is not a history that this release wrote. Name a new file.")
        make_private(self._path)

    def entries(self) -> list[str]:
        """Returns the newest entries, oldest first. A line that a kill cut short is passed over."""
        entries = deque[str](maxlen=_MOST_ENTRIES)
        with suppress(OSError), self._path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            file.readline()  # the header, or the end of a line
            for line in file:
                with suppress(ValueError, RecursionError):
                    if isinstance(entry := json.loads(line), str):
                        entries.append(entry)
        return list(entries)

    def add(self, entry: str) -> None:
        """Appends an entry. A failure is said once, and the chat goes on."""
        try:
            with open(os.open(self._path, os.O_RDWR | os.O_APPEND), "r+b", buffering=0) as file:
                file.seek(-1, os.SEEK_END)
                start = b"" if file.read(1) == b"\n" else b"\n"
                file.write(start + json.dumps(entry).encode() + b"\n")
        except OSError as error:
            if not self._has_failed:
                note(f"The history cannot be written to {self._path}: {error.strerror}.")
            self._has_failed = True
