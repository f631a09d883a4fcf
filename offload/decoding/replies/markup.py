"""Tells reasoning, the answer and tool calls apart, as the text comes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from offload.decoding.replies import calls
from offload.decoding.replies.calls import WRAPPINGS, Schemas, ToolCall

THINK, END_THINK = "<think>", "</think>"
_CHANNEL, _MESSAGE = "<|channel|>", "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_LONGEST_END = max(map(len, (_MESSAGE, *_ENDS, *(each.closing for each in WRAPPINGS.values()))))


class Phase(Enum):
    OPEN = auto()  # reasoning, the answer or a call may begin
    BEFORE = auto()  # within what must end before the answer
    ANSWER = auto()
    CALL = auto()


@dataclass
class Text:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.reasoning or self.content or self.calls)

    def add(self, other: "Text") -> None:
        self.reasoning += other.reasoning
        self.content += other.content
        self.calls += other.calls


def cut_at(text: str, markers: Iterable[str]) -> tuple[str, str | None, str]:
    """What comes before the first marker, the marker, and what follows. Without one, the last is
    the end of the text where that may yet become a marker."""
    markers = tuple(markers)
    if found := [(place, each) for each in markers if (place := text.find(each)) >= 0]:
        place, marker = min(found)
        return text[:place], marker, text[place + len(marker) :]
    for place in range(max(0, len(text) - max(map(len, markers), default=0)), len(text)):
        if any(each.startswith(text[place:]) for each in markers):
            return text[:place], None, text[place:]
    return text, None, ""


class Markup:
    """Of a reply that has none."""

    tokens: frozenset[str] = frozenset()  # special ones that it must see
    openings: tuple[str, ...] = ()  # of what may come in the place of the answer, or before it
    phase = Phase.ANSWER

    def feed(self, text: str) -> Text:
        return Text(content=text)

    def finish(self, is_whole: bool) -> Text:
        return Text()


class _Reader(Markup):
    def __init__(self, schemas: Schemas | None) -> None:
        self._schemas, self._rest = schemas, ""
        self._unread: list[str] = []  # after that, so that a long call is not searched for each
        self._latest = ""  # enough to hold any marker that the newest piece ends

    def feed(self, text: str) -> Text:
        self._latest, out = self._latest[-_LONGEST_END:] + text, Text()
        self._unread.append(text)
        if not self._is_held_back(text):
            self._rest = self._take_rest()
            while self._advance(out):
                pass
        return out

    def _take_rest(self) -> str:
        rest, self._rest, self._unread = "".join((self._rest, *self._unread)), "", []
        return rest

    def _is_held_back(self, text: str) -> bool:
        """Whether this newest piece is sure to let nothing out."""
        raise NotImplementedError

    def _advance(self, out: Text) -> bool:
        """False if it must wait for more."""
        raise NotImplementedError


class Tags(_Reader):
    """Qwen's, GLM's and DeepSeek's. The blank lines around a tag belong to it."""

    tokens = calls.TOKENS | {THINK, END_THINK}

    def __init__(self, prompt: str, schemas: Schemas | None) -> None:
        super().__init__(schemas)
        is_thinking = prompt.rstrip().endswith(THINK)
        self.phase = Phase.BEFORE if is_thinking else Phase.OPEN
        self._may_think = not (is_thinking or prompt.rstrip().endswith(END_THINK))
        self._follows_tag = is_thinking
        self._wrappings = tuple(WRAPPINGS) if schemas is not None else ()
        self._opening: str | None = None  # of the call that is being written

    @property
    def openings(self) -> tuple[str, ...]:  # type: ignore[override]
        return (THINK,) * self._may_think + self._wrappings

    def finish(self, is_whole: bool) -> Text:
        out, rest = Text(), self._take_rest()
        if self._opening:
            self._read_call(rest, "", out, may_be_call=is_whole)
        elif self.phase is Phase.BEFORE:
            out.reasoning = rest.rstrip()
        elif rest.strip() or not self._follows_tag:
            out.content = rest
        return out

    def _is_held_back(self, text: str) -> bool:
        if self._opening:
            return WRAPPINGS[self._opening].closing not in self._latest
        return text.isspace() and self._rest.isspace()

    def _advance(self, out: Text) -> bool:
        if self._opening:
            body, closing, rest = self._rest.partition(WRAPPINGS[self._opening].closing)
            if closing:
                self._rest = rest
                self._read_call(body, closing, out)
            return bool(closing)
        if self._follows_tag:
            self._rest = self._rest.lstrip()
        is_thinking = self.phase is Phase.BEFORE
        markers = (END_THINK,) if is_thinking else self.openings
        before, marker, rest = cut_at(self._rest, markers)
        if marker == THINK and before.strip():  # within an answer, it is only text
            self._may_think = False
            return True
        # Blanks wait, since a tag may follow.
        settled = before.rstrip() if markers else before
        self._rest = rest if marker else before[len(settled) :] + rest
        if is_thinking:
            out.reasoning += settled
        elif settled:
            out.content += settled
            self.phase, self._may_think = Phase.ANSWER, False
        self._follows_tag = bool(marker) or (self._follows_tag and not settled)
        if marker:
            self._may_think = False
            self._opening = marker if marker in WRAPPINGS else None
            self.phase = {THINK: Phase.BEFORE, END_THINK: Phase.OPEN}.get(marker, Phase.CALL)
        return bool(marker)

    def _read_call(self, body: str, closing: str, out: Text, may_be_call: bool = True) -> None:
        """What is not a call goes out as it was written, so that nothing is lost."""
        assert self._opening
        opening, self._opening = self._opening, None
        try:
            found = WRAPPINGS[opening].read(body, self._schemas or {}) if may_be_call else []
        except (ValueError, RecursionError):
            found = []
        out.calls += found
        if not found:
            out.content += opening + body + closing
            self._follows_tag = False


