"""The ways to undo what llama.cpp's converter does to tensors.

A quantized matrix stays packed under the joins, the changes of order and views. Arithmetic is for
small tensors, since it is done on a copy of the values.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy
import torch

from offload.loading.gguf.families.family import Change, Split, Step, Target
from offload.loading.rearranged import gate_and_up, latent_projection, rearranged
from offload.storage.assembly import Assembly, Order, reordered
from offload.storage.files import StoredTensor
from offload.tensor.offloaded import OffloadedTensor

# It gives, for each of the model's rows or columns, its index in the file.
Places = Callable[[Target], torch.Tensor]


def minus_one(tensor: torch.Tensor, _: Target) -> torch.Tensor:
    return tensor - 1


def log_of_negative(tensor: torch.Tensor, _: Target) -> torch.Tensor:
    return tensor.neg().log()


def transposed(tensor: torch.Tensor, _: Target) -> torch.Tensor:
    return tensor.transpose(-1, -2)


def reshaped(tensor: torch.Tensor, target: Target) -> torch.Tensor:
    """Axes of size 1 come and go without this step."""
    return tensor.reshape(target.shape) if tensor.numel() == math.prod(target.shape) else tensor


def divided_by(factor: Callable[[Target], float]) -> Step:
    return lambda tensor, target: tensor / factor(target)


def rows_from(places: Places) -> Step:
    """Returns a step for any order of rows. A matmul then reorders its outputs."""
    return lambda tensor, target: rearranged([tensor], rows=partial(places, target))


def columns_from(places: Places) -> Step:
    """Returns a step for any order of columns. A matmul then reorders its inputs."""
    return lambda tensor, target: rearranged([tensor], columns=lambda: places(target).argsort())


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

    return undo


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
NORMS_PLUS_ONE = (Change(r"(?!ssm_norm).*norm\.weight", minus_one),)


def by_rows(*parts: str, places: Places | None = None) -> Split:
    """The parts' rows follow one another, or lie at `places` among those."""

    def join(tensors: list[OffloadedTensor], target: Target) -> torch.Tensor | None:
        if len({each.shape[1:] for each in tensors}) > 1:
            return None
        return rearranged(tensors, rows=partial(places, target) if places else None)

    return Split(parts, join)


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

    return Split(parts, join)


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

    return Split((first, second), join)


def by_latent_head(keys: str, values: str) -> Split:
    """Each head has its transposed rows of the keys' projection, and then those of the values'."""

    def join(tensors: list[OffloadedTensor], _: Target) -> torch.Tensor | None:
        one, other = (each.shape for each in tensors)
        fits = len(one) == len(other) == 3 and one[:2] == other[::2]
        return latent_projection(*tensors) if fits else None

    return Split((keys, values), join)


def _are_alike(tensors: list[OffloadedTensor]) -> bool:
    return tensors[0].ndim > 1 and len({each.shape for each in tensors}) == 1
