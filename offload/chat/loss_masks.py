"""Renders a chat for training, and finds the spans of its text that the loss is on.

All that the assistant said is scored, with the token that ends its turn, after the very prompt that
inference would give it. Where a template writes a turn differently once another follows, as those
that drop earlier reasoning do, one chat becomes several sequences.
"""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from offload.base.errors import UsageError
from offload.chat import probes
from offload.chat.dialect import Dialect
from offload.chat.formats import markup
from offload.chat.messages import Message, Tool
from offload.chat.template import ChatTemplate, Variables
from offload.chat.tokenizing import Span

_OTHER_TEMPLATE = "give a template that keeps it with --chat-template"


@dataclass
class ScoredText:
    """A training sequence as text, with the spans of characters that the loss is on."""

    text: str  # the template's output, to be tokenized by `TextEncoder`
    spans: list[Span] = field(default_factory=list)
    end_tokens: set[int] = field(default_factory=set)  # the ids with which the spans end


class _Turn(NamedTuple):
    prompt: str
    reply: str
    end: str


class _Shape(NamedTuple):
    """The features of a message that decide how its reply is written."""

    has_reasoning: bool
    has_content: bool
    calls: int  # the number of tool calls, counted up to two
    prompt_opens_reasoning: bool


def score_chat(
    template: ChatTemplate,
    messages: Sequence[Message],
    is_scored: Sequence[bool],
    tools: Sequence[Tool],
    variables: Variables,
    is_too_long: Callable[[str], bool] = lambda _: False,
) -> list[ScoredText]:
    """Returns a chat's training sequences. Raises UsageError if the template drops a scored part.

    A turn whose prompt `is_too_long` is left out. The first such prompt ends the list, with no
    spans, to show that the chat was cut.
    """
    has_tools = bool(tools) or any(each.get("tool_calls") for each in messages)
    dialect = template.dialect(has_tools, variables)
    prepared = dialect.prepare(messages)
    indices = [n for n, each in enumerate(prepared) if is_scored[n] and _says_something(each)]
    if any(prepared[index].get("reasoning_content") for index in indices):
        dialect = _thinking_dialect(template, has_tools, variables)
        prepared = dialect.prepare(messages)
    if not indices:
        return []
    writer = _TurnWriter(dialect, tools, template.tokenizer.eos_token or "")
    whole = writer.whole(prepared)
    turns = list[_Turn]()
    too_long = list[ScoredText]()
    for index in indices:
        prompt = writer.prompt(prepared, index)
        if not is_too_long(prompt):
            turns.append(writer.turn(prepared, index, prompt))
            continue
        too_long = too_long or [ScoredText(prompt)]
        # A later prompt can be shorter, if the template drops reasoning that this one has.
        if is_too_long(os.path.commonprefix([prompt, whole])):  # noqa: RUF071
            break
    sequences = [ScoredText(whole)]
    for turn in reversed(turns):
        if not (span := writer.find(turn, sequences[-1].text)):
            sequences.append(ScoredText("".join(turn)))
            span = len(turn.prompt), len(sequences[-1].text)
        sequences[-1].spans.insert(0, span)
        if turn.end in dialect.control_tokens:
            sequences[-1].end_tokens.add(dialect.control_tokens[turn.end])
    return [each for each in reversed(sequences) if each.spans] + too_long


def _says_something(message: Message) -> bool:
    has_words = message["content"].strip() or message.get("reasoning_content")
    return message["role"] == "assistant" and bool(has_words or message.get("tool_calls"))


def _thinking_dialect(template: ChatTemplate, has_tools: bool, variables: Variables) -> Dialect:
    """A chat with reasoning is rendered with thinking on, unless the user has set that switch."""
    chosen = template.variables | dict(variables)
    switches = template.thinking_variables(True, has_tools)
    dialect = template.dialect(has_tools, switches | chosen)
    form = dialect.format
    if form.closes_reasoning(form.turns.header + form.turns.prefill):
        return template.dialect(has_tools, switches | {"reasoning_effort": "high"} | chosen)
    return dialect


