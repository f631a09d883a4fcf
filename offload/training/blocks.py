"""Recomputing each block of a model in backward. What it keeps lies in pages."""

import functools
from collections.abc import Callable, Iterator
from enum import Enum, auto
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from offload.memory.page import Role
from offload.memory.paged_array import PagedArray
from offload.memory.tape import Tape
from offload.models.store import Store

_MARK = "_offload_recomputes"


class Saving(Enum):
    """What a block keeps for its backward."""

    INPUT = auto()
    PRODUCTS = auto()  # and its input
    EVERYTHING = auto()  # as autograd does, outside the pages


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost of the modules that transformers treats as one layer."""
    names = getattr(model, "_no_split_modules", None) or ()

    def search(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            is_block = (
                isinstance(child, GradientCheckpointingLayer) or type(child).__name__ in names
            )
            yield from [child] if is_block else search(child)

    return list(dict.fromkeys(search(model)))


def recompute_in_backward(block: Any, store: Store, saving: Callable[[], Saving]) -> None:
    if getattr(block, "gradient_checkpointing", False):  # or it would be recomputed twice
        block.gradient_checkpointing = False
    if _MARK in vars(block):
        return
    own, inner = vars(block).get("forward"), type(block).forward

    @functools.wraps(inner)
    def forward(bound: nn.Module, *args: Any, **kwargs: Any) -> Any:
        run = own or MethodType(inner, bound)
        x = args[0] if args else kwargs.get("hidden_states")
        if not (
            saving() is not Saving.EVERYTHING
            and torch.is_grad_enabled()
            and isinstance(x, torch.Tensor)
        ):
            return run(*args, **kwargs)
        # These must not hold the input, or it would stay in memory.
        rest, keywords = args[1:], {**kwargs}
        name = None if args else "hidden_states"
        keywords.pop(name or "", None)

        tape = Tape(store.pager) if saving() is Saving.PRODUCTS and x.is_cpu else None

        def run_on(x: torch.Tensor) -> Any:
            try:
                store.tape = tape
                return run(**{name: x}, **keywords) if name else run(x, *rest, **keywords)
            finally:
                store.tape = None
                if tape:
                    tape.rewind()

        with saved_tensors_hooks(functools.partial(_save, store), lambda load: load()):
            return checkpoint(run_on, x, use_reentrant=False)

    block.forward = MethodType(forward, block)
    setattr(block, _MARK, True)


def _save(store: Store, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    if not tensor.numel():
        return tensor.detach().clone
    shape, dtype, device = tensor.shape, tensor.dtype, tensor.device
    rows = tensor.numel() // shape[-1], shape[-1]
    pages = PagedArray(store.pager, rows, Role.ACTIVATIONS, dtype)
    pages.write(0, tensor.reshape(-1))
    return lambda: pages.read(0, shape.numel(), dtype, device).view(shape)
