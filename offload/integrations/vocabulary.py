"""Takes over the two steps of `resize_token_embeddings` that make a whole table in memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from offload.integrations.patching import Forward, surround
from offload.integrations.private import require

# Takes the model, an embedding or a linear head, its new number of rows, and whether the new rows
# follow the old ones' distribution. It resizes the module in place, or else leaves it alone.
Resize = Callable[[Any, Any, int, bool], None]


def take_over_resizing(model: Any, resize: Resize) -> None:
    """transformers' own steps still follow, and leave a table of the right size as it is."""
    for name, around in (("_get_resized_embeddings", _embeddings), ("_get_resized_lm_head", _head)):
        require(model, name)
        surround(model, name, partial(around, resize))


def fresh_like(model: Any, table: nn.Module, rows: int) -> Any:
    """Returns a module like this table, with so many rows, initialised as the model's own are."""
    width = table.get_parameter("weight").shape[1]
    fresh: nn.Module
    if isinstance(table, nn.Linear):
        fresh = nn.Linear(width, rows, table.bias is not None, device="cpu")
    else:
        fresh = nn.Embedding(rows, width, device="cpu")
    with torch.no_grad():
        require(model, "_init_weights")(fresh)
    return fresh.requires_grad_(False)


def _embeddings(resize: Resize, model: Any, theirs: Forward, args: Any, kwargs: Any) -> Any:
    names = "old_embeddings", "new_num_tokens", "pad_to_multiple_of", "mean_resizing"
    given = dict(zip(names, args, strict=False)) | kwargs
    table, size, multiple, _ = map(given.get, names)
    if isinstance(table, nn.Embedding):
        if isinstance(multiple, int) and multiple:
            size = -(-(len(table.weight) if size is None else size) // multiple) * multiple
        if size is not None and isinstance(multiple, int | None):
            resize(model, table, size, given.get("mean_resizing", True))
    return theirs(*args, **kwargs)


def _head(resize: Resize, model: Any, theirs: Forward, args: Any, kwargs: Any) -> Any:
    names = "old_lm_head", "new_num_tokens", "transposed", "mean_resizing"
    given = dict(zip(names, args, strict=False)) | kwargs
    table, size, is_transposed, _ = map(given.get, names)
    if isinstance(table, nn.Linear) and size is not None and not is_transposed:
        resize(model, table, size, given.get("mean_resizing", True))
    return theirs(*args, **kwargs)
