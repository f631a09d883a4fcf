"""Answers a request with an error, in the shape of the API that it called."""

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from offload.serving.errors import RequestError
from offload.serving.request_log import log_entry_of

_HEADERS = {429: {"Retry-After": "5"}, 401: {"WWW-Authenticate": "Bearer"}}


class Refusal(Response):
    """An error's response. Its body is chosen when it is sent, since that depends on the route."""

    def __init__(self, error: RequestError) -> None:
        super().__init__(status_code=error.status)
        self._body, self._anthropic_body = error.body, error.anthropic_body
        self._code = error.code

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        log_entry_of(scope).code = self._code
        body = self._anthropic_body if _is_anthropic(scope) else self._body
        response = JSONResponse(body, self.status_code, _HEADERS.get(self.status_code))
        await response(scope, receive, send)


def _is_anthropic(scope: Scope) -> bool:
    """Both APIs have /v1/models, where only a header tells their clients apart."""
    return scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)
