"""16-bit matmuls in float32, for a CPU that has no arithmetic for them.

torch's own fallback takes up to 25 times as long as float32. These give what a 16-bit kernel
would: the operands are 16-bit, the sums are float32, and the result is rounded once.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from offload.kernels.isa import choose_isa

_SIDE = 512  # Only squares this large are widened at a time, so that no budget has to count them.
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_emulated(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether torch would multiply such matrices with its slow fallback."""
    if device.type != "cpu":
        return False
    return dtype is torch.float16 or (dtype is torch.bfloat16 and not choose_isa().has_bf16)


def add_matmul(out: torch.Tensor, left: torch.Tensor, right: torch.Tensor, is_first: bool) -> None:
    """Adds left @ right to `out`, or sets it if `is_first`. All three are matrices or batches."""
    if out.ndim == 2:
        out, left, right = out[None], left[None], right[None]
    batch, rows, depth, columns = *left.shape, right.shape[2]
    sides = sorted(min(each, _SIDE) for each in (rows, depth, columns))
    step = _SIDE**2 // max(1, sides[1] * sides[2])
    cuts = _slices(batch, step), _slices(rows, _SIDE), _slices(columns, _SIDE)
    with torch.autocast("cpu", enabled=False):
        for some, down, across in itertools.product(*cuts):
            target = out[some, down, across]
            sums = left.new_zeros(target.shape, dtype=torch.float32)
            for along in _slices(depth, _SIDE):
                sums.baddbmm_(left[some, down, along].float(), right[some, along, across].float())
            if is_first:
                target.copy_(sums)
            else:
                target.add_(sums.to(target.device))


def widened(run: Callable[..., Any], like: torch.Tensor | None) -> Callable[..., Any]:
    """Returns `run`, whose own matmuls then avoid the fallback. Its activations are `like` this."""
    if like is None or not like.is_cpu:
        return run
    dtypes = {like.dtype}
    if torch.is_autocast_enabled("cpu"):
        dtypes.add(torch.get_autocast_dtype("cpu"))

    def run_widened(*args: Any, **kwargs: Any) -> Any:
        with _Widening():
            return run(*args, **kwargs)

    return run_widened if any(is_emulated(each, like.device) for each in dtypes) else run


def _slices(count: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, count, step)]


class _Matmul(torch.autograd.Function):
    """Saves its operands in 16 bits, as torch would."""

    @staticmethod
    def forward(ctx: Any, left: torch.Tensor, right: torch.Tensor, bias: Any) -> torch.Tensor:
        for_left, for_right, _ = ctx.needs_input_grad
        ctx.save_for_backward(left if for_right else None, right if for_left else None)
        out = left.new_empty((*left.shape[:-1], right.shape[-1]))
        add_matmul(out if bias is None else out.copy_(bias), left, right, is_first=bias is None)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        left, right = ctx.saved_tensors
        return (
            None if right is None else _Matmul.apply(gradient, right.mT, None),
            None if left is None else _Matmul.apply(left.mT, gradient, None),
            gradient if ctx.needs_input_grad[2] else None,  # Autograd sums it to the bias's shape.
        )


def _matmul(left: torch.Tensor, right: torch.Tensor, bias: Any = None) -> torch.Tensor | None:
    if min(left.ndim, right.ndim) < 2 or left.shape[-1] != right.shape[-2]:
        return None
    if right.ndim == 2:
        return _Matmul.apply(left.flatten(0, -2), right, bias).unflatten(0, left.shape[:-1])
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left, right = (each.expand(*batch, -1, -1).flatten(0, -3) for each in (left, right))
    return _Matmul.apply(left, right, bias).unflatten(0, batch)


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor | None:
    is_usual = weight.ndim == 2 and (bias is None or bias.ndim == 1)
    return _matmul(x, weight.t(), bias) if is_usual else None


def _on_copies(function: Callable[..., torch.Tensor], *args: Any) -> torch.Tensor:
    dtype = next(each.dtype for each in args if torch.is_tensor(each))
    with torch.autocast("cpu", enabled=False):
        return function(*(each.float() if torch.is_tensor(each) else each for each in args)).to(
            dtype
        )


_OWNERS = torch, torch.Tensor
_ON_COPIES = functional.conv1d, functional.conv2d, functional.conv3d, torch.einsum
_WAYS: dict[Any, Callable[..., torch.Tensor | None]] = {
    functional.linear: _linear,
    torch.Tensor.__matmul__: _matmul,
    torch.addmm: lambda bias, left, right: _matmul(left, right, bias),
    **{getattr(owner, name): _matmul for owner in _OWNERS for name in ("matmul", "mm", "bmm")},
    **{function: partial(_on_copies, function) for function in _ON_COPIES},
}


class _Widening(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _WAYS and not kwargs and (narrow := _as_multiplied(args)):
            out = _WAYS[func](*narrow)
            if out is not None:
                return out
        return func(*args, **kwargs or {})


def _as_multiplied(args: tuple[Any, ...]) -> list[Any] | None:
    """Returns the arguments after any autocast, or None unless they would take the fallback."""
    tensors = [each for each in args if torch.is_tensor(each)]
    if not all(type(each) in _PLAIN and each.is_cpu and each.numel() for each in tensors):
        return None
    dtypes = {each.dtype for each in tensors}
    if torch.is_autocast_enabled("cpu") and dtypes <= {torch.float32, torch.bfloat16, torch.half}:
        dtypes = {torch.get_autocast_dtype("cpu")}
    if not tensors or len(dtypes) > 1 or not is_emulated(dtype := dtypes.pop(), tensors[0].device):
        return None
    return [each.to(dtype) if torch.is_tensor(each) else each for each in args]
