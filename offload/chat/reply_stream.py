"""Turns a reply's tokens into reasoning, an answer and calls, as they arrive."""

from collections.abc import Sequence
from typing import Any

from offload.chat.detokenizing import Detokenizer
from offload.chat.messages import Delta
from offload.chat.readers.base import Reader, cut_at
from offload.chat.template import Prompt
from offload.chat.tokenizing import special_tokens


class ReplyStream:
    """Detokenizes and reads one reply. A stop string counts only in the answer, not in reasoning or
    calls, unless it is a control token."""

    def __init__(self, tokenizer: Any, prompt: Prompt, stops: Sequence[str] = ()) -> None:
        self.reader = prompt.new_reader()
        self._stops = [*stops, *prompt.stops]
        special = special_tokens(tokenizer) if stops else {}
        control = {text: n for n, text in special.items()} | dict(prompt.control_tokens)
        self._asked_stops = stops
        self._stop_tokens = {control[each]: each for each in stops if each in control}
        self.end_tokens = prompt.end_tokens.union(self._stop_tokens)
        within = (text for text in special.values() if any(text in each for each in stops))
        self._detokenizer = Detokenizer(
            tokenizer,
            self._read,
            self.reader.tokens.union(within),
            prompt.ids if prompt.is_continued else (),
        )
        self._delta, self._held = Delta(), ""  # What is held may become a stop string.
        self.has_stopped = False
        self.stop: str | None = None  # the one of `stops` that has ended the reply

    def ends_at(self, token: int) -> bool:
        """Returns whether the token ends the reply, and notes if it is one of the stops."""
        self.stop = self._stop_tokens.get(token, self.stop)
        return token in self.end_tokens

    def add(self, token: int) -> Delta:
        if token not in self.end_tokens:
            self._detokenizer.add([token])
        return self._take()

    def finish(self, is_whole: bool) -> Delta:
        """Returns what was held back. The reply `is_whole` if the model ended it, not a limit."""
        self._detokenizer.end()
        self._collect(self.reader.finish(is_whole))
        self._delta.content += self._held
        return self._take()

    def end_markup(self, keeps_stops: bool) -> None:
        """Treats all further text as the answer, whatever it looks like."""
        self._collect(self.reader.finish(is_whole=True))
        self.reader = Reader()
        if not keeps_stops:
            self._stops = []

    def _read(self, text: str) -> None:
        self._collect(self.reader.feed(text))

    def _collect(self, delta: Delta) -> None:
        if self.has_stopped:
            return
        if self._stops:
            delta.content, stop, rest = cut_at(self._held + delta.content, self._stops)
            self._held = "" if stop else rest
            self.has_stopped = bool(stop)
            self.stop = stop if stop in self._asked_stops else self.stop
        self._delta.add(delta)

    def _take(self) -> Delta:
        delta, self._delta = self._delta, Delta()
        return delta
