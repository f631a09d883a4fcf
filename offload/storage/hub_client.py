"""Requests to the Hugging Face Hub, repeated within bounds when they fail for a passing reason.

huggingface_hub gives the session, the credentials and the errors. Its own retries are not used:
they miss a 5xx on a download, and they wait for as long as any server asks.
"""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import PurePosixPath
from typing import Any, TypeVar
from urllib.parse import quote, urljoin, urlsplit

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, parse_ratelimit_headers

from offload.base.errors import CheckpointError, one_line

COMMIT_HASH = re.compile("[0-9a-f]{40}")
_ETAG = re.compile(r"\w[\w.+=:-]{0,199}")  # it becomes the name of a file
_RETRIES = 6
FIRST_WAIT_SECONDS = 0.5  # before the first retry; each further one waits twice as long
_MOST_SECONDS = 660  # the Hub counts requests in windows of five minutes
_BRIEF_SECONDS = 5
MOST_BYTES_A_REQUEST = 10 * 10**9  # the Hub's storage serves no more than 50 GB at once
# huggingface_hub 1 uses httpx and 2 uses httpx2, whose errors share only their names.
_CONNECTION_ERRORS = {"TimeoutException", "NetworkError", "RemoteProtocolError", "ConnectionError"}

T = TypeVar("T")


@dataclass(frozen=True)
class HubFile:
    """A file at one commit. Its `etag` is the same in every commit that leaves it unchanged."""

    path: str
    commit: str
    etag: str
    size: int
    is_in_xet: bool


