"""Reads a reply in the format that was derived from the model's template."""

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from offload.chat.formats import markup
from offload.chat.formats.calls import BARE_LIST, COMMON, CallFormat, Head, NoCallError, Schemas
from offload.chat.formats.markup import Pattern
from offload.chat.formats.replies import THINK, ReplyFormat
from offload.chat.messages import Delta
from offload.chat.readers.base import FieldWriter, Phase, Reader

_LONGEST_MARKER = 600  # characters, with a tool's name and any white space within it
_SHORT_CALL = 2000  # characters; a longer call is tried again only after it has grown by a quarter
_MOST_FAILED_CALLS = 32  # Each may cost a pass over the rest of the reply.


class _State(Enum):
    BETWEEN = auto()  # at the start, or after markup
    REASONING = auto()
    UNCLOSED = auto()  # within reasoning, after the head of a call
    ANSWER = auto()
    CALL = auto()


class _Marker(NamedTuple):
    text: str
    pattern: Pattern
    target: _State
    head: Head | None = None


def _markers(texts: Iterable[str], target: _State) -> list[_Marker]:
    unique = {markup.pattern_of(each): each for each in texts if each.strip()}
    return [_Marker(text, markup.compiled(pattern), target) for pattern, text in unique.items()]


def _head_markers(heads: Iterable[Head]) -> list[_Marker]:
    unique: dict[str, Head] = {}
    for head in heads:
        unique.setdefault(head.pattern.pattern, head)
    return [_Marker(each.markup, each.pattern, _State.CALL, each) for each in unique.values()]


class Markers:
    """The markup that ends each state. It is compiled once for a format."""

    def __init__(self, form: ReplyFormat, special_tokens: Iterable[str]) -> None:
        self.format = form
        own = [form.reasoning] if form.reasoning else []
        self.reasoning_openers = _markers((e.opener for e in (*own, THINK)), _State.REASONING)
        self.reasoning_closers = _markers((e.closer for e in own or [THINK]), _State.BETWEEN)
        self.think_closers = _markers([THINK.closer], _State.BETWEEN)
        self.answer_openers = _markers(form.answer_openers, _State.ANSWER)
        self.tagged_answer_openers = [e for e in self.answer_openers if markup.has_tag(e.text)]
        closer = "" if form.turns.stop else form.turns.answer_closer
        self.answer_closers = _markers([closer], _State.BETWEEN)
        formats = (form.calls, *COMMON) if form.calls else (*COMMON, BARE_LIST)
        heads = [head for each in formats for head in each.heads]
        self.first_heads = _head_markers(e for e in heads if e.is_first)
        self.further_heads = {
            f: _head_markers(e for e in f.heads if not e.is_first) for f in formats
        }
        self.heads_in_text = _head_markers(e for e in heads if e.may_follow_text)
        # A head that starts as the closer of reasoning does is found after that closer.
        closer_start = markup.lexemes(form.reasoning_or_think.closer)[:1]
        self.heads_in_reasoning = [
            each
            for each in self.heads_in_text
            if markup.has_tag(each.text) and markup.lexemes(each.text)[:1] != closer_start
        ]
        self.call_closers = {each: _markers(each.closers, _State.BETWEEN) for each in formats}
        special = list(special_tokens)
        common = (e for e in special if any(e in each.markup for each in COMMON))
        self.tokens = frozenset((*form.tokens(special), *common))


