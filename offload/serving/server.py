"""Runs the batch on the calling thread, whose threads and signals the model was loaded with, and
the web server beside it."""

import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any

import uvicorn

from offload.base.errors import OffloadError
from offload.decoding.batching.batcher import Batcher
from offload.decoding.batching.request import Request
from offload.serving.app import Desk, make_app
from offload.serving.guards import Access
from offload.serving.metrics import Metrics
from offload.serving.service import Service

_IDLE_SECONDS = 0.1
_KEEP_OPEN_SECONDS = 75  # longer than clients keep a connection, so that none is closed under them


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
    """Until a signal has come and the requests in hand are answered, or a second one has."""
    has_work = threading.Event()

    def submit(request: Request) -> None:
        batcher.submit(request)
        has_work.set()

    desk = Desk(names, service, batcher, submit, Metrics(model, batcher), most_waiting)
    config = uvicorn.Config(
        make_app(desk, access),
        log_level="warning",
        lifespan="off",
        ws="none",
        server_header=False,
        timeout_keep_alive=_KEEP_OPEN_SECONDS,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(
        target=server.run, args=([listener],), name="offload-web", daemon=True
    )
    thread.start()
    with batcher.running():
        while thread.is_alive() and len(signals) < 2:
            if signals and not server.should_exit:
                server.should_exit = True
                if batcher.is_busy:
                    say("Finishing the requests in hand. Another signal stops at once.")
            if batcher.is_busy:
                batcher.step()
            elif has_work.wait(_IDLE_SECONDS):
                has_work.clear()
    if not signals:
        raise OffloadError("The web server has stopped.")
