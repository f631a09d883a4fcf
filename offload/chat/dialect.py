"""Derives a model's chat format from one template and one set of its variables."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from offload.base.errors import UsageError
from offload.chat.formats import markup
from offload.chat.formats.calls import GENERIC, Schemas
from offload.chat.formats.replies import THINK, ReplyFormat
from offload.chat.formats.turns import TurnFormat
from offload.chat.history import HistoryRenderer
from offload.chat.messages import INSTRUCTION_ROLES, Message, Tool, with_linked_calls
from offload.chat.readers.base import Reader
from offload.chat.readers.derived import DerivedReader, Markers
from offload.chat.readers.harmony import CHANNEL, MESSAGE, HarmonyReader
from offload.chat.readers.response_template import ResponseTemplateReader, declared_tokens
from offload.chat.renderer import Renderer
from offload.chat.tokenizing import Escaper, control_tokens, special_tokens

_CUT = "zqcutzq"  # marks the end of a message that is to be continued


class Dialect:
    """Renders chats and reads replies. Making one renders a few dozen probes of the template."""

    def __init__(
        self,
        tokenizer: Any,
        source: str,
        variables: Mapping[str, Any],
        has_tools: bool,
        declared_ends: Sequence[int],
        now: datetime | None,
    ) -> None:
        self._tokenizer, self.source = tokenizer, source
        self.is_harmony = CHANNEL in source and MESSAGE in source
        self.control_tokens = tokens = control_tokens(tokenizer, source)
        # The model's config may name an end token that the tokenizer holds as an ordinary one.
        tokens |= {
            text: each
            for each in declared_ends
            if (text := tokenizer.convert_ids_to_tokens(each)) and markup.has_tag(text)
        }
        self._escaper = Escaper(tokens)
        variables = self._escaper.escape(dict(variables))
        self._renderer = renderer = Renderer(tokenizer, source, variables, has_tools, now)
        known_ends = [text for text in tokens if tokens[text] in declared_ends]
        turns = TurnFormat(renderer, tokens, known_ends)
        self.format = form = ReplyFormat(turns, source)
        self.history = HistoryRenderer(renderer, form)
        # A reply ends at any of these ids.
        self.end_tokens = {*declared_ends, *(tokens[each] for each in turns.end_tokens)}
        special = special_tokens(tokenizer).values()
        self._markers = Markers(form, special)
        self._declared_tokens = None
        response_template = getattr(tokenizer, "response_template", None)
        if response_template and (form.calls or not has_tools):  # It cannot read generic calls.
            self._declared_tokens = declared_tokens(response_template, special)
        # Instructions describe the markup of replies, and data sets write calls out in an answer.
        # That markup cannot forge a turn, so it stays what it is there.
        generic = {each for each in tokens if each in GENERIC.markup}
        inner = (form.tokens(tokens) | generic) - turns.frame_tokens - turns.end_tokens
        thinking = {word for each in form.reasoning or () for word in markup.lexemes(each)}
        thinking = {each for each in thinking if markup.has_tag(each)}
        self._instruction_escaper = Escaper(tokens.keys() - inner)
        self._answer_escaper = Escaper(tokens.keys() - inner | thinking)

    def prepare(self, messages: Sequence[Message]) -> list[Message]:
        """Returns the messages as `render` takes them, with their texts escaped."""
        prepared = []
        for message in with_linked_calls(messages):
            escaper = self._escaper
            if message["role"] == "assistant":
                message, escaper = self._with_reasoning_apart(message), self._answer_escaper
            elif message["role"] in INSTRUCTION_ROLES:
                escaper = self._instruction_escaper
            own = self._escaper.escape(message | {"content": ""})
            prepared.append(own | {"content": escaper.escape(message["content"])})
        return prepared

    def render(self, prepared: list[Message], tools: Sequence[Tool], is_prompt: bool) -> str:
        """Returns the chat's text, to be tokenized by `TextEncoder.encode_rendered`."""
        return self.history.render(prepared, self._escaper.escape(list(tools)), is_prompt)

    def render_unfinished(self, prepared: list[Message], tools: Sequence[Tool]) -> str:
        """Returns the chat's text up to the end of the words of its last message."""
        *earlier, last = prepared
        if last["role"] != "assistant" or "tool_calls" in last:
            raise UsageError("Only an assistant's message without tool calls can be continued.")
        # The space shows whether the template trims a message, as it then trims the real one.
        marked = last | {"content": f"{last['content']}{_CUT} "}
        text, cut, rest = self.render([*earlier, marked], tools, is_prompt=False).rpartition(_CUT)
        if not cut:
            raise UsageError("The chat template changes the last message, so it cannot go on.")
        return text if rest.startswith(" ") or not last["content"] else text.rstrip()

    def reader(self, prompt: str | None, schemas: Schemas | None) -> Reader:
        """Returns a reader for a rendered prompt's reply, or with None for the rest of an answer.
        It reads calls only with `schemas`."""
        reader: Reader = DerivedReader(self._markers, prompt or "", schemas)
        if self.is_harmony:
            reader = HarmonyReader(schemas)
        if prompt is None:  # Having read some words, it stands within the answer.
            reader.feed(f"{CHANNEL}final{MESSAGE}." if self.is_harmony else ".")
            return reader
        if self._declared_tokens is None:
            return reader
        return ResponseTemplateReader(
            self._tokenizer, self._declared_tokens, reader, prompt, schemas
        )

    def probe(self, *messages: Message) -> str:
        """Returns the template's text for messages of sentinels, or "" if it refuses them."""
        return self._renderer.probe(*messages)

    def without_end_token(self, message: Message) -> Message:
        """Strips the template's own end token, with which some data sets end an answer."""
        content = message["content"].rstrip()
        for token in self.format.turns.end_tokens if message["role"] == "assistant" else ():
            if content.endswith(token):
                return message | {"content": content.removesuffix(token)}
        return message

    def _with_reasoning_apart(self, message: Message) -> Message:
        """Moves reasoning that is written out at the start of the content to its own field."""
        if self.format.reasoning is None or message.get("reasoning_content"):
            return message
        content = message["content"]
        for opener, closer in (self.format.reasoning, THINK):
            before, found, after = content.partition(closer.strip())
            thought = markup.without_prefix(before, opener)
            # Where the prompt opened the reasoning, only its closer is in the text.
            if found and (thought != before or re.search(r"\n\s*$", before)):
                return message | {"reasoning_content": thought.strip(), "content": after.lstrip()}
        return message
