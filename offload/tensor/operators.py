"""What each torch operator does when it is given an offloaded tensor."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from offload.base.errors import UsageError
from offload.base.sizes import MIB
from offload.devices.interface import CPU
from offload.hybrid import paged_matmul
from offload.kernels.isa import Isa
from offload.memory.paging.page import Role
from offload.tensor import paged_operators
from offload.tensor.context import Operators, TensorContext
from offload.tensor.gradients import USES
from offload.tensor.offloaded import OffloadedTensor
from offload.tensor.paged_operators import is_paged, run_by_page
from offload.tensor.storage import Conversion, Layout, OffloadedStorage
from offload.tensor.weight import Weight

aten = torch.ops.aten

_COMPARED_ELEMENTS = MIB // 2
_MOST_JOINED_EXTENTS = 2**16


def new_context(isa: Isa, has_data: bool = True) -> TensorContext:
    """Returns the context for the tensors of a new model."""
    return TensorContext(isa, Operators(dispatch, USES), has_data)


def dispatch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs an operator the cheapest way: by a rule, lazily, page by page, or else on copies."""
    if (special := _SPECIAL.get(func)) and (result := special(*args, **kwargs)) is not None:
        return result
    # In inference mode, composite operators such as `linear` and `to` arrive whole.
    if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
        return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    if paged_operators.takes_lists(func, args):
        return paged_operators.run_in_turn(func, args, kwargs)
    if func._schema.is_mutable:
        return _mutate(func, args, kwargs)
    if func.is_view or func is aten._unsafe_view.default:
        return _view(func, args, kwargs)
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, OffloadedTensor)]
    context = tensors[0].offloaded_storage.context
    if context.is_recording and (result := _record(func, args, kwargs)) is not None:
        return result
    if context.is_between_passes and (result := run_by_page(func, args, kwargs, [])) is not None:
        return result
    # Outside a pass a copy is the caller's own tensor, but `generate` runs encoders directly.
    if context.is_started and (context.memory.is_in_pass or func is aten.convolution.default):
        fetched = sum(tensor.offloaded_storage.bytes_to_read(tensor.view_of) for tensor in tensors)
        context.memory.claim_copies(fetched, _largest_activation(func, args))
    return _run_on_copies(func, args, kwargs)


