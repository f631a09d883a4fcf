"""Backward passes that autograd cannot differentiate."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from offload.base.errors import UsageError


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a backward pass refuse second derivatives, which under torch's `once_differentiable`
    `autograd.grad` would silently leave out."""

    @functools.wraps(backward)
    def checked(*arguments: Any) -> Any:
        if torch.is_grad_enabled():
            raise UsageError("offload takes no second derivatives: leave out create_graph=True.")
        return backward(*arguments)

    return checked
