"""Reads the JSON of another API while it is translated, and names the place of any mistake."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from offload.serving.errors import RequestError
from offload.serving.json_writing import Json
from offload.serving.protocol import MOST_ITEMS

# Both APIs also take these parameters of a chat completion, under the same names.
SHARED = frozenset(
    {
        *("model", "stream", "temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
        *("repetition_penalty", "repeat_penalty", "presence_penalty", "frequency_penalty"),
        *("chat_template_kwargs", "cache_salt"),
    }
)

_KINDS = {str: "a string", bool: "true or false", list: "an array", dict: "an object"}


class Fields(NamedTuple):
    """A JSON object of a request, and the path that leads to it. A null counts as left out."""

    values: Json
    path: str = ""

    def place(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def get(self, name: str, kind: type, default: Any = None) -> Any:
        if (value := self.values.get(name)) is None:
            return default
        if not isinstance(value, kind):
            place = self.place(name)
            raise RequestError(400, f"{place} must be {_KINDS[kind]}.", place, "invalid_type")
        return value

    def require(self, name: str, kind: type = str) -> Any:
        if (value := self.get(name, kind)) is None:
            place = self.place(name)
            raise RequestError(400, f"{place} is missing.", place, "missing_required_parameter")
        return value

    def choice(self, name: str, known: Collection[str], default: str | None = None) -> str:
        """Returns a field that must be one of the `known` words, such as an object's type."""
        word: str = self.get(name, str, default) or self.require(name)
        if word not in known:
            raise self.refusal(name, f"is {word[:60]!r}, and this server takes {', '.join(known)}")
        return word

    def inner(self, name: str) -> "Fields":
        """Returns an object within this one, which is empty if it was left out."""
        return Fields(self.get(name, dict, {}), self.place(name))

    def each(self, name: str, text_type: str | None = None) -> Iterator["Fields"]:
        """Yields the objects of an array. With `text_type`, a string stands for one such part."""
        place = self.place(name)
        if text_type and isinstance(text := self.values.get(name), str):
            yield Fields({"type": text_type, "text": text}, place)
            return
        items = self.get(name, list, [])
        if len(items) > (most := MOST_ITEMS.get(name, MOST_ITEMS["messages"])):
            raise RequestError(400, f"{place} may have {most} items at most.", place)
        for index, item in enumerate(items):
            own = f"{place}[{index}]"
            if not isinstance(item, dict):
                raise RequestError(400, f"{own} must be an object.", own, "invalid_type")
            yield Fields(item, own)

    def parts(self, name: str, text_type: str) -> Iterator["Fields"]:
        """Yields the parts of a content that must be given, as a string or as an array."""
        if self.values.get(name) is None:
            self.require(name)
        return self.each(name, text_type)

    def shared(self, own: Collection[str]) -> Json:
        """Returns the parameters that need no translation, and refuses any but those and `own`."""
        for name, value in self.values.items():
            if value is not None and name not in SHARED and name not in own:
                raise RequestError.of_unknown(name)
        return {name: value for name, value in self.values.items() if name in SHARED}

    def refusal(self, name: str, problem: str) -> RequestError:
        place = self.place(name)
        return RequestError(400, f"{place} {problem}.", place, "unsupported_parameter")
