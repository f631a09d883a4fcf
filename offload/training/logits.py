"""Logits that are not computed until they are used. A cross-entropy takes them in slices.

Scaling and soft-capping are recorded, and applied to each slice. The loss skips the tokens that
have no label.
"""

import math
import operator
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from offload.base.errors import UsageError
from offload.base.sizes import MIB
from offload.devices.registry import device_types
from offload.integrations.model_facts import output_head
from offload.memory.ledger import Ledger
from offload.tensor.offloaded import OffloadedTensor
from offload.training.token_losses import token_losses

SLICE_BYTES = 16 * MIB  # Logits that take no more than this are an ordinary tensor.
LEAST_SLICE_ROWS = 256  # A slice takes at least this many rows of the head.
COPIES = 4  # copies of the logits that exist while a loss and its gradient are computed

# Calls a function of some tokens' hidden states and targets, perhaps with other passes' tokens.
Join = Callable[..., torch.Tensor]

_T = torch.Tensor
_PROPERTIES = ["shape", "dtype", "device", "ndim", "is_cpu", "layout", "is_nested"]
_PROPERTIES += [f"is_{name}" for name in device_types() if hasattr(_T, f"is_{name}")]
_METADATA = {_T.size, _T.dim, _T.numel, _T.__len__, _T.is_floating_point}
_METADATA |= {getattr(_T, name).__get__ for name in _PROPERTIES}
_SCALINGS = {torch.mul, torch.div, _T.mul, _T.div, _T.__mul__, _T.__rmul__, _T.__truediv__}
_UNARY = {torch.tanh, _T.tanh, _T.float, _T.contiguous}


