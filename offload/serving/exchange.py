"""One request's time in the batch, as the event loop sees it."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from offload.decoding.batching.request import Request
from offload.decoding.replies.answer import Update
from offload.serving.errors import RequestError
from offload.serving.guards import refusal
from offload.serving.metrics import Metrics
from offload.serving.protocol import Body
from offload.serving.service import Job
from offload.serving.shapes import Reply

KEEP_ALIVE_SECONDS = 5.0
HUNG_UP = 499
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Exchange(Response):
    """However it ends, its sequences leave the batch."""

    body_of_request: Body
    job: Job
    reply: Reply

    def __init__(self, submit: Callable[[Request], object], metrics: Metrics) -> None:
        super().__init__()
        self._submit, self._metrics, self._began = submit, metrics, time.perf_counter()
        self._loop, self._updates = asyncio.get_running_loop(), asyncio.Queue[tuple[int, Update]]()

    def post(self, index: int, update: Update) -> None:
        """From the batch's thread."""
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._updates.put_nowait, (index, update))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_streamed, status = self.body_of_request.stream, HUNG_UP
        answering = self._stream(send) if is_streamed else self._answer(scope, receive, send)
        tasks = asyncio.create_task(answering), asyncio.create_task(_hang_up(receive))
        try:
            for request in self.job.requests:
                self._submit(request)
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            status = tasks[0].result() if tasks[0].done() else status
        finally:
            for request in self.job.requests:
                request.is_cancelled = True
            for task in tasks:
                task.cancel()
            self._metrics.requests.labels(status).inc()
            del self.job, self.reply  # the answers refer to this in turn

    async def _follow(self) -> AsyncIterator[tuple[int, Update] | None]:
        """Gives None when it has been quiet for a while."""
        is_first = True
        while not self.reply.is_done:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    index, update = await self._updates.get()
            except TimeoutError:
                yield None
                continue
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
            response = JSONResponse(self.reply.whole())
        except RequestError as error:
            response = refusal(error)
        await response(scope, receive, send)
        return response.status_code

    async def _stream(self, send: Send) -> int:
        async def write(text: str, is_last: bool = False) -> None:
            await send(
                {"type": "http.response.body", "body": text.encode(), "more_body": not is_last}
            )

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for item in self._follow():
                await write(_event(self.reply.chunk(*item)) if item else ": keep-alive\n\n")
        except RequestError as error:
            await write(_event(error.body), is_last=True)
            return error.status
        if (options := self.body_of_request.stream_options) and options.include_usage:
            await write(_event(self.reply.usage_chunk()))
        await write("data: [DONE]\n\n", is_last=True)
        return 200


def _event(value: dict[str, Any]) -> str:
    """In ASCII, since some clients take other characters for the end of a line."""
    return f"data: {json.dumps(value, separators=(',', ':'))}\n\n"


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
