"""A prompt, from standard input or from an argument."""

import re
from typing import BinaryIO

from offload.base.errors import UsageError
from offload.base.text import read_stream


def read_text(stream: BinaryIO, name: str, encoding: str | None = None) -> str:
    """Returns the text without the line ends that a shell or an editor puts after it."""
    return read_stream(stream, name, encoding).rstrip("\n")


def valid_text(text: str, name: str = "The prompt") -> str:
    """Checks an argument or a typed line, in which Python keeps undecodable bytes as surrogates."""
    if "\0" in text or re.search("[\ud800-\udfff]", text):
        raise UsageError(
            f"{name} is not UTF-8 text. Set the terminal to UTF-8, or send a prompt to standard "
            "input and name its --encoding."
        )
    return text.removeprefix("\ufeff")
