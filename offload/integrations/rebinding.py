"""Copies a function so that it calls other functions than those that its module defines.

The module is not touched, so no other model and no other thread can tell.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from operator import is_
from types import CellType, CodeType, FunctionType
from typing import Any

import torch

Function = Callable[..., Any]


class Rebound:
    """A copy of a function, decorators included, in which some global names mean other things."""

    def __init__(self, original: Function, substitutes: Mapping[str, Function]) -> None:
        """`function` is None if there is no substitute, or if a decorator hides what it wraps."""
        self.function = _rebind(original, substitutes) if substitutes else None
        self._globals = getattr(inspect.unwrap(original), "__globals__", {})
        self._names = [*globals_reached(original)]
        self._values = [*map(self._globals.get, self._names)]

    def is_current(self) -> bool:
        """Whether every global name that the original depends on still means what it did."""
        return all(map(is_, map(self._globals.get, self._names), self._values))


def globals_used(function: Function) -> dict[str, Any]:
    """Returns the values of the global names in the function's own code."""
    inner = definition_of(function)
    if inner is None:
        return {}
    names = _names_in(inner.__code__)
    return {name: inner.__globals__[name] for name in names if name in inner.__globals__}


def globals_reached(function: Function) -> dict[str, Any]:
    """Does `globals_used` for the function, and for all that it may call in the same module."""
    reached, waiting = dict[str, Any](), [function]
    home = getattr(definition_of(function), "__globals__", None)
    for each in waiting:
        new = {name: value for name, value in globals_used(each).items() if name not in reached}
        reached |= new
        inner = filter(None, map(definition_of, new.values()))
        waiting += [found for found in inner if found.__globals__ is home]
    return reached


def keywords_known(function: Function) -> set[str]:
    """Returns the words by which the function, or one that it may call in the same module, could
    find a keyword argument: their parameters and the strings in their code."""
    written = map(definition_of, (function, *globals_reached(function).values()))
    return {word for each in written if each for word in _words_in(each.__code__)}


def definition_of(value: Any) -> FunctionType | None:
    """Returns the function as it was written, without decorators, or None for anything else."""
    if isinstance(value, torch.nn.Module):  # as the kernels package wraps a function
        held = inspect.getclosurevars(type(value).forward).nonlocals.values()
        value = next((each for each in held if type(each) is FunctionType), None)
    inner = inspect.unwrap(value) if type(value) is FunctionType else None
    return inner if type(inner) is FunctionType else None


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _names_in(each)


def _words_in(code: CodeType) -> Iterator[str]:
    yield from code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    constants = [*code.co_consts]
    for each in constants:
        if isinstance(each, str):
            yield each
        elif isinstance(each, tuple | frozenset):
            constants += each
        elif isinstance(each, CodeType):
            yield from _words_in(each)


def _rebind(function: Any, substitutes: Mapping[str, Function]) -> FunctionType | None:
    if type(function) is not FunctionType:
        return None
    names, cells = function.__globals__, function.__closure__
    if (wrapped := getattr(function, "__wrapped__", None)) is None:
        names = {**names, **substitutes}
    else:
        inner = _rebind(wrapped, substitutes)
        if inner is None or not any(each.cell_contents is wrapped for each in cells or ()):
            return None
        cells = tuple(CellType(inner) if e.cell_contents is wrapped else e for e in cells or ())
    other = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    other.__kwdefaults__ = function.__kwdefaults__
    return other
