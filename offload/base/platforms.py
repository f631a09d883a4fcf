"""The systems that offload runs on."""

import sys

from offload.base.errors import OffloadError


def require_supported_platform() -> None:
    """Comes before the imports that need POSIX, which would fail with no word on why."""
    if sys.platform == "win32":
        raise OffloadError(
            "offload does not run on Windows itself. Install it inside WSL2, which "
            "`wsl --install` sets up."
        )
