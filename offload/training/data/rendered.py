"""Recognizes text in a data set that already has the markup of a chat template."""

import re
from dataclasses import replace

from offload.base.errors import UsageError
from offload.chat import probes
from offload.chat.dialect import Dialect
from offload.chat.formats import markup
from offload.chat.messages import Message
from offload.training.data.samples import Chat

_RESULT = re.compile(r"\s*<tool_response>(.*?)</tool_response>\s*", re.DOTALL)
_NOTHING = "(?!)"


class Frame:
    """The markup that a template puts around the texts of a chat."""

    def __init__(self, dialect: Dialect, start_token: str) -> None:
        self._turns = turns = dialect.format.turns
        self._control_tokens = tuple(dialect.control_tokens)
        first, _, ending = dialect.probe(probes.QUESTION).rpartition(probes.USER)
        closer = turns.without_epilogue(ending)
        self._endings = ending, closer
        later = {"role": "user", "content": probes.LATER_USER}
        history = dialect.probe(probes.QUESTION, probes.reply(has_content=True), later)
        gap = history.partition(probes.LATER_USER)[0].rpartition(probes.CONTENT)[2]
        after_end = gap.partition(turns.answer_end)[2] if turns.answer_end else ""
        choices = (after_end, markup.without_prefix(gap, closer), gap)
        question = next((each for each in choices if each.strip()), "")
        # SmolLM's start token is the one that opens every turn, so it is a part of the frame.
        is_apart = start_token not in question or markup.has_tag(question.replace(start_token, ""))
        self._start_token = start_token if is_apart else ""
        self._start = first[: len(first) - len(self._without_start(first))]
        system = dialect.probe({"role": "system", "content": probes.CONTENT}, probes.QUESTION)
        openings = (first, system.partition(probes.CONTENT)[0], question)
        first_tags = (_first_tag(self._without_start(each)) for each in openings)
        self._opening = markup.compiled("|".join(first_tags))
        question = self._without_start(question)
        self._question = markup.compiled(markup.pattern_of(question) or _NOTHING)
        self._header = markup.compiled(_own_part(turns.header, closer + question))

    def is_around(self, prompt: str, completion: str = "") -> bool:
        """Whether a text has already been through the template."""
        if self._opening.match(self._without_start(prompt)):
            return True
        has_header = bool(self._header.search(prompt + completion))
        if prompt.lstrip().startswith(self._control_tokens):
            return has_header or bool(self._question.search(prompt))
        turns, closer = self._turns, self._endings[1]
        if completion and closer and prompt.endswith(closer):
            ends_turn = closer.strip() in turns.end_tokens
            find = self._question.search if ends_turn else self._question.match
            if find(prompt):
                return True
        endings = (turns.header, turns.header + turns.prefill) if has_header and completion else ()
        return any(markup.without_suffix(prompt, each) != prompt for each in endings)

    def with_start(self, text: str) -> str:
        """Starts a rendered text as the template does. A start token that the text has is kept."""
        has_token = text.lstrip().startswith(self._start_token)
        is_extra = has_token and self._start_token not in self._start
        return (self._start_token if is_extra else self._start) + self._without_start(text)

    def with_last_space(self, prompt: str, completion: str) -> str:
        """Gives a prompt that was stripped the white space with which the template ends it."""
        for opening in (self._turns.header + self._turns.prefill, self._turns.header):
            if opening and prompt.endswith(opening.rstrip()) and not completion[:1].isspace():
                return prompt + opening[len(opening.rstrip()) :]
        return prompt

    def unanswered(self, prompt: str, completion: str) -> str | None:
        """Returns a rendered prompt up to the user's last word, if it lacks the assistant's header.
        Returns None if the completion can follow the prompt as it is."""
        asked = max((found.end() for found in self._question.finditer(prompt)), default=0)
        seam = len(prompt) + len(completion) - len(completion.lstrip())
        headers = [*self._header.finditer(prompt + completion, asked)]
        if before := [found for found in headers if found.start() <= seam]:
            is_closed = prompt.rstrip().endswith(tuple(self._turns.end_tokens))
            if not is_closed or before[-1].end() >= len(prompt.rstrip()):
                return None
        elif asked and not headers:
            for ending in self._endings:
                for text, end in ((prompt, ending), (prompt.rstrip(), ending.rstrip())):
                    stem = text.removesuffix(end)
                    is_last = not any(each in stem[asked:] for each in self._turns.end_tokens)
                    if text.endswith(end) and is_last:
                        return stem
        raise UsageError(
            "its prompt has already been through the chat template, but ends with neither a whole "
            "turn of the user's nor the assistant's header. Render it with add_generation_prompt, "
            "or give the row as messages"
        )

    def _without_start(self, text: str) -> str:
        text = text.lstrip()
        while self._start_token and text.startswith(self._start_token):
            text = text.removeprefix(self._start_token).lstrip()
        return text


def _first_tag(opening: str) -> str:
    """Returns a pattern for markup up to the lexeme after its first tag, often the role."""
    lexemes = markup.lexemes(opening)
    place = next((n for n, each in enumerate(lexemes) if markup.has_tag(each)), None)
    return _NOTHING if place is None else markup.pattern_of(" ".join(lexemes[: place + 2]))


def _own_part(header: str, question: str) -> str:
    """Returns a pattern for enough of the assistant's header to tell it from other text."""
    shared = len(markup.lexemes(markup.common_prefix(header, question)))
    lexemes = markup.lexemes(header)
    count = shared + 1 if any(map(markup.has_tag, lexemes[: shared + 1])) else max(shared + 1, 3)
    return markup.pattern_of(" ".join(lexemes[:count])) or _NOTHING


def without_markup(chat: Chat, dialect: Dialect) -> Chat:
    """Takes from the messages the end tokens and the tags of results, which the template adds."""
    turns = [
        (bare, is_scored)
        for message, is_scored in zip(chat.messages, chat.is_scored, strict=True)
        for bare in _bare_results(dialect.without_end_token(message))
    ]
    return replace(chat, messages=[e[0] for e in turns], is_scored=[e[1] for e in turns])


def _bare_results(message: Message) -> list[Message]:
    """Hermes' data sets put the results of all of a turn's calls in one message, each in tags."""
    if message["role"] != "tool" or not message["content"].lstrip().startswith("<tool_response>"):
        return [message]
    pieces = _RESULT.split(message["content"])
    if any(pieces[::2]):
        return [message]
    own = message if len(pieces) == 3 else {"role": "tool"}
    return [own | {"content": each.strip("\n")} for each in pieces[1::2]]
