"""Follows one request through the batch on the event loop, and writes its response."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from offload.base.sizes import MB, format_size
from offload.chat.messages import Delta
from offload.decoding.batching.request import Ending, Request
from offload.decoding.replies.answer import Update
from offload.serving.errors import RequestError
from offload.serving.json_writing import json_pieces
from offload.serving.metrics import Metrics
from offload.serving.refusals import Refusal
from offload.serving.reply import Reply
from offload.serving.request_log import log_entry_of

KEEP_ALIVE_SECONDS = 5.0
MOST_UNSENT_BYTES = 32 * MB  # A stream ends once its unsent updates hold this much memory.
HUNG_UP = 499  # the status that is counted when a client disconnects
_PART_BYTES = 65_536
_TURN_SECONDS = 0.005  # The other connections get their turn after this long.
_WHOLE_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Exchange(Response):
    """A response that submits its job to the batch, and cancels it however the response ends."""

    reply: Reply  # It is set once the request has been prepared.

    def __init__(self, submit: Callable[[Request], object], metrics: Metrics) -> None:
        super().__init__()
        self._submit = submit
        self._metrics = metrics
        self._began = time.perf_counter()
        self._loop = asyncio.get_running_loop()
        self._updates = asyncio.Queue[tuple[int, Update]]()
        self._unsent_bytes, self._turn_began = 0, 0.0

    def post(self, index: int, update: Update) -> None:
        """Hands an update of one choice from the batch's thread to the event loop."""
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._enqueue, index, update)

    def _enqueue(self, index: int, update: Update) -> None:
        if not hasattr(self, "reply"):  # It has ended.
            return
        self._unsent_bytes += update.nbytes
        if self.reply.body.stream and self._unsent_bytes > MOST_UNSENT_BYTES:
            message = f"The client has fallen {format_size(MOST_UNSENT_BYTES)} behind the stream."
            error = RequestError(408, message, code="slow_reader")
            while not self._updates.empty():
                self.reply.job.memory.shrink(self._updates.get_nowait()[1].nbytes)
            for request in self.reply.job.requests:
                request.is_cancelled = True
            self.reply.job.memory.shrink(update.nbytes)
            update = Update(Delta(), [], Ending("error", 0, 0, error))
        self._updates.put_nowait((index, update))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_streamed, status = self.reply.body.stream, HUNG_UP
        answering = self._stream(scope, send) if is_streamed else self._answer(scope, receive, send)
        tasks = asyncio.create_task(answering), asyncio.create_task(_hang_up(receive))
        try:
            for request in self.reply.job.requests:
                self._submit(request)
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            status = tasks[0].result() if tasks[0].done() else status
        finally:
            for request in self.reply.job.requests:
                request.is_cancelled = True
            for task in tasks:
                task.cancel()
            self._metrics.requests.labels(status).inc()
            log_entry_of(scope).note_answers(status, self.reply.usage, self.reply.job.requests)
            self.forget()

    def forget(self) -> None:
        """Frees the request at once, by breaking the cycle between it and this response."""
        vars(self).pop("reply", None)

    async def _follow(self) -> AsyncIterator[tuple[int, Update] | None]:
        """Yields each choice's index and update, or None when a keep-alive is due."""
        is_first = True
        while not self.reply.is_done:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    index, update = await self._updates.get()
            except TimeoutError:
                yield None
                continue
            self._unsent_bytes -= update.nbytes
            self.reply.take(index, update)
            if is_first:
                self._metrics.first_token.observe(time.perf_counter() - self._began)
            is_first = False
            yield index, update
        self._metrics.whole.observe(time.perf_counter() - self._began)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> int:
        try:
            async for _ in self._follow():
                pass
        except RequestError as error:
            await Refusal(error)(scope, receive, send)
            return error.status
        start = {"type": "http.response.start", "status": 200, "headers": _WHOLE_HEADERS}
        await self._write(send, json_pieces(self.reply.whole()), is_last=True, start=start)
        return 200

    async def _stream(self, scope: Scope, send: Send) -> int:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        reply = self.reply
        await self._write(send, reply.first_events())
        try:
            async for item in self._follow():
                await self._write(send, reply.events(*item) if item else reply.keep_alive_events())
        except RequestError as error:
            log_entry_of(scope).code = error.code
            await self._write(send, reply.error_events(error), is_last=True)
            return error.status
        await self._write(send, reply.last_events(), is_last=True)
        return 200

    async def _write(
        self, send: Send, pieces: Iterable[str], is_last: bool = False, start: Any = None
    ) -> None:
        """Sends the pieces in parts. A reply of a single part states its length in its `start`."""
        part = bytearray()
        for piece in itertools.chain(pieces, [None]):
            part += (piece or "").encode()
            if piece is None or len(part) >= _PART_BYTES:
                if start and piece is None:
                    start["headers"] = [*start["headers"], (b"content-length", b"%d" % len(part))]
                if start:
                    await send(start)
                more = piece is not None or not is_last
                await send({"type": "http.response.body", "body": bytes(part), "more_body": more})
                part, start = bytearray(), None
            if time.perf_counter() - self._turn_began > _TURN_SECONDS and piece is not None:
                await asyncio.sleep(0)
                self._turn_began = time.perf_counter()


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
