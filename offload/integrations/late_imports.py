"""Runs a patch once the user has imported its target, so that offload need not import it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Patch = Callable[[ModuleType], None]


def when_imported(name: str, patch: Patch) -> None:
    """Gives `patch` the module of this name now, or else just after it has been imported."""
    if module := sys.modules.get(name):
        patch(module)
    else:
        _finder.waiting.setdefault(name, set()).add(patch)
        if _finder not in sys.meta_path:
            sys.meta_path.insert(0, _finder)


class _Finder:
    """Leaves the finding to the others, and adds the waiting patches to the loader."""

    def __init__(self) -> None:
        self.waiting: dict[str, set[Patch]] = {}

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if (patches := self.waiting.pop(name, None)) is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:  # A program may look for a module without importing it.
            self.waiting[name] = patches
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, patches)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, patches: set[Patch]) -> None:
        self._loader, self._patches = loader, patches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for patch in self._patches:
            patch(module)


_finder = _Finder()
