"""The format of a whole reply: its reasoning, its answer and its calls."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from offload.chat import probes
from offload.chat.formats import markup
from offload.chat.formats.calls import CallFormat
from offload.chat.formats.turns import TurnFormat
from offload.chat.messages import Message

_PROMPT_TAIL = 200  # characters at a prompt's end that are searched for an opener


class Reasoning(NamedTuple):
    """The markup around reasoning, with the white space that the template writes."""

    opener: str
    closer: str


THINK = Reasoning("<think>\n", "\n</think>\n\n")
# Many templates never render reasoning, and only strip it or ask for it. Their markup cannot be
# derived, so one of these applies if the template mentions it.
_CONVENTIONS = (
    THINK,
    Reasoning("<|channel>thought\n", "\n<channel|>"),
    Reasoning("[THINK]", "[/THINK]"),
    Reasoning("<|inner_prefix|>", "<|inner_suffix|>"),
    Reasoning("<|START_THINKING|>", "<|END_THINKING|>"),
)


class ReplyFormat:
    """The markup that one template renders within an assistant's turn.

    Attributes:
        reasoning: The markup around reasoning, or None if the template knows none.
        answer_openers: The markup that may come before the words of an answer.
        calls: The template's format of tool calls, or None if it has none that can be read back.
    """

    def __init__(self, turns: TurnFormat, source: str) -> None:
        """`source` is the text of the template."""
        self.turns = turns
        conventions = (e for e in _CONVENTIONS if any(tag.strip() in source for tag in e))
        self.reasoning = self._derive_reasoning() or next(conventions, None)
        # A model may reason in `<think>` tags although its template does not mention them.
        self.reasoning_or_think = self.reasoning or THINK
        self._prompt_opener = self._find_prompt_opener()
        self.calls: CallFormat | None = None
        with suppress(ValueError):
            self.calls = CallFormat(self.write_without_reasoning)
        self.answer_openers = self._find_answer_openers()

    @property
    def writes_parallel_calls(self) -> bool:
        return self.calls is None or not self.calls.heads[-1].is_first

    @property
    def can_inline_calls(self) -> bool:
        """Whether calls are read where they simply follow the words of an answer."""
        if self.calls is None:
            return True
        is_bare = not "".join((*self.answer_openers, self.turns.answer_closer)).strip()
        return is_bare and self.calls.heads[0].may_follow_text

    def write_without_reasoning(self, message: Message) -> str:
        """Returns the text that follows a message's reasoning, without any empty block of it."""
        own = {key: each for key, each in message.items() if key != "reasoning_content"}
        return self.without_empty_reasoning(self.turns.write(own))

    def without_empty_reasoning(self, text: str) -> str:
        if self.reasoning is None:
            return text
        opener, closer = map(markup.pattern_of, self.reasoning)
        found = re.match(rf"\s*(?:(?:{opener})?\s*{closer}|{opener or '(?!)'})\s*", text)
        return text[found.end() :] if found else text

    def without_empty_block(self, text: str) -> str:
        """Removes a closed, empty block of reasoning from the start. Real reasoning stays."""
        rest = self.without_empty_reasoning(text)
        removed = text[: len(text) - len(rest)]
        return rest if self.closes_reasoning(removed) else text

    def opens_reasoning(self, prompt: str) -> bool:
        """Whether the reply to this prompt starts within reasoning."""
        openers = (self._prompt_opener, self.reasoning_or_think.opener, THINK.opener)
        return _ends_with_any(prompt, openers)

    def closes_reasoning(self, prompt: str) -> bool:
        """Whether the prompt has ended the reasoning before the reply starts."""
        opener, closer = self.reasoning_or_think
        # Where reasoning is a message of its own, its closer also stands before every reply.
        if markup.lexemes(closer)[:1] == markup.lexemes(self.turns.header)[:1]:
            closer = opener + closer
        return _ends_with_any(prompt, (closer, THINK.closer))

    def tokens(self, candidates: Collection[str]) -> set[str]:
        """Returns those of the candidates that may appear in a reply as markup."""
        own = [*(self.reasoning or ()), *THINK, *self.answer_openers, self.turns.answer_closer]
        text = "\0".join([*own, self.calls.markup if self.calls else ""])
        return {each for each in candidates if each in text}

    def _derive_reasoning(self) -> Reasoning | None:
        """Finds the markup of reasoning. Its closer precedes both an answer and a call."""
        openers, gaps, closers = list[str](), list[str](), list[str]()
        for calls, sentinel in ((0, probes.CONTENT), (1, probes.NAMES[0])):
            thinking = self.turns.write(probes.reply(True, not calls, calls))
            opener, _, rest = thinking.partition(probes.REASONING)
            gap, found, _ = rest.partition(sentinel)
            if not found:
                continue
            plain = self.turns.write(probes.reply(False, not calls, calls))
            closer = markup.without_suffix(gap, plain.partition(sentinel)[0])
            if closer != gap and closer.strip():
                closers.append(closer)
            openers.append(opener)
            gaps.append(markup.first_lexeme(gap) if calls and not gaps else gap)
        if not gaps:
            return None
        closer = closers[0] if closers else markup.common_prefix(*gaps)
        if markup.lexemes(closer) == markup.lexemes(gaps[0]):
            closer = gaps[0]  # It has the white space that comes before an answer.
        return Reasoning(openers[0], closer) if markup.has_tag(closer) else None

    def _find_prompt_opener(self) -> str:
        """Returns the prompt's ending if that opens reasoning with markup that no reply has."""
        turns = self.turns
        if self.reasoning is None or self.reasoning.opener.strip():
            return ""
        prompt, answer = turns.header + turns.prefill, turns.write(probes.reply(has_content=True))
        is_open = turns.prefill or self.without_empty_reasoning(answer) != answer
        if not is_open or self.closes_reasoning(prompt):
            return ""
        return " ".join(markup.lexemes(prompt)[-3:])

    def _find_answer_openers(self) -> list[str]:
        openers = []
        for calls in (0, 1):
            text = self.write_without_reasoning(probes.reply(has_content=True, calls=calls))
            opener, found, _ = text.partition(probes.CONTENT)
            if found and probes.NAMES[0] not in opener:
                openers.append(opener)
        return list(dict.fromkeys(openers))


def _ends_with_any(prompt: str, endings: Collection[str]) -> bool:
    tail = prompt[-_PROMPT_TAIL:]
    return any(markup.without_suffix(tail, each) != tail for each in endings)