def status_of(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def transient_cause(error: BaseException | None) -> BaseException | None:
    """Returns the error, or the one behind it, that a retry may not meet, or else None."""
    while error is not None:
        if status := status_of(error):
            return error if status in (408, 429) or (status >= 500 and status != 501) else None
        is_connection = any(each.__name__ in _CONNECTION_ERRORS for each in type(error).__mro__)
        if is_connection and not isinstance(error, hub.errors.OfflineModeIsEnabled):
            return None if "CERTIFICATE_VERIFY_FAILED" in str(error) else error
        error = error.__cause__
    return None


def describe(error: BaseException) -> str:
    """Returns why a request failed, without its address, which may hold a signature."""
    if status := status_of(error):
        asked = _asked_seconds(error)
        message = getattr(error, "server_message", None)
        reason = f" ({' '.join(message.split())[:200]})" if message else ""
        wait = f" and asks for a wait of {asked:.0f} s" if asked else ""
        return f"the Hub answered {status}{reason}{wait}"
    return one_line(error)


def _asked_seconds(error: BaseException) -> float:
    """Returns the wait that the server asks for, by Retry-After or the Hub's RateLimit header."""
    headers = getattr(getattr(error, "response", None), "headers", {})
    seconds, after = 0.0, headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", after):
        seconds = float(after)
    else:
        with suppress(ValueError, OverflowError):
            seconds = parsedate_to_datetime(after).timestamp() - time.time()
    # Every answer of the Hub has this header, and it matters only once nothing remains.
    if (limit := parse_ratelimit_headers(headers)) and limit.remaining == 0:
        seconds = max(seconds, limit.reset_in_seconds)
    return max(0.0, seconds)


class _Backoff:
    """The waits between the tries of one request."""

    def __init__(self, is_brief: bool = False) -> None:
        self._is_brief = is_brief
        self._retries = 0
        self._deadline: float | None = time.monotonic() + _BRIEF_SECONDS if is_brief else None

    def wait_after(self, error: Exception) -> None:
        """Returns when it is time for another try. Raises the error if there is to be none."""
        if (cause := transient_cause(error)) is None or self._retries == _RETRIES:
            raise error
        if self._is_brief and type(cause).__name__ == "ConnectError":  # there is no network
            raise error
        self._deadline = self._deadline or time.monotonic() + _MOST_SECONDS
        seconds = max(_asked_seconds(cause), FIRST_WAIT_SECONDS * 2**self._retries)
        if time.monotonic() + seconds > self._deadline:
            raise error
        self._retries += 1
        logging.getLogger("offload").log(
            logging.WARNING if seconds > 1 else logging.INFO,
            f"A request failed: {describe(cause)}. Trying again in {seconds:g} s.",
        )
        time.sleep(seconds)


def retrying(request: Callable[[], T], is_brief: bool = False) -> T:
    """Returns the request's result, retrying on transient errors: with `is_brief`, for seconds."""
    backoff = _Backoff(is_brief)
    while True:
        try:
            return request()
        except Exception as error:  # the Hub client's errors and its HTTP library's share no base
            backoff.wait_after(error)


class HubClient:
    """The requests about one repository. Paths start at its root."""

    def __init__(self, name: str, token: str | bool | None) -> None:
        self._name, self._token = name, token

    def stat(self, path: str, revision: str, is_brief: bool = False) -> HubFile:
        url = hub.hf_hub_url(self._name, path, revision=revision)
        found = retrying(partial(hub.get_hf_file_metadata, url, token=self._token), is_brief)
        commit, etag, size = found.commit_hash or "", found.etag or "", found.size
        if not (COMMIT_HASH.fullmatch(commit) and _ETAG.fullmatch(etag)):
            raise CheckpointError(
                f"The answer about {path} of {self._name} has no valid commit and ETag, so it is "
                "not the Hub's. Check HF_ENDPOINT and your proxy."
            )
        if size is None:  # a redirect need not state it
            size = retrying(partial(self._request, "HEAD", url)).headers.get("Content-Length")
        if size is None:
            size = self.list_files(commit)[path]
        return HubFile(path, commit, etag, int(size), found.xet_file_data is not None)

    def list_files(self, commit: str, is_brief: bool = False) -> dict[str, int]:
        """Returns the bytes of every file. `list_repo_tree` would bring its own retries."""
        sizes: dict[str, int] = {}
        url = f"{constants.ENDPOINT}/api/models/{quote(self._name)}/tree/{commit}?recursive=true"
        while url:
            page = retrying(partial(self._request, "GET", url), is_brief)
            sizes |= {each["path"]: each["size"] for each in page.json() if each["type"] == "file"}
            following = page.links.get("next", {}).get("url")
            url = urljoin(url, following) if following else ""
        return {path: size for path, size in sizes.items() if stays_inside(path)}

    def stream(self, file: HubFile, start: int, end: int) -> Iterator[bytes]:
        """Yields exactly these bytes of the file, and resumes after a failure."""
        backoff = _Backoff()
        while start < end:
            try:
                for chunk in self._stream_once(file, start, end):
                    start += len(chunk)
                    backoff = _Backoff()
                    yield chunk
            except Exception as error:  # as in `retrying`
                backoff.wait_after(error)

    def _stream_once(self, file: HubFile, start: int, end: int) -> Iterator[bytes]:
        """Yields at least one byte, or raises. Each try asks the Hub anew where the file is, since
        the address that it redirects to expires."""
        url = hub.hf_hub_url(self._name, file.path, revision=file.commit)
        arguments, last = self._arguments(url), min(end, start + MOST_BYTES_A_REQUEST)
        if last - start < file.size:
            arguments["headers"]["Range"] = f"bytes={start}-{last - 1}"
        with hub.get_session().stream("GET", url, **arguments) as response:
            hf_raise_for_status(response)
            if response.status_code == 206:
                stated = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
                position = int(stated[1]) if stated else start
            else:  # a mirror that ignores ranges sends the file from its start
                position, last = 0, end
            if response.status_code not in (200, 206) or position > start:
                raise CheckpointError(f"The Hub did not send the asked bytes of {file.path}.")
            for chunk in response.iter_bytes():
                if wanted := chunk[max(0, start - position) : max(0, last - position)]:
                    yield wanted
                position += len(chunk)
                if position > last:  # an answer that is read to its end keeps its connection
                    break
        if position < last:
            raise ConnectionError(f"the answer ended at byte {position} of {file.size}")

    def _request(self, method: str, url: str) -> Any:
        response = hub.get_session().request(method, url, **self._arguments(url))
        hf_raise_for_status(response)
        return response

    def _arguments(self, url: str) -> dict[str, Any]:
        """Returns a request's options. Only the Hub gets the token, even after a redirect."""
        is_hub = urlsplit(url)[:2] == urlsplit(constants.ENDPOINT)[:2]
        headers = build_hf_headers(token=self._token if is_hub else False)
        return {
            "headers": headers | {"Accept-Encoding": "identity"},
            "follow_redirects": True,
            "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT,
        }


def stays_inside(filename: str) -> bool:
    path = PurePosixPath(filename)
    return "\0" not in filename and not path.is_absolute() and ".." not in path.parts
