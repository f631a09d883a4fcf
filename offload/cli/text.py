"""Users' text, from a file, from standard input or from an argument."""

import codecs
import re
from typing import BinaryIO

from offload.base.errors import UsageError
from offload.base.sizes import MB, format_size

_MOST_BYTES = 64 * MB


def read_text(stream: BinaryIO, name: str) -> str:
    data = stream.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise UsageError(f"{name} passes the limit of {format_size(_MOST_BYTES)}.")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16", "replace") if is_utf16 else data.decode("utf-8", "surrogateescape")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")


def valid_text(text: str, name: str = "The prompt") -> str:
    if "\0" in text or re.search("[\ud800-\udfff]", text):
        raise UsageError(f"{name} is not UTF-8 text. Save or convert it as UTF-8.")
    return text.removeprefix("\ufeff")
