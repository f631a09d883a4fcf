"""The notations in which templates write a call's arguments one by one.

Each is derived from the markup of a few probe calls, and reads from just after the tool's name to
the end of the call. `read` raises ValueError for text that is no call, or not yet a whole one.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from offload.chat import probes
from offload.chat.formats import markup
from offload.chat.formats.literals import read_literal, skip_space
from offload.chat.formats.markup import KEY, Pattern, compiled, pattern_of
from offload.chat.formats.schemas import Schema

# Gives the text of a call with these arguments, from after its name to the end of the reply.
WriteCall = Callable[[dict[str, Any]], str]

_NUMBER = str(probes.NUMBER)
# Some templates write a string differently once it has characters like these.
_AWKWARD_STRING = f"{probes.STRING}<\n\\{probes.STRING}"
_LITERAL_KEY = r"[^\n=:,(){}]{1,200}?"


class Notation(Protocol):
    """A way to write arguments. `read` returns them, and the index at which the call ends."""

    start: str  # a pattern for the markup that follows the tool's name
    closer: str  # the markup after the last value

    def read(self, text: str, start: int, schema: Schema) -> tuple[dict[str, Any], int]: ...


class _Frame(NamedTuple):
    """The markup of a call with two arguments: first KEY middle VALUE between KEY middle VALUE."""

    first: str
    middle: str
    between: str
    last: str


def derive_notation(write: WriteCall, section_closer: str, followers: str) -> Notation:
    """Returns the notation that `write` uses, or raises ValueError if none fits. `followers` is a
    pattern for what may come after a call."""

    def frame_of(value: Any) -> _Frame:
        first, _, rest = write(dict.fromkeys(probes.KEYS, value)).partition(probes.KEYS[0])
        middle, rest = rest.split(str(value), 1)
        _, last = rest.rsplit(str(value), 1)
        between = rest[: rest.index(probes.KEYS[1])]
        return _Frame(first, middle, between, markup.without_suffix(last, section_closer))

    number, string = frame_of(probes.NUMBER), frame_of(probes.STRING)
    empty = markup.without_suffix(write({}), section_closer)
    is_raw = _AWKWARD_STRING in write({probes.KEYS[0]: _AWKWARD_STRING})
    quote = string.middle.removeprefix(number.middle)
    if quote and string.between == quote + number.between:
        return _Literals(number, empty, quote, followers if is_raw else None)
    nested = write({probes.KEYS[0]: {probes.KEYS[1]: probes.NUMBER}})
    if probes.KEYS[1] + number.middle + _NUMBER in nested:
        return _Elements(number, empty, write({probes.KEYS[0]: [probes.NUMBER]}))
    return _Tags(number, [string, frame_of(_AWKWARD_STRING)], empty)


def _spaced(text: str) -> str:
    return rf"\s*{pattern_of(text)}"


def _require(pattern: Pattern, text: str, start: int) -> Any:
    if not (found := pattern.match(text, start)):
        raise ValueError("The call's markup is missing.")
    return found


class _Literals:
    """Strings are quoted, as in `f(a="x", b=1)` or `f{a:<quote>x<quote>,b:1}`."""

    def __init__(self, frame: _Frame, empty: str, quote: str, followers: str | None) -> None:
        """`followers` is given where the template escapes nothing between ordinary quotes."""
        self._frame, self._followers, self.closer = frame, followers, frame.last
        self._quote = quote if len(quote) > 1 else None
        self.start = _spaced(frame.first)
        key = rf"\s*(?P<key>{_LITERAL_KEY}){_spaced(frame.middle)}"
        self._first = compiled(f"{_spaced(empty)}|{self.start}{key}")
        self._next = compiled(f"{_spaced(frame.last)}|{_spaced(frame.between)}{key}")

    def read(self, text: str, start: int, schema: Schema) -> tuple[dict[str, Any], int]:
        arguments, found = {}, _require(self._first, text, start)
        while found["key"]:
            key, at = found["key"].strip("\"'"), skip_space(text, found.end())
            if self._followers and not self._quote and text.startswith(("'", '"'), at):
                arguments[key], at = self._read_unescaped(text, at, schema.keys() - {key})
            else:
                arguments[key], at = read_literal(text, at, self._quote)
            found = _require(self._next, text, at)
        return arguments, found.end()

    def _read_unescaped(self, text: str, start: int, keys: set[str]) -> tuple[str, int]:
        """The string ends at the first quotation mark after which the call can go on."""
        frame = self._frame
        key = "|".join(map(re.escape, keys)) or r"\w+"
        following = rf"{_spaced(frame.between)}\s*(?:{key}){_spaced(frame.middle)}"
        ending = rf"{text[start]}(?={following}|{_spaced(frame.last)}\s*(?:{self._followers}))"
        if not (found := compiled(ending).search(text, start + 1)):
            raise ValueError("The string has no end.")
        return text[start + 1 : found.start()], found.end()


@dataclass(frozen=True)
class _ValueForm:
    """One way to write a value between tags."""

    middle: Pattern
    end: Pattern  # It captures the next key, unless the call ends.
    padding: tuple[str, str]  # the white space that the template puts around the value
    is_string: bool


class _Tags:
    """Each value stands unquoted between tags, as in `<parameter=a>x</parameter>`.

    A value may hold the closing tag, since it ends only where the call can go on.
    """

    def __init__(self, number: _Frame, strings: list[_Frame], empty: str) -> None:
        self.closer = number.last
        self.start = rf"(?:{_spaced(empty)}|{_spaced(number.first)})"
        self._is_typed = strings[0] != number  # The markup says which values are strings.
        frames = [each for each in dict.fromkeys(strings) if each != number]
        middles = [*(pattern_of(each.middle) for each in frames), _any_type(number, strings[0])]
        key = rf"(?P<key>{KEY})(?=\s*(?:{'|'.join(middles)}))"
        self._first = compiled(rf"{_spaced(empty)}|{_spaced(number.first)}\s*{key}")
        self._forms = list[_ValueForm]()
        for frame, middle in zip([*frames, number], middles, strict=True):
            end = compiled(rf"{pattern_of(frame.last)}|{pattern_of(frame.between)}\s*{key}")
            before = frame.middle[len(frame.middle.rstrip()) :]
            after = frame.last[: skip_space(frame.last, 0)]
            form = _ValueForm(compiled(rf"\s*{middle}"), end, (before, after), frame is not number)
            self._forms.append(form)
        if not (markup.has_tag(number.last) and markup.has_tag(number.between)):
            raise ValueError("Nothing marks the end of a value.")

    def read(self, text: str, start: int, schema: Schema) -> tuple[dict[str, Any], int]:
        arguments, found = {}, _require(self._first, text, start)
        while key := found["key"]:
            form = next(each for each in self._forms if each.middle.match(text, found.end()))
            at = _require(form.middle, text, found.end()).end()
            if not (found := form.end.search(text, at)):
                raise ValueError("The value has no end.")
            value = text[at : found.start()].removeprefix(form.padding[0])
            value, key = value.removesuffix(form.padding[1]), key.strip()
            typing = Schema.of(None) if self._is_typed else schema.of_key(key)
            arguments[key] = value if form.is_string else typing.value_of(value)
        return arguments, found.end()


def _any_type(number: _Frame, string: _Frame) -> str:
    """Returns a pattern for the markup before a value, which allows any word as its type."""
    ours, theirs = markup.lexemes(number.middle), markup.lexemes(string.middle)
    if len(ours) != len(theirs):
        return pattern_of(number.middle)
    pairs = zip(ours, theirs, strict=True)
    return r"\s*".join(re.escape(a) if a == b else r"\w+" for a, b in pairs)


class _Elements:
    """Objects and lists nest as XML does, as in `<a><item>1</item></a>`."""

    def __init__(self, frame: _Frame, empty: str, listed: str) -> None:
        self.closer = frame.last
        self._empty = compiled(_spaced(empty))
        # The key is written again in the closing tag, which the next opening tag follows.
        before_key, _, rest = frame.between.partition(probes.KEYS[0])
        self._closing = before_key, frame.middle
        opening = rest.removeprefix(frame.middle).lstrip()
        self._open = compiled(rf"\s*{re.escape(opening)}(?!/)({KEY}){re.escape(frame.middle)}")
        self._first = compiled(_spaced(frame.first.removesuffix(opening)))
        self._last = compiled(_spaced(frame.last.partition(probes.KEYS[1] + frame.middle)[2]))
        self.start = rf"(?:{self._empty.pattern}|{_spaced(frame.first)})"
        self._item = self._open.findall(listed.partition(_NUMBER)[0])[-1]

    def read(self, text: str, start: int, schema: Schema) -> tuple[dict[str, Any], int]:
        if found := self._empty.match(text, start):
            return {}, found.end()
        children, at = self._read_children(text, _require(self._first, text, start).end())
        end = _require(self._last, text, at).end()
        return {key: self._value(each, schema.of_key(key)) for key, each in children}, end

    def _read_children(self, text: str, at: int) -> tuple[list[tuple[str, Any]], int]:
        children = []
        while found := self._open.match(text, at):
            inner, at = self._read_children(text, found.end())
            closing = found[1].join(self._closing)
            end = text.index(closing, at)
            children.append((found[1], inner or text[at:end]))
            at = end + len(closing)
        return children, at

    def _value(self, inner: Any, schema: Schema) -> Any:
        if inner == "":
            empties: tuple[Any, ...] = ("", [], {}, None)
            return next((each for each in empties if schema.allows(each)), "")
        if isinstance(inner, str):
            return schema.value_of(inner)
        if all(key == self._item for key, _ in inner) and schema.allows([]):
            return [self._value(each, schema.of_item(n)) for n, (_, each) in enumerate(inner)]
        return {key: self._value(each, schema.of_key(key)) for key, each in inner}
