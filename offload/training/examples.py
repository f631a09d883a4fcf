"""From a row to its tokens, and which of them the loss is on."""

import json
import os
from typing import Any, NamedTuple

from offload.base.errors import UsageError, first_line
from offload.training.rows import Row

_CONVERSATIONS = ("messages", "conversations", "conversation")
_PAIRS = (
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "response"),
    ("question", "answer"),
    ("input", "output"),
)
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
_STAND_IN = "\ue000offload\ue000"

Message = dict[str, Any]


class Example(NamedTuple):
    ids: list[int]
    is_scored: list[bool]


def is_header(names: set[str]) -> bool:
    has_pair = any(names >= set(pair) for pair in _PAIRS)
    return has_pair or not names.isdisjoint((*_CONVERSATIONS, "text"))


def encode(row: Row, tokenizer: Any) -> Example:
    """One with nothing to learn has no scored token."""
    fields = {name: value for name, value in row.fields.items() if value is not None}
    try:
        if name := next((each for each in _CONVERSATIONS if each in fields), None):
            return _chat(_messages(fields[name]), fields.get("tools"), tokenizer)
        if pair := next((each for each in _PAIRS if row.fields.keys() >= set(each)), None):
            return _pair(fields, *pair, tokenizer)
        if "text" not in row.fields:
            raise UsageError(
                f"it has {', '.join(row.fields) or 'no fields'}. A row needs text, or prompt and "
                "completion, or instruction and output, or messages"
            )
        if not (text := _text(fields, "text")).strip():
            return Example([], [])
        if row.continues:
            ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        else:
            ids = _ended(tokenizer(text, verbose=False)["input_ids"], tokenizer)
        return Example(ids, [True] * len(ids))
    except UsageError as error:
        raise UsageError(f"{row.place}: {error}.") from None


def _text(fields: dict[str, Any], name: str) -> str:
    value = fields.get(name)
    if isinstance(value, list) and all(isinstance(e, dict) and "text" in e for e in value):
        value = "".join(str(part["text"]) for part in value)
    if not isinstance(value, str | int | float | None):
        raise UsageError(f"its {name} is not text")
    # Half of an emoji, as JSON that was cut by length has.
    return "" if value is None else str(value).encode("utf-8", "replace").decode()


def _ended(ids: list[int], tokenizer: Any) -> list[int]:
    end = tokenizer.eos_token_id
    return ids if end is None or ids[-1:] == [end] else [*ids, end]


def _pair(fields: dict[str, Any], asked: str, answered: str, tokenizer: Any) -> Example:
    if isinstance(fields.get(asked), list):
        given, wanted = _messages(fields[asked]), _messages(fields.get(answered))
        return _chat([*given, *wanted], fields.get("tools"), tokenizer, len(given))
    extras = [name for name in ("input", "context") if name != asked]
    prompt = "\n\n".join(filter(None, (_text(fields, name) for name in (asked, *extras))))
    if not (answer := _text(fields, answered)).strip():
        return Example([], [])
    system = _text(fields, "system")
    if tokenizer.chat_template:
        turns = [("system", system)] * bool(system) + [("user", prompt), ("assistant", answer)]
        return _chat([{"role": role, "content": text} for role, text in turns], None, tokenizer)
    prompt = "\n\n".join(filter(None, (system, prompt)))
    prompt += "\n\n" * (asked != "prompt")
    return _scored(prompt + answer, [(len(prompt), len(prompt + answer))], tokenizer, is_chat=False)


def _messages(value: Any) -> list[Message]:
    if isinstance(value, str):  # as in a cell of a table
        try:
            value = json.loads(value) if value.strip() else []
        except (ValueError, RecursionError):
            raise UsageError("its messages are not JSON") from None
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
        content = _text(own, "value" if "value" in own else "content")
        messages.append(own | {"role": role, "content": content})
    return messages


def _chat(messages: list[Message], tools: Any, tokenizer: Any, first_scored: int = 0) -> Example:
    if not tokenizer.chat_template:
        raise UsageError("it is a chat, and this model has no chat template. Use an instruct model")

    def render(turns: list[Message], **options: Any) -> str:
        try:
            return tokenizer.apply_chat_template(turns, tools or None, tokenize=False, **options)
        except Exception as error:  # a template can raise anything
            raise UsageError(f"the model's chat template refuses it: {first_line(error)}") from None

    answers = [
        index
        for index, message in enumerate(messages)
        if index >= first_scored
        and message["role"] == "assistant"
        and (message["content"].strip() or message.get("tool_calls"))
    ]
    if not answers:
        return Example([], [])
    whole, spans = render(messages), []
    for index in answers:
        before = render(messages[:index], add_generation_prompt=True) if index else None
        through = render(messages[: index + 1])
        if before and through.startswith(before) and whole.startswith(through):
            spans.append((len(before), len(through.rstrip())))
            continue
        # Some templates write a turn differently once another follows it.
        marked = [
            *messages[:index],
            messages[index] | {"content": _STAND_IN},
            *messages[index + 1 :],
        ]
        before, found, after = render(marked).partition(_STAND_IN)
        if not found:
            raise UsageError("the model's chat template leaves out the assistant's words")
        start = len(os.path.commonprefix([before, whole]))  # noqa: RUF071
        spans.append((start, len(whole) - len(after.lstrip()) + 1))  # with the token that ends it
    return _scored(whole, spans, tokenizer, is_chat=True)


def _scored(text: str, spans: list[tuple[int, int]], tokenizer: Any, is_chat: bool) -> Example:
    options = {"add_special_tokens": not is_chat, "verbose": False}
    if tokenizer.is_fast:
        found = tokenizer(text, return_offsets_mapping=True, **options)
        ids, places = found["input_ids"], found["offset_mapping"]
    else:  # it has no offsets, so the spans are counted in tokens
        ids = tokenizer(text, **options)["input_ids"]
        places = [(index, index + 1) for index in range(len(ids))]
        counts = {at: len(tokenizer(text[:at], **options)["input_ids"]) for s in spans for at in s}
        spans = [(counts[start], counts[stop]) for start, stop in spans]
    is_scored = [
        any(first < stop and start < end for start, stop in spans) for first, end in places
    ]
    ids = ids if is_chat else _ended(ids, tokenizer)
    return Example(ids, is_scored + [True] * (len(ids) - len(is_scored)))
