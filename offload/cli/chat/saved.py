"""Saved chats: the file that `/save` writes, and the lists of messages that `/load` also takes."""

import gzip
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from offload.base.errors import UsageError, one_line
from offload.base.folders import replacing
from offload.base.privacy import PRIVATE_FILE
from offload.base.sizes import MB, format_size
from offload.chat.image_marks import with_marks, with_parts
from offload.chat.messages import INSTRUCTION_ROLES, Message
from offload.training.data.columns import Columns
from offload.training.data.fields import CONVERSATIONS, Fields
from offload.training.data.json_files import json_rows
from offload.training.data.messages import read_turns
from offload.training.data.row import Row, RowLimit

FORMAT, VERSION = "offload.chat", 1
_LIMIT = RowLimit(characters=16 * MB, values=200_000)
_MOST_MESSAGES = 20_000
_COLUMNS = Columns(
    [(name,) for name in (*CONVERSATIONS, "contents")],
    {},
    "A chat is a list of messages, or an object with `messages`",
)


class Transcript(NamedTuple):
    """A chat as a file holds it."""

    system: str | None
    turns: list[Message]
    is_ours: bool  # Whether `/save` wrote it.


class ChatFile(NamedTuple):
    """A file as it was when the chat last read or wrote it."""

    path: Path
    stamp: tuple[int, ...]

    @classmethod
    def at(cls, path: Path) -> "ChatFile | None":
        """Returns None if there is no such file."""
        try:
            status = path.stat()
        except OSError:
            return None
        return cls(path.resolve(), (status.st_ino, status.st_size, status.st_mtime_ns))


def write_chat(path: Path, model: str, messages: list[Message], replaces: bool) -> None:
    """Writes a file that only its owner can read. Raises FileExistsError if the name is taken,
    unless it `replaces` that file, which then stays whole until the new one is."""
    stored = {"format": FORMAT, "version": VERSION, "model": model, "messages": messages}
    text = json.dumps(stored, ensure_ascii=False, indent=2) + "\n"
    if len(text) > _LIMIT.characters or len(messages) > _MOST_MESSAGES:
        raise _too_large("The chat")
    data = text.encode(errors="backslashreplace")  # Half of a surrogate pair becomes an escape.
    try:
        path = Path(os.path.realpath(path))
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a plain file. Name a file to save the chat in.")
        with _reserving(path, replaces), replacing(path, is_private=True) as output:
            output.write(gzip.compress(data) if path.name.lower().endswith(".gz") else data)
    except FileExistsError:
        raise
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror or one_line(error)}.") from error


@contextmanager
def _reserving(path: Path, may_exist: bool) -> Iterator[None]:
    """Takes a new name at once, so that of two writers only one gets it."""
    if may_exist:
        yield
        return
    path.touch(PRIVATE_FILE, exist_ok=False)
    try:
        yield
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def read_chat(path: Path) -> Transcript:
    """Reads JSON or JSONL that holds one chat, in any of the forms that data sets use."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"{path} is not a plain file. Name the file of a chat.")
    rows = _rows(path)
    if not rows or rows[0].value == []:
        raise UsageError(f"{path} has no messages.")
    if _is_message(rows[0].value):
        messages = [message for row in rows for message in _messages(row, [row.value])]
        is_ours = False
    elif len(rows) > 1:
        _messages(rows[0], rows[0].value)  # A row that is no chat has a better explanation.
        raise UsageError(f"{path} holds {len(rows)} chats. Put one in a file of its own.")
    else:
        is_ours = _is_ours(rows[0].value, path)
        messages = _messages(rows[0], rows[0].value)
    if not (messages or is_ours):
        raise UsageError(f"{path} has no messages.")
    if len(messages) > _MOST_MESSAGES:
        raise _too_large(str(path))
    if messages and messages[0]["role"] in INSTRUCTION_ROLES:
        return Transcript(messages[0]["content"], messages[1:], is_ours)
    return Transcript(None, messages, is_ours)


def _rows(path: Path) -> list[Row]:
    rows, characters = list[Row](), 0
    for row in json_rows(path, None, _COLUMNS, _LIMIT):
        if row.error:
            reason = row.error if row.skipped else f"it is not JSON: {row.error}"
            raise UsageError(f"{row.place}: {reason}.")
        rows.append(row._replace(line=None))
        if len(rows) > 1:  # The reader has checked the first.
            characters += len(str(row.value))
        if characters > _LIMIT.characters or len(rows) > _MOST_MESSAGES:
            raise _too_large(str(path))
    return rows


def _too_large(name: str) -> UsageError:
    size = format_size(_LIMIT.characters)
    return UsageError(
        f"{name} passes a saved chat's limit of {size} or {_MOST_MESSAGES:,} messages."
    )


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(key.strip().lower() in ("role", "from") for key in value)


def _is_ours(value: Any, path: Path) -> bool:
    if not isinstance(value, dict) or value.get("format") != FORMAT:
        return False
    if (version := str(value.get("version"))) != str(VERSION):
        raise UsageError(
            f"{path} is a saved chat of version {version[:20]}, and this release reads "
            f"version {VERSION}. Upgrade offload."
        )
    return True


def _messages(row: Row, value: Any) -> list[Message]:
    try:
        if not isinstance(value, list | dict):
            raise UsageError(f"it is not a chat. {_COLUMNS.advice}")
        fields = Fields(value, _COLUMNS, "messages")
        stored, urls = _with_images_apart(fields.get(fields.layout[0]))
        turns = fields.with_system(read_turns(stored))
    except UsageError as error:
        raise UsageError(f"{row.place}: {error}.") from None
    return with_parts([each.message for each in turns], urls)


def _with_images_apart(stored: Any) -> tuple[Any, list[str]]:
    """The readers of data take only text, so a mark stands in for each of a user's images."""
    if not isinstance(stored, list):
        return stored, []
    messages, urls = [], list[str]()
    for message in stored:
        with suppress(KeyError, TypeError):  # The reader says what is wrong with any other form.
            has_image = any(each["type"] == "image_url" for each in message["content"])
            if has_image and message["role"] == "user":
                (marked,), own = with_marks([message])
                message, urls = marked, [*urls, *map(str, own)]
        messages.append(message)
    return messages, urls
