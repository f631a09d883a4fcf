"""The rules on hosts, origins and keys, header by header."""

import pytest
from starlette.datastructures import Headers

from offload.serving.errors import RequestError
from offload.serving.guards import Access, caller_of


def status_of(access, headers):
    try:
        access.check(Headers({"host": "localhost"} | headers), needs_key=True)
    except RequestError as error:
        return error.status
    return 200


@pytest.mark.parametrize(
    ("host", "origin", "on_loopback", "elsewhere"),
    [
        ("localhost:8000", "http://localhost:8000", 200, 200),
        ("127.0.0.1:8000", "http://127.0.0.1:8000", 200, 200),
        ("[::1]:8000", "http://[::1]:8000", 200, 200),
        ("192.0.2.7:8000", "http://192.0.2.7:8000", 403, 200),
        ("localhost:8000", "http://localhost:3000", 403, 403),
        ("localhost", "https://localhost", 403, 403),
        ("localhost:8000", "null", 403, 403),
        ("localhost:8000", "", 403, 403),
        ("rebound.example:8000", "http://rebound.example:8000", 403, 403),
        ("192.0.2.7.example", "http://192.0.2.7.example", 403, 403),
        ("proxy.example", "http://proxy.example", 403, 403),
        ("proxy.example", "https://proxy.example", 200, 200),
        ("", "http://", 403, 403),
    ],
)
def test_the_own_page_is_trusted_only_at_an_address(host, origin, on_loopback, elsewhere):
    named = {"origins": ["https://proxy.example"], "hosts": ["proxy.example"]}
    headers = {"host": host, "origin": origin}
    assert status_of(Access(is_on_loopback=True, **named), headers) == on_loopback
    assert status_of(Access(is_on_loopback=False, **named), headers) == elsewhere


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"authorization": "Bearer one"}, 200),
        ({"x-api-key": "two"}, 200),
        ({"authorization": "Bearer unused", "x-api-key": "one"}, 200),
        ({"authorization": "Bearer one", "x-api-key": "unused"}, 200),
        ({"authorization": "Basic one"}, 401),
        ({"authorization": "Bearer three", "x-api-key": "four"}, 401),
        ({"x-api-key": ""}, 401),
        ({}, 401),
    ],
)
def test_a_key_comes_in_either_header(headers, status):
    assert status_of(Access(api_keys=["one", "two"]), headers) == status


def test_callers_are_alike_only_if_their_keys_are():
    def caller(bearer="", key=""):
        return caller_of(Headers({"authorization": f"Bearer {bearer}", "x-api-key": key}))

    assert caller(bearer="one") == caller(key="one") == caller("one", "one")
    assert len({caller("unused", "one"), caller("unused", "two"), caller("unused"), caller()}) == 4
