"""Operators on paged tensors, a page at a time. With these, torch's own optimizers work."""

from contextlib import ExitStack
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from offload.devices.interface import CPU
from offload.machine.system import page_out
from offload.memory.paging.page import Access, Role
from offload.memory.paging.paged_array import PagedArray
from offload.tensor.offloaded import OffloadedTensor
from offload.tensor.storage import Layout

aten = torch.ops.aten

_MOST_LEASES = 5
_OVER_LISTS = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach_")
_REDUCTIONS = ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm")
_OVERWRITING = ("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_")


def is_paged(tensor: Any) -> bool:
    is_offloaded = isinstance(tensor, OffloadedTensor)
    return is_offloaded and tensor.offloaded_storage.pages is not None and tensor.is_whole


def takes_lists(func: Any, args: tuple[Any, ...]) -> bool:
    return _name(func).startswith(_OVER_LISTS) and len(args[0]) > 1


def run_in_turn(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs an operator over lists of tensors on one tensor of each list at a time."""
    count, results = len(args[0]), list[Any]()
    for index in range(count):
        own = [
            each[index : index + 1] if isinstance(each, list) and len(each) == count else each
            for each in args
        ]
        results += func(*own, **kwargs) or []
    return results if func._schema.returns else None


def run_by_page(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], targets: list[Any]
) -> Any:
    """Runs an elementwise operator on tensors that are paged alike, or else returns None. It
    returns the new result, or `targets` for an operator that writes to those."""
    name, (leaves, tree) = _name(func), tree_flatten((args, kwargs))
    is_elementwise = torch.Tag.pointwise in func.tags or name in _OVERWRITING
    if not (is_elementwise or name.startswith(_OVER_LISTS)) or name in _REDUCTIONS:
        return None
    if (leader := next(filter(is_paged, (*targets, *leaves)), None)) is None:
        return None
    pages, arrays = leader.paged(), {}
    flats: dict[int, torch.Tensor] = {}
    for place, leaf in enumerate(leaves):
        is_target = any(leaf is each for each in targets)
        if is_paged(leaf) and _lie_alike(leaf, leader):
            arrays[place] = leaf.offloaded_storage.pages
        elif isinstance(leaf, torch.Tensor) and leaf.numel() != 1:
            if (flat := _as_rows(leaf, leader, is_target)) is None:
                return None
            flats[place] = flat
    distinct: list[PagedArray] = list(dict.fromkeys(arrays.values()))
    if len(distinct) + (not targets) > _MOST_LEASES:
        return None
    result = None if targets else _result_for(func, leaves, tree, leader)
    if not targets and result is None:
        return None
    written = {e.offloaded_storage.pages for e in targets if isinstance(e, OffloadedTensor)}
    is_overwritten = name in _OVERWRITING and len(distinct) == len(arrays)
    writing = Access.OVERWRITE if is_overwritten else Access.UPDATE
    read = [each for each in distinct if not (is_overwritten and each in written)]
    with pages.pager.working():
        for array in distinct:
            array.apply_factor()
        pages.pager.expect(p for i in pages.indices for each in read for p in each.pages_for([i]))
        for index in pages.indices:
            for array in distinct:
                array.apply_updates(index)
            rows, given = pages.rows_of(index), list(leaves)
            device = pages.device_of(index)
            with ExitStack() as leases:
                leased = {}
                for each in distinct:
                    access = writing if each in written else Access.READ
                    leased[each] = leases.enter_context(each.lease(index, access, device))
                for place, leaf in enumerate(leaves):
                    if place in arrays:
                        given[place] = leased[arrays[place]]
                    elif isinstance(leaf, torch.Tensor):
                        part = flats[place][rows.start : rows.stop] if place in flats else leaf
                        given[place] = _borrow(part, device, leases, leaf, targets)
                page_args, page_kwargs = tree_unflatten(given, tree)
                out = func(*page_args, **page_kwargs)
                if result is not None:
                    target = leases.enter_context(result.paged().lease(index, Access.OVERWRITE))
                    target.copy_(out[0] if isinstance(out, list | tuple) else out)
    if result is None:
        return targets
    return [result] if name.startswith(_OVER_LISTS) else result


def norm(tensor: Any, order: float = 2, dim: Any = None, keepdim: bool = False, **more: Any) -> Any:
    if not is_paged(tensor) or dim is not None or keepdim:
        return None
    pages, dtype = tensor.offloaded_storage.pages, more.get("dtype") or tensor.dtype
    if order == 2:
        total = torch.zeros((), dtype=torch.float64, device=tensor.device) + pages.sum_of_squares()
        return total.sqrt().to(tensor.device, dtype)
    size, end = pages.step * pages.row_length, tensor.numel()
    parts = [
        torch.linalg.vector_norm(pages.read(at, min(end, at + size), pages.dtype, CPU), order)
        for at in range(0, end, size)
    ]
    return torch.linalg.vector_norm(torch.stack(parts), order or 1).to(tensor.device, dtype)


def scale(tensor: Any, factor: Any) -> Any:
    """Only notes a gradient's factor, so that clipping it moves no bytes."""
    is_number = not isinstance(factor, torch.Tensor) or factor.ndim == 0
    if not (is_number and _is_gradient(tensor)):
        return None
    tensor.offloaded_storage.pages.scale(float(factor))
    return tensor


def clear(tensor: Any) -> Any:
    if not _is_gradient(tensor):
        return None
    tensor.offloaded_storage.clear_gradient()
    return tensor


def filled(tensor: Any, value: float = 0, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    """Returns a paged tensor for `zeros_like` and its kin, which make an optimizer's state."""
    if not is_paged(tensor) or device not in (None, tensor.device):
        return None
    if not (dtype or tensor.dtype).is_floating_point:
        return torch.full(tensor.shape, value, dtype=dtype, device=tensor.device)
    out = tensor.zeros(Role.MOMENTS, dtype)
    return out.fill_(value) if value else out


def _name(func: Any) -> str:
    return func._schema.name.partition("::")[2]


def _is_gradient(tensor: Any) -> bool:
    if not is_paged(tensor) or tensor.offloaded_storage.borrows:
        return False
    return tensor.offloaded_storage.pages.pages[0].role is Role.GRADIENTS


def _lie_alike(tensor: OffloadedTensor, leader: OffloadedTensor) -> bool:
    own, other = tensor.offloaded_storage.pages, leader.offloaded_storage.pages
    if not (own and other):
        return False
    is_same_cut = (own.row_length, own.pager) == (other.row_length, other.pager)
    return is_same_cut and tensor.view_of == leader.view_of


def _as_rows(tensor: torch.Tensor, leader: OffloadedTensor, is_target: bool) -> torch.Tensor | None:
    """Returns the tensor's elements in the order of the leader's pages, if that is possible."""
    shape = leader.paged().rows, leader.paged().row_length
    if torch.broadcast_shapes(tensor.shape, leader.shape) != leader.shape:
        return None
    if isinstance(tensor, OffloadedTensor):
        if is_target:
            return None
        if tensor.view_of == leader.view_of and tensor.offloaded_storage.weight:
            return OffloadedTensor(tensor.offloaded_storage, Layout.contiguous(shape))
        tensor = tensor.read()
    ordered = tensor.detach().expand(leader.shape).permute(leader.view_of.storage_order)
    return None if is_target and not ordered.is_contiguous() else ordered.reshape(shape)


def _borrow(
    part: torch.Tensor, device: torch.device, leases: ExitStack, whole: Any, targets: list[Any]
) -> torch.Tensor:
    """Returns an operand in the pages' precision and on their device. A target is copied back."""
    part = part.read(device) if isinstance(part, OffloadedTensor) else part
    is_narrow = part.is_floating_point() and part.itemsize < 4
    moved = part.to(device, torch.float32 if is_narrow else part.dtype)
    if any(whole is each for each in targets):
        leases.callback(part.copy_, moved)
    elif part.is_cpu and part.numel() > 1 and not isinstance(whole, OffloadedTensor):
        leases.callback(page_out, part.data_ptr(), part.nbytes)  # it may be a mapped checkpoint
    return moved


def _result_for(
    func: Any, leaves: list[Any], tree: Any, leader: OffloadedTensor
) -> OffloadedTensor | None:
    def sample(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return torch.empty([0] * leaf.ndim, dtype=leaf.dtype, device="meta")

    args, kwargs = tree_unflatten([*map(sample, leaves)], tree)
    found = tree_flatten(func(*args, **kwargs))[0]
    if len(found) != 1 or not found[0].is_floating_point() or found[0].itemsize > 4:
        return None
    return leader.zeros(Role.ACTIVATIONS, found[0].dtype)
