"""Reads Harmony, the format of gpt-oss: messages whose headers name a channel and perhaps a tool.

It is not derived from the template, because the models order a header's fields in ways that their
template never renders.
"""

import re
from contextlib import suppress

from offload.chat.formats.calls import Schemas
from offload.chat.messages import Delta, ToolCall
from offload.chat.readers.base import FieldWriter, Phase, Reader, cut_at

CHANNEL, MESSAGE = "<|channel|>", "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")


class HarmonyReader(Reader):
    """Sorts each message of a reply into reasoning, the answer or a call, by its header."""

    tokens = frozenset({CHANNEL, MESSAGE, "<|start|>", "<|constrain|>", *_ENDS})

    def __init__(self, schemas: Schemas | None) -> None:
        self._schemas, self._pending = schemas, ""
        self._header: str | None = None  # the current message's header, once it is whole
        self._held: list[str] = []  # a header or a call's arguments, until they are whole
        self._reasoning, self._content = FieldWriter("reasoning"), FieldWriter("content")
        self._phase = Phase.BEFORE

    @property
    def phase(self) -> Phase:
        return self._phase

    def feed(self, text: str) -> Delta:
        out = Delta()
        self._pending += text
        while True:
            markers = (MESSAGE,) if self._header is None else _ENDS
            before, marker, self._pending = cut_at(self._pending, markers)
            self._take(before, out)
            if marker is None:
                return out
            if self._header is None:
                self._begin_message()
            else:
                self._end_message(out, may_be_call=True)

    def finish(self, is_whole: bool) -> Delta:
        out = Delta()
        self._take(self._pending, out)
        self._pending = ""
        if self._header is not None:
            self._end_message(out, may_be_call=is_whole)
        elif "<|" not in (text := self._take_held()):  # The model wrote no header.
            out.content = text
        return out

    @property
    def _tool(self) -> str | None:
        found = re.search(r"to=(?:functions\.)?([^\s<]+)", self._header or "")
        return found[1] if found else None

    @property
    def _field(self) -> FieldWriter:
        return self._reasoning if f"{CHANNEL}analysis" in (self._header or "") else self._content

    def _take(self, text: str, out: Delta) -> None:
        if self._header is None or self._tool:
            self._held.append(text)
        else:
            self._field.write(text, out)

    def _take_held(self) -> str:
        text, self._held = "".join(self._held), []
        return text

    def _begin_message(self) -> None:
        self._header = self._take_held()
        if self._tool:
            self._phase = Phase.CALL
        elif f"{CHANNEL}final" in self._header:
            self._phase = Phase.ANSWER

    def _end_message(self, out: Delta, may_be_call: bool) -> None:
        text = self._take_held()
        if self._tool and may_be_call and self._schemas is not None:
            with suppress(ValueError, RecursionError):
                out.calls.append(ToolCall.of(self._tool, text))
                text = ""
        self._field.write(text, out)
        self._field.meet_markup()
        self._header = None
