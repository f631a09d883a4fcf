"""What a tokenizer does that its settings do not say."""

from typing import Any


def opening_tokens(tokenizer: Any) -> list[int]:
    """The start token, if it puts one before a text."""
    return [each for each in tokenizer("a")["input_ids"][:1] if each == tokenizer.bos_token_id]
