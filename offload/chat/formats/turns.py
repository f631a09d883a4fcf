"""Finds where an assistant's turn begins and ends in a template's text."""

import re
from collections.abc import Collection

from offload.chat import probes
from offload.chat.formats import markup
from offload.chat.messages import Message
from offload.chat.renderer import Renderer

_SENTINEL = re.compile("|".join((probes.REASONING, probes.CONTENT, *probes.NAMES)))


class TurnFormat:
    """The markup that a template puts around an assistant's turn.

    Attributes:
        header: The markup from the user's last word to the start of the reply.
        prefill: What the prompt has after the header, such as the opening of reasoning.
        answer_closer: The markup between an answer's last word and its end token.
        answer_end, calls_end: The tokens that end a turn, or None where the template has none.
        end_tokens: Every token with which the template ends a turn.
        frame_tokens: The control tokens between an answer and the next question.
        stop: Where a template has no end token, the text that shows that the turn is over.
    """

    def __init__(
        self, renderer: Renderer, control_tokens: Collection[str], known_ends: Collection[str]
    ) -> None:
        self._renderer, self._known = renderer, set(known_ends)
        opening = self._after_question(is_prompt=True)
        answer = probes.reply(has_content=True)
        self._epilogue = self._find_epilogue(opening, answer)
        history = self._after_question(answer, {"role": "user", "content": probes.LATER_USER})
        texts = [
            self._turn(answer),
            self._turn(probes.reply(has_reasoning=True, has_content=True)),
            self._turn(probes.reply(has_reasoning=True, has_content=True, calls=2)),
            self._turn(probes.reply(has_reasoning=True, calls=2)),
            self._turn(probes.reply(calls=2)),
            self._turn(probes.reply(calls=1)),
        ]
        texts = [each for each in texts if _SENTINEL.search(each)]
        self._find_header(opening, [_SENTINEL.split(each)[0] for each in (*texts, history) if each])
        with_result = self._after_question(probes.reply(calls=1), probes.result())
        everything = "".join((*texts, history, with_result))
        used = sorted((each for each in control_tokens if each in everything), key=len)
        self._tokens = re.compile("|".join(map(re.escape, reversed(used))) or "(?!)")
        # A token that comes before more of the same reply cannot be what ends it.
        in_order = (e for e in texts if probes.CONTENT not in e.partition(probes.NAMES[0])[2])
        bodies = "".join(_before_last(self._without_header(each)) for each in in_order)
        self._inner = set(self._tokens.findall(bodies))
        self._find_answer_end(self._turn(answer).rpartition(probes.CONTENT)[2], history)
        self._find_calls_end(with_result)

    def write(self, message: Message) -> str:
        """Returns a message's text without header and end token, or "" if it is refused."""
        return self.cut(self._without_header(self._turn(message)))[0]

    def cut(self, text: str) -> tuple[str, str | None]:
        """Returns the text up to the end of its turn, and the end token if it has one."""
        for found in self._tokens.finditer(text):
            if found[0] in self.end_tokens:
                return text[: found.start()], found[0]
            if found[0] in self._next_turn:
                return text[: found.start()], None
        return text, None

    def without_epilogue(self, text: str) -> str:
        return markup.without_suffix(text, self._epilogue)

    def _find_epilogue(self, opening: str, answer: Message) -> str:
        """Returns what the template adds after any chat, such as an unwanted opening of a turn."""
        ending = self._after_question()
        if ending != opening and self._after_question(answer).startswith(ending.rstrip()):
            return ""
        closer = markup.first_lexeme(ending)  # It ends the user's turn.
        return ending[len(closer) :] if markup.has_tag(closer) else ending

    def _after_question(self, *messages: Message, is_prompt: bool = False) -> str:
        text = self._renderer.probe(probes.QUESTION, *messages, is_prompt=is_prompt)
        return text.rpartition(probes.USER)[2]

    def _turn(self, message: Message) -> str:
        return self.without_epilogue(self._after_question(message))

    def _without_header(self, text: str) -> str:
        if text.startswith(self.header):
            return text[len(self.header) :]
        return markup.without_prefix(text, self.header)

    def _find_header(self, opening: str, starts: list[str]) -> None:
        shared = markup.common_prefix(*starts) if starts else opening
        self.header = markup.common_prefix(opening, shared)
        self.prefill = opening[len(self.header) :]
        if not self.prefill.strip():
            self.header, self.prefill = opening, ""
        elif markup.lexemes(opening)[-1:] == markup.lexemes(shared)[-1:]:
            # The prompt has an instruction of its own before the header's last tag.
            self.header, self.prefill = shared, ""
        else:
            space = self.prefill[: -len(self.prefill.lstrip())]
            self.header, self.prefill = self.header + space, self.prefill.lstrip()

    def _find_answer_end(self, tail: str, history: str) -> None:
        """The last turn is followed by `tail`, and an earlier one by the markup in `history`."""
        gap = history.partition(probes.LATER_USER)[0].rpartition(probes.CONTENT)[2]
        shared = self._tokens.findall(markup.common_prefix(tail, gap))
        last, earlier = self._tokens.findall(tail), self._tokens.findall(gap)
        known = [each for each in (*shared, *last, *earlier) if each in self._known]
        # Phi-3's template puts the end of the text after the last turn's own end token.
        if known and (known[0] in earlier or not shared):
            token = known[0]
        else:
            candidates = shared[-1:] or last[-1:] or earlier[:1]
            token = next((each for each in candidates if each not in self._inner), None)
        self.answer_end = token
        self._is_end_in_tail = token in last
        written = tail if token is None or token in last else gap
        self.answer_closer = written.partition(token)[0] if token else tail
        self.end_tokens = self._known | ({token} if token else set())
        if token and not shared and earlier and earlier[0] not in self._inner:
            self.end_tokens.add(earlier[0])  # Earlier turns end with another token than the last.
        self.frame_tokens = set(earlier)
        closing = self._tokens.findall(self.answer_closer)
        self._next_turn = self.frame_tokens - self._inner - set(closing)
        self.stop = None if earlier or last else (tail.strip() or gap.rstrip() or None)

    def _find_calls_end(self, with_result: str) -> None:
        number = str(probes.NUMBER)
        text = self._turn(probes.reply(calls=2)) or self._turn(probes.reply(calls=1))
        self.calls_end = self.answer_end
        if number not in text:
            return
        tail = text.rpartition(number)[2]
        kept, token = self.cut(tail)
        if token is None and kept == tail:
            gap = with_result.partition(probes.RESULT)[0].rpartition(number)[2]
            last = [each for each in self._tokens.findall(tail) if tail.rstrip().endswith(each)]
            written = self._turn(probes.reply(calls=1)).rpartition(number)[2]
            first = self._tokens.findall(markup.without_prefix(gap, written))[:1]
            following = [each for each in first if each not in self._next_turn - self.end_tokens]
            is_last_first = self._is_end_in_tail and self.end_tokens.isdisjoint(following)
            candidates = last + following if is_last_first else following + last
            token = next((each for each in candidates if each not in self._inner), None)
        if token:
            self.calls_end = token
            self.end_tokens.add(token)


def _before_last(text: str) -> str:
    """Returns the text before its last sentinel, or before the last call's argument."""
    ends = [found.start() for found in _SENTINEL.finditer(text)]
    return text[: max([*ends, text.rfind(str(probes.NUMBER)), 0])]
