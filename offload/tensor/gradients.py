"""Uses of a trained offloaded tensor whose gradient goes to pages without being made whole.

Any other use leaves the gradient to autograd, and it is paged when it arrives.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch.nn import functional

from offload.base.errors import UsageError
from offload.base.first_order import first_order
from offload.hybrid import paged_matmul
from offload.hybrid.paged_matmul import Rows
from offload.memory.paging.page import Role
from offload.memory.paging.paged_array import apply_all_updates
from offload.tensor.matmul import WeightMatmul
from offload.tensor.offloaded import PLAIN, OffloadedTensor
from offload.tensor.storage import Conversion, Layout


def make_trainable(parameter: OffloadedTensor) -> None:
    """Gives it master weights of its own. They are read from the checkpoint as they are used."""
    if not parameter.is_whole:
        old = cast(OffloadedTensor, parameter.detach())
        storage = old.offloaded_storage.made_by(Conversion(old.read, [old], old.numel()))
        parameter.data = OffloadedTensor(storage, Layout.contiguous(old.shape))
    parameter.paged()
    if not hasattr(parameter, "_offload_hook"):
        hook = parameter.register_post_accumulate_grad_hook(gradient_of)
        vars(parameter)["_offload_hook"] = hook


def gradient_of(parameter: Any) -> None:
    """Makes `.grad`, if there is one, a paged tensor that is laid out as the parameter is."""
    if (given := parameter.grad) is not None and not _is_paged_like(given, parameter):
        _start_gradient(parameter)
        parameter.grad.copy_(given)


def _is_paged_like(gradient: torch.Tensor, parameter: OffloadedTensor) -> bool:
    if not (isinstance(gradient, OffloadedTensor) and (pages := gradient.offloaded_storage.pages)):
        return False
    is_same = gradient.view_of == parameter.view_of and not gradient.offloaded_storage.borrows
    return is_same and pages.row_length == parameter.paged().row_length


def _start_gradient(parameter: OffloadedTensor) -> None:
    apply_all_updates([parameter.paged()])  # which lets the last step's gradient go
    parameter.grad = parameter.zeros(Role.GRADIENTS)


def gradient_rows(parameter: OffloadedTensor, rows: Rows) -> Rows:
    """Returns these rows of the gradient. Call it within the pager's `working`."""
    gradient_of(parameter)
    if parameter.grad is None:
        _start_gradient(parameter)
    gradient = cast(OffloadedTensor, parameter.grad).paged()
    gradient.apply_factor()
    rows.array.link_gradient(gradient)
    rows.array.announce(rows.indices, "gradient", reads_gradient=True)
    return rows._replace(array=gradient)


def add_to_gradient(parameter: OffloadedTensor, values: torch.Tensor) -> None:
    """Adds to a trained parameter's `.grad`, given the values by stored row on any device."""
    array = parameter.paged()
    with array.pager.working():
        paged_matmul.add_values(gradient_rows(parameter, Rows(array, 0, array.rows)).array, values)


def require_unchanged(versions: object, in_forward: object) -> None:
    """Raises unless the weights that a backward pass reads are those that its forward pass read."""
    if versions != in_forward:
        raise UsageError("A weight has changed since the forward pass of this backward.")


