"""`wrap` replaces a module's parameters. An optimizer that still holds the old ones would step
without error and train nothing, so its step is refused."""

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from offload.base.errors import UsageError


class _Replaced(NamedTuple):
    name: str
    was_trainable: bool
    successor: "weakref.ref[torch.Tensor]"


_replaced = WeakIdKeyDictionary()


@contextmanager
def watching_replacements(module: torch.nn.Module) -> Iterator[None]:
    """Notes the parameters that are replaced within it, without keeping any alive."""
    before = [
        (name, weakref.ref(old), old.requires_grad) for name, old in module.named_parameters()
    ]
    yield
    after = dict(module.named_parameters(remove_duplicate=False))
    for name, reference, was_trainable in before:
        if (old := reference()) is not None and old is not after[name]:
            _replaced[old] = _Replaced(name, was_trainable, weakref.ref(after[name]))
            _watch_optimizers()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_stale_parameters)


def _refuse_stale_parameters(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not _replaced:
        return
    for parameter in (each for group in optimizer.param_groups for each in group["params"]):
        if (replaced := _replaced.get(parameter)) is None:
            continue
        successor = replaced.successor()
        # A weight that was frozen and still is loses nothing.
        if successor is not None and (replaced.was_trainable or successor.requires_grad):
            raise UsageError(
                f"This optimizer holds {replaced.name} as it was before offload.wrap, so it would "
                "not train it. Wrap the module, call requires_grad_(True) on what should be "
                "trained, and then make the optimizer."
            )
