"""How a signal reaches a run from within a pass."""

from offload.base.errors import OffloadError


class Stopped(OffloadError):
    """A stop was asked for, and the step that was under way is dropped."""
