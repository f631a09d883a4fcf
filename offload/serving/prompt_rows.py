"""A file of prompts, whose rows become requests like the server's."""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from offload.base.errors import BudgetError, UsageError
from offload.base.sizes import MB
from offload.base.text import MOST_CHARACTERS
from offload.serving.protocol import ChatBody
from offload.training.data.columns import Columns
from offload.training.data.fields import BESIDE_PROMPT, CONVERSATIONS, Fields
from offload.training.data.files import file_rows
from offload.training.data.messages import Turn, messages_in, read_turns
from offload.training.data.row import Row, RowLimit, row_hash
from offload.training.data.values import is_empty, is_missing, parsed

_PROMPTS = ("prompt", "instruction", "question", "input", "user", "query")
_LAYOUTS = [(name,) for name in ("messages", "prompt", "body", *CONVERSATIONS[1:], *_PROMPTS[1:])]
_ADVICE = "A row needs prompt or messages. Name yours with --columns, as in --columns prompt=COLUMN"
_NAMES = ("id", "custom_id")  # They are copied to the answer.
_MOST_NAMES = 1000  # column names that are kept for an error message
_NOT_FOR_A_ROW = ("stream", "stream_options")
_ENDPOINTS = {"/chat/completions": "messages", "/completions": "prompt"}
_MAY_BE_PARSED = re.compile(r"\s*(?:[\[{(]|array\()")


def digest_of(text: str) -> str:
    return row_hash(text).hexdigest()