class _TurnWriter:
    def __init__(self, dialect: Dialect, tools: Sequence[Tool], end_of_text: str) -> None:
        self._dialect, self._format, self._tools = dialect, dialect.format, tools
        self._end_of_text = end_of_text

    def whole(self, messages: list[Message]) -> str:
        return self._dialect.render(messages, self._tools, is_prompt=False)

    def turn(self, messages: list[Message], index: int, prompt: str) -> _Turn:
        form, message = self._format, messages[index]
        calls = message.get("tool_calls", ())
        has_reasoning = bool(message.get("reasoning_content", "").strip())
        if has_reasoning and form.closes_reasoning(prompt):
            raise UsageError(
                "it has reasoning, and the chat template has thinking turned off. Turn it on with "
                "--chat-template-kwargs, or remove the reasoning"
            )
        has_content, is_open = bool(message["content"].strip()), form.opens_reasoning(prompt)
        shape = _Shape(has_reasoning, has_content, min(2, len(calls)), is_open)
        write = _choose_writing(self._dialect, shape)
        reply = write(self._dialect, message, is_open)
        end = None
        if write is _as_rendered:
            # In its own place, a turn has the ids and numbers that follow from the earlier ones.
            through = form.turns.without_epilogue(self.whole(messages[: index + 1]))
            if through.startswith(prompt):
                own, end = form.turns.cut(through[len(prompt) :])
                reply, end = (own, end) if _has_words_of(message, own) else (reply, None)
        if not _has_words_of(message, reply):
            raise UsageError(
                f"the chat template changes what the assistant says in message {index + 1}. "
                f"Change that text, or {_OTHER_TEMPLATE}"
            )
        if end is None:
            end = form.turns.calls_end if calls and form.calls else form.turns.answer_end
        if not calls and not reply.rstrip().endswith(form.turns.answer_closer.rstrip()):
            reply += form.turns.answer_closer
        return _Turn(prompt, reply, end or self._end_of_text)

    def find(self, turn: _Turn, text: str) -> Span | None:
        """Returns the span of a turn's reply in a longer text that has the same prompt, or None."""
        if not text.startswith(turn.prompt):
            return None
        replies = [turn.reply]
        if not self._format.opens_reasoning(turn.prompt):
            # A model that may reason may also answer at once, without an empty block.
            replies.append(self._format.without_empty_block(turn.reply))
        for reply in replies:
            if text.startswith(reply + turn.end, len(turn.prompt)):
                return len(turn.prompt), len(turn.prompt + reply + turn.end)
        return None

    def prompt(self, messages: list[Message], index: int) -> str:
        before = messages[:index] or [{"role": "user", "content": ""}]
        return self._dialect.render(before, self._tools, is_prompt=True)


def _has_words_of(message: Message, reply: str) -> bool:
    written = "".join(reply.split())
    texts = (message["content"], message.get("reasoning_content", ""))
    return all("".join(each.split()) in written for each in texts)


# Returns the reply for a message. Its last argument says whether the prompt opened the reasoning.
Writing = Callable[[Dialect, Message, bool], str]


def _as_rendered(dialect: Dialect, message: Message, is_open: bool) -> str:
    turns = dialect.format.turns
    text = turns.write(message)
    return text.removeprefix(turns.prefill) if text.startswith(turns.prefill) else ""


def _composed(dialect: Dialect, message: Message, is_open: bool) -> str:
    """Adds reasoning itself, for a template that drops it or renders it unlike its own prompt."""
    body = dialect.format.write_without_reasoning(message)
    opener, closer = dialect.format.reasoning_or_think
    reasoning = message.get("reasoning_content", "").strip()
    if is_open:
        return reasoning + closer + body
    if reasoning and dialect.format.reasoning:
        return opener + reasoning + closer + body
    return body


def _with_inline_calls(dialect: Dialect, message: Message, is_open: bool) -> str:
    """Writes calls into the content, for a template that drops them or the text beside them."""
    if not (message.get("tool_calls") and dialect.format.can_inline_calls):
        return ""
    inline = {"role": "assistant", "content": dialect.history.write_inline(message)}
    inline["reasoning_content"] = message.get("reasoning_content", "")
    return _composed(dialect, inline, is_open)


@functools.lru_cache(maxsize=256)
def _choose_writing(dialect: Dialect, shape: _Shape) -> Writing:
    """Returns the first way to write such a reply that the model's own reader reads back."""
    form, message = dialect.format, probes.reply(*shape[:3])
    prompt = form.turns.header + form.turns.prefill
    is_usual = form.opens_reasoning(prompt) == shape.prompt_opens_reasoning
    if not is_usual:  # The template prompts differently after a tool's result.
        prompt = form.reasoning_or_think.opener if shape.prompt_opens_reasoning else ""
    fallbacks = (_composed, _with_inline_calls)
    for write in (_as_rendered, *fallbacks) if is_usual else fallbacks:
        reader = dialect.reader(prompt, dict.fromkeys(probes.NAMES))
        found = reader.feed(write(dialect, message, shape.prompt_opens_reasoning))
        found.add(reader.finish(is_whole=True))
        reasoning, content = found.reasoning.strip(), found.content.strip()
        content = markup.without_suffix(content, form.turns.stop or "").strip()
        if shape.calls and reasoning == probes.CONTENT:  # It takes text beside calls as their plan.
            reasoning, content = content, reasoning
        wanted = (message.get("reasoning_content", ""), message["content"], shape.calls)
        if (reasoning, content, len(found.calls)) == wanted:
            return write
    raise UsageError(_explain_loss(dialect, shape))


def _explain_loss(dialect: Dialect, shape: _Shape) -> str:
    if shape.has_reasoning and dialect.format.reasoning is None:
        lost, hint = "the assistant's reasoning", "Write it into the content, or remove it"
    elif shape.calls > 1 and not dialect.format.writes_parallel_calls:
        lost, hint = "a second call in one turn", "Give each call a turn of its own"
    elif shape.calls and shape.has_content:
        lost, hint = "the text beside a call", "Remove that text"
    else:
        lost, hint = "a part of the assistant's turn", "Remove the row"
    return f"the chat template would drop {lost}. {hint}, or {_OTHER_TEMPLATE}"
