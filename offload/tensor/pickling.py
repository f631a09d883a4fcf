"""`torch.save` of paged tensors, which reads one at a time instead of holding them all."""

import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from offload.machine.system import trim_heap
from offload.storage.files import contiguous_stride


class _Deferred(torch.UntypedStorage):
    """`torch.save` asks a storage that is not on the CPU for its bytes only as it writes them."""

    read: Callable[[], torch.Tensor]

    def cpu(self) -> Any:
        trim_heap()  # of the tensors before it
        return self.read().untyped_storage()


def is_torch_saving() -> bool:
    """Whether `torch.save` is the pickler. Any other would find the storage empty."""
    frame: Any = sys._getframe()
    while frame and frame.f_code is not torch.serialization._save.__code__:
        frame = frame.f_back
    return frame is not None


def reduce_lazily(like: torch.Tensor, read: Callable[[], torch.Tensor]) -> Any:
    """Returns what `__reduce_ex__` must, for the file to hold `read()` as a plain tensor."""
    deferred = _Deferred(like.numel() * like.itemsize, device="meta")
    deferred.read = read
    storage = torch.storage.TypedStorage(wrap_storage=deferred, dtype=like.dtype, _internal=True)
    storage._fake_device = torch.device("cpu")
    shape = tuple(like.shape)
    arguments: Any = storage, 0, shape, contiguous_stride(shape), False, OrderedDict()
    return torch._utils._rebuild_tensor_v2, arguments