def row_limit(ram: int) -> RowLimit:
    """Returns the largest row that can be read within `ram` bytes, before the model is loaded."""
    characters = min(max(ram // 128, MB), MOST_CHARACTERS)
    return RowLimit(characters, characters // 16, max(ram // 12, 16 * MB), ", which follows --ram")


class ValueSize(NamedTuple):
    """How much a JSON value holds, from which the memory for handling it is estimated."""

    nbytes: int  # the size of its Python objects
    quoted_values: int  # a bound on the values in strings that may be parsed as JSON or Python

    @classmethod
    def of(cls, value: Any) -> "ValueSize":
        nbytes, quoted, left = 0, 0, [value]
        while left:
            each = left.pop()
            nbytes += sys.getsizeof(each)
            if isinstance(each, dict):
                left += (*each, *each.values())
            elif isinstance(each, list | tuple):
                left += each
            elif isinstance(each, str) and _MAY_BE_PARSED.match(each):
                quoted += sum(map(each.count, ",:[{("))
        return cls(nbytes, quoted)


@dataclass(frozen=True)
class PromptRow:
    """A row of a file of prompts, which can be turned into a request."""

    row: Row
    columns: Columns

    @property
    def digest(self) -> str:
        """A hash of the row. It is stored with the answer, so its method must not change."""
        row = self.row
        if row.skipped:
            return row.skipped
        return digest_of(row.line or json.dumps(row.value, sort_keys=True, default=str))

    @property
    def names(self) -> dict[str, Any]:
        fields = self.columns.rename(self.row.value) if isinstance(self.row.value, dict) else {}
        return {e: None if is_missing(fields[e]) else fields[e] for e in _NAMES if e in fields}

    @property
    def is_lone_prompt(self) -> bool:
        """Whether the row has its prompt as text. Call it only once `request` has succeeded."""
        fields = Fields(self.row.value, self.columns, bare_text="prompt")
        (name,) = fields.layout
        return name in _PROMPTS and not messages_in(fields.get(name), name)

    def request(self) -> dict[str, Any]:
        """Returns the body of a request, which has `messages` unless it is for /v1/completions."""
        if self.row.skipped:
            raise BudgetError(f"This was not read: {self.row.error}.")
        if self.row.error:
            raise UsageError(f"This is not valid JSON: {self.row.error}.")
        try:
            fields = Fields(self.row.value, self.columns, bare_text="prompt")
            request = _batch_request(fields) if fields.layout == ("body",) else self._chat(fields)
        except UsageError as error:
            message = str(error)
            raise UsageError(f"{message[0].upper()}{message[1:]}.") from None
        return {name: value for name, value in request.items() if name not in _NOT_FOR_A_ROW}

    def _chat(self, fields: Fields) -> dict[str, Any]:
        turns = fields.with_system(_turns(fields))
        request: dict[str, Any] = {"messages": [turn.message for turn in turns]}
        if tools := fields.tools(turns):
            request["tools"] = tools
        # A data set's other columns are left alone. In JSON, so is one like "Temperature".
        for name, value in fields.unread().items():
            is_exact = self.row.has_cells or fields.is_mapped(name) or name in self.row.value
            if self.row.has_cells:
                name = re.sub(r"[\s-]+", "_", name)  # A spreadsheet's header says "Max Tokens".
            if is_exact and ChatBody.takes(name) and name != "messages":
                request[name] = _parameter(name, value, self.row.has_cells)
        return request


class PromptFile:
    """A JSONL, JSON, CSV, TSV or Parquet file of prompts. `columns` maps our names to its own."""

    def __init__(
        self,
        path: Path,
        columns: Mapping[str, str] | None = None,
        encoding: str | None = None,
        limit: RowLimit | None = None,
    ) -> None:
        if not path.is_file():
            raise UsageError(f"{path} is not a file.")
        self.path, self._encoding, self._limit = path, encoding, limit or RowLimit()
        self.columns = Columns(_LAYOUTS, columns or {}, _ADVICE)
        known = {name for (name,) in _LAYOUTS} | {"system", "history", *BESIDE_PROMPT, *_NAMES}
        self.columns.check_mapping(known | ChatBody.model_fields.keys())

    def __iter__(self) -> Iterator[PromptRow]:
        """Yields the rows. At the end, raises UsageError if none of them could be understood."""
        is_understood, failure = False, ""
        absent = self.columns.absent(())
        names = dict[str, None]()
        for row in file_rows(self.path, self.columns, self._encoding, self._limit):
            prompt = PromptRow(row, self.columns)
            yield prompt
            if absent and isinstance(row.value, dict):
                absent &= self.columns.absent(row.value)
                names |= dict.fromkeys(row.value) if len(names) < _MOST_NAMES else {}
            try:
                is_understood = is_understood or self._is_costly(row) or bool(prompt.request())
            except (UsageError, BudgetError) as error:
                failure = failure or f"{row.place}: {error}"
        if not is_understood:
            raise UsageError(f"{self.path} has no rows that can be answered. {failure}".strip())
        if absent and names:
            raise UsageError(f"{self.path}: {self.columns.complaint(names)}.")

    def _is_costly(self, row: Row) -> bool:
        """Whether trying the row must wait until the budget can refuse it."""
        return ValueSize.of(row.value).quoted_values > self._limit.values // 16


def _turns(fields: Fields) -> list[Turn]:
    (name,) = fields.layout
    if name in CONVERSATIONS:
        turns = read_turns(fields.get(name))
    elif messages := messages_in(fields.get(name), name):
        turns = read_turns(messages)
    elif name == "prompt" and not any(map(fields.is_mapped, ("history", *BESIDE_PROMPT))):
        # A `prompt` is whole. Beside it, a data set often keeps what it was made from.
        turns = read_turns([{"role": "user", "content": fields.text(name)}])
    else:
        turns = fields.prompt_turns(name)
    if not turns or (name not in CONVERSATIONS and is_empty(turns[-1].message["content"])):
        raise UsageError("the prompt is empty")
    return turns


def _batch_request(fields: Fields) -> dict[str, Any]:
    """Returns the request that a row of OpenAI's batch format holds whole."""
    url = fields.text("url").rstrip("/") or "/v1/chat/completions"
    if not (source := next((e for end, e in _ENDPOINTS.items() if url.endswith(end)), None)):
        raise UsageError(f"its url is {url}, not /v1/chat/completions or /v1/completions")
    body = fields.get("body")
    if isinstance(body, str) and body.lstrip().startswith("{"):
        body = parsed(body, "body")
    if not isinstance(body, dict) or is_empty(body.get(source)):
        raise UsageError(f"its body is not a request with {source}. {_ADVICE}")
    return body


def _parameter(name: str, value: Any, is_cell: bool) -> Any:
    """Restores the type that a table's value lost. The request's check refuses a wrong one."""
    # pandas makes floats of a column of integers that has an empty cell.
    if not is_cell:
        return int(value) if isinstance(value, float) and value.is_integer() else value
    if name == "stop" and not value.startswith(('["', "['")):
        return value
    word = value.strip().lower()
    try:
        return parsed(word if word in ("true", "false") else value.removesuffix(".0"), name)
    except UsageError:
        return value  # It is a word, such as "auto".
