"""From messages to tokens."""

import inspect
import itertools
import json
from collections.abc import Sequence
from typing import Any

from offload.base.errors import UsageError, first_line

_SLICE_CHARACTERS = 20_000
_OWN_VARIABLES = {"messages", "conversations", "chat_template"}

Message = dict[str, Any]


class TooLongError(UsageError):
    @classmethod
    def of(cls, tokens: object, context: int) -> "TooLongError":
        return cls(
            f"The prompt has {tokens} tokens, and the context holds {context}, answer included. "
            "Shorten it."
        )


def template_of(tokenizer: Any) -> str:
    """The text of all that it has, in which to look for a variable."""
    return str(tokenizer.chat_template or "")


def render(
    tokenizer: Any,
    messages: Sequence[Message],
    tools: list[Any] | None = None,
    variables: dict[str, Any] | None = None,
) -> str:
    """The messages are in OpenAI's form, with their content as text."""
    own = inspect.signature(tokenizer.apply_chat_template).parameters.keys() | _OWN_VARIABLES
    if taken := own & (variables or {}).keys():
        raise UsageError(f"{min(taken)} is not a variable that a request may give the template.")
    template, failures, texts = template_of(tokenizer), [], []
    said = next((e["content"].strip() for e in reversed(messages) if e["role"] == "user"), "")
    # Most templates want a call's arguments as an object and content as text, but not all do.
    for has_parts, parses in itertools.product((False, True), (True, False)):
        turns = [_adapted(each, template, parses, has_parts) for each in messages]
        try:
            text = tokenizer.apply_chat_template(
                turns, tools, add_generation_prompt=True, tokenize=False, **variables or {}
            )
        except Exception as error:  # a template raises what its author chose
            failures.append(error)
            continue
        if said in text:
            return str(text)
        texts.append(str(text))
    if texts:  # it rewrites what was said
        return texts[0]
    raise UsageError(f"The chat template failed: {first_line(failures[0])}.") from failures[0]


def _adapted(message: Message, template: str, parses: bool, has_parts: bool) -> Message:
    own = dict(message)
    if own["role"] == "developer" and "developer" not in template:
        own["role"] = "system"
    if own.get("reasoning_content") and not own["content"]:  # gpt-oss's name for it
        own["thinking"] = own["reasoning_content"]
    if parses and own.get("tool_calls"):
        own["tool_calls"] = [e | {"function": _parsed(e["function"])} for e in own["tool_calls"]]
    if has_parts:
        own["content"] = [{"type": "text", "text": own["content"]}]
    return own


def _parsed(function: dict[str, Any]) -> dict[str, Any]:
    try:
        return function | {"arguments": json.loads(function["arguments"] or "{}")}
    except (ValueError, TypeError, RecursionError):
        return function


def refuse_far_too_long(tokenizer: Any, text: str, context: int | None) -> None:
    """In slices: tokenizing megabytes at once takes more memory than many a budget."""
    if not context or len(text) <= _SLICE_CHARACTERS:
        return
    count = 0
    for start in range(0, len(text), _SLICE_CHARACTERS):
        count += len(tokenize(tokenizer, text[start : start + _SLICE_CHARACTERS], is_rendered=True))
        if count > 2 * context:
            raise TooLongError.of(f"over {count}", context)


def tokenize(tokenizer: Any, text: str, is_rendered: bool) -> list[int]:
    """A template has written the special tokens itself."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError("The prompt has half of a surrogate pair, which is not text.") from None
    return list(tokenizer(text, add_special_tokens=not is_rendered, verbose=False)["input_ids"])
