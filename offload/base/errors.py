"""Every error that offload raises on purpose. A message names the cause and the mend."""


class OffloadError(Exception):
    """The base of all of offload's errors."""


class BudgetError(OffloadError):
    """The memory budget cannot hold the work. `least_bytes` is a budget that can."""

    def __init__(self, message: str, least_bytes: int = 0) -> None:
        super().__init__(message)
        self.least_bytes = least_bytes


class CheckpointError(OffloadError):
    """A checkpoint cannot be found, fetched, understood or read."""


class ReadError(CheckpointError):
    """The drive failed. The file may well be whole."""


class NoGpuError(OffloadError):
    """No GPU can be used. That `is_expected` on a machine which has none, or hides it."""

    def __init__(self, message: str, is_expected: bool = False) -> None:
        super().__init__(message)
        self.is_expected = is_expected


class UsageError(OffloadError, ValueError):
    """An argument or an input is wrong, or asks for something that offload does not do."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0][:300] if lines else type(error).__name__
