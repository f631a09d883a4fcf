"""Estimates the memory that a JSON body will take, without parsing it.

Parsing holds the interpreter's lock, and can take a hundred times the body's size in memory.
"""

import re
from typing import NamedTuple

import numpy as np

from offload.chat.tokenizing import TooLongError
from offload.serving.errors import RequestError

MOST_VALUES = 2_000_000
MOST_STRUCTURES = 400_000  # objects, arrays and keys together
_MOST_DEPTH = 200
_TAIL_BYTES = 32  # kept from the previous part, since a pattern may begin there
# These are the bytes for each of the things that are counted, in one copy of the parsed body.
_VALUE_BYTES, _STRING_BYTES, _CONTAINER_BYTES, _KEY_BYTES = 48, 64, 300, 100
_RAW_COPIES = 2  # The array of its bytes is copied as it grows.
_COPIES = 2  # It is parsed, and then checked.
_RENDERED_COPIES = 7  # A chat is also escaped, spelled for the template, rendered and split.
_INDENT_BYTES = 4 * 4  # A template may print JSON with four spaces for each level.
_TOKEN_LIST = re.compile(rb'"prompt"\s*:\s*\[\s*-?\d')
# Python takes up to four bytes for each character of a string that has one character like these.
_WIDE = re.compile(rb"\\u(?:[^0]|0[^0])")


class Cost(NamedTuple):
    """The memory that a request's body takes."""

    peak: int  # the bytes needed while the request is prepared
    kept: int  # the bytes held until the request ends


class BodyCounter:
    """Counts the values, strings and containers of a JSON body as it arrives."""

    def __init__(self, is_rendered: bool, context: int | None) -> None:
        """A body that `is_rendered` goes through a chat template."""
        self._copies = _RENDERED_COPIES if is_rendered else _COPIES
        self._is_rendered = is_rendered
        self.nbytes = self._values = self._quotes = self._containers = self._keys = 0
        self._depth = self._indents = 0
        self._width, self._escape, self._tail = 1, b"", b""
        self._context = None if is_rendered else context
        self._tokens = 0  # the count so far, while a prompt that is a list of tokens arrives

    def add(self, part: bytes) -> None:
        """Raises RequestError if the body has too many parts, or its prompt too many tokens."""
        self.nbytes += len(part)
        if not part.isascii() or _WIDE.search(self._tail + part):
            self._width = 4
        self._count_tokens(part)
        self._tail = (self._tail + part)[-_TAIL_BYTES:]
        outside = self._outside_strings(part)
        marks = np.frombuffer(outside, np.uint8)
        opens, closes = np.isin(marks, (*b"[{",)), np.isin(marks, (*b"]}",))
        depths = self._depth + np.cumsum(opens.astype(np.int32) - closes)
        self._depth = int(depths[-1]) if len(depths) else self._depth
        self._indents += int(depths[opens | closes | (marks == ord(","))].clip(0).sum())
        self._values += outside.count(b",")
        self._keys += outside.count(b":")
        self._containers += int(opens.sum())
        if self._values > MOST_VALUES or self._containers + self._keys > MOST_STRUCTURES:
            message = (
                f"A request may have {MOST_VALUES} values, and {MOST_STRUCTURES} objects, arrays "
                "and keys."
            )
            raise RequestError(413, message, code="request_too_large")
        if depths.max(initial=0) > _MOST_DEPTH:
            raise RequestError(400, f"The JSON may be nested {_MOST_DEPTH} levels deep at most.")

    def least_bytes(self, nbytes: int) -> int:
        """Returns a lower bound on the peak memory of any body of this size."""
        return (_RAW_COPIES + self._copies) * nbytes

    @property
    def cost(self) -> Cost:
        one = self._width * self.nbytes + _VALUE_BYTES * self._values
        one += _STRING_BYTES * self._quotes // 2
        one += _CONTAINER_BYTES * self._containers + _KEY_BYTES * self._keys
        peak = _RAW_COPIES * self.nbytes + self._copies * one
        if self._is_rendered:
            return Cost(peak + self._width * _INDENT_BYTES * self._indents, 2 * one)
        return Cost(peak, one)

    def _count_tokens(self, part: bytes) -> None:
        if not self._tokens and (found := _TOKEN_LIST.search(self._tail + part)):
            if (start := found.end() - len(self._tail)) <= 0:  # It was seen in the last part.
                return
            self._tokens, part = 1, part[start:]
        if self._tokens and self._context:
            listed, end, _ = part.partition(b"]")
            if (count := self._tokens + listed.count(b",")) >= self._context:
                error = TooLongError.of(count if end else f"at least {count}", self._context)
                raise RequestError.of(error, "prompt")
            self._tokens = 0 if end else count

    def _outside_strings(self, part: bytes) -> bytes:
        text = (self._escape + part).replace(b"\\\\", b"")
        self._escape = b"\\" if text.endswith(b"\\") else b""
        pieces = text.replace(b'\\"', b"").split(b'"')
        outside = b"".join(pieces[self._quotes % 2 :: 2])
        self._quotes += len(pieces) - 1
        return outside
