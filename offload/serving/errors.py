"""Errors in OpenAI's shape and in Anthropic's."""

import re
from collections.abc import Mapping
from typing import Any

from offload.base.errors import BudgetError, OffloadError, UsageError, one_line
from offload.chat.tokenizing import TooLongError, UnsupportedError
from offload.decoding.batching.reservations import CrowdedError

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_KINDS = _KINDS | {404: "not_found_error", 408: "timeout_error", 413: "request_too_large"}


class RequestError(Exception):
    """An error with an HTTP status, and the parameter and code that OpenAI's clients expect."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self._param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception, param: str | None = None) -> "RequestError":
        if isinstance(error, RequestError):
            return error
        if isinstance(error, TooLongError):
            return cls(400, str(error), param, "context_length_exceeded")
        if isinstance(error, UnsupportedError):
            return cls(400, str(error), error.parameter, "unsupported_parameter")
        if isinstance(error, CrowdedError):
            return cls(429, str(error), code="memory_busy")
        if isinstance(error, BudgetError):  # it would fail again, so a client must not retry
            return cls(400, str(error), param, "memory_budget_exceeded")
        if isinstance(error, OffloadError):
            return cls(400 if isinstance(error, UsageError) else 500, str(error), param)
        return cls(500, f"{type(error).__name__}: {one_line(error)}")

    @classmethod
    def of_unknown(cls, name: str) -> "RequestError":
        return cls(400, f"{name[:200]} is not a known parameter.", name[:200], "unknown_parameter")

    def renamed(self, names: Mapping[str, str]) -> "RequestError":
        """Restates an error of a translated request with the name that its client used."""
        first = re.match(r"\w*", self._param or "")
        if not (self._param and first and (name := names.get(first[0]))):
            return self
        return RequestError(self.status, str(self).replace(self._param, name, 1), name, self.code)

    @property
    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _KINDS.get(self.status, usual)
        error = {"message": str(self), "type": kind, "param": self._param, "code": self.code}
        return {"error": error}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        usual = "api_error" if self.status >= 500 else "invalid_request_error"
        message = str(self)
        if self.code == "context_length_exceeded":  # Clients shorten their chat at these words.
            message = f"prompt is too long. {message}"
        error = {"type": _ANTHROPIC_KINDS.get(self.status, usual), "message": message}
        return {"type": "error", "error": error}
