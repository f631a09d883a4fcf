"""What a row of training data means, whatever its file looked like, and before any tokenizer.

Each sample has a `place`, such as "data.jsonl, line 7", for error messages.
"""

from dataclasses import dataclass, field
from typing import Any

from offload.chat.messages import Message, Tool


@dataclass(frozen=True)
class Document:
    """Text that is scored throughout."""

    place: str
    text: str
    continues: bool = False  # It is a piece of one long text, so no end token follows it.


@dataclass(frozen=True)
class Chat:
    """Messages in the form that `messages.py` describes.

    Only the assistant's messages are scored, and of those none that is empty or switched off.
    """

    place: str
    messages: list[Message]
    is_scored: list[bool]  # It has one flag for each message.
    tools: list[Tool] | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # These go to the chat template.


@dataclass(frozen=True)
class Pair:
    """A prompt and its completion, as plain strings. Either may hold a template's own markup."""

    place: str
    prompt: str
    completion: str  # If it is blank, there is nothing to learn.
    system: str = ""
    history: tuple[tuple[str, str], ...] = ()  # Earlier prompts and answers, which are scored too.
    separator: str = ""  # It precedes the completion for a model with no chat template.
    tools: list[Tool] | None = None
    variables: dict[str, Any] = field(default_factory=dict)

    def plain_prompt(self) -> str:
        """Returns all that precedes the completion for a model with no chat template."""
        turns = [asked + self.separator + answer for asked, answer in self.history]
        return "\n\n".join(filter(None, (self.system, *turns, self.prompt))) + self.separator

    def as_chat(self) -> Chat:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        for asked, answer in (*self.history, (self.prompt, self.completion)):
            messages.append({"role": "user", "content": asked})
            messages.append({"role": "assistant", "content": answer})
        is_scored = [
            each["role"] == "assistant"
            and bool(each["content"].strip() and self.completion.strip())
            for each in messages
        ]
        return Chat(self.place, messages, is_scored, self.tools, self.variables)


@dataclass(frozen=True)
class Tokenized:
    """A sequence as the user tokenized it. Nothing is added to it."""

    place: str
    ids: list[int]
    is_scored: list[bool]  # It has one flag for each token.


Sample = Document | Pair | Chat | Tokenized


@dataclass(frozen=True)
class Preference:
    """A better and a worse answer, each after the same prompt."""

    place: str
    chosen: Sample
    rejected: Sample
