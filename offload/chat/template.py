"""A model's chat template: the one way from messages to a prompt, for every command."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from offload.base.errors import UsageError
from offload.chat.dialect import Dialect
from offload.chat.image_marks import with_marks
from offload.chat.images.prompts import ChatImage, ImagePrompter
from offload.chat.infilling import Infiller
from offload.chat.messages import Message, Tool
from offload.chat.readers.base import Reader
from offload.chat.renderer import TemplateError
from offload.chat.tokenizing import TextEncoder
from offload.engine.images.placed import PromptImages

_THINKING_SWITCHES = ("enable_thinking", "thinking")  # Qwen's and GLM's, and DeepSeek's
_HARMONY_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_KEPT_DIALECTS = 16

Variables = Mapping[str, Any]


@dataclass(frozen=True)
class Prompt:
    """The tokens of a prompt, with all that is needed to read its reply."""

    ids: list[int]
    end_tokens: frozenset[int]
    new_reader: Callable[[], Reader] = Reader
    stops: tuple[str, ...] = ()  # strings that end a turn where no token does
    is_continued: bool = True  # whether the reply continues a text, rather than starting a turn
    control_tokens: Mapping[str, int] = field(default_factory=dict)  # the template's, text to id
    images: PromptImages | None = None


class ChatTemplate:
    """Makes prompts from chats, and from plain text, which needs no template."""

    def __init__(
        self,
        tokenizer: Any,
        end_tokens: Sequence[int],
        context: int | None = None,
        variables: Variables | None = None,
        now: datetime | None = None,
    ) -> None:
        """`end_tokens` are those that the model declares, and `variables` apply to every chat.

        With `now`, the template's clock is stopped, so that a chat always gives the same tokens.
        """
        self.tokenizer, self.encoder = tokenizer, TextEncoder(tokenizer)
        self.declared_ends, self.context = list(end_tokens), context
        self.variables, self.now = dict(variables or {}), now
        self.images = ImagePrompter()  # It takes none until it is given a processor.
        self._dialect = functools.lru_cache(_KEPT_DIALECTS)(self._make_dialect)

    @property
    def exists(self) -> bool:
        return bool(self.tokenizer.chat_template)

    @property
    def usual_end_tokens(self) -> set[int]:
        """The ids that end a chat without tools, or plain text if there is no usable template."""
        try:
            return self.dialect().end_tokens
        except UsageError:
            return set(self.declared_ends)

    def dialect(self, has_tools: bool = False, variables: Variables | None = None) -> Dialect:
        if not self.exists:
            raise UsageError(
                "This model has no chat template. Give it one with --chat-template, or pass --raw "
                "to send the text as it is."
            )
        return self._dialect(has_tools, json.dumps(self.variables | dict(variables or {})))

    def text_prompt(self, text: str, adds_special: bool = True) -> Prompt:
        """Returns the prompt for plain text. Special tokens in the text are taken as such."""
        self.encoder.refuse_far_too_long(text, self.context)
        return self.token_prompt(self.encoder.encode_plain(text, adds_special))

    def infill_prompt(self, prefix: str, suffix: str) -> Prompt:
        """Returns the prompt whose answer is the text between the two."""
        self.encoder.refuse_far_too_long(prefix + suffix, self.context)
        infiller = self._infiller
        return Prompt(
            infiller.encode(prefix, suffix), infiller.end_tokens.union(self.declared_ends)
        )

    def token_prompt(self, ids: list[int]) -> Prompt:
        return Prompt(ids, frozenset(self.declared_ends))

    def raw_prompt(self, messages: Sequence[Message]) -> Prompt:
        """Returns a prompt of the messages' texts, one on each line, with no template."""
        messages, urls = with_marks(messages)
        if urls:
            raise UsageError("Images need a chat template, so they do not go with --raw.")
        return self.text_prompt("\n".join(each["content"] for each in messages))

    def chat_prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        variables: Variables | None = None,
        effort: str | None = None,
        is_continued: bool = False,
    ) -> Prompt:
        """Renders a chat. `effort` is OpenAI's `reasoning_effort`, which `variables` overrule. If
        the chat `is_continued`, the reply goes on with its last message, which is the assistant's.
        A message with images has a list of OpenAI's parts as its content.
        """
        messages, urls = with_marks(messages)
        self.encoder.refuse_far_too_long("".join(e["content"] for e in messages), self.context)
        variables = self._variables_for(effort, bool(tools)) | dict(variables or {})
        dialect = self.dialect(bool(tools), variables)
        prepared, images = dialect.prepare(messages), list[ChatImage]()
        if urls:
            prepared = self.images.with_inline_images(prepared, dialect)
        if is_continued:
            text = dialect.render_unfinished(prepared, tools)
        else:
            text = dialect.render(prepared, tools, is_prompt=True)
        if urls:
            images = self.images.prepare(urls, self.context, self.encoder.borrow)
            text = self.images.expand(text, images)
        self.encoder.refuse_far_too_long(text, self.context)
        functions = [each["function"] for each in tools]
        schemas = {each["name"]: each.get("parameters") for each in functions} or None
        stop = dialect.format.turns.stop
        ids = self.encoder.encode_rendered(text)
        return Prompt(
            ids,
            frozenset(dialect.end_tokens),
            functools.partial(dialect.reader, None if is_continued else text, schemas),
            (stop,) if stop else (),
            is_continued=is_continued,
            control_tokens=dialect.control_tokens,
            images=self.images.place(ids, images) if images else None,
        )

    def thinking_variables(self, is_on: bool, has_tools: bool) -> dict[str, Any]:
        """Returns the template's switches for reasoning, all set to `is_on`."""
        source = self.dialect(has_tools).source
        return {name: is_on for name in _THINKING_SWITCHES if name in source}

    @functools.cached_property
    def _infiller(self) -> Infiller:
        return Infiller(self.tokenizer, self.encoder)

    def _variables_for(self, effort: str | None, has_tools: bool) -> dict[str, Any]:
        """An effort is a hint, so what the template does not have of it is left out."""
        if effort is None:
            return {}
        if (dialect := self.dialect(has_tools)).is_harmony:
            return {"reasoning_effort": _HARMONY_EFFORTS.get(effort, effort)}
        variables = self.thinking_variables(effort != "none", has_tools)
        if effort != "none" and "reasoning_effort" in dialect.source:
            with suppress(TemplateError):  # A template may refuse a level that it does not know.
                self.dialect(has_tools, variables | {"reasoning_effort": effort})
                variables["reasoning_effort"] = effort
        return variables

    def _make_dialect(self, has_tools: bool, variables: str) -> Dialect:
        try:
            source = self.tokenizer.get_chat_template(None, [{}] if has_tools else None)
        except ValueError:
            names = ", ".join(self.tokenizer.chat_template)
            raise UsageError(
                f"This model has the chat templates {names}, and no default. Choose one with "
                "--chat-template."
            ) from None
        return Dialect(
            self.tokenizer, source, json.loads(variables), has_tools, self.declared_ends, self.now
        )
