"""Changes the number of rows of an offloaded embedding or head, a slice at a time.

The new table lies where any changed weight does: in memory if the budget could hold all the
weights, and otherwise in pages.
"""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any, cast

import torch

from offload.base.errors import UsageError
from offload.base.sizes import MIB
from offload.devices.interface import CPU
from offload.engine.parts import Parts
from offload.engine.precision import is_sliceable, unrounded
from offload.integrations.model_facts import output_head
from offload.integrations.vocabulary import fresh_like
from offload.machine.system import trim_heap
from offload.memory.paging.page import Role
from offload.memory.paging.paged_array import PagedArray
from offload.tensor.offloaded import OffloadedTensor
from offload.tensor.storage import Layout, OffloadedStorage

_SLICE_ELEMENTS = MIB // 2
_SLICE_COPIES = 8  # with the heap's holes
_SQUARE_COPIES = 3  # a covariance, its factor, and what the factorisation works in
# transformers draws new rows around the old ones' mean, with this share of their covariance.
_SPREAD = 1e-9
_PURPOSE = "Resizing the embeddings"


@torch.no_grad()
def resize_table(parts: Parts, model: Any, table: Any, size: int, follows_old: bool) -> None:
    """Gives an embedding or a linear head `size` rows, unless its weight is not offloaded. New rows
    lie around the old ones' mean if it `follows_old`, and else start as the model's own would."""
    weight = table.weight
    if not isinstance(weight, OffloadedTensor):
        return
    if size < 1:
        raise UsageError(f"A vocabulary needs at least one token, not {size}.")
    if len(weight) != size:
        _resize_weight(parts, model, table, size, follows_old)
    if (bias := getattr(table, "bias", None)) is not None and len(bias) != size:
        bias.data, bias.grad = _resized_bias(model, table, size, follows_old), None
    if (getattr(table, "padding_idx", None) or 0) >= size:
        table.padding_idx = None
    if table is output_head(model):
        parts.activation_budget.resize_vocabulary(size)


def _resize_weight(parts: Parts, model: Any, table: Any, size: int, follows_old: bool) -> None:
    weight, client = table.weight, object()
    old, added = _Rows(weight), max(0, size - len(weight))
    squares = _SQUARE_COPIES * min(added, old.width) * old.width if follows_old else 0
    parts.activation_budget.clear_for(0, _PURPOSE)
    nbytes = old.held_bytes + 4 * (_SLICE_COPIES * _SLICE_ELEMENTS + squares)
    parts.governor.claim(client, nbytes, _PURPOSE)
    try:
        if follows_old:
            new = _around_mean(old, added)
        else:
            new = (fresh_like(model, table, count).weight for count in old.counts(added))
        rows = chain(old.slices(size), (each.to(weight.dtype) for each in new))
        storage = _stored(parts, weight, size, rows)
    finally:
        parts.governor.disclaim(client)
    weight.data = OffloadedTensor(storage, Layout.contiguous((size, old.width)))
    weight.grad = None


def _stored(
    parts: Parts, like: OffloadedTensor, size: int, rows: Iterator[torch.Tensor]
) -> OffloadedStorage:
    """Returns a new storage that holds these slices, which have `size` rows in all."""
    context, width, start = parts.context, like.shape[1], 0
    storage = OffloadedStorage(context, None, like.dtype, like.device)
    if context.pages_writes:
        storage.pages = PagedArray(context.memory.pager, (size, width), Role.WEIGHTS)
        context.changes += 1
    else:  # It takes memory only as it is filled, and by then it has been claimed.
        storage.write(torch.empty(size * width, dtype=like.dtype))
    for values in map(torch.flatten, rows):
        if storage.pages:
            storage.pages.write(start, values)
        else:
            assert storage.written is not None
            storage.written[start : start + len(values)] = values
        start += len(values)
        trim_heap()
    return storage


class _Rows:
    """Reads a table's rows in float32."""

    def __init__(self, weight: OffloadedTensor) -> None:
        self.count, self.width = weight.shape
        self._step = max(1, _SLICE_ELEMENTS // self.width)
        storage = weight.offloaded_storage
        is_exact = storage.weight is not None  # It is not rounded to the model's dtype.
        self._table: Any = weight.lazy_copy(torch.float32) if is_exact else unrounded(weight)
        direct = weight.direct_matmul()
        self._looks_up = bool(direct and direct.look_up)
        self._is_whole = not (self._looks_up or is_sliceable(weight))
        whole = cast(OffloadedTensor, self._table).offloaded_storage.bytes_to_read(weight.view_of)
        self.held_bytes = whole if self._is_whole else 0

    def counts(self, rows: int) -> Iterator[int]:
        """Yields the lengths of the slices that make up so many rows."""
        return (min(self._step, rows - start) for start in range(0, rows, self._step))

    def slices(self, most: float = math.inf) -> Iterator[torch.Tensor]:
        table, start = self._table.read(CPU) if self._is_whole else self._table, 0
        for count in self.counts(int(min(most, self.count))):
            if self._looks_up:
                rows = torch.embedding(table, torch.arange(start, start + count))
            else:
                rows = table[start : start + count]
            yield (rows.read(CPU) if isinstance(rows, OffloadedTensor) else rows.to(CPU)).float()
            start += count


def _around_mean(old: _Rows, count: int) -> Iterator[torch.Tensor]:
    """Yields `count` rows from the normal distribution with the old rows' mean, and with `_SPREAD`
    times their covariance."""
    if not count:
        return
    total = torch.zeros(old.width, dtype=torch.float64)
    for rows in old.slices():
        total += rows.sum(0)
    mean, scale = (total / old.count).float(), math.sqrt(_SPREAD / old.count)
    # A sum of the centred rows with normal weights has that covariance, without a square matrix.
    is_few = count <= old.width
    sums = torch.zeros(min(count, old.width), old.width)
    for centred in (rows - mean for rows in old.slices()):
        sums.addmm_(torch.randn(count, len(centred)) if is_few else centred.t(), centred)
    if is_few:
        yield from sums.mul_(scale).add_(mean).split([*old.counts(count)])
        return
    factor, failure = torch.linalg.cholesky_ex(sums)
    for length in old.counts(count):  # Without a full rank, transformers too takes the mean.
        noise = torch.randn(length, old.width)
        yield mean.expand_as(noise) if failure else mean.addmm(noise, factor.t(), alpha=scale)


def _resized_bias(model: Any, head: Any, size: int, follows_old: bool) -> torch.Tensor:
    old, added = head.bias.data, max(0, size - len(head.bias))
    if follows_old:
        wide = old.float().to(CPU)
        new = [wide.mean() + _SPREAD * wide.std() * torch.randn(added)]
    else:
        new = [fresh_like(model, head, each).bias for each in _Rows(head.weight).counts(added)]
    return torch.cat([old[:size], *(each.to(old) for each in new)])
