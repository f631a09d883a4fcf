"""Limits on a client's connection, which uvicorn does not have."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

STALL_SECONDS = 120.0  # A client may leave its reply unread for this long.
CLOSING_STALL_SECONDS = 5.0  # This replaces it once the server is shutting down.
_READ_BYTES = 16_384  # asyncio's 256 kB would be held for each body that waits for memory


class Connection(H11Protocol):
    """A connection that is cut when its client stops reading, as if the client had hung up."""

    _cutting: asyncio.TimerHandle | None = None
    _is_closing = False

    def connection_made(self, transport: Any) -> None:
        transport.max_size = _READ_BYTES
        super().connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._cut_after(None)
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._cut_after(CLOSING_STALL_SECONDS if self._is_closing else STALL_SECONDS)

    def resume_writing(self) -> None:
        self._cut_after(None)
        super().resume_writing()

    def shutdown(self) -> None:
        self._is_closing = True
        if self._cutting:
            self._cut_after(CLOSING_STALL_SECONDS)
        super().shutdown()

    def _cut_after(self, seconds: float | None) -> None:
        if self._cutting:
            self._cutting.cancel()
        self._cutting = self.loop.call_later(seconds, self.transport.abort) if seconds else None
