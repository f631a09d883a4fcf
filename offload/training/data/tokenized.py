"""Reads a row that is already tokenized: `input_ids`, with labels or masks."""

import re
from itertools import pairwise
from typing import Any

from offload.base.errors import UsageError
from offload.training.data.fields import IGNORE, Fields
from offload.training.data.samples import Tokenized
from offload.training.data.values import is_missing, parsed

_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
BESIDE_IDS = ("labels", "attention_mask", *_MASKS)
_IGNORED = -100
_LIKE_A_MASK = re.compile("label|mask")
_PRINTED_ARRAY = re.compile(r"\[\s*-?\d+(\s+-?\d+)+\s*\]")  # numpy prints no commas


def read_tokenized(place: str, fields: Fields) -> Tokenized:
    """A token is scored unless a label or a mask says otherwise. Padding is taken out."""
    ids = _integers(fields.get("input_ids"), "input_ids")
    beside = {name: fields.get(name) for name in BESIDE_IDS}
    columns = {name: _integers(e, name) for name, e in beside.items() if _is_given(e)}
    for name, values in columns.items():
        if len(values) != len(ids):
            raise UsageError(f"it has {len(ids)} input_ids, and {len(values)} values in {name}")
        if name != "labels" and (others := set(values) - {0, 1}):
            raise UsageError(f"its {name} has {min(others)}, where a mask has only 0 and 1")
    present = columns.get("attention_mask")
    kept = [at for at in range(len(ids)) if present is None or present[at]]
    _refuse_packed(fields, kept)
    _refuse_unread_masks(fields)
    labels = columns.get("labels", ids)
    if wrong := [at for at in kept if labels[at] not in (ids[at], _IGNORED)]:
        raise UsageError(
            f"its label at position {wrong[0]} is {labels[wrong[0]]}, and the token there is "
            f"{ids[wrong[0]]}. A label is its own token, not shifted, or {_IGNORED} for no loss"
        )
    masks = [columns[name] for name in _MASKS if name in columns]
    is_scored = [labels[at] != _IGNORED and all(mask[at] for mask in masks) for at in kept]
    return Tokenized(place, [ids[at] for at in kept], is_scored)


def _integers(value: Any, name: str) -> list[int]:
    if isinstance(value, str):
        if "..." in value:
            raise UsageError(f"its {name} was printed without its middle. Save the rows as JSONL")
        if _PRINTED_ARRAY.fullmatch(value.strip()):
            value = f"[{','.join(value.strip()[1:-1].split())}]"
        value = parsed(value, name)
    if is_missing(value):
        return []
    if not isinstance(value, list) or not all(map(_is_whole, value)):
        raise UsageError(f"its {name} is not a list of whole numbers")
    return [*map(int, value)]


def _is_given(value: Any) -> bool:
    return not is_missing(value) and value != ""


def _is_whole(value: Any) -> bool:
    return isinstance(value, int) or (isinstance(value, float) and value.is_integer())


def _refuse_unread_masks(fields: Fields) -> None:
    """Without its mask, a row would also teach its prompt."""
    for name, value in fields.unread().items():
        is_list = isinstance(value, list) or str(value).lstrip().startswith("[")
        if is_list and _LIKE_A_MASK.search(name) and name != "special_tokens_mask":
            ours = "labels" if "label" in name else "loss_mask"
            raise UsageError(
                f"it has {name}, which may say which tokens have a loss. Follow that with "
                f"--columns {ours}={name}, {IGNORE.format(name)}"
            )


def _refuse_packed(fields: Fields, kept: list[int]) -> None:
    """The examples of a packed row would see each other, if it were taken as one."""
    positions = _integers(fields.get("position_ids"), "position_ids")
    restarts = any(b <= a for a, b in pairwise(positions[at] for at in kept if at < len(positions)))
    if restarts or len(_integers(fields.get("seq_lengths"), "seq_lengths")) > 1:
        name = "position_ids" if restarts else "seq_lengths"
        raise UsageError(f"it packs several examples, by its {name}. Give each a row of its own")
