"""From a row to its tokens, and which of them the loss is on."""

import functools
import json
import os
import re
from collections.abc import Set
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from offload.base.errors import UsageError, first_line
from offload.training.rows import Row

_CONVERSATIONS = ("messages", "conversations", "conversation")
_PAIRS = (
    ("prompt", "completion"),
    *(
        (asked, answered)
        for asked in ("instruction", "prompt", "question", "input")
        for answered in ("output", "response", "answer")
    ),
)
_BESIDE_PROMPT = ("input", "context")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
_STAND_IN = "\ue000offload\ue000"
_CLOCK = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_SPARE_TOKENS = 64  # a cut in the text changes only the tokens near it
_CHARACTERS_PER_TOKEN = 16

Message = dict[str, Any]


class Example(NamedTuple):
    ids: list[int]
    is_scored: list[bool]


def header_rank(names: Set[str]) -> int:
    """Zero unless a row with these fields is an example. One name alone may be part of a title."""
    if any(names >= set(pair) for pair in _PAIRS):
        return 2
    return int(not names.isdisjoint((*_CONVERSATIONS, "text")))


class _Fields:
    """A row's, which remembers those that were read."""

    def __init__(self, row: Row) -> None:
        self._values, self.unread = row.fields, set(row.fields)

    def get(self, name: str) -> Any:
        self.unread.discard(name)
        return self._values.get(name)

    def text(self, name: str) -> str:
        return _text(self.get(name), name)


@dataclass
class Encoder:
    tokenizer: Any
    length: int  # an example may stop anywhere after this many tokens
    now: datetime  # for chat templates that print the date

    def __post_init__(self) -> None:
        self.unread: set[str] = set()

    def encode(self, row: Row) -> Example:
        """One with nothing to learn has no scored token."""
        try:
            example = self._encode(row, fields := _Fields(row))
        except UsageError as error:
            raise UsageError(f"{row.place}: {error}.") from None
        self.unread |= {name for name in fields.unread if name and row.fields[name]}
        return example

    def _encode(self, row: Row, fields: _Fields) -> Example:
        if name := next((e for e in _CONVERSATIONS if row.fields.get(e) is not None), None):
            return self._chat(_messages(fields.get(name)), fields)
        if pair := next((each for each in _PAIRS if row.fields.keys() >= set(each)), None):
            return self._pair(fields, *pair)
        if "text" not in row.fields:
            raise UsageError(
                f"it has {', '.join(row.fields) or 'no fields'}. A row needs text, or prompt and "
                "completion, or instruction and output, or messages"
            )
        if not (text := fields.text("text")).strip():
            return Example([], [])
        if row.continues:
            ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        else:
            ids = self._ended(self._tokenize(text)["input_ids"])
        return Example(ids, [True] * len(ids))

    def _tokenize(self, text: str, **options: bool) -> Any:
        """Only the start of a long text: a tokenizer takes hundreds of bytes for a character."""
        most = _CHARACTERS_PER_TOKEN * (enough := self.length + _SPARE_TOKENS)
        while True:
            found = self.tokenizer(text[:most], verbose=False, **options)
            if most >= len(text) or len(found["input_ids"]) > enough:
                return found
            most *= 2

    def _ended(self, ids: list[int]) -> list[int]:
        end = self.tokenizer.eos_token_id
        return ids if end is None or ids[-1:] == [end] else [*ids, end]

    def _pair(self, fields: _Fields, asked: str, answered: str) -> Example:
        if isinstance(fields.get(asked), list):
            given, wanted = _messages(fields.get(asked)), _messages(fields.get(answered))
            return self._chat([*(each | {"weight": 0} for each in given), *wanted], fields)
        parts = (fields.text(name) for name in dict.fromkeys((asked, *_BESIDE_PROMPT)))
        prompt = "\n\n".join(filter(None, parts))
        if not (answer := fields.text(answered)).strip():
            return Example([], [])
        if self.tokenizer.chat_template:
            pairs = [*_history(fields.get("history")), (prompt, answer)]
            turns = (
                turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True)
            )
            return self._chat([{"role": role, "content": text} for role, text in turns], fields)
        prompt = "\n\n".join(filter(None, (fields.text("system"), prompt)))
        prompt += "\n\n" * (asked != "prompt")
        return self._scored(prompt + answer, [(len(prompt), len(prompt + answer))], is_chat=False)

    def _chat(self, messages: list[Message], fields: _Fields) -> Example:
        if not self.tokenizer.chat_template:
            raise UsageError(
                "it is a chat, and this model has no chat template. Use an instruct model"
            )
        if messages and messages[0]["role"] != "system" and (system := fields.text("system")):
            messages = [{"role": "system", "content": system}, *messages]
        answers = [
            index
            for index, message in enumerate(messages)
            if message["role"] == "assistant"
            and message.get("weight") != 0
            and (message["content"].strip() or message.get("tool_calls"))
        ]
        if not answers:
            return Example([], [])
        tools = fields.get("tools")
        whole = self._render(messages, tools)
        spans = [self._span(messages, index, tools, whole) for index in answers]
        return self._scored(whole, spans, is_chat=True)

    def _span(self, messages: list[Message], index: int, tools: Any, whole: str) -> tuple[int, int]:
        marked = [*messages]
        marked[index] = messages[index] | {"content": _STAND_IN}
        before_words, found, after = self._render(marked, tools).partition(_STAND_IN)
        before = index and self._render(messages[:index], tools, add_generation_prompt=True)
        through = self._render(messages[: index + 1], tools)
        is_prefix = before and through.startswith(before) and whole.startswith(through)
        if before and is_prefix and (found or messages[index].get("tool_calls")):
            return len(before), len(through.rstrip())
        if not found:
            raise UsageError("the model's chat template leaves out the assistant's words")
        # Some templates write a turn differently once another follows it.
        start = len(os.path.commonprefix([before_words, whole]))  # noqa: RUF071
        return start, len(whole) - len(after.lstrip()) + 1  # with the token that ends it

    def _render(self, turns: list[Message], tools: Any, **options: bool) -> str:
        try:
            template = _at_time(self.tokenizer.get_chat_template(None, tools or None), self.now)
            return self.tokenizer.apply_chat_template(
                turns, tools or None, chat_template=template, tokenize=False, **options
            )
        except Exception as error:  # a template can raise anything
            raise UsageError(f"the model's chat template refuses it: {first_line(error)}") from None

    def _scored(self, text: str, spans: list[tuple[int, int]], is_chat: bool) -> Example:
        options = {"add_special_tokens": not is_chat}
        if self.tokenizer.is_fast:
            found = self._tokenize(text, return_offsets_mapping=True, **options)
            ids, places = found["input_ids"], found["offset_mapping"]
        else:  # it has no offsets, so the spans are counted in tokens
            ids = self._tokenize(text, **options)["input_ids"]
            places = [(index, index + 1) for index in range(len(ids))]
            ends = (at for span in spans for at in span)
            counts = {at: len(self._tokenize(text[:at], **options)["input_ids"]) for at in ends}
            spans = [(counts[start], counts[stop]) for start, stop in spans]
        is_scored = [
            any(first < stop and start < end for start, stop in spans) for first, end in places
        ]
        ids = ids if is_chat else self._ended(ids)
        return Example(ids, is_scored + [True] * (len(ids) - len(is_scored)))


