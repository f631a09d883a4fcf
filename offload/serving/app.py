"""The server's HTTP routes, and the handler that admits their requests."""

import asyncio
import logging
import time
import traceback
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

import fastapi
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from offload.base.errors import BudgetError
from offload.base.sizes import format_size
from offload.decoding.batching.batcher import Batcher
from offload.decoding.batching.reservations import CrowdedError, Reservation
from offload.serving import bodies
from offload.serving.endpoints import ENDPOINTS, Endpoint
from offload.serving.errors import RequestError
from offload.serving.exchange import HUNG_UP, Exchange
from offload.serving.guards import Access, Guard, caller_of
from offload.serving.metrics import Metrics
from offload.serving.protocol import Body, read_object
from offload.serving.refusals import Refusal
from offload.serving.service import Service

MOST_BODY_BYTES = 16 * 10**6
_MOST_HELD_BYTES = 4 * MOST_BODY_BYTES  # the total of all bodies that wait to be parsed
_BODY_SECONDS = 60
_PURPOSE = "Reading this request"


@dataclass
class RequestHandler:
    """Reads, checks and tokenizes requests within the memory budget and the queue's limit."""

    names: Sequence[str]  # the model's names, of which replies give the first
    service: Service
    batcher: Batcher
    metrics: Metrics
    most_waiting: int

    def __post_init__(self) -> None:
        self._arriving = self._preparing = self._held_bytes = 0
        # Requests are prepared one at a time, so that long prompts do not add up in memory.
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="offload-requests")

    @property
    def is_preparing(self) -> bool:
        """Whether a request has arrived whole, and is not yet in the batch."""
        return bool(self._preparing)

    async def take(self, endpoint: Endpoint, request: fastapi.Request) -> Response:
        exchange = Exchange(self.batcher.submit, self.metrics)
        loop = asyncio.get_running_loop()
        self._arriving += 1
        data = bytearray()
        memory = Reservation(self.batcher.memory)
        caller = caller_of(request.headers)
        try:
            self._require_room(self._arriving)
            with self.batcher.memory.arriving():
                cost = await self._read_body(request, endpoint.body, data, memory)
                self._preparing += 1
                try:
                    given = exchange, endpoint, data, caller, memory
                    await loop.run_in_executor(self._reader, self._prepare, *given)
                finally:
                    self._preparing -= 1
            memory.shrink(cost.peak - cost.kept)
            self._require_room(len(exchange.reply.job.requests))
            return exchange
        except ClientDisconnect:
            return Response(status_code=HUNG_UP)
        except Exception as error:
            if not isinstance(error, RequestError | BudgetError):
                logging.getLogger("offload").exception("A request could not be read.")
            refused = RequestError.of(error)
            _drop_frames(error)
            exchange.forget()
            memory.shrink(memory.nbytes)
            self.metrics.requests.labels(refused.status).inc()
            return Refusal(refused)
        finally:
            self._arriving -= 1
            self._held_bytes -= len(data)
            data.clear()

    async def _read_body(
        self, request: fastapi.Request, kind: type[Body], data: bytearray, memory: Reservation
    ) -> bodies.Cost:
        """Reads the body into `data`. All of it is reserved at once, so that half-read bodies do
        not crowd each other out. One that can never fit is only counted, to name a budget."""
        counter = bodies.BodyCounter(kind.is_rendered, self.service.context)
        is_kept = True
        declared = int(request.headers.get("content-length", 0))
        async for part in _parts_of(request, declared):
            if self._held_bytes + len(part) > _MOST_HELD_BYTES:
                raise RequestError(429, "Too many large requests have come at once.")
            wanted = counter.least_bytes(max(declared, counter.nbytes + len(part)))
            if is_kept and wanted > memory.nbytes:
                try:
                    await asyncio.wrap_future(memory.ask(wanted - memory.nbytes, _PURPOSE))
                except CrowdedError:
                    raise
                except BudgetError:
                    is_kept = False
            if is_kept:
                data += part
                self._held_bytes += len(part)
            counter.add(part)
        await asyncio.wrap_future(memory.ask(max(0, counter.cost.peak - memory.nbytes), _PURPOSE))
        if not is_kept:
            raise CrowdedError
        return counter.cost

    def _require_room(self, count: int) -> None:
        waiting = sum(not each.is_cancelled for each in self.batcher.waiting.copy())
        if waiting + count > self.most_waiting and (waiting or self._arriving > self.most_waiting):
            message = f"The queue holds {self.most_waiting} sequences, and is full. Try again soon."
            raise RequestError(429, message, code="queue_full")

    def _prepare(
        self,
        exchange: Exchange,
        endpoint: Endpoint,
        data: bytearray,
        caller: bytes,
        memory: Reservation,
    ) -> None:
        body = endpoint.body.of(read_object(data))
        service = self.service.for_model(body.model, self.names)
        name = service.adapter.name if service.adapter else self.names[0]
        job = service.prepare(body, exchange.post, caller=caller, memory=memory)
        exchange.reply = endpoint.reply(body, job, name, service.tokenizer)


