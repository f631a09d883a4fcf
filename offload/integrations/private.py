"""Reads names that other libraries may drop, so that a missing one is an error and not a no-op."""

import sys
from types import ModuleType
from typing import Any

from offload.base.errors import OffloadError

_LIBRARIES = ("transformers", "peft", "trl", "accelerate")


def require(owner: Any, name: str) -> Any:
    """Returns an attribute of another library's module, class or object.

    Raises an OffloadError that names the library, its version and the attribute if it is missing.
    Call it before you assign to such an attribute too.
    """
    try:
        return getattr(owner, name)
    except AttributeError:
        label, library = _describe(owner)
        version = getattr(sys.modules.get(library), "__version__", "as installed")
        raise OffloadError(
            f"offload needs {label}.{name}, which {library} {version} does not have. "
            f"Upgrade offload, or downgrade {library}."
        ) from None


def _describe(owner: Any) -> tuple[str, str]:
    """Returns the owner's name and its library, which for a subclass is that of its base."""
    if isinstance(owner, ModuleType):
        return owner.__name__, owner.__name__.partition(".")[0]
    kind = owner if isinstance(owner, type) else type(owner)
    packages = [base.__module__.partition(".")[0] for base in kind.__mro__]
    return kind.__name__, next((each for each in packages if each in _LIBRARIES), packages[0])
