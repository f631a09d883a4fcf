"""What llama.cpp's converter does to tensors: loading undoes it, and exporting does it again.

A quantized matrix stays packed under the joins, the changes of order and views. Arithmetic is for
small tensors, since it is done on a copy of the values.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy
import torch

from offload.loading.gguf.families.family import Change, Shapes, Split, Step, Target
from offload.loading.rearranged import gate_and_up, latent_projection, rearranged
from offload.storage.assembly import Assembly, Order, reordered
from offload.storage.files import StoredTensor
from offload.tensor.offloaded import OffloadedTensor

# It gives, for each of the model's rows or columns, its index in the file.
Places = Callable[[Target], torch.Tensor]


def _reshape(tensor: torch.Tensor, target: Target) -> torch.Tensor:
    return tensor.reshape(target.shape) if tensor.numel() == math.prod(target.shape) else tensor


PLUS_ONE = Step(lambda tensor, _: tensor - 1, lambda tensor, _: tensor + 1)
NEGATIVE_EXP = Step(lambda tensor, _: tensor.neg().log(), lambda tensor, _: tensor.exp().neg())
TRANSPOSED = Step(lambda tensor, _: tensor.transpose(-1, -2), lambda tensor, _: tensor.mT)
RESHAPED = Step(_reshape, lambda tensor, _: tensor)  # Axes of size 1 come and go without it.


def only_if(applies: Callable[[Target], bool], step: Step) -> Step:
    return Step(
        lambda tensor, target: step.undo(tensor, target) if applies(target) else tensor,
        lambda tensor, target: step.redo(tensor, target) if applies(target) else tensor,
    )


def multiplied_by(factor: Callable[[Target], float]) -> Step:
    return Step(
        lambda tensor, target: tensor / factor(target),
        lambda tensor, target: tensor * factor(target),
    )


def rows_from(places: Places) -> Step:
    """Returns a step for any order of rows. A matmul then reorders its outputs."""
    return Step(
        lambda tensor, target: rearranged([tensor], rows=partial(places, target)),
        lambda tensor, target: tensor.index_select(0, places(target).argsort()),
    )


def columns_from(places: Places) -> Step:
    """Returns a step for any order of columns. A matmul then reorders its inputs."""
    return Step(
        lambda tensor, target: rearranged([tensor], columns=lambda: places(target).argsort()),
        lambda tensor, target: tensor.index_select(1, places(target).argsort()),
    )


def rows_in_runs(places: Places) -> Step:
    """Returns a step for rows that move only within equal runs, such as heads. `places` describes
    one run. The rows are put in order as they are read, so a matmul has nothing more to do."""

    def undo(tensor: OffloadedTensor, target: Target) -> torch.Tensor:
        within = places(target).numpy()
        size = len(within)
        order: Order = lambda rows: rows - rows % size + within[rows % size]  # noqa: E731
        if (stored := _stored(tensor)) is None:
            rows = numpy.arange(len(tensor))
            return rearranged([tensor], rows=lambda: torch.from_numpy(order(rows)))
        made = reordered([stored], stored.shape, order, size, math.prod(stored.shape[1:]))
        return OffloadedTensor.of(tensor.offloaded_storage.context, made)

    def redo(tensor: Any, target: Target) -> Any:
        within = places(target).argsort()
        runs = torch.arange(len(tensor)).view(-1, len(within))
        return tensor.index_select(0, runs[:, within].flatten())

    return Step(undo, redo)


def interleaved(count: int, ways: int = 2) -> torch.Tensor:
    """Returns the places of `count` rows, if the file takes from `ways` runs of them in turn."""
    return torch.arange(count, device="cpu").view(-1, ways).t().flatten()


def _stored(tensor: OffloadedTensor) -> StoredTensor | None:
    """Returns the tensor as a file has it, or None if it is made from what a file has."""
    weight = tensor.offloaded_storage.weight
    if not (weight and len(weight.extents) == 1 and tensor.is_whole and tensor.is_contiguous()):
        return None
    stored = StoredTensor.contiguous(weight.extents[0], weight.encoding, tuple(tensor.shape))
    return None if isinstance(stored.extent.file, Assembly) else stored


def _pairs_of_a_head(target: Target) -> torch.Tensor:
    config = target.config
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return interleaved(size)


# Each head's query and key rows alternate between its two halves.
ROTARY_PAIRS = (Change("attn_[qk]", rows_in_runs(_pairs_of_a_head)),)
NORMS_PLUS_ONE = (Change(r"(?!ssm_norm).*norm\.weight", PLUS_ONE),)


def halves(target: Target) -> list[int]:
    return [target.shape[0] // 2] * 2


def by_rows(
    *parts: str, places: Places | None = None, lengths: Callable[[Target], list[int]] | None = None
) -> Split:
    """The parts' rows follow one another, or lie at `places` among those. `lengths` gives each
    part's number of rows, for where there is no file."""

    def join(tensors: list[OffloadedTensor], target: Target) -> torch.Tensor | None:
        if len({each.shape[1:] for each in tensors}) > 1:
            return None
        return rearranged(tensors, rows=partial(places, target) if places else None)

    def cut(tensor: Any, target: Target, shapes: Shapes | None) -> list[Any] | None:
        if not (sizes := [each[0] for each in shapes] if shapes else lengths and lengths(target)):
            return None
        rows = places(target).argsort() if places else torch.arange(len(tensor))
        return [tensor.index_select(0, each) for each in rows.split(sizes)]

    return Split(parts, join, cut)


