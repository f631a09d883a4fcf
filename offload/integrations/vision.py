"""How transformers' vision-language models take images that have been encoded beforehand.

A prompt has a placeholder token for each row of an image's features. `forward` takes the features
of just the placeholders that it is given, so a prompt can be cut anywhere.
"""

import inspect
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

ENCODED = "mm_encoder_outputs"
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # They are 1 at the placeholders.

_EMBEDDINGS, _DEEPSTACK = "pooler_output", "deepstack_features"
# A tower's other outputs, which no decoder reads.
_UNUSED = ("last_hidden_state", "hidden_states", "attentions")


class _Form(NamedTuple):
    """How a model wants some rows: with how many axes, and whether in a list of its images."""

    ndim: int
    is_listed: bool

    @classmethod
    def of(cls, value: Any) -> "_Form":
        is_listed = not torch.is_tensor(value)
        return cls((value[0] if is_listed else value).ndim, is_listed)

    def give(self, rows: torch.Tensor) -> Any:
        shaped = rows.view(*[1] * (self.ndim - 2), *rows.shape)
        return [shaped] if self.is_listed else shaped


class Features:
    """A tower's output as matrices with a row for each placeholder: the embeddings, and then the
    deepstack features, which some models add to the output of their first layers."""

    def __init__(self, matrices: list[torch.Tensor], forms: list[_Form], kind: type) -> None:
        self.matrices, self._forms, self._kind = matrices, forms, kind

    @classmethod
    def of(cls, output: Any) -> "Features":
        """Takes a result of `get_image_features` that has no `unknown_output`."""
        values = [output[_EMBEDDINGS], *(output.get(_DEEPSTACK) or ())]
        return cls([*map(_rows_of, values)], [*map(_Form.of, values)], type(output))

    @classmethod
    def joined(cls, parts: Sequence["Features"]) -> "Features":
        matrices = zip(*(each.matrices for each in parts), strict=True)
        return cls([*map(torch.cat, matrices)], parts[0]._forms, parts[0]._kind)

    def __len__(self) -> int:
        return len(self.matrices[0])

    def __getitem__(self, rows: slice) -> "Features":
        return Features([each[rows] for each in self.matrices], self._forms, self._kind)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.matrices)

    def cpu(self) -> "Features":
        return Features([each.cpu() for each in self.matrices], self._forms, self._kind)

    def argument(self) -> dict[str, Any]:
        """Returns the value of `forward`'s keyword `ENCODED`."""
        first, *others = map(_Form.give, self._forms, self.matrices)
        fields = {_EMBEDDINGS: first}
        if _DEEPSTACK in inspect.signature(self._kind).parameters:
            fields[_DEEPSTACK] = others
        return {"image": self._kind(**fields)}


def _rows_of(value: Any) -> torch.Tensor:
    if torch.is_tensor(value):
        return value.flatten(0, -2)
    return _rows_of(value[0]) if len(value) == 1 else torch.cat([*map(_rows_of, value)])


def unknown_output(output: Any) -> str | None:
    """Returns the name of a part of a tower's output that `Features` would lose, if any."""
    if not isinstance(output, dict) or _EMBEDDINGS not in output:
        return type(output).__name__
    return min(output.keys() - {_EMBEDDINGS, _DEEPSTACK, *_UNUSED}, default=None)


def placeholder_of(config: Any) -> int | None:
    """Returns the id of the token that stands for a row of an image's features."""
    found = getattr(config, "image_token_id", None)
    return found if type(found) is int else None


def takes_encoded_images(model_class: Any) -> bool:
    return ENCODED in inspect.signature(model_class.forward).parameters


def token_types_name(model_class: Any) -> str | None:
    names = inspect.signature(model_class.forward).parameters
    return next((each for each in TOKEN_TYPES if each in names), None)


def sees_whole_images(model_class: Any) -> bool:
    """Whether an image's tokens may attend to its later ones too, as Gemma's do. Such a model makes
    its mask from the types of all tokens so far, the cached ones included."""
    code = sys.modules[model_class.__module__]
    return hasattr(code, "get_block_sequence_ids_for_mask") and bool(token_types_name(model_class))


def has_rotary_axes(model_class: Any) -> bool:
    """Whether an image's tokens have positions along several axes, as Qwen's do."""
    return any(hasattr(each, "get_rope_index") for each in _classes_beside(model_class))


def tower_arguments(model_class: Any) -> set[str]:
    """Returns the names that the model's `get_image_features` takes."""
    owners = (each for each in _classes_beside(model_class) if hasattr(each, "get_image_features"))
    return {name for e in owners for name in inspect.signature(e.get_image_features).parameters}


def _classes_beside(model_class: Any) -> list[type]:
    """Returns the classes of a model's file, among which is that of its base."""
    members = vars(sys.modules[model_class.__module__]).values()
    return [e for e in members if isinstance(e, type) and e.__module__ == model_class.__module__]
