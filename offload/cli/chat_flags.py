"""The flags that choose a chat template, which every command that renders or saves one takes."""

import json
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from offload.base.errors import CheckpointError, UsageError
from offload.base.text import read_file
from offload.cli import flags

if TYPE_CHECKING:
    from offload.chat.template import ChatTemplate
    from offload.loading.inspection import Inspection

_TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".txt", ".json")

TemplateChoice = Annotated[
    str | None,
    flags.templating(
        metavar="FILE",
        help="Replaces the model's: a Jinja file or text, a model that has one, or the name of "
        "one of its own.",
    ),
]


@dataclass
class ChatFlags:
    """The flags that choose a chat template and set its variables."""

    chat_template: TemplateChoice = None
    chat_template_kwargs: Annotated[
        str | None,
        flags.templating(metavar="JSON", help="""Its variables: '{"enable_thinking": false}'."""),
    ] = None

    def __post_init__(self) -> None:
        self.variables  # noqa: B018  Bad JSON is refused before the seconds that imports take.

    @cached_property
    def variables(self) -> dict[str, Any]:
        return flags.parse_object(self.chat_template_kwargs, "--chat-template-kwargs")

    def template(self, inspection: "Inspection", now: datetime | None = None) -> "ChatTemplate":
        """Returns the chosen template, and gives it to the model's tokenizer, which saves it."""
        from offload.chat.end_tokens import declared_end_tokens
        from offload.chat.images.prompts import ImagePrompter
        from offload.chat.template import ChatTemplate

        tokenizer = inspection.tokenizer
        own, choice = tokenizer.chat_template, self.chat_template
        if isinstance(own, dict) and choice in own:
            tokenizer.chat_template = own[choice]
        elif choice is not None:
            tokenizer.chat_template = read_template(choice)
            tokenizer.response_template = None  # It describes the replies of another template.
        generation_config = self._generation_config(inspection)
        ends = declared_end_tokens(generation_config, inspection.config, tokenizer)
        template = ChatTemplate(tokenizer, ends, inspection.context, self.variables, now)
        template.images = ImagePrompter(inspection.image_processor)
        if self.chat_template or self.variables:
            template.dialect()  # What cannot be used is refused before the model is loaded.
        if unknown := [each for each in self.variables if each not in str(tokenizer.chat_template)]:
            raise UsageError(f"The chat template has no variable {unknown[0]!r}.")
        return template

    def _generation_config(self, inspection: "Inspection") -> Any:
        """Returns the generation config whose end tokens count."""
        return inspection.generation_config


def read_template(choice: str) -> str | dict[str, str]:
    if "{%" in choice or "{{" in choice:
        return choice
    path = Path(choice).expanduser()
    is_file = path.exists() and not path.is_dir() and path.suffix != ".gguf"
    if is_file or path.suffix in _TEMPLATE_SUFFIXES:
        text = read_file(path)
        found = _in_json(text, path) if path.suffix == ".json" else text
    else:
        found = _of_model(choice)
    if not found:
        raise UsageError(f"{choice} has no chat template.")
    return found


def _in_json(text: str, path: Path) -> Any:
    """Returns the chat template in a tokenizer's or a processor's config."""
    try:
        found = json.loads(text).get("chat_template")
        return {e["name"]: e["template"] for e in found} if isinstance(found, list) else found
    except (ValueError, AttributeError, KeyError, TypeError):
        raise UsageError(f"{path} is not a JSON object with a chat_template.") from None


def _of_model(name: str) -> Any:
    from offload.api import load_tokenizer

    try:
        return load_tokenizer(name).chat_template
    except CheckpointError as error:
        raise UsageError(f"--chat-template takes a Jinja file or a model. {error}") from error
