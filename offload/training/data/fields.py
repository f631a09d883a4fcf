"""The fields that rows of training data and rows of prompts have in common."""

from collections.abc import Sequence
from typing import Any

from offload.base.errors import UsageError
from offload.chat.messages import Tool
from offload.training.data.columns import Columns
from offload.training.data.messages import Turn, read_tools, read_turns, text_of
from offload.training.data.values import is_list_of, is_missing, parsed

CONVERSATIONS = ("messages", "conversations", "conversation")
BESIDE_PROMPT = ("input", "context")
IGNORE = "or ignore the column with --columns {}="  # ends the advice about a column


class Fields:
    """A row's fields under our names. It remembers which of them were read."""

    def __init__(self, value: Any, columns: Columns, bare_text: str) -> None:
        """A row that is only a string is the field `bare_text`, and a list is its messages."""
        if isinstance(value, str | list):
            value = {bare_text if isinstance(value, str) else "messages": value}
        if not isinstance(value, dict):
            raise UsageError(f"a row must be an object, not {str(value)[:40]}")
        self._mapping, self._values = columns.mapping, columns.rename(value)
        self._read: set[str] = set()
        if not (layout := columns.layout(self._values)):
            raise UsageError(columns.complaint(value))
        self.layout = layout

    def get(self, name: str) -> Any:
        self._read.add(name)
        return self._values.get(name)

    def text(self, name: str) -> str:
        return text_of(self.get(name), name)

    def is_mapped(self, name: str) -> bool:
        return name in self._mapping

    def own_name(self, name: str) -> str:
        """Returns the file's name for a field."""
        return self._mapping.get(name, name)

    def unread(self) -> dict[str, Any]:
        """Returns the fields that have a value, and that nothing has asked for."""
        return {
            name: value
            for name, value in self._values.items()
            if name and name not in self._read and not (is_missing(value) or value in ("", [], {}))
        }

    def prompt(self, name: str) -> str:
        """Returns the text under this name, followed by the row's input and context."""
        return "\n\n".join(filter(None, map(self.text, dict.fromkeys((name, *BESIDE_PROMPT)))))

    def history(self) -> tuple[tuple[str, str], ...]:
        pairs = parsed(self.get("history"), "history") or []
        if not is_list_of(list, pairs) or any(len(each) != 2 for each in pairs):
            raise UsageError("its history is not a list of pairs")
        return tuple((text_of(a, "history"), text_of(b, "history")) for a, b in pairs)

    def prompt_turns(self, name: str) -> list[Turn]:
        """Returns the history and the prompt as messages."""
        messages = [
            {"role": role, "content": text}
            for pair in self.history()
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
        return read_turns([*messages, {"role": "user", "content": self.prompt(name)}])

    def with_system(self, turns: list[Turn]) -> list[Turn]:
        """Puts the row's `system` first, unless the messages start with their own."""
        if turns and turns[0].message["role"] != "system" and (system := self.text("system")):
            return [Turn({"role": "system", "content": system}, False, []), *turns]
        return turns

    def tools(self, turns: Sequence[Turn] = ()) -> list[Tool] | None:
        own = read_tools(self.get("tools")) or read_tools(self.get("functions"))
        return own or [tool for turn in turns for tool in turn.tools] or None

    def variables(self) -> dict[str, Any]:
        variables = parsed(self.get("chat_template_kwargs"), "chat_template_kwargs") or {}
        if not isinstance(variables, dict):
            raise UsageError("its chat_template_kwargs is not an object")
        return variables