async def _parts_of(request: fastapi.Request, declared: int) -> AsyncIterator[bytes]:
    """Yields a body's parts. Only the time spent waiting for the client counts against it."""
    parts, nbytes, seconds = request.stream(), 0, float(_BODY_SECONDS)
    while declared <= MOST_BODY_BYTES:
        start = time.monotonic()
        try:
            async with asyncio.timeout(seconds):
                part = await anext(parts, None)
        except TimeoutError:
            raise RequestError(408, f"The body took over {_BODY_SECONDS} seconds.") from None
        if part is None:
            return
        seconds -= time.monotonic() - start
        nbytes += len(part)
        if nbytes > MOST_BODY_BYTES:
            break
        yield part
    message = f"A request may have {format_size(MOST_BODY_BYTES)} at most."
    raise RequestError(413, message, code="request_too_large")


def _drop_frames(error: BaseException | None) -> None:
    """Clears an error's frames, which hold the parsed body in a cycle until a collection."""
    while error:
        traceback.clear_frames(error.__traceback__)
        earlier = error.__context__
        error.__context__ = error.__traceback__ = None
        error = earlier


def make_app(handler: RequestHandler, access: Access) -> fastapi.FastAPI:
    app = fastapi.FastAPI(openapi_url=None, redirect_slashes=False)
    created = int(time.time())
    card = {"id": handler.names[0], "object": "model", "created": created}
    card |= {"owned_by": "offload", "max_model_len": handler.service.context}
    # Anthropic's clients read these fields of the same list.
    created_at = datetime.fromtimestamp(created, UTC).isoformat()
    card |= {"type": "model", "display_name": handler.names[0], "created_at": created_at}
    card |= {"lifecycle": "active", "max_input_tokens": handler.service.context}
    adapters = {
        e: card | {"id": e, "display_name": e, "parent": card["id"]}
        for e in handler.service.adapters
    }

    for path, endpoint in ENDPOINTS.items():
        app.add_api_route(path, partial(handler.take, endpoint), methods=["POST"])

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card, *adapters.values()], "has_more": False}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        handler.service.for_model(name, handler.names)
        return adapters.get(name, card)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics")
    def metrics() -> Response:  # This runs on another thread, since it may wait for a pass.
        return Response(generate_latest(handler.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(RequestError)
    async def refuse(_: fastapi.Request, error: RequestError) -> Response:
        handler.metrics.requests.labels(error.status).inc()
        return Refusal(error)

    @app.exception_handler(HTTPException)
    async def refuse_route(_: fastapi.Request, error: HTTPException) -> Response:
        routes = f"POST {', '.join(ENDPOINTS)}, and GET /v1/models"
        return Refusal(RequestError(error.status_code, f"{error.detail}. There are {routes}."))

    app.add_middleware(Guard, access=access)
    if access.origins:  # it answers a browser's first question, which has no key
        options: Any = {"allow_methods": ["*"], "allow_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, **options)
    return app
