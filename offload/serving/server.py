"""Runs the batch on the calling thread, whose threads and signals the model was loaded with, and
the web server beside it."""

import gc
import logging
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import uvicorn
from starlette.routing import Route

from offload.base.errors import OffloadError
from offload.decoding.batching.batcher import Batcher
from offload.serving.app import RequestHandler, make_app
from offload.serving.connections import Connection
from offload.serving.guards import Access
from offload.serving.metrics import Metrics
from offload.serving.monitor import Monitor
from offload.serving.page import add_page
from offload.serving.request_log import RequestLog
from offload.serving.service import Service

_IDLE_SECONDS = 0.1
_KEEP_OPEN_SECONDS = 75  # longer than clients keep a connection, so that none is closed under them
_LAST_SECONDS = 10  # After a signal and the last answer, clients have this long to read.
_WRITE_AFTER_HANG_UP = "socket.send() raised exception."  # The request's own line says so already.


def serve(
    model: Any,
    names: Sequence[str],
    service: Service,
    batcher: Batcher,
    listener: socket.socket,
    access: Access,
    most_waiting: int,
    signals: Sequence[int],
    say: Callable[[str], object],
) -> None:
    """Serves until a signal has come and the requests in hand are answered, or a second signal."""
    handler = RequestHandler(names, service, batcher, Metrics(model, batcher), most_waiting)
    app, monitor = make_app(handler, access), Monitor(model, batcher)
    takes_images = service.template.images.open_early()
    add_page(app, monitor.report, takes_images, chats=not service.embeds)
    config = uvicorn.Config(
        RequestLog(app, (each.path for each in app.routes if isinstance(each, Route)), say),
        log_level="warning",
        lifespan="off",
        loop="asyncio",
        http=Connection,
        ws="none",
        server_header=False,
        timeout_keep_alive=_KEEP_OPEN_SECONDS,
    )
    server = uvicorn.Server(config)
    logging.getLogger("asyncio").addFilter(lambda record: record.msg != _WRITE_AFTER_HANG_UP)
    thread = threading.Thread(
        target=server.run, args=([listener],), name="offload-web", daemon=True
    )
    gc.freeze()  # A collection stops every thread, and need not walk the model and the libraries.
    thread.start()
    last_work = time.monotonic()
    with batcher.running():
        while thread.is_alive() and len(signals) < 2:
            if signals and not server.should_exit:
                server.should_exit = True
                last_work = time.monotonic()
                if batcher.is_busy:
                    say("Finishing the requests in hand. Another signal stops at once.")
            batcher.has_work.clear()
            try:
                monitor.step()
            except Exception as error:  # Whatever a request has caused, the server stays up.
                logging.getLogger("offload").exception("A step failed, and its requests with it.")
                # Its message may quote one request, and other callers' requests end too.
                batcher.abandon(OffloadError(f"A step failed with {type(error).__name__}."))
            if batcher.is_busy or handler.is_preparing:
                last_work = time.monotonic()
            elif signals and time.monotonic() - last_work > _LAST_SECONDS:
                break
            if not batcher.is_busy:
                batcher.has_work.wait(_IDLE_SECONDS)
    batcher.memory.close()
    if not signals:
        raise OffloadError("The web server has stopped.")
