"""Lists the bytes of every token for llguidance, whose own way copies the tokenizer three times."""

import json
import re
from array import array
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from transformers.convert_slow_tokenizer import bytes_to_unicode

from offload.base.errors import UsageError

_SPECIAL = b"\xff"  # No text has this byte, so no grammar allows a token that starts with it.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_LETTERS = {ord(letter): byte for byte, letter in bytes_to_unicode().items()}


class Vocabulary(NamedTuple):
    """The bytes of every token, packed to be sent to the grammar's process."""

    data: bytes  # the bytes of all tokens, joined
    offsets: bytes  # each token's start and the last one's end, as 64-bit integers

    @classmethod
    def of(cls, tokenizer: Any, count: int) -> "Vocabulary":
        """Lists `count` tokens. Those past the tokenizer's own are empty."""
        data, offsets = bytearray(), array("q", [0])
        for each in _tokens(tokenizer, count):
            data += each
            offsets.append(len(data))
        return cls(bytes(data), offsets.tobytes())

    def count_prefixes(self) -> int:
        """Returns the number of nodes in a trie of the tokens."""
        data, offsets = np.frombuffer(self.data, np.uint8), np.frombuffer(self.offsets, np.int64)
        places = offsets[:-1]
        ends = offsets[1:]
        nodes = np.zeros_like(offsets[1:])
        count = 0
        while (goes_on := places < ends).any():
            places, ends = places[goes_on], ends[goes_on]
            level, nodes = np.unique(nodes[goes_on] * 256 + data[places], return_inverse=True)
            places = places + 1
            count += len(level)
        return count


def _tokens(tokenizer: Any, count: int) -> Iterator[bytes]:
    if not tokenizer.is_fast:
        raise UsageError("JSON answers need a model with a fast tokenizer.")
    backend = tokenizer.backend_tokenizer
    decode, added = _decoder_of(backend), backend.get_added_tokens_decoder()
    for token in range(count):
        name = backend.id_to_token(token) or ""
        if token not in added:
            yield decode(name)
        elif added[token].special or (name.startswith("<") and name.endswith(">")):
            yield _SPECIAL + name.encode()
        else:
            yield backend.decode([token, token])[len(backend.decode([token])) :].encode()


def _decoder_of(backend: Any) -> Callable[[str], bytes]:
    whole = json.loads(backend.decoder.__getstate__()) if backend.decoder else {}
    steps = {each.get("type"): each for each in whole.get("decoders", [whole])}
    if "ByteLevel" in steps:
        return _from_letters
    if not steps.keys() & {"ByteFallback", "Metaspace"}:
        raise UsageError("JSON answers need a byte-level or a SentencePiece tokenizer.")
    space = steps.get("Replace", {}).get("pattern", {}).get("String")
    space = space or steps.get("Metaspace", {}).get("replacement", " ")

    def decode(name: str) -> bytes:
        if "ByteFallback" in steps and (found := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(found[1])
        return name.replace(space, " ").encode()

    return decode


def _from_letters(name: str) -> bytes:
    try:
        return name.translate(_LETTERS).encode("latin-1")
    except UnicodeEncodeError:
        return _SPECIAL + name.encode()
