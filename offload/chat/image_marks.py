"""Stands a mark in a message's text for each of its images, so that it stays a string."""

import secrets
from collections.abc import Sequence
from typing import Any

from offload.chat.messages import Message

# No text can spell it, since it is drawn anew by each process. It never reaches a prompt.
IMAGE_MARK = f"\ufdd1{secrets.token_hex(8)}\ufdd1"


def image_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def with_marks(messages: Sequence[Message]) -> tuple[list[Message], list[str]]:
    """Takes messages whose content may be a list of OpenAI's parts, and returns them with strings,
    and the URLs of their images in order."""
    marked, urls = [], []
    for message in messages:
        if isinstance(parts := message["content"], str):
            marked.append(message)
            continue
        text, follows_text = "", False
        for part in parts:
            if is_text := part["type"] == "text":
                text += "\n" + part["text"] if follows_text else part["text"]
            else:
                source = part["image_url"]
                urls.append(source if isinstance(source, str) else source["url"])
                text += IMAGE_MARK
            follows_text = is_text
        marked.append(message | {"content": text})
    return marked, urls


def template_parts(text: str) -> list[dict[str, str]]:
    """Returns a marked text as the parts that chat templates take."""
    parts = []
    for index, piece in enumerate(text.split(IMAGE_MARK)):
        if index:
            parts.append({"type": "image"})
        if piece:
            parts.append({"type": "text", "text": piece})
    return parts


def with_parts(marked: Sequence[Message], urls: Sequence[str]) -> list[Message]:
    """Undoes `with_marks`."""
    left, messages = iter(urls), []
    for message in marked:
        if IMAGE_MARK in message["content"]:
            parts = template_parts(message["content"])
            content = [e if e["type"] == "text" else image_part(next(left)) for e in parts]
            message = message | {"content": content}
        messages.append(message)
    return messages


def text_of(message: Message, for_image: str) -> str:
    """Returns a message's text, with `for_image` in the place of each image."""
    return str(with_marks([message])[0][0]["content"]).replace(IMAGE_MARK, for_image)