class Harmony(_Reader):
    """gpt-oss's: messages, each with a header that names a channel and perhaps a tool."""

    tokens = frozenset({_CHANNEL, _MESSAGE, "<|start|>", "<|constrain|>", *_ENDS})

    def __init__(self, schemas: Schemas | None) -> None:
        super().__init__(schemas)
        self.phase = Phase.BEFORE
        self._header: str | None = None  # of the message that is being written
        self._has_written = {"reasoning": False, "content": False}
        self._gap = ""  # between two messages of a kind

    def finish(self, is_whole: bool) -> Text:
        out, rest = Text(), self._take_rest()
        if self._header is not None:
            self._write(rest, out, may_be_call=is_whole)
        elif "<|" not in rest:  # it gave no header
            out.content = rest
        return out

    def _is_held_back(self, text: str) -> bool:
        if self._header is None:
            return _MESSAGE not in self._latest
        return bool(self._tool) and not any(each in self._latest for each in _ENDS)

    def _advance(self, out: Text) -> bool:
        if self._header is None:
            header, marker, rest = self._rest.partition(_MESSAGE)
            if marker:
                self._header, self._rest = header, rest
                is_final = f"{_CHANNEL}final" in header
                self.phase = Phase.CALL if self._tool else Phase.ANSWER if is_final else self.phase
                self._gap = "\n\n" * self._has_written[self._kind]
            return bool(marker)
        before, end, rest = cut_at(self._rest, _ENDS)
        if end or not self._tool:
            self._rest = rest
            self._write(before, out)
        if end:
            self._header = None
        return bool(end)

    @property
    def _tool(self) -> str | None:
        found = re.search(r"to=(?:functions\.)?([^\s<]+)", self._header or "")
        return found[1] if found else None

    @property
    def _kind(self) -> str:
        return "reasoning" if f"{_CHANNEL}analysis" in (self._header or "") else "content"

    def _write(self, text: str, out: Text, may_be_call: bool = True) -> None:
        if self._tool and may_be_call and self._schemas is not None:
            try:
                return out.calls.append(ToolCall.of(self._tool, text))
            except (ValueError, RecursionError):
                pass
        if text:
            out.add(Text(**{self._kind: self._gap + text}))  # type: ignore[arg-type]
            self._has_written[self._kind], self._gap = True, ""
        return None


def markup_for(tokenizer: Any, prompt: str, schemas: Schemas | None = None) -> Markup:
    """For the reply to a prompt from the template. Calls are read only if tools are offered."""
    if _CHANNEL in str(tokenizer.chat_template):
        return Harmony(schemas)
    return Tags(prompt[-4 * len(END_THINK) :], schemas)
