"""Decides who may use the server. A web page can make a browser send requests to any address."""

import hashlib
import ipaddress
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from offload.serving.errors import RequestError

_HEADERS = {429: {"Retry-After": "5"}, 401: {"WWW-Authenticate": "Bearer"}}


@dataclass(frozen=True)
class Access:
    """The rules that a request's Host, Origin and Authorization headers must meet."""

    is_on_loopback: bool = True
    api_keys: Sequence[str] = ()
    origins: Sequence[str] = ()  # the origins of the web pages that may use the server
    hosts: Sequence[str] = ()  # further names of this server, as behind a proxy

    def check(self, headers: Headers, needs_key: bool) -> None:
        name = _name_in(headers.get("host", ""))
        if self.is_on_loopback and not (is_loopback(name) or name in self.hosts):
            message = "The Host header is not this machine. Name another with --allow-host."
            raise RequestError(403, message, code="host_not_allowed")
        origin = headers.get("origin")
        if origin is not None and origin not in self.origins and "*" not in self.origins:
            message = "This web page may not use the server. Name it with --allow-origin."
            raise RequestError(403, message, code="origin_not_allowed")
        if self.api_keys and needs_key:
            caller, keys = caller_of(headers), (_digest(each.encode()) for each in self.api_keys)
            if not sum(secrets.compare_digest(caller, each) for each in keys):
                raise RequestError(401, "The API key is wrong or missing.", code="invalid_api_key")


class Guard:
    """ASGI middleware that refuses the requests which `Access` does not allow."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._access.check(Headers(scope=scope), needs_key=scope["path"] != "/health")
        except RequestError as error:
            return await refusal(error)(scope, receive, send)
        await self._app(scope, receive, send)


def caller_of(headers: Headers) -> bytes:
    """Returns a digest of the request's bearer token, whether or not the server asks for one."""
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return _digest(key.strip().encode("latin-1") if scheme.lower() == "bearer" else b"")


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def refusal(error: RequestError) -> JSONResponse:
    return JSONResponse(error.body, error.status, _HEADERS.get(error.status))


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


def _name_in(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
