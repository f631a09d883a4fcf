"""Writes a line for each request. No line has any text that a client chose."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from http import HTTPMethod

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from offload.decoding.batching.request import Request
from offload.serving.reply import Usage

_KEY = "offload.log_entry"
_POLLED_PATHS = ("/health", "/metrics", "/status")  # They are logged only when they fail.


@dataclass
class LogEntry:
    """What is known of one request. Times are by `time.perf_counter`."""

    began: float
    status: int | None = None
    code: str | None = None  # the kind of error, in the server's own words
    usage: Usage | None = None
    first_token_time: float | None = None
    tokens_per_second: float | None = None

    def note_answers(self, status: int, usage: Usage, requests: Sequence[Request]) -> None:
        """Records how a job ended. A stream's `status` may differ from the one that it sent."""
        self.status, self.usage = status, usage if usage.prompt_tokens else None
        firsts = [each.first_token_time for each in requests if each.first_token_time]
        if not firsts:
            return
        self.first_token_time = min(firsts)
        seconds = max(each.last_token_time for each in requests) - self.first_token_time
        decoded = usage.answer_tokens - len(firsts)  # A first token comes from the prompt's pass.
        if decoded > 0 and seconds > 0:
            self.tokens_per_second = decoded / seconds

    def describe(self, now: float) -> str:
        code = f" {self.code}" if self.code else ""
        parts = [f"{self.status or 500}{code} in {now - self.began:.2f} s"]
        if usage := self.usage:
            parts.append(f"prompt {usage.prompt_tokens} ({usage.cached_tokens} cached)")
        if usage and self.first_token_time:
            parts.append(f"first token {self.first_token_time - self.began:.2f} s")
            speed = f" at {self.tokens_per_second:.2f} tokens/s" if self.tokens_per_second else ""
            parts.append(f"answer {usage.answer_tokens}{speed}")
        return ", ".join(parts)


def log_entry_of(scope: Scope) -> LogEntry:
    """Returns the request's entry, for whatever answers the request to fill in."""
    entry: LogEntry = scope.setdefault(_KEY, LogEntry(time.perf_counter()))
    return entry


class RequestLog:
    """ASGI middleware that logs each request when it ends."""

    def __init__(self, app: ASGIApp, paths: Iterable[str], say: Callable[[str], object]) -> None:
        """`paths` are those of the server's routes."""
        self._app, self._say = app, say
        self._segments = {segment for path in paths for segment in path.split("/")}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry = log_entry_of(scope)

        async def note_status(message: Message) -> None:
            if message["type"] == "http.response.start":
                entry.status = entry.status or message["status"]
            await send(message)

        try:
            await self._app(scope, receive, note_status)
        except Exception:
            entry.status = 500
            raise
        finally:
            if entry.status != 200 or scope["path"] not in _POLLED_PATHS:
                outcome = entry.describe(time.perf_counter())
                self._say(f"{time.strftime('%H:%M:%S')} {self._name(scope)} {outcome}")

    def _name(self, scope: Scope) -> str:
        """Returns the method and the path, with a star for each word that the server does not
        know. That is enough to spot a wrong base URL."""
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "*"
        segments = scope["path"].split("/", 6)
        return f"{method} {'/'.join(each if each in self._segments else '*' for each in segments)}"