@dataclass(frozen=True)
class _Operands:
    hidden: torch.Tensor
    weight: OffloadedTensor
    bias: torch.Tensor | None
    ledger: Ledger  # where the memory of whole logits is claimed
    autocast: torch.dtype | None
    has_gradient: bool
    version: object
    tile: int | None  # the most tokens that the loss takes at once
    join: Join
    steps: tuple[Callable[[torch.Tensor], torch.Tensor], ...] = ()  # elementwise, after the head

    def compute(self, hidden: torch.Tensor, rows: slice) -> torch.Tensor:
        bias = None if self.bias is None else self.bias[rows]
        with torch.autocast(hidden.device.type, self.autocast, self.autocast is not None):
            logits = functional.linear(hidden, self.weight[rows], bias)
        for step in self.steps:
            logits = step(logits)
        return logits

    def losses(self, hidden: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """Returns each token's cross-entropy, for [tokens, width] states and their targets."""
        if not len(target):
            return hidden.float().sum(1)  # It is empty, and backward can pass through it.
        is_trained = any(e is not None and e.requires_grad for e in (self.weight, self.bias))
        tiles, losses = -(-len(target) // self.tile) if self.tile else 1, []
        for states, wanted in zip(hidden.chunk(tiles), target.chunk(tiles), strict=True):
            step = slice_rows(len(wanted))
            slices = [slice(start, start + step) for start in range(0, len(self.weight), step)]
            losses.append(
                token_losses(self.compute, slices, is_trained, states, wanted, not self.steps)
            )
        return torch.cat(losses)

    @contextmanager
    def resumed(self) -> Iterator[None]:
        if _version_of(self.weight) != self.version:
            raise UsageError(
                "These logits are computed when they are first used, and the weights have changed "
                "since the forward pass. Use them before optimizer.step()."
            )
        with torch.set_grad_enabled(self.has_gradient and torch.is_grad_enabled()):
            yield


class LazyLogits(torch.Tensor):
    """Stands for the output of a head, and computes it whole only if something reads it."""

    _operands: _Operands
    _computed: torch.Tensor | None

    @staticmethod
    def __new__(cls: type["LazyLogits"], operands: _Operands, dtype: torch.dtype) -> "LazyLogits":
        shape, device = (*operands.hidden.shape[:-1], len(operands.weight)), operands.hidden.device
        logits = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        logits._operands, logits._computed = operands, None
        return logits

    def __init__(self, operands: _Operands, dtype: torch.dtype) -> None:
        pass

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if args and type(first := args[0]) is cls and first._computed is None:
            is_loss = func is functional.cross_entropy
            out = first._loss(*args[1:], **kwargs) if is_loss else first._after(func, args, kwargs)
            if out is not None:
                return out
        args, kwargs = tree_map_only(cls, cls._compute, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls._compute, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _after(self, func: Any, args: tuple[Any, ...], kwargs: Any) -> "LazyLogits | None":
        """Returns a lazy result if `func` is elementwise or leaves the vocabulary's axis alone."""
        operands, rest = self._operands, args[1:]
        if kwargs:
            return None
        is_scaling = func in _SCALINGS and isinstance(rest[0], int | float)
        is_cast = func is _T.to and len(rest) == 1 and isinstance(rest[0], torch.dtype)
        if is_scaling or func in _UNARY or (is_cast and rest[0].is_floating_point):
            steps = (*operands.steps, (lambda logits: func(logits, *rest)) if rest else func)
            dtype = func(torch.empty(0, dtype=self.dtype, device="meta"), *rest).dtype
            return LazyLogits(replace(operands, steps=steps), dtype)
        if func in (_T.view, _T.reshape) and all(type(size) is int for size in rest):
            shape = torch.empty(self.shape, device="meta").view(rest).shape
            if shape[-1] == self.shape[-1]:
                hidden = operands.hidden.reshape(*shape[:-1], operands.hidden.shape[-1])
                return LazyLogits(replace(operands, hidden=hidden), self.dtype)
        if func is _T.__getitem__ and isinstance(index := rest[0], tuple):
            are_slices = all(each is ... or isinstance(each, slice) for each in index)
            if are_slices and index[-1:] == (slice(None),):
                return LazyLogits(replace(operands, hidden=operands.hidden[index]), self.dtype)
        return None

    def _loss(
        self, target: torch.Tensor, ignore_index: int = -100, reduction: str = "mean", **others: Any
    ) -> torch.Tensor | None:
        is_smoothed = others.pop("label_smoothing", 0)
        has_others = any(value is not None for value in others.values())
        if is_smoothed or has_others or reduction not in ("mean", "sum", "none"):
            return None
        if self.ndim != 2 or target.shape != self.shape[:1] or target.is_floating_point():
            return None
        operands, vocabulary = self._operands, self.shape[1]
        while operands.steps[-1:] in ((_T.float,), (_T.contiguous,)):  # scoring widens them itself
            operands = replace(operands, steps=operands.steps[:-1])
        scored = (target != ignore_index).nonzero()[:, 0]
        target = target[scored]
        if bool(((target < 0) | (target >= vocabulary)).any()):
            raise IndexError(f"A label is outside the vocabulary of {vocabulary} tokens.")
        with operands.resumed():
            losses = operands.join(operands.losses, operands.hidden.index_select(0, scored), target)
            if reduction == "none":
                return losses.new_zeros(len(self)).index_copy(0, scored, losses)
            return losses.mean() if reduction == "mean" else losses.sum()

    def _compute(self) -> torch.Tensor:
        if self._computed is None:
            operands, client = self._operands, object()
            ledger = operands.ledger
            hint = ", or use only the model's own loss"
            ledger.claim(client, COPIES * 4 * math.prod(self.shape), "Reading the logits", hint)
            weakref.finalize(self, ledger.disclaim, client)
            with torch.enable_grad(), operands.resumed():
                self._computed = operands.compute(operands.hidden, slice(None))
        return self._computed


def lazy_logits(
    head: Any, ledger: Ledger, tile: int | None, hidden: torch.Tensor, join: Join | None = None
) -> torch.Tensor:
    """Stands in for a plain head's forward. Its loss takes at most `tile` tokens at once."""
    if not join and 4 * hidden.shape[:-1].numel() * head.out_features <= SLICE_BYTES:
        return torch.nn.Linear.forward(head, hidden)
    kind = hidden.device.type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    state = autocast, torch.is_grad_enabled(), _version_of(head.weight), tile, join or operator.call
    operands = _Operands(hidden, head.weight, head.bias, ledger, *state)
    return LazyLogits(operands, autocast or hidden.dtype)


def has_plain_head(model: Any) -> bool:
    """Whether its logits can be lazy. A head with code of its own computes them whole."""
    head = output_head(model)
    return type(head) is torch.nn.Linear and isinstance(head.weight, OffloadedTensor)


def slice_rows(tokens: int) -> int:
    """Returns how many rows of the head a slice takes. It is a power of two, as for a page."""
    return 1 << max(LEAST_SLICE_ROWS, SLICE_BYTES // (4 * max(1, tokens))).bit_length() - 1


def _version_of(weight: OffloadedTensor) -> object:
    pages = weight.offloaded_storage.pages
    return (id(pages), pages.version) if pages else None
