"""What an optimizer's update takes. The optimizer announces it, and the next pass plans for it."""

import weakref
from typing import NamedTuple

from offload.tensor.context import TensorContext


class UpdateNeeds(NamedTuple):
    """The memory that an optimizer takes, in bytes."""

    moments: int | None = None  # its paged state, by default as much as AdamW's
    in_pass: int = 0  # what it works in during a pass, beside the activations
    in_step: int = 0  # what it works in during the update, without activations
    lingering: int = 0  # weights that it would use twice in a row
    dropped_gradients: int = 0  # gradients that go to another rank during backward


# An optimizer is given parameters and not their model, so their context names the model.
_announced = weakref.WeakKeyDictionary[TensorContext, UpdateNeeds]()


def announce_needs(context: TensorContext, needs: UpdateNeeds) -> None:
    _announced[context] = needs


def announced_needs(context: TensorContext) -> UpdateNeeds:
    return _announced.get(context, UpdateNeeds())