def by_expert(*parts: str) -> Split:
    """Each expert has its rows of one stack, and then those of the next."""

    def join(tensors: list[Any], _: Target) -> torch.Tensor | None:
        if not _are_alike(tensors):
            return None
        weights = [each.offloaded_storage.weight for each in tensors]
        is_mixed = all(weights) and len({each.encoding for each in weights}) > 1
        if is_mixed and len(tensors) == 2 and tensors[0].ndim == 3:
            return gate_and_up(*tensors)
        return torch.cat(tensors, 1)

    def cut(tensor: Any, *_: object) -> list[Any]:
        runs = torch.arange(tensor.shape[1]).chunk(len(parts))
        return [tensor.index_select(1, each) for each in runs]

    return Split(parts, join, cut)


def alternating_by_expert(first: str, second: str) -> Split:
    """Each expert's rows come from the two stacks in turn."""

    def join(tensors: list[OffloadedTensor], _: Target) -> torch.Tensor | None:
        if not _are_alike(tensors):
            return None
        one, other = map(_stored, tensors)
        if not (one and other and one.encoding is other.encoding):
            return torch.stack(cast(list[torch.Tensor], tensors), 2).flatten(1, 2)
        shape = (one.shape[0], 2 * one.shape[1], *one.shape[2:])
        in_turn: Order = lambda rows: (rows % 2 << 40) + rows // 2  # noqa: E731
        stored = reordered([one, other], shape, in_turn, 2, math.prod(shape[2:]))
        return OffloadedTensor.of(tensors[0].offloaded_storage.context, stored)

    def cut(tensor: Any, *_: object) -> list[Any]:
        return [tensor.index_select(1, torch.arange(start, tensor.shape[1], 2)) for start in (0, 1)]

    return Split((first, second), join, cut)


def by_latent_head(keys: str, values: str) -> Split:
    """Each head has its transposed rows of the keys' projection, and then those of the values'."""

    def join(tensors: list[OffloadedTensor], _: Target) -> torch.Tensor | None:
        one, other = (each.shape for each in tensors)
        fits = len(one) == len(other) == 3 and one[:2] == other[::2]
        return latent_projection(*tensors) if fits else None

    def cut(tensor: Any, _: Target, shapes: Shapes | None) -> list[Any] | None:
        if shapes is None:
            return None
        (heads, _rank, key_size), value_size = shapes[0], shapes[1][1]
        by_head = tensor.unflatten(0, (heads, -1))
        runs = torch.arange(key_size + value_size).split([key_size, value_size])
        return [by_head.index_select(1, runs[0]).mT, by_head.index_select(1, runs[1])]

    return Split((keys, values), join, cut)


def _are_alike(tensors: list[OffloadedTensor]) -> bool:
    return tensors[0].ndim > 1 and len({each.shape for each in tensors}) == 1
