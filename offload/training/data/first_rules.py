"""The rules by which the first release made examples.

A run is stored with a fingerprint of its tokens and loss masks, and its checkpoints hold a place in
their order. These rules let a run that the first release began go on as it would have, where
today's rules give other examples. No new run uses them.
"""

import os
from collections.abc import Callable

from offload.base.errors import UsageError, one_line
from offload.chat.messages import Message
from offload.chat.renderer import with_stopped_clock
from offload.chat.tokenizing import Span
from offload.training.data.examples import Encoder, Example, overlapping
from offload.training.data.samples import Chat, Pair

_STAND_IN = "\ue000offload\ue000"


class FirstRulesEncoder(Encoder):
    """Makes the examples that the first release made, so that its runs can be resumed."""

    def _whole_text(self, text: str) -> Example:
        return self._plain(text, 0, self.tokenizer.eos_token_id)

    def _pair(self, pair: Pair) -> list[Example]:
        if self._template.exists and pair.completion.strip():
            return self._chat(pair.as_chat())
        return super()._pair(pair)

    def _plain(self, text: str, start: int, end_token: int | None) -> Example:
        ids, places = self._tokenize(text, lambda own: self._encoder.locate(own, True))
        is_scored = overlapping(places, [(start, len(text))])
        if end_token is None or ids[-1:] == [end_token]:
            return Example(ids, is_scored)
        return Example([*ids, end_token], [*is_scored, True])

    def _chat(self, chat: Chat) -> list[Example]:
        def render(messages: list[Message], is_prompt: bool) -> str:
            try:
                source = self.tokenizer.get_chat_template(None, chat.tools or None)
                return self.tokenizer.apply_chat_template(
                    messages,
                    chat.tools or None,
                    chat_template=with_stopped_clock(source, self._template.now),
                    add_generation_prompt=is_prompt,
                    tokenize=False,
                )
            except Exception as error:  # A template raises whatever its author chose.
                raise UsageError(one_line(error)) from error

        if not any(chat.is_scored):
            return []
        whole = render(chat.messages, False)
        turns = [index for index, is_scored in enumerate(chat.is_scored) if is_scored]
        spans = [_span(render, chat.messages, index, whole) for index in turns]
        ids, places = self._tokenize(whole, self._encoder.locate)
        is_scored = overlapping(places, spans)
        return [self._noting_ends(Example(ids, is_scored))]


def _span(
    render: Callable[[list[Message], bool], str], messages: list[Message], index: int, whole: str
) -> Span:
    marked = [*messages[:index], messages[index] | {"content": _STAND_IN}, *messages[index + 1 :]]
    before_words, found, after = render(marked, False).partition(_STAND_IN)
    prompt = render(messages[:index], True) if index else ""
    through = render(messages[: index + 1], False)
    is_prefix = prompt and through.startswith(prompt) and whole.startswith(through)
    if is_prefix and (found or messages[index].get("tool_calls")):
        return len(prompt), len(through.rstrip())
    start = len(os.path.commonprefix([before_words, whole]))  # noqa: RUF071
    return start, len(whole) - len(after.lstrip()) + 1
