"""Finds out by a small pass whether a model keeps the sequences of a packed row apart."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from offload.base.errors import OffloadError, UsageError
from offload.devices.registry import is_out_of_memory
from offload.integrations.blocks import find_blocks
from offload.integrations.patching import evaluating

_FIRST, _SECOND = 7, 9  # the tokens of two sequences; no usual group or chunk divides them
_SHAPE = 3, _FIRST + _SECOND
_EXACT = 1e-4, 1e-3  # tolerances in float32: after another sequence, and at another place
_ROUNDED = 1e-2, 1e-1  # the same where activations are rounded
_DEEP = 0.25  # Rounding grows with depth, most of all where it changes a router's choice.


def find_leak(model: Any, run: Callable[..., Any], vocabulary: int, is_exact: bool) -> str | None:
    """Returns why the model cannot take packed rows, or None. `run` is its base model.

    One sequence is put after two others and before one, and must give the same results each time.
    They are compared where each kind of layer first appears, and at the end.
    """
    generator = torch.Generator().manual_seed(0)
    ordinary = vocabulary // 4, vocabulary // 2 + 1  # Special tokens lie at either end.
    ids = torch.randint(*ordinary, (2 * _FIRST + _SECOND,), generator=generator, device="cpu")
    one, other, probed = ids.split([_FIRST, _FIRST, _SECOND])
    rows = (one, probed), (other, probed), (probed, one)
    positions = [[torch.arange(len(each), device="cpu") for each in row] for row in rows]
    outputs: dict[str, torch.Tensor] = {}

    def note(module: nn.Module, _: object, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        if torch.is_tensor(output) and output.is_floating_point() and output.shape[:2] == _SHAPE:
            outputs.setdefault(type(module).__name__, output.clone())

    try:
        with ExitStack() as hooks, torch.no_grad(), evaluating(model):
            for child in (child for block in find_blocks(model) for child in block.children()):
                hooks.enter_context(child.register_forward_hook(note))
            last = run(input_ids=_stacked(rows), position_ids=_stacked(positions), use_cache=False)
    except OffloadError as error:
        if type(error) is not UsageError:
            raise
        return str(error).rstrip(".")
    except Exception as error:  # The model's own code may do anything with such positions.
        if is_out_of_memory(error):
            raise
        return f"it fails on them with {type(error).__name__}: {error}".rstrip(".")
    tolerances = _EXACT if is_exact else _ROUNDED
    checks = [(name, output, tolerances) for name, output in outputs.items()]
    checks.append((type(model).__name__, last[0], _EXACT if is_exact else (_DEEP, _DEEP)))
    for name, output, (after_another, elsewhere) in checks:
        if not _are_close(output[0, _FIRST:], output[1, _FIRST:], after_another):
            return f"its {name} lets a sequence see the one before it"
        if not _are_close(output[0, _FIRST:], output[2, :_SECOND], elsewhere):
            return f"its {name} goes by a token's place in the row"
    return None


def _stacked(rows: Any) -> torch.Tensor:
    return torch.stack([torch.cat(list(row)) for row in rows])


def _are_close(found: torch.Tensor, wanted: torch.Tensor, tolerance: float) -> bool:
    found, wanted = (each.float().reshape(_SECOND, -1) for each in (found, wanted))
    return bool(((found - wanted).norm(dim=1) <= tolerance * wanted.norm(dim=1)).all())
