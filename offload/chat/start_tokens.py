"""Finds out whether a tokenizer adds a start token, which its settings do not always say."""

from typing import Any


def start_tokens(tokenizer: Any) -> list[int]:
    """Returns a list of the start token if the tokenizer puts one before a text, or else []."""
    return [each for each in tokenizer("a")["input_ids"][:1] if each == tokenizer.bos_token_id]
