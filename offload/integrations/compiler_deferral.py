"""Puts off importing torch's compiler, which offload never runs, until something really uses it.

transformers and torch's meta kernels import `torch._dynamo` only to mark functions for it, which
takes half a second. Only a command may do this, since a user's program might compile them.
"""

import importlib
import importlib.abc
import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from offload.base.sizes import MB

_COMPILER = "torch._dynamo"
_FOR_MASKS = f"{_COMPILER}._trace_wrapped_higher_order_op"
_MARKS = "allow_in_graph", "assume_constant_result", "disable", "mark_static_address"
# What each adds to the process, as measured. The compiler imports Triton if that is installed.
_COMPILER_BYTES, _TRITON_BYTES = 30 * MB, 72 * MB
_MODEL_CODE = re.compile(r"transformers\.models\.\w+\.(modeling|generation)_\w+")
# transformers makes a mask from a model's own function with the compiler's help.
_USE = re.compile(
    rb"\b(or|and)_mask_function|use_vmap|torch\.compile\(|\b_dynamo\.(?!mark_static_address)"
)


@contextmanager
def deferring_compiler() -> Iterator[None]:
    if _COMPILER in sys.modules:
        yield
        return
    compiler = _Placeholder(_COMPILER, **dict.fromkeys(_MARKS, _unmarked), __path__=[])
    sys.modules[_COMPILER] = vars(torch)["_dynamo"] = compiler
    sys.modules[_FOR_MASKS] = _Placeholder(_FOR_MASKS, TransformGetItemToIndex=_index_transform)
    sys.meta_path.insert(0, finder := _SubmoduleFinder())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        _remove_placeholders()


def deferred_bytes(uses_gpu: bool) -> int:
    """Returns the RAM to keep for importing the compiler after all. Call it once the models are
    built: on a CPU only their code can ask for it, while torch may do so for a GPU."""
    if not (_is_deferred() and (uses_gpu or _may_be_used())):
        return 0
    brings_triton = "triton" not in sys.modules and importlib.util.find_spec("triton")
    return _COMPILER_BYTES + (_TRITON_BYTES if brings_triton else 0)


def _may_be_used() -> bool:
    """Whether the code of any model that has been imported might use the compiler."""
    modules = [each for name, each in sys.modules.copy().items() if _MODEL_CODE.fullmatch(name)]
    try:
        return any(_USE.search(Path(each.__file__ or "").read_bytes()) for each in modules)
    except OSError:  # such as a package in an archive
        return True


def _is_deferred() -> bool:
    return isinstance(sys.modules.get(_COMPILER), _Placeholder)


def _remove_placeholders() -> None:
    if _is_deferred():
        vars(torch).pop("_dynamo", None)
        for name in (_FOR_MASKS, _COMPILER):
            sys.modules.pop(name, None)


def _import_really(name: str) -> ModuleType:
    _remove_placeholders()
    return importlib.import_module(name)


def _unmarked(fn: Any = None, *_: Any, **__: Any) -> Any:
    """Stands for a mark that only the compiler heeds, which may be used as a decorator."""
    return _unmarked if fn is None else fn


def _index_transform() -> Any:
    return _import_really(_FOR_MASKS).TransformGetItemToIndex()


class _Placeholder(ModuleType):
    """Has a few of a module's names. Asking for any other imports the module."""

    def __init__(self, name: str, **names: Any) -> None:
        super().__init__(name)
        vars(self).update(names, __spec__=ModuleSpec(name, None))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # `inspect` asks every module for its file
            raise AttributeError(name)
        return getattr(_import_really(self.__name__), name)


class _SubmoduleFinder:
    """Imports the compiler before any module in it, as Python would without the placeholder."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if not (name.startswith(f"{_COMPILER}.") and _is_deferred()):
            return None
        _import_really(_COMPILER)
        if name in sys.modules:
            return ModuleSpec(name, _Imported(sys.modules.pop(name)))
        return importlib.util.find_spec(name)


class _Imported(importlib.abc.Loader):
    """Loads a module that has run already, and must not run again."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = self._module
