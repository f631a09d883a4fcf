"""Matrices that are stored in parts, or in another order. Matmuls change activations instead.

This serves orders that cross a quant type's blocks, such as GPTQ's `desc_act` and Qwen 3.5's value
heads, and DeepSeek's attention, whose projection a GGUF file stores in two parts. It also serves
matrices that are stored under a rotation, or without their scale.
"""

import math
from collections.abc import Callable
from functools import cache, reduce
from typing import cast

import torch
from torch.nn.functional import embedding, linear

from offload.kernels.rotation import Rotation
from offload.storage.files import StoredTensor
from offload.tensor.context import TensorContext
from offload.tensor.offloaded import OffloadedTensor
from offload.tensor.storage import Conversion, DirectMatmul, Layout, OffloadedStorage

Order = Callable[[], torch.Tensor]


def tensor_of(context: TensorContext, stored: StoredTensor) -> OffloadedTensor:
    tensor = OffloadedTensor.of(context, stored)
    return rearranged([tensor], columns=stored.columns) if stored.columns else tensor


def rearranged(
    parts: list[OffloadedTensor], rows: Order | None = None, columns: Order | None = None
) -> OffloadedTensor:
    """Returns the parts joined into one matrix. `rows` gives the stored index of each of its rows,
    and `columns` the index in the matrix of each stored column."""
    shape = (sum(len(part) for part in parts), *parts[0].shape[1:])

    @cache
    def order_on(order: Order, device: torch.device) -> torch.Tensor:
        with torch.inference_mode(False):
            return order().to(device)

    @cache
    def runs_on(order: Order, device: torch.device, undoes: bool) -> torch.Tensor:
        with torch.inference_mode(False):
            runs = _order_of_runs(order())
            return (runs.argsort() if undoes else runs).to(device)

    def reorder(x: torch.Tensor, order: Order, undoes: bool = False) -> torch.Tensor:
        runs = runs_on(order, x.device, undoes)
        by_run = x.reshape(-1, len(runs), x.shape[-1] // len(runs))
        return by_run.index_select(1, runs).view(x.shape)

    def compute(device: torch.device) -> torch.Tensor:
        values = torch.cat([part.read(device).float() for part in parts])
        if columns and parts[0].offloaded_storage.context.has_data:
            values = torch.empty_like(values).index_copy_(1, order_on(columns, device), values)
        return values.index_select(0, order_on(rows, device)) if rows else values

    def multiply(x: torch.Tensor, *operands: OffloadedTensor) -> torch.Tensor:
        x = reorder(x, columns) if columns else x
        outputs = [_matmul(x, each) for each in operands]
        out = torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]
        return reorder(out, rows) if rows else out

    def multiply_transposed(x: torch.Tensor, *operands: OffloadedTensor) -> torch.Tensor:
        x = reorder(x, rows, undoes=True) if rows else x
        shares = x.split([len(each) for each in operands], -1)
        out = reduce(torch.add, map(_transposed_matmul, shares, operands))
        return reorder(out, columns, undoes=True) if columns else out

    direct_matmul = DirectMatmul(multiply, multiply_transposed, shape) if len(shape) == 2 else None
    return _made_by(compute, parts, shape, direct_matmul)


