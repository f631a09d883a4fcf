"""Remembers where each parameter of a loaded model is stored, whatever becomes of it later."""

from typing import Any

import torch
from torch import nn

from offload.tensor.offloaded import OffloadedTensor
from offload.tensor.storage import OffloadedStorage

_ATTRIBUTE = "_offload_stored_weights"


class StoredWeights:
    """The origin of each parameter that came from the checkpoint, by name. It holds no values."""

    def __init__(self, model: nn.Module) -> None:
        self._places = {
            name: (each.offloaded_storage.context, each.offloaded_storage.origin, each.view_of)
            for name, each in model.named_parameters(remove_duplicate=False)
            if isinstance(each, OffloadedTensor) and not each.offloaded_storage.is_changed
        }

    def like(self, name: str, parameter: torch.Tensor) -> OffloadedTensor | None:
        """Returns the stored values in the parameter's dtype and on its device, or None if the
        checkpoint has none of this name and shape."""
        if name not in self._places:
            return None
        context, origin, layout = self._places[name]
        if layout.shape != parameter.shape:
            return None
        storage = OffloadedStorage(context, origin, parameter.dtype, parameter.device)
        return OffloadedTensor(storage, layout)

    def __deepcopy__(self, memo: dict[int, Any]) -> "StoredWeights":
        return self


def note_stored_weights(model: nn.Module) -> None:
    """Call it before the model's small parameters are read into memory."""
    vars(model)[_ATTRIBUTE] = StoredWeights(model)


def has_stored_weights(module: nn.Module) -> bool:
    return _ATTRIBUTE in vars(module)


def stored_weights_of(model: nn.Module) -> StoredWeights:
    stored: StoredWeights = vars(model)[_ATTRIBUTE]
    return stored