@functools.lru_cache(4)
def _at_time(template: str, now: datetime) -> str:
    """A template's clock is stopped, so that a resumed run has the same tokens."""
    return _CLOCK.sub(lambda call: json.dumps(now.strftime(call[2])), template)


def _text(value: Any, name: str) -> str:
    if isinstance(value, list) and all(isinstance(e, dict) and "text" in e for e in value):
        value = "".join(str(part["text"]) for part in value)
    if not isinstance(value, str | int | float | None):
        raise UsageError(f"its {name} is not text")
    # Half of an emoji, as JSON that was cut by length has.
    return "" if value is None else str(value).encode("utf-8", "replace").decode()


def _parsed(value: Any, name: str) -> Any:
    """A cell of a table holds a list as JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else []
    except (ValueError, RecursionError):
        raise UsageError(f"its {name} is not JSON") from None


def _history(value: Any) -> list[tuple[str, str]]:
    pairs = _parsed(value, "history") or []
    if not isinstance(pairs, list) or not all(isinstance(e, list) and len(e) == 2 for e in pairs):
        raise UsageError("its history is not a list of pairs")
    return [(_text(asked, "history"), _text(answer, "history")) for asked, answer in pairs]


def _messages(value: Any) -> list[Message]:
    value = _parsed(value, "list of messages")
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise UsageError("its messages are not a list of objects")
    messages = []
    for given in value:
        own = {key.lower(): each for key, each in given.items() if each is not None}
        role = str(own.pop("role", None) or own.pop("from", "")).strip().lower()
        if (role := _ROLES.get(role, role)) not in _KNOWN_ROLES:
            raise UsageError(
                f"a message has the role {role!r}, not system, user, assistant or tool"
            )
        content = _text(own.get("value", own.get("content")), "content")
        messages.append(own | {"role": role, "content": content})
    return messages