def _order_of_runs(order: torch.Tensor) -> torch.Tensor:
    """Returns the permutation as one of the longest equal runs that it keeps together, such as
    heads. torch moves a run as fast as it moves one element."""
    places = order.tolist()
    starts = [n for n, place in enumerate(places) if not n or place != places[n - 1] + 1]
    length = math.gcd(len(places), *starts)
    return torch.tensor([place // length for place in places[::length]], device="cpu")


def latent_projection(keys: OffloadedTensor, values: OffloadedTensor) -> OffloadedTensor:
    """Returns DeepSeek's kv_b_proj, from [heads, rank, key size] and [heads, value size, rank]."""
    (heads, rank, key_size), value_size = keys.shape, values.shape[1]
    shape = (heads * (key_size + value_size), rank)
    rows = cast(OffloadedTensor, values.view(-1, rank))

    def compute(device: torch.device) -> torch.Tensor:
        by_head = rows.read(device).float().view(heads, value_size, rank)
        return torch.cat([keys.read(device).float().transpose(1, 2), by_head], 1).view(shape)

    def multiply(
        x: torch.Tensor, own_keys: OffloadedTensor, own_values: OffloadedTensor
    ) -> torch.Tensor:
        flat = x.reshape(-1, rank)
        found = torch.matmul(flat, own_keys.read(x.device)).transpose(0, 1)
        rest = _matmul(flat, own_values).view(len(flat), heads, value_size)
        return torch.cat([found, rest], 2).view(*x.shape[:-1], shape[0])

    def multiply_transposed(
        x: torch.Tensor, own_keys: OffloadedTensor, own_values: OffloadedTensor
    ) -> torch.Tensor:
        of_keys, rest = x.reshape(-1, heads, key_size + value_size).split([key_size, value_size], 2)
        found = torch.einsum("thk,hrk->tr", of_keys, own_keys.read(x.device))
        return (found + _transposed_matmul(rest.flatten(1), own_values)).view(*x.shape[:-1], rank)

    copied = keys.offloaded_storage.bytes_to_read(keys.view_of) + 2 * keys.numel()
    direct_matmul = DirectMatmul(multiply, multiply_transposed, shape, copied)
    return _made_by(compute, [keys, rows], shape, direct_matmul)


def unrotated(stored: OffloadedTensor, rotation: Rotation) -> OffloadedTensor:
    """Returns the weight whose rows were stored under this rotation."""
    return _mapped(stored, rotation.undo, lambda x, own: _matmul(rotation.apply(x), own))


def scaled(stored: OffloadedTensor, scale: Callable[[], float]) -> OffloadedTensor:
    """Returns the matrix times a number, which is not asked for until the matrix is used."""
    return _mapped(stored, lambda rows: rows * scale(), lambda x, own: _matmul(x, own) * scale())


def _mapped(
    stored: OffloadedTensor,
    restore: Callable[[torch.Tensor], torch.Tensor],
    multiply: Callable[[torch.Tensor, OffloadedTensor], torch.Tensor],
) -> OffloadedTensor:
    """Returns the weight each of whose rows the linear map `restore` makes from the stored one."""

    def compute(device: torch.device) -> torch.Tensor:
        values = stored.read(device).float()
        return restore(values) if stored.offloaded_storage.context.has_data else values

    def look_up(indices: torch.Tensor, own: OffloadedTensor) -> torch.Tensor:
        return restore(embedding(indices, own))

    def multiply_transposed(x: torch.Tensor, own: OffloadedTensor) -> torch.Tensor:
        return restore(_transposed_matmul(x, own))

    shape = tuple(stored.shape)
    direct_matmul = DirectMatmul(multiply, multiply_transposed, shape, look_up=look_up)
    made = _made_by(compute, [stored], shape, direct_matmul if len(shape) == 2 else None)
    return made.lazy_copy(stored.dtype, stored.device)


def stacked(parts: list[OffloadedTensor]) -> OffloadedTensor:
    """Returns one stack of experts whose encodings differ."""

    def compute(device: torch.device) -> torch.Tensor:
        return torch.stack([part.read(device).float() for part in parts])

    return _made_by(compute, parts, (len(parts), *parts[0].shape), None, is_stack=True)


def gate_and_up(gate: OffloadedTensor, up: OffloadedTensor) -> OffloadedTensor:
    """Returns the stack in which each expert has its rows of two stacks whose encodings differ."""

    def compute(device: torch.device) -> torch.Tensor:
        return torch.cat([gate.read(device).float(), up.read(device).float()], 1)

    shape = (len(gate), 2 * gate.shape[1], gate.shape[2])
    return _made_by(compute, [gate, up], shape, None, is_gate_and_up=True)


def _made_by(
    compute: Callable[[torch.device], torch.Tensor],
    parts: list[OffloadedTensor],
    shape: tuple[int, ...],
    direct_matmul: DirectMatmul | None,
    **marks: bool,
) -> OffloadedTensor:
    layout = Layout.contiguous(shape)
    origin = Conversion(compute, parts, layout.end, direct_matmul, **marks)
    storage = OffloadedStorage(parts[0].offloaded_storage.context, origin, torch.float32)
    return OffloadedTensor(storage, layout)


def _matmul(x: torch.Tensor, weight: OffloadedTensor) -> torch.Tensor:
    out = weight.linear(x, None)
    return linear(x, weight.read(x.device)) if out is None else out


def _transposed_matmul(x: torch.Tensor, weight: OffloadedTensor) -> torch.Tensor:
    return _matmul(x, cast(OffloadedTensor, weight.t()))
