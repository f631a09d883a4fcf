"""What a block is given in the place of all that grows with the context, while it is recorded."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from transformers.cache_utils import DynamicLayer

from offload.graph.steps import UnfusableError
from offload.graph.tracer import ON_THE_PAST

_FAR = 2**24 + 5


class Length(int):
    """The length of the context. Code may size a tensor with it, but not compute with it."""

    __hash__ = int.__hash__

    def _refuse(self, *_: object) -> NoReturn:
        raise UnfusableError("it depends on the length of the context")

    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __float__ = _refuse
    __add__ = __sub__ = __mul__ = __floordiv__ = __truediv__ = __mod__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rfloordiv__ = __rtruediv__ = __rmod__ = _refuse


class RecordedLayer(DynamicLayer):
    """A cache layer whose length is a tensor, as a static cache's is, so that uses are traced."""

    def __init__(
        self, layer: Any, length: int, append: Callable[..., Any], count: Callable[[], Any]
    ) -> None:
        self.is_sliding, self.is_initialized = layer.is_sliding, True
        self._length, self._append, self._count = Length(length), append, count

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
        return self._append(key_states, value_states)

    def get_seq_length(self) -> Any:
        return self._count()

    def get_mask_sizes(self, query_length: Any) -> tuple[int, int]:
        return self._length, Length(0)

    def __getattr__(self, name: str) -> NoReturn:
        raise UnfusableError(ON_THE_PAST) if name in ("keys", "values") else AttributeError(name)


def shape_of(tensor: torch.Tensor, length: int) -> tuple[int, ...]:
    return tuple(Length(size) if size == length else size for size in tensor.shape)


def require_whole_context(index: Any, tensor: torch.Tensor, length: int) -> None:
    """Refuses a slice of the context, whose bound a short one would never reach."""
    parts = list(index) if isinstance(index, tuple) else [index]
    dim = 0
    for place, part in enumerate(parts):
        if part is Ellipsis:
            dim = tensor.ndim - sum(each is not None for each in parts[place + 1 :])
        elif part is not None:
            bounds = (part.start, part.stop, part.step) if isinstance(part, slice) else (part,)
            is_whole = all(each is None or type(each) is Length for each in bounds)
            if tensor.shape[dim] == length and not is_whole:
                raise UnfusableError(ON_THE_PAST)
            dim += 1


def window_of(mask_function: Callable[..., Any], claimed: int | None) -> int | None:
    """Returns the window that is `claimed`, once the model's mask function has borne it out."""
    if _holds_tensors(mask_function):
        raise UnfusableError("its mask depends on the input")
    window, zero = claimed or 2 * _FAR, torch.zeros((), dtype=torch.long, device="cpu")
    near = torch.arange(64, device="cpu")
    behind = torch.cat([near, near + window - 32, 2 ** near[:24], near * 7919]).clamp(min=0)
    for query in (3, window - 1, window, window + 1, 3 * window // 2, _FAR):
        place = min(query, _FAR)
        own = behind[behind <= place]
        if not torch.equal(mask_function(zero, zero, zero + place, place - own), own < window):
            raise UnfusableError("its mask is neither causal nor a sliding window")
    return claimed


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_holds_tensors, value))
    cells = getattr(value, "__closure__", None) or ()
    return torch.is_tensor(value) or any(_holds_tensors(cell.cell_contents) for cell in cells)
