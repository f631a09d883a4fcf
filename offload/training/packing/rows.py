"""Finds the sequences in the rows of a batch."""

from typing import Any, NamedTuple

import torch

from offload.integrations.keywords import cache_in

# Positions for images have three axes, and a fourth before those is the text's.
_AXES_WITH_TEXT = 4


class Row(NamedTuple):
    """The tokens of each sequence in a row, and those of the padding that follows."""

    lengths: tuple[int, ...]
    padding: int = 0


def sequence_numbers(given: dict[str, Any]) -> torch.Tensor | None:
    """Numbers each token's sequence within its row, or returns None if no row has two. As in
    transformers, one starts where the positions do not count on, unless there is a mask or cache.
    """
    positions, tokens = given.get("position_ids"), given.get("input_ids")
    tokens = given.get("inputs_embeds") if tokens is None else tokens
    if not (torch.is_tensor(positions) and torch.is_tensor(tokens)):
        return None
    if given.get("attention_mask") is not None or given.get("use_cache"):
        return None
    if cache_in(given) is not None:
        return None
    if positions.ndim == 3 and len(positions) == _AXES_WITH_TEXT:
        positions = positions[0]
    if positions.ndim != 2 or positions.shape[1:] != tokens.shape[1:2]:
        return None
    starts = positions.diff(prepend=positions[:, :1] - 1) != 1
    return starts.cumsum(1).int().expand(len(tokens), -1).contiguous() if starts.any() else None


def packed_rows(numbers: torch.Tensor) -> list[Row]:
    return [Row(tuple(each.bincount().tolist())) for each in numbers.cpu()]


def padded_rows(is_real: torch.Tensor) -> list[Row] | None:
    """Returns None unless each row has some tokens, and then only padding."""
    is_real = is_real.cpu().bool()
    if not is_real[:, 0].all() or (is_real[:, 1:] & ~is_real[:, :-1]).any():
        return None
    return [Row((count,), is_real.shape[1] - count) for count in is_real.sum(1).tolist()]