class _WeightGradient(torch.autograd.Function):
    """Stands before the matmul, so that recomputing a block can stop short of its last one."""

    @staticmethod
    def forward(
        ctx: Any, parameter: OffloadedTensor, x: torch.Tensor, rows: Rows, transposed: bool
    ) -> Any:
        ctx.parameter, ctx.rows, ctx.transposed = parameter, rows, transposed
        ctx.save_for_backward(x)
        width = rows.array.row_length if transposed else rows.length
        return x.new_empty(()).expand(*x.shape[:-1], width)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        x, gradient = (each.reshape(-1, each.shape[-1]) for each in (*ctx.saved_tensors, gradient))
        ctx.parameter.offloaded_storage.context.memory.trim_heap_if_due()
        with ctx.rows.array.pager.working():
            target = gradient_rows(ctx.parameter, ctx.rows)
            paged_matmul.add_outer(target, *((x, gradient) if ctx.transposed else (gradient, x)))
        return None, None, None, None


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, _: object, matmul: WeightMatmul, rows: Rows, transposed: bool
    ) -> Any:
        out = matmul.run_or_restore(paged_matmul.multiply, x, rows, transposed)
        ctx.rows, ctx.transposed, ctx.version = rows, transposed, rows.array.version
        return out.detach()  # not a view, so that the caller may change it in place

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        require_unchanged(ctx.rows.array.version, ctx.version)
        gradient = gradient.contiguous()
        for_x = None
        if ctx.needs_input_grad[0]:
            for_x = paged_matmul.multiply(gradient, ctx.rows, not ctx.transposed)
        return for_x, gradient, None, None, None


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        parameter: OffloadedTensor,
        table: OffloadedTensor,
        indices: torch.Tensor,
        padding: int | None,
    ) -> Any:
        ctx.parameter, ctx.rows, ctx.padding = parameter, table.paged_rows(), padding
        ctx.indices = indices.flatten().to("cpu", copy=True)
        return torch.embedding(table, indices).detach()

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        (rows, _), indices = ctx.rows, ctx.indices
        gradient = gradient.reshape(len(indices), rows.array.row_length)
        if ctx.padding is not None:
            counts = indices != ctx.padding % rows.length
            gradient, indices = gradient[counts.to(gradient.device)], indices[counts]
        with rows.array.pager.working():
            paged_matmul.add_rows(gradient_rows(ctx.parameter, rows), indices, gradient)
        return None, None, None, None


def trained_owner(weight: Any) -> OffloadedTensor | None:
    """Returns the trained parameter that `weight` is, or is a view of."""
    if not (isinstance(weight, OffloadedTensor) and weight.requires_grad):
        return None
    owner = weight if weight.is_leaf else weight._base
    if not (isinstance(owner, OffloadedTensor) and owner.is_leaf):
        return None
    if owner.offloaded_storage is not weight.offloaded_storage or not owner.is_whole:
        return None
    # A hook wants a whole gradient.
    if owner._backward_hooks or not owner.offloaded_storage.context.is_started:
        return None
    make_trainable(owner)
    return owner


def _linear(x: Any, weight: Any, bias: Any = None) -> torch.Tensor | None:
    if (
        type(x) not in PLAIN
        or not (x.numel() and x.ndim)
        or (owner := trained_owner(weight)) is None
    ):
        return None
    if not (found := weight.paged_rows()) or x.shape[-1] != weight.shape[1]:
        return None
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    elif x.dtype is not weight.dtype:
        return None
    context = weight.offloaded_storage.context
    context.memory.trim_heap_if_due()
    x = x.contiguous()
    link = _WeightGradient.apply(owner, x.detach(), *found)
    out = _Matmul.apply(x, link, context.matmul, *found)
    return out if bias is None else out.add_(bias.to(out.dtype))


def _matmul(x: Any, weight: Any, bias: Any = None) -> torch.Tensor | None:
    if (
        not isinstance(weight, OffloadedTensor)
        or type(x) not in PLAIN
        or trained_owner(weight) is None
    ):
        return None
    if weight.ndim == x.ndim == 3 and len(weight) == len(x):
        matmuls = [_matmul(part, weight[index]) for index, part in enumerate(x.unbind())]
        return None if any(each is None for each in matmuls) else torch.stack(cast(Any, matmuls))
    return _linear(x, weight.t(), bias) if weight.ndim == 2 else None


def _embedding(
    indices: torch.Tensor,
    weight: Any,
    padding_idx: int | None = None,
    norm_type: float = 2,
    **others: Any,
) -> torch.Tensor | None:
    if any(others.values()) or (owner := trained_owner(weight)) is None:
        return None
    if not (found := weight.paged_rows()) or found[1]:
        return None
    return _LookUp.apply(owner, weight.detach(), indices, padding_idx)


def _without_options(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: None if kwargs else function(*args)


_MATMULS = [getattr(e, name) for e in (torch, torch.Tensor) for name in ("matmul", "mm", "bmm")]
USES: dict[Any, Callable[..., torch.Tensor | None]] = {
    functional.linear: lambda input, weight, bias=None: _linear(input, weight, bias),
    functional.embedding: _embedding,
    torch.addmm: _without_options(lambda bias, x, weight: _matmul(x, weight, bias)),
    torch.Tensor.__matmul__: _matmul,
    **dict.fromkeys(_MATMULS, _without_options(_matmul)),
}
