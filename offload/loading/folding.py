"""Shows transformers only the first expert of a layer, and puts the others back as it stacks them.

It takes about a millisecond over each name, and a large mixture has tens of thousands.
"""

import re
from collections import defaultdict
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from offload.storage.files import Extent, StoredTensor
from offload.tensor.offloaded import OffloadedTensor
from offload.tensor.storage import Layout
from offload.tensor.weight import Weight

_NUMBERED = re.compile(r"(.*\.experts\.)(0|[1-9][0-9]{0,8})(\..*)")


class FoldedExperts(TorchFunctionMode):
    """A model that does anything else with a first expert is left without the others, so it fails
    to build. It must then be given all of the tensors."""

    def __init__(self, tensors: dict[str, StoredTensor]) -> None:
        super().__init__()
        self.tensors = dict(tensors)
        # All the experts of each stack, by the first one's extent.
        self._stacks: dict[Extent, list[StoredTensor]] = {}
        groups = defaultdict[tuple[str, str], dict[int, str]](dict)
        for key in tensors:
            if found := _NUMBERED.fullmatch(key):
                groups[found[1], found[3]][int(found[2])] = key
        for keys in groups.values():
            if len(keys) != 1 + max(keys):
                continue
            if _are_alike(members := [tensors[keys[index]] for index in range(len(keys))]):
                self._stacks[members[0].extent] = members
                for index in range(1, len(keys)):
                    del self.tensors[keys[index]]

    def __bool__(self) -> bool:
        return bool(self._stacks)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        stack = self._unfold(*args, **kwargs or {}) if func is torch.stack else None
        return func(*args, **kwargs or {}) if stack is None else stack

    def _unfold(self, tensors: Any, dim: int = 0, out: Any = None) -> OffloadedTensor | None:
        if len(tensors) != 1 or dim or not isinstance(first := tensors[0], OffloadedTensor):
            return None
        if not (weight := first.offloaded_storage.weight) or len(weight.extents) != 1:
            return None
        members = self._stacks.get(weight.extents[0])
        if not members or first.view_of != Layout.contiguous(members[0].shape):
            return None
        stack = Weight([each.extent for each in members], weight.encoding, first.shape[-1])
        layout = Layout.contiguous((len(members), *first.shape))
        return OffloadedTensor(first.offloaded_storage.made_by(stack), layout)


def _are_alike(members: list[StoredTensor]) -> bool:
    first = members[0]
    form = first.encoding, first.shape, first.stride, None
    is_plain = len(members) > 1 and bool(first.shape) and first.is_contiguous
    return is_plain and all((e.encoding, e.shape, e.stride, e.columns) == form for e in members)
