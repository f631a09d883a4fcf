"""Decides who may use the server. A web page can make a browser send requests to any address."""

import hashlib
import ipaddress
import itertools
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from offload.serving.errors import RequestError
from offload.serving.refusals import Refusal

_OPEN_PATHS = ("/", "/health")  # They need no key, and tell nothing of the model.


@dataclass(frozen=True)
class Access:
    """The rules that a request's Host, Origin and key must meet."""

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
        is_allowed = origin in (None, _own_origin(headers), *self.origins) or "*" in self.origins
        if not is_allowed:
            message = "This web page may not use the server. Name it with --allow-origin."
            raise RequestError(403, message, code="origin_not_allowed")
        if self.api_keys and needs_key:
            known = (_digest(each.encode()) for each in self.api_keys)
            pairs = itertools.product(map(_digest, _keys_in(headers)), known)
            if not sum(secrets.compare_digest(*pair) for pair in pairs):
                raise RequestError(401, "The API key is wrong or missing.", code="invalid_api_key")


class Guard:
    """ASGI middleware that refuses the requests which `Access` does not allow."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._access.check(Headers(scope=scope), needs_key=scope["path"] not in _OPEN_PATHS)
        except RequestError as error:
            return await Refusal(error)(scope, receive, send)
        await self._app(scope, receive, send)


def caller_of(headers: Headers) -> bytes:
    """Returns a digest of the request's keys, whether or not the server asks for one. Of two keys
    both count, since one may be a placeholder that other callers send as well."""
    return _digest(b"\n".join(sorted(_keys_in(headers))))


def _keys_in(headers: Headers) -> set[bytes]:
    """Returns the bearer token and Anthropic's `x-api-key`, where they are given."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    return {each.strip().encode("latin-1") for each in given} - {b""}


def _own_origin(headers: Headers) -> str | None:
    """Returns the origin of the server's own page. Under a name other than localhost there is none,
    since whoever owns a name can serve a page from it and then point it at this server."""
    host = headers.get("host", "")
    name = _name_in(host)
    return f"http://{host}" if name == "localhost" or _is_address(name) else None


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def is_loopback(name: str) -> bool:
    return ipaddress.ip_address(name).is_loopback if _is_address(name) else name == "localhost"


def _name_in(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
