"""Changing a module's methods or its mode, for good or for a while."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any

from torch import nn


def surround(module: nn.Module, name: str, around: Callable[..., Any]) -> None:
    """`around` takes the module, the method that it replaces, the arguments and the keywords.
    A deep copy of the module binds it to the copy."""
    own, inner = vars(module).get(name), getattr(type(module), name)

    # `wraps` keeps the signature, which `generate` and the pipelines inspect.
    @functools.wraps(inner)
    def method(bound: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return around(bound, own or MethodType(inner, bound), args, kwargs)

    setattr(module, name, MethodType(method, module))


@contextmanager
def with_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    before = [(vars(each), vars(each).get("forward")) for each in forwards]
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for state, own in before:
            if own:
                state["forward"] = own
            else:
                state.pop("forward", None)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(each, each.training) for each in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes:
            module.training = mode