class DerivedReader(Reader):
    """A state machine over the markers. Text that only looks like a call goes out as written."""

    def __init__(self, markers: Markers, prompt: str, schemas: Schemas | None) -> None:
        """Calls are read only where there are `schemas` of tools that were offered."""
        form = markers.format
        self._markers, self._schemas, self.tokens = markers, schemas, markers.tokens
        is_thinking = form.opens_reasoning(prompt)
        self._state = _State.REASONING if is_thinking else _State.BETWEEN
        self._may_think = not (is_thinking or form.closes_reasoning(prompt))
        self._reasoning_closers = markers.reasoning_closers
        self._reasoning = FieldWriter("reasoning")
        is_padded = any(each[-1:].isspace() for each in form.answer_openers)
        self._content = FieldWriter("content", keeps_indent=not (is_padded or is_thinking))
        self._pending = ""  # unread text, which may be the start of a marker
        self._section: CallFormat | None = None  # the format of the call just read
        self._failures = 0
        # These describe the text that is held back in the states CALL and UNCLOSED.
        self._held: list[str] = []
        self._held_length = self._tried_length = 0
        self._call: tuple[Head, str, int] | None = None  # head, tool's name, index of the body

    @property
    def phase(self) -> Phase:
        if self._state is _State.BETWEEN:
            return Phase.BEFORE if self._pending else Phase.OPEN
        return {_State.ANSWER: Phase.ANSWER, _State.CALL: Phase.CALL}.get(self._state, Phase.BEFORE)

    @property
    def is_undecided(self) -> bool:
        return bool(self._pending) or self._state in (_State.CALL, _State.UNCLOSED)

    def openings(self, may_call: bool) -> list[str]:
        markers = self._markers
        found = markers.answer_openers + (markers.reasoning_openers if self._may_think else [])
        if may_call and self._reads_calls:
            found += markers.first_heads
        return [each.text for each in found]

    def feed(self, text: str) -> Delta:
        out = Delta()
        self._pending += text
        while self._advance(out, is_last=False):
            pass
        return out

    def finish(self, is_whole: bool) -> Delta:
        out = Delta()
        while True:
            while self._advance(out, is_last=True):
                pass
            if self._state is not _State.CALL:
                break
            if not self._try_call(out, is_last=is_whole):
                self._give_up_call(out)
        if self._state is _State.UNCLOSED:
            self._finish_unclosed(out, is_whole)
        blanks = self._content.take_blanks()
        if not self._markers.format.turns.answer_closer:
            out.content += blanks
        return out

    @property
    def _reads_calls(self) -> bool:
        return self._schemas is not None and self._failures < _MOST_FAILED_CALLS

    def _advance(self, out: Delta, is_last: bool) -> bool:
        """Takes one step through the pending text. Returns False if it needs more text."""
        if not self._pending:
            return False
        if self._state is _State.CALL:
            text, self._pending = self._pending, ""
            self._hold(text)
            if _SHORT_CALL <= self._held_length <= self._tried_length * 1.25:
                return False
            return self._try_call(out, is_last=False)
        if self._state is _State.BETWEEN:
            return self._advance_between(out, is_last)
        marker, found, start = self._find(self._within(), is_last, is_anchored=False)
        text, self._pending = self._pending[:start], self._pending[start:]
        if self._state is _State.UNCLOSED:
            self._hold(text)
        else:
            (self._content if self._state is _State.ANSWER else self._reasoning).write(text, out)
        if marker:
            self._cross(marker, found, out)
        return marker is not None

    def _advance_between(self, out: Delta, is_last: bool) -> bool:
        words = self._pending.lstrip()
        self._content.write(self._pending[: len(self._pending) - len(words)], out)
        self._pending = words
        if not words:
            return False
        marker, found, start = self._find(self._at_border(), is_last, is_anchored=True)
        if marker:
            self._cross(marker, found, out)
        elif start > 0:
            self._state, self._may_think, self._section = _State.ANSWER, False, None
        return marker is not None or start > 0

    def _at_border(self) -> list[_Marker]:
        markers = self._markers
        found = [*markers.answer_openers, *markers.answer_closers]
        if self._may_think:
            found += markers.reasoning_openers + markers.reasoning_closers
        if self._section:
            found += markers.call_closers[self._section]
            found += markers.further_heads[self._section]
        return found + (markers.first_heads if self._reads_calls else [])

    def _within(self) -> list[_Marker]:
        markers = self._markers
        if self._state is _State.ANSWER:
            return markers.answer_closers + (markers.heads_in_text if self._reads_calls else [])
        closers = self._reasoning_closers + markers.tagged_answer_openers
        if self._state is _State.REASONING and self._reads_calls:
            return closers + markers.heads_in_reasoning
        return closers

    def _find(
        self, markers: Sequence[_Marker], is_last: bool, is_anchored: bool
    ) -> tuple[_Marker | None, Any, int]:
        """Returns the first and longest marker in the pending text, its match, and its start.

        If there is none, or it is too early to tell, the index is where one may yet start.
        """
        text = self._pending
        best, best_match, unsure = None, None, len(text)
        for marker in markers:
            find = marker.pattern.match if is_anchored else marker.pattern.search
            found = find(text, partial=not is_last)
            if found is None or found.start() == len(text):
                continue
            if found.partial:
                if len(text) - found.start() < _LONGEST_MARKER:
                    unsure = min(unsure, found.start())
            elif self._is_offered(marker.text, found.groupdict().get("name")) and (
                best_match is None
                or (found.start(), -found.end()) < (best_match.start(), -best_match.end())
            ):
                best, best_match = marker, found
        if best_match is None or unsure <= best_match.start():
            return None, None, unsure
        return best, best_match, best_match.start()

    def _is_offered(self, head_markup: str, name: str | None) -> bool:
        """Where no tag sets a call apart from prose, it must name one of the tools."""
        is_distinct = markup.has_tag(head_markup) or self._section is not None
        return name is None or is_distinct or name in (self._schemas or ())

    def _cross(self, marker: _Marker, found: Any, out: Delta) -> None:
        """Moves past a marker with which the pending text starts."""
        if marker.head and self._state is _State.REASONING:
            self._state, self._held = _State.UNCLOSED, []
            return
        if marker.head:
            name = found.groupdict().get("name") or ""
            self._call = marker.head, name, found.start("body") - found.start()
            self._state, self._held = _State.CALL, []
            self._held_length = self._tried_length = 0
            return
        if self._state is _State.UNCLOSED:
            self._reasoning.write("".join(self._held), out)
        if marker.target is _State.REASONING and marker.text == THINK.opener:
            self._reasoning_closers = self._markers.think_closers
        self._pending = self._pending[found.end() - found.start() :]
        self._state, self._may_think = marker.target, False
        self._content.meet_markup()

    def _hold(self, text: str) -> None:
        self._held.append(text)
        self._held_length += len(text)

    def _try_call(self, out: Delta, is_last: bool) -> bool:
        """Reads the held text as a call. Returns False if it is too early to tell."""
        assert self._call
        head, name, start = self._call
        text = "".join(self._held)
        self._held, self._tried_length = [text], len(text)
        try:
            found = head.format.read(text, start, name, self._schemas or {}, is_last)
            if found is None:
                return False
            call, end = found
            if not self._is_offered(head.markup, call.name):
                raise NoCallError
        except NoCallError:
            self._give_up_call(out)
            return True
        out.calls.append(call)
        self._pending, self._section = text[end:], head.format
        self._state, self._may_think = _State.BETWEEN, False
        self._content.meet_markup()
        return True

    def _give_up_call(self, out: Delta) -> None:
        """The head goes out as text, and what follows it is read again."""
        assert self._call
        text = "".join(self._held)
        end = max(1, self._call[2])
        self._content.write(text[:end], out)
        self._pending, self._section = text[end:], None
        self._state, self._may_think = _State.ANSWER, False
        self._failures += 1

    def _finish_unclosed(self, out: Delta, is_whole: bool) -> None:
        """Models often make their calls and end the turn without closing the reasoning."""
        text = "".join(self._held)
        heads = self._markers.heads_in_reasoning
        starts = {found.start() for e in heads for found in e.pattern.finditer(text)}
        for start in sorted(starts)[-_MOST_FAILED_CALLS:] if is_whole else ():
            reader = DerivedReader(self._markers, "", self._schemas)
            found = reader.feed(text[start:])
            found.add(reader.finish(is_whole))
            if found.calls and not found.content.strip():
                text, out.calls = text[:start], found.calls
                break
        self._reasoning.write(text, out)
