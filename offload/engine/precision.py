"""The dtypes in which a model is saved.

A step of fine-tuning moves a weight by less than the gap between two bfloat16 numbers, so rounding
to the checkpoint's dtype would undo much of the training. Weights that have changed are therefore
saved in float32, and the config says float32 so that `from_pretrained` does not round them either.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch

from offload.base.sizes import MIB
from offload.devices.interface import CPU
from offload.tensor.offloaded import OffloadedTensor

SLICE_BYTES = MIB  # how much of a tensor is read at a time
_STORED_WIDE = "_offload_stored_wide"

Tensors = dict[str, torch.Tensor]


def note_stored_precision(model: Any, stored_dtype: torch.dtype | None) -> None:
    """Remembers the small tensors that a 16-bit checkpoint holds in float32, so that a later save
    does not take their precision for a sign of training."""
    if stored_dtype is not None and stored_dtype.itemsize < model.dtype.itemsize:
        vars(model)[_STORED_WIDE] = {
            name
            for name, tensor in chain(model.named_parameters(), model.named_buffers())
            if not isinstance(tensor, OffloadedTensor) and not _is_exact_in(stored_dtype, tensor)
        }


def rounded_to(dtype: torch.dtype, tensors: Tensors) -> Tensors:
    return {name: _cast(tensor, dtype) for name, tensor in tensors.items()}


def without_loss(
    model: Any, tensors: Tensors, stored_dtype: torch.dtype | None
) -> tuple[Tensors, torch.dtype]:
    """Returns the tensors as they should be written, and the dtype for the config. `stored_dtype`
    is the checkpoint's, unless the user has chosen the model's own."""
    usual = stored_dtype or model.dtype
    changed = (tensor for name, tensor in tensors.items() if _may_have_changed(model, name, tensor))
    must_widen = usual.itemsize < 4 and not all(_is_exact_in(usual, each) for each in changed)
    if stored_dtype is None and not must_widen:
        return tensors, usual
    dtype = torch.float32 if must_widen else usual
    return {name: _narrowest(tensor, usual, dtype) for name, tensor in tensors.items()}, dtype


def unrounded(tensor: torch.Tensor) -> torch.Tensor:
    """Paged weights are held in float32, whatever dtype they show. This shows all of their bits."""
    if isinstance(tensor, OffloadedTensor) and tensor.offloaded_storage.pages:
        return tensor.lazy_copy(torch.promote_types(tensor.dtype, torch.float32))
    return tensor


def read_in_slices(tensor: torch.Tensor) -> Iterator[tuple[tuple[Any, ...], torch.Tensor]]:
    """Yields a tensor's values in order, a little at a time, each slice with its index."""
    if tensor.nbytes <= SLICE_BYTES or not is_sliceable(tensor):
        whole = tensor.read(CPU) if isinstance(tensor, OffloadedTensor) else tensor.detach().to(CPU)
        yield (...,), whole
    elif tensor.nbytes > len(tensor) * SLICE_BYTES:
        for row in range(len(tensor)):
            yield from (((row, *index), values) for index, values in read_in_slices(tensor[row]))
    else:
        rows = len(tensor) * SLICE_BYTES // tensor.nbytes
        for start in range(0, len(tensor), rows):
            index = slice(start, start + rows)
            yield from (((index,), values) for _, values in read_in_slices(tensor[index]))


def is_sliceable(tensor: torch.Tensor) -> bool:
    """A slice of a converted or of a transposed weight would cost as much as the whole."""
    if not isinstance(tensor, OffloadedTensor):
        return True
    is_by_rows = tensor.view_of.stride[0] == max(tensor.view_of.stride)
    storage = tensor.offloaded_storage
    return is_by_rows and bool(storage.weight or storage.is_changed)


def _may_have_changed(model: Any, name: str, tensor: torch.Tensor) -> bool:
    if isinstance(tensor, OffloadedTensor):
        return tensor.offloaded_storage.is_changed
    # transformers loads a tensor of another dtype than the model's in that dtype again.
    return tensor.dtype is model.dtype and name not in vars(model).get(_STORED_WIDE, ())


def _is_exact_in(dtype: torch.dtype, tensor: torch.Tensor) -> bool:
    return not tensor.is_floating_point() or all(
        torch.equal(values.to(dtype).to(values.dtype), values)
        for _, values in read_in_slices(unrounded(tensor))
    )


def _narrowest(tensor: torch.Tensor, usual: torch.dtype, dtype: torch.dtype) -> torch.Tensor:
    """Returns the tensor in the narrowest dtype that loses nothing. The config names `dtype`."""
    if not isinstance(tensor, OffloadedTensor):
        return _cast(tensor, usual) if _is_exact_in(usual, tensor) else tensor
    if weight := tensor.offloaded_storage.weight:
        return _cast(tensor, dtype if weight.is_packed else weight.dtype)
    return _cast(tensor, dtype) if tensor.offloaded_storage.is_changed else tensor


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if tensor.dtype is dtype or not tensor.is_floating_point():
        return tensor
    return tensor.lazy_copy(dtype) if isinstance(tensor, OffloadedTensor) else tensor.to(dtype)
