"""A KV cache layer that grows in place, and measuring any transformers cache."""

import copy
import math
import mmap
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

from offload.base.sizes import round_up
from offload.memory.arena import reserve

_LEAST_CAPACITY = 1024
_VRAM_STEP = 256  # tokens, over the batch
_LEAST_VRAM_STEP = 32


def vram_capacity(batch: int, tokens: int) -> int:
    """VRAM costs as much unwritten as written, so there the cache grows in steps."""
    return round_up(tokens, max(_LEAST_VRAM_STEP, _VRAM_STEP // batch))


class GrowingLayer(DynamicLayer):
    """transformers' layer copies all of its keys and values for every token, and the freed copies
    fragment the heap. This one appends to room that was set aside: in RAM, reserved pages, which
    cost nothing until written."""

    keys: torch.Tensor
    values: torch.Tensor
    _buffers: tuple[torch.Tensor, ...] = ()
    _most = 0  # tokens that the buffers have held
    expected = 0  # tokens that it will hold when the prompt has been read

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        start = self.get_seq_length()
        end = start + key_states.shape[-2]
        if not self._can_append(key_states, value_states, start):
            self._buffers = ()
            return super().update(key_states, value_states, *args, **kwargs)
        if not self._is_in_buffers(start) or end > self._buffers[0].shape[-2]:
            self._move_to_new_buffers(key_states, value_states, start, end)
        keys, values = self._buffers
        self._most = max(self._most, end)
        keys[..., start:end, :] = key_states
        values[..., start:end, :] = value_states
        self.keys, self.values = keys[..., :end, :], values[..., :end, :]
        return self.keys, self.values

    def make_room(self) -> bool:
        """Grows to what is expected, ahead of `update`. True if that freed the old buffers."""
        length = self.get_seq_length()
        if not self._is_in_buffers(length) or self.expected <= self._buffers[0].shape[-2]:
            return False
        self._move_to_new_buffers(self.keys, self.values, length, self.expected)
        self.keys, self.values = (buffer[..., :length, :] for buffer in self._buffers)
        self._most = length
        return True

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        if self._is_in_buffers(self.get_seq_length()) and len(beam_idx) == len(self.keys):
            beam_idx = beam_idx.to(self.keys.device)
            self.keys.copy_(self.keys.index_select(0, beam_idx))
            self.values.copy_(self.values.index_select(0, beam_idx))
        else:
            super().reorder_cache(beam_idx)

    def __getstate__(self) -> dict[str, Any]:
        """A copy takes what is in use, not the whole reservation."""
        used = {"keys": self.keys.clone(), "values": self.values.clone()} if self._buffers else {}
        return vars(self) | used | {"_buffers": ()}

    def written_bytes(self) -> int:
        """Pages stay committed after a crop, and each head ends in a partly used one."""
        if not self._buffers[0].is_cpu:
            return sum(buffer.nbytes for buffer in self._buffers)
        return sum(
            math.prod(buffer.shape[:-2])
            * (self._most * buffer.shape[-1] * buffer.itemsize + mmap.PAGESIZE)
            for buffer in self._buffers
        )

    def reset(self) -> None:
        self._buffers = ()
        super().reset()

    def _can_append(self, keys: torch.Tensor, values: torch.Tensor, start: int) -> bool:
        if keys.requires_grad or values.requires_grad or not (keys.numel() and values.numel()):
            return False
        if keys.shape[-2] != values.shape[-2]:
            return False
        return not start or (
            keys.shape[:-2] == self.keys.shape[:-2]
            and keys.dtype is self.keys.dtype
            and not self.keys.requires_grad
            and not self.values.requires_grad
        )

    def _is_in_buffers(self, length: int) -> bool:
        """False once something else has replaced the keys or values."""
        return bool(length and self._buffers) and all(
            held.data_ptr() == buffer.data_ptr() and held.shape[:-2] == buffer.shape[:-2]
            for held, buffer in zip((self.keys, self.values), self._buffers, strict=True)
        )

    def _move_to_new_buffers(
        self, keys: torch.Tensor, values: torch.Tensor, start: int, end: int
    ) -> None:
        # An odd capacity keeps the heads from sharing cache sets.
        capacity = max(_LEAST_CAPACITY, 2 * end) + 1
        if not keys.is_cpu:
            capacity = vram_capacity(len(keys), max(end, self.expected))
        buffers = []
        for new, held in ((keys, self.keys), (values, self.values)):
            shape = (*new.shape[:-2], capacity, new.shape[-1])
            with torch.inference_mode(False):
                buffers.append(_reserve(shape, new.dtype, new.device))
            if start:
                buffers[-1][..., :start, :] = held
        self._buffers, self._most = tuple(buffers), 0


def _reserve(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    memory = reserve(math.prod(shape) * dtype.itemsize, huge_pages=False)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def layers_of(cache: Any) -> Iterator[Any]:
    for name in ("self_attention_cache", "cross_attention_cache"):
        yield from getattr(getattr(cache, name, None), "layers", ())
    yield from getattr(cache, "layers", ())


def grow_in_place(cache: Any) -> None:
    for layer in getattr(getattr(cache, "self_attention_cache", cache), "layers", ()):
        if type(layer) is DynamicLayer:
            layer.__class__ = GrowingLayer


def make_room(cache: Any, tokens: int, after_each: Callable[[], object]) -> None:
    """Layer by layer, so that what one frees can be given back before the next takes more."""
    for layer in layers_of(getattr(cache, "self_attention_cache", cache)):
        if type(layer) is GrowingLayer:
            layer.expected = tokens
            if layer.make_room():
                after_each()


def prepare_undo(cache: Any) -> Callable[[], bool]:
    """What takes a pass back, wherever it stopped. It fails if a layer overwrites its past."""
    if cache is not None and not hasattr(cache, "layers"):
        return lambda: False
    layers = list(layers_of(cache))
    if any(type(each) is not GrowingLayer and not _is_unused(each) for each in layers):
        return lambda: False
    before = [copy.deepcopy(each) if _is_unused(each) else each.get_seq_length() for each in layers]

    def undo() -> bool:
        if cache is not None:
            del cache.layers[len(layers) :]
        for layer, old in zip(layers, before, strict=True):
            if isinstance(old, int):
                layer.keys, layer.values = layer.keys[..., :old, :], layer.values[..., :old, :]
            else:
                layer.__dict__ = vars(copy.deepcopy(old))
        return True

    return undo


def _is_unused(layer: Any) -> bool:
    return getattr(layer, "is_initialized", True) is False and not hasattr(layer, "conv_states")


def unallocated_tokens(cache: Any) -> int:
    """What a static cache will allocate at its first update."""
    waiting = (layer for layer in layers_of(cache) if not getattr(layer, "is_initialized", True))
    return max((getattr(layer, "max_cache_len", 0) for layer in waiting), default=0)


def held_bytes(cache: Any) -> int:
    total = 0
    for layer in layers_of(cache):
        if type(layer) is GrowingLayer and layer._buffers:
            total += layer.written_bytes()
            continue
        for value in vars(layer).values():
            values = value.values() if isinstance(value, dict) else [value]
            tensors = (item for item in values if isinstance(item, torch.Tensor))
            total += sum(tensor.untyped_storage().nbytes() for tensor in tensors)
    return total
