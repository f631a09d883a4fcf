"""Replaces methods, for good or for a while. No other code replaces a module's method.

A module's replacement is an attribute of the instance, so no other model changes. A class is
patched only where offload never sees its instances, as with the user's Trainer.
"""

import functools
import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any

from torch import nn

from offload.integrations.private import require

Forward = Callable[..., Any]
# Takes the module, the method that it wraps, the arguments and the keywords.
Around = Callable[[Any, Forward, tuple[Any, ...], dict[str, Any]], Any]

_holders: defaultdict[tuple[Any, str], set[int]] = defaultdict(set)  # the ids of live holders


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


@contextmanager
def surrounded(module: nn.Module, name: str, around: Around) -> Iterator[None]:
    """Does the same for a while, to a method that has been replaced before."""
    earlier = vars(module)[name]
    try:
        surround(module, name, around)
        yield
    finally:
        vars(module)[name] = earlier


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


def surround_while_alive(holder: object, kind: type, name: str, around: Around) -> None:
    """Puts `around` around a method of a class until every holder has been garbage collected.

    `around` must leave calls that involve no offloaded model as they are. Asking again is cheap.
    """

    def call(current: Forward, first: Any, /, *args: Any, **kwargs: Any) -> Any:
        return around(first, functools.partial(current, first), args, kwargs)

    replace_while_alive(holder, kind, name, call)


def replace_while_alive(holder: object, kind: Any, name: str, replacement: Forward) -> None:
    """Does the same for a function of a class or of a file. `replacement` takes that function, and
    then its arguments."""
    if id(holder) not in _holders[kind, name]:
        _holders[kind, name].add(id(holder))
        weakref.finalize(holder, _release, kind, name, id(holder))
    current = require(kind, name)
    if hasattr(current, "offload_patch"):  # `wraps` copies this to later wrappers too
        return

    @functools.wraps(current)
    def method(*args: Any, **kwargs: Any) -> Any:
        return replacement(current, *args, **kwargs)

    vars(method).update(offload_patch=method, offload_original=inspect.getattr_static(kind, name))
    setattr(kind, name, method)


def _release(kind: Any, name: str, holder_id: int) -> None:
    _holders[kind, name].discard(holder_id)
    current = getattr(kind, name, None)
    # If someone has wrapped our patch in turn, removing it would remove theirs.
    if not _holders[kind, name] and getattr(current, "offload_patch", False) is current:
        setattr(kind, name, vars(current)["offload_original"])
