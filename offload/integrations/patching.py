"""The one place where a method of a module is replaced, for good or for a while.

A replacement is an attribute of the instance, so no class and no other model changes.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any

from torch import nn

Forward = Callable[..., Any]
# Takes the module, the method that it wraps, the arguments and the keywords.
Around = Callable[[Any, Forward, tuple[Any, ...], dict[str, Any]], Any]


def replace_method(module: nn.Module, name: str, function: Callable[..., Any]) -> None:
    """`function` takes the module first. A deep copy of the module binds it to the copy."""
    setattr(module, name, MethodType(function, module))


def surround(module: nn.Module, name: str, around: Around) -> None:
    """Replaces a method for good by one that may call it."""
    earlier = vars(module).get(name)

    # `wraps` keeps the signature, which `generate` and the pipelines inspect.
    @functools.wraps(getattr(type(module), name))
    def method(bound: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return around(bound, earlier or MethodType(getattr(type(bound), name), bound), args, kwargs)

    vars(method)["around"] = around
    replace_method(module, name, method)


def replaced_forward(module: nn.Module) -> Forward | None:
    """Returns what stands in the place of the class's `forward`, if anything does."""
    return vars(module).get("forward")


def around_forward(module: nn.Module) -> Around | None:
    """Returns what `surround` last put around the module's forward, if that is still outermost."""
    return getattr(replaced_forward(module), "around", None)


def set_forward(module: nn.Module, forward: Forward | None) -> None:
    """Replaces the module's forward. With None, the class's own applies again."""
    if forward is None:
        vars(module).pop("forward", None)
    else:
        vars(module)["forward"] = forward


@contextmanager
def with_forwards(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    """Replaces these modules' forwards for a while."""
    before = [(each, replaced_forward(each)) for each in forwards]
    try:
        for module, forward in forwards.items():
            set_forward(module, forward)
        yield
    finally:
        for module, earlier in before:
            set_forward(module, earlier)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Puts the model in evaluation mode, and then gives each module its own mode back."""
    modes = [(each, each.training) for each in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes:
            module.training = mode
