"""The systems that offload runs on."""

import sys

from offload.base.errors import OffloadError


def require_supported_platform() -> None:
    """Refuses Windows. Call it before the imports that need POSIX, whose errors name no cause."""
    if sys.platform == "win32":
        raise OffloadError(
            "offload does not run on Windows itself. Install it inside WSL2, which "
            "`wsl --install` sets up."
        )