def _run_on_copies(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(OffloadedTensor, OffloadedTensor.read, (args, kwargs))
    return func(*args, **kwargs)


def _run_at(device: torch.device, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def bring(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.read(device) if isinstance(tensor, OffloadedTensor) else tensor.to(device)

    args, kwargs = tree_map_only(torch.Tensor, bring, (args, kwargs))
    return func(*args, **(kwargs | {"device": device} if kwargs.get("device") else kwargs))


def _largest_activation(func: Any, args: tuple[Any, ...]) -> int:
    plain = (e for e in args if torch.is_tensor(e) and not isinstance(e, OffloadedTensor))
    largest = max((tensor.nbytes for tensor in plain), default=0)
    if func is aten.convolution.default:
        x, weight, _, stride, _, _, transposed, _, groups = args
        channels = weight.shape[1] * groups if transposed else weight.shape[0]
        scale = math.prod(stride) ** (1 if transposed else -1)
        largest = max(largest, int(x.nbytes / x.shape[1] * channels * scale))
    return largest


def _mutate(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False))
    targets = [
        (given | kwargs).get(argument.name)
        for argument in func._schema.arguments
        if argument.alias_info and argument.alias_info.is_write
    ]
    tensors = [each for each in tree_leaves(targets) if each is not None]
    offloaded = [each for each in tensors if isinstance(each, OffloadedTensor)]
    for tensor in offloaded:
        if torch.Tag.inplace_view in func.tags:
            raise UsageError(f"{func.__name__} cannot reshape an offloaded weight in place.")
        storage = tensor.offloaded_storage
        may_page = storage.context.pages_writes and tensor.is_floating_point()
        if storage.pages or (may_page and storage.written is None):
            tensor.paged()
        else:
            storage.make_writable()
    if run_by_page(func, args, kwargs, tensors) is not None:
        return targets[0] if func._schema.returns else None
    copies = {id(each): each.read() for each in offloaded}
    args, kwargs = tree_map_only(OffloadedTensor, lambda e: copies.get(id(e), e), (args, kwargs))
    result = _run_on_copies(func, args, kwargs)
    for tensor in offloaded:
        if tensor.offloaded_storage.pages:
            tensor.offloaded_storage.put(tensor.view_of, copies[id(tensor)])
    return targets[0] if len(targets) == 1 and isinstance(result, torch.Tensor) else result


def _as_meta(tensor: torch.Tensor) -> torch.Tensor:
    layout = tensor.view_of if isinstance(tensor, OffloadedTensor) else Layout.of(tensor)
    return torch.empty(layout.end, dtype=tensor.dtype, device="meta").as_strided(*layout)


def _view(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    base = args[0]
    try:
        views = func(_as_meta(base), *args[1:], **kwargs)
    except RuntimeError:
        # A recorded `contiguous()` moves no bytes, so a view that follows it may not exist.
        if func not in (aten.view.default, aten._unsafe_view.default):
            raise
        _as_meta(base).reshape(args[1])
        return _record(aten.reshape.default, args, kwargs)
    if any(view.dtype is not base.dtype for view in tree_leaves(views)):
        return _run_on_copies(func, args, kwargs)
    return tree_map_only(
        torch.Tensor, lambda view: OffloadedTensor(base.offloaded_storage, Layout.of(view)), views
    )


def _record(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OffloadedTensor | None:
    try:
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, _as_meta, (args, kwargs))
        meta_kwargs.pop("device", None)
        result = func(*meta_args, **meta_kwargs)
    except (RuntimeError, NotImplementedError):  # the result's shape depends on the values
        return None
    if not isinstance(result, torch.Tensor):
        return None
    inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, OffloadedTensor)]
    origin = Conversion(lambda device: _run_at(device, func, args, kwargs), inputs, result.numel())
    context = inputs[0].offloaded_storage.context
    storage = OffloadedStorage(context, origin, result.dtype, inputs[0].device)
    return OffloadedTensor(storage, Layout.contiguous(result.shape))


# Each of these gives None where it does not apply.


def _cast(tensor: OffloadedTensor, dtype: torch.dtype | None = None, **options: Any) -> Any:
    storage = tensor.offloaded_storage
    if (device := options.get("device") or storage.device).type != storage.device.type:
        # Straight to the other device, and not by way of a copy on this one.
        values = tensor.read(CPU if device.type == "cpu" else storage.device)
        return aten._to_copy(values, dtype=dtype, **options)
    is_lazy = storage.context.is_recording or storage.context.is_converting
    if storage.pages and not is_lazy and storage.context.is_between_passes:
        is_float = (dtype or tensor.dtype).is_floating_point and dtype is not torch.float64
        return _copy_pages(tensor, dtype) if is_float else None
    if not is_lazy:
        # A copy that was asked for is real, and so is one that must keep an earlier rounding.
        stored = storage.weight.dtype if storage.weight else storage.dtype
        is_rounded = stored is not storage.dtype and storage.dtype.itemsize <= stored.itemsize
        if dtype in (None, storage.dtype) or is_rounded:
            return None
    stays = device.index in (None, storage.device.index)
    is_float = tensor.is_floating_point() and (dtype or tensor.dtype).is_floating_point
    keeps_layout = options.get("memory_format") in (None, torch.preserve_format)
    if stays and is_float and keeps_layout and not options.get("pin_memory"):
        return tensor.lazy_copy(dtype)
    return None


def _clone(tensor: OffloadedTensor, memory_format: Any = None) -> OffloadedTensor | None:
    context = tensor.offloaded_storage.context
    if context.is_recording:
        return tensor.lazy_copy()
    keeps_layout = memory_format in (None, torch.preserve_format) or tensor.is_contiguous()
    return _copy_pages(tensor) if keeps_layout and context.is_between_passes else None


def _copy_pages(tensor: OffloadedTensor, dtype: torch.dtype | None = None) -> Any:
    return tensor.zeros(Role.MOMENTS, dtype).copy_(tensor) if is_paged(tensor) else None


def _mm(left: torch.Tensor, right: torch.Tensor, bias: Any = None) -> torch.Tensor | None:
    if isinstance(right, OffloadedTensor):
        shape, stride, offset = right.view_of
        transposed = Layout(shape[::-1], stride[::-1], offset)
        return OffloadedTensor(right.offloaded_storage, transposed).linear(left, bias)
    if isinstance(left, OffloadedTensor) and bias is None:
        out = left.linear(right.t(), None)
        return None if out is None else out.t().contiguous()
    return None


def _addmm(bias: Any, left: Any, right: Any, beta: float = 1, alpha: float = 1) -> Any:
    return _mm(left, right, bias) if beta == alpha == 1 else None


def _bmm(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor | None:
    """Multiplies by each matrix where it lies, so that a grouped projection is not copied."""
    if isinstance(left, OffloadedTensor) or not isinstance(right, OffloadedTensor):
        return None
    shape, stride, offset = right.view_of
    if left.ndim != 3 or len(shape) != 3 or not 0 < len(left) == shape[0]:
        return None
    outputs = []
    for index, x in enumerate(left):
        layout = Layout(shape[1:], stride[1:], offset + index * stride[0])
        if (out := _mm(x, OffloadedTensor(right.offloaded_storage, layout))) is None:
            return None
        outputs.append(out)
    return torch.stack(outputs)


def _look_up(table: torch.Tensor, indices: Any, wraps: bool = False) -> torch.Tensor | None:
    if isinstance(table, OffloadedTensor) and table.offloaded_storage.pages:
        return _look_up_paged(table, indices, wraps)
    if not isinstance(table, OffloadedTensor):
        return None
    if (direct := table.direct_matmul()) and direct.look_up and _is_index(indices) and not wraps:
        return direct.look_up(indices, *table.offloaded_storage.cast_inputs)
    if (weight := table.offloaded_storage.weight) is None:
        return None
    shape, stride, offset = table.view_of
    length, context = weight.row_length, table.offloaded_storage.context
    if shape[1:] != (length,) or stride != (length, 1) or offset % length or context.is_recording:
        return None
    if not _is_index(indices) or not (context.is_started and context.reader.can_look_up(weight)):
        return None
    # Indexing takes indices from the CPU; the other two give their result where the indices are.
    device, first = table.device if wraps else indices.device, offset // length
    if indices.device == context.gpu_device and not wraps:
        # A wrong index on a GPU ends the process, and checking one makes the host wait.
        if not context.memory.are_token_ids_trusted:
            _check_rows(indices.flatten().tolist(), 0, shape[0])
        if (found := context.reader.gather(weight, first, shape[0], indices)) is not None:
            return found.to(table.dtype)
    rows = indices.flatten().tolist()
    _check_rows(rows, -shape[0] if wraps else 0, shape[0])
    found = context.reader.look_up(weight, [first + row % shape[0] for row in rows])
    return found.to(device, table.dtype).view(*indices.shape, length)


def _look_up_paged(table: OffloadedTensor, indices: Any, wraps: bool) -> torch.Tensor | None:
    found, context = table.paged_rows(), table.offloaded_storage.context
    if not found or found[1] or not _is_index(indices) or context.is_recording:
        return None
    flat, count = indices.flatten().cpu(), len(table)
    _check_rows(flat.tolist(), -count if wraps else 0, count)
    values = paged_matmul.look_up(found[0], flat % count, table.dtype)
    return values.to(table.device if wraps else indices.device).view(*indices.shape, table.shape[1])


def _is_index(indices: Any) -> bool:
    return type(indices) is torch.Tensor and indices.dtype in (torch.int64, torch.int32)


def _check_rows(rows: list[int], least: int, count: int) -> None:
    for row in (min(rows), max(rows)) if rows else ():
        if not least <= row < count:
            raise IndexError(f"index {row} is out of range for a table of {count} rows")


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool | None:
    """Compares in slices, since transformers compares the two copies of a tied weight."""
    if not (isinstance(first, OffloadedTensor) and isinstance(second, OffloadedTensor)):
        return None
    if first.ndim == 0:
        return None
    if first.shape != second.shape or not first.offloaded_storage.context.has_data:
        return first.shape == second.shape
    rows = max(1, _COMPARED_ELEMENTS * len(first) // max(1, first.numel()))
    pairs: Any = zip(first.split(rows), second.split(rows), strict=True)
    return all(torch.equal(one.read(CPU), other.read(CPU)) for one, other in pairs)


def _join(parts: list[torch.Tensor], dim: int = 0) -> OffloadedTensor | None:
    """A concatenation of whole rows is a longer list of extents."""
    first = parts[0]
    if not isinstance(first, OffloadedTensor) or not first.offloaded_storage.context.is_recording:
        return None
    dim %= first.ndim
    outer = math.prod(first.shape[:dim])
    if outer * len(parts) > _MOST_JOINED_EXTENTS or (outer > 1 and dim == first.ndim - 1):
        return None
    sources: list[tuple[Weight, int, int]] = []
    for part in parts:
        if not isinstance(part, OffloadedTensor) or not (weight := part.offloaded_storage.weight):
            return None
        others = (part.shape[:dim], part.shape[dim + 1 :], part.dtype)
        if others != (first.shape[:dim], first.shape[dim + 1 :], first.dtype):
            return None
        offset, run = part.view_of.offset, math.prod(part.shape[dim:])
        if not (
            part.view_of.is_contiguous and weight.can_cut(offset, offset + run, part.shape[-1])
        ):
            return None
        splits_blocks = weight.is_packed and dim == first.ndim - 1
        if sources and (weight.encoding is not sources[0][0].encoding or splits_blocks):
            return None
        sources.append((weight, offset, run))
    extents = [
        extent
        for index in range(outer)
        for weight, offset, run in sources
        for extent in weight.extents_of(offset + index * run, offset + (index + 1) * run)
    ]
    shape = (*first.shape[:dim], sum(part.shape[dim] for part in parts), *first.shape[dim + 1 :])
    joined = Weight(extents, sources[0][0].encoding, shape[-1])
    return OffloadedTensor(first.offloaded_storage.made_by(joined), Layout.contiguous(shape))


def _stack(parts: list[torch.Tensor], dim: int = 0) -> OffloadedTensor | None:
    return _join([part.unsqueeze(dim) for part in parts], dim)


_SPECIAL: dict[Any, Callable[..., Any]] = {
    aten._to_copy.default: _cast,
    aten.clone.default: _clone,
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
    aten.bmm.default: _bmm,
    aten.embedding.default: lambda table, indices, *_, **__: _look_up(table, indices),
    aten.index_select.default: lambda table, dim, indices: (
        _look_up(table, indices) if dim == 0 and indices.ndim == 1 else None
    ),
    aten.index.Tensor: lambda table, indices: (
        _look_up(table, indices[0], wraps=True) if len(indices) == 1 else None
    ),
    aten.equal.default: _equal,
    aten.linalg_vector_norm.default: paged_operators.norm,
    aten._foreach_norm.Scalar: lambda tensors, order=2, dtype=None: [
        torch.linalg.vector_norm(each, order, dtype=dtype) for each in tensors
    ],
    aten.mul_.Tensor: paged_operators.scale,
    aten.mul_.Scalar: paged_operators.scale,
    aten.zero_.default: paged_operators.clear,
    aten.zeros_like.default: paged_operators.filled,
    aten.empty_like.default: paged_operators.filled,
    aten.full_like.default: paged_operators.filled,
    aten.ones_like.default: partial(paged_operators.filled, value=1),
    aten.cat.default: _join,
    aten.stack.default: _stack,
}
