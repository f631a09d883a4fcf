"""Markup is the text that a template writes between two sentinels. These functions compare it and
turn it into patterns. Both go by lexemes (tags, words and signs) and overlook white space."""

import re
from collections.abc import Iterator

import regex

from offload.chat import probes
from offload.chat.messages import TOOL_NAME

Pattern = regex.Pattern[str]

KEY = r"[^<>\n]{1,200}?"
_LEXEME = re.compile(r'<[^<>\n"]*>|\[/?[A-Z_]+\]|\w+|\S')
_SLOTS = {
    **dict.fromkeys(probes.NAMES, f"(?P<name>{TOOL_NAME})"),
    **dict.fromkeys(probes.CALL_IDS, r"[\w.:-]{0,128}"),
    **dict.fromkeys(probes.KEYS, KEY),
}
_SLOT = re.compile(f"({'|'.join(_SLOTS)})")


def lexemes(markup: str) -> list[str]:
    return _LEXEME.findall(markup)


def has_tag(markup: str) -> bool:
    """Whether the markup is unlike anything in ordinary prose."""
    return re.search(r"<[^<>\s]|\[/?[A-Z_]{3}", markup) is not None


def common_prefix(first: str, *others: str) -> str:
    """Returns the start of the first markup that the others share."""
    end = 0
    rows = zip(_LEXEME.finditer(first), *map(lexemes, others), strict=False)
    for found, *rest in rows:
        if any(each != found[0] for each in rest):
            break
        end = found.end()
    return first[:end]


def without_prefix(markup: str, prefix: str) -> str:
    shared = common_prefix(markup, prefix)
    return markup[len(shared) :] if lexemes(shared) == lexemes(prefix) else markup


def without_suffix(markup: str, suffix: str) -> str:
    found, wanted = list(_LEXEME.finditer(markup)), lexemes(suffix)
    if wanted and [each[0] for each in found[-len(wanted) :]] == wanted:
        return markup[: found[-len(wanted)].start()]
    return markup


def endings(markup: str) -> Iterator[str]:
    """Yields what is left of the markup after each lexeme but the last, the shortest first."""
    for found in reversed(list(_LEXEME.finditer(markup))[:-1]):
        yield markup[found.end() :]


def pattern_of(markup: str) -> str:
    """Returns a pattern for the markup, with any name, id, index or key where the probe had one.

    The tool's name is captured as `name`. White space at either end is no part of the match.
    """
    parts: list[str] = []
    has_name = False
    for piece in _SLOT.split(markup):
        if piece in probes.CALL_IDS and has_name:
            # Models that are shown an id after the name often leave it out, with its tag.
            parts[-1] = rf"(?:{parts[-1]}\s*{_SLOTS[piece]})?"
        elif piece in _SLOTS:
            parts.append(_SLOTS[piece])
            has_name |= piece in probes.NAMES
        else:
            parts += [r"\d+" if each.isdigit() else re.escape(each) for each in lexemes(piece)]
    ends_in_word = re.search(r"\w\s+$", markup) and not _SLOT.match(markup.split()[-1])
    return r"\s*".join(parts) + (r"\s" if ends_in_word else "")


def compiled(pattern: str) -> Pattern:
    return regex.compile(pattern, regex.DOTALL)


def first_lexeme(markup: str) -> str:
    """Returns the first lexeme, with the white space before it."""
    found = _LEXEME.search(markup)
    return markup[: found.end()] if found else ""
