"""Keeps the large factors of a trained LoRA in pages, from the moment PEFT makes them.

On the experts of a mixture they can outweigh the budget, so they are never all in memory, not even
to be saved. Which factors are paged depends on their size alone, so sums do not depend on a budget.
"""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from offload.base.sizes import MIB
from offload.engine.saving import slices_of
from offload.integrations.adapter_layers import surround_adapter_cast, watch_lora_layers
from offload.integrations.patching import Forward, surround
from offload.machine.system import trim_heap
from offload.memory.paging.page import Role
from offload.memory.paging.paged_array import PagedArray
from offload.storage.safetensors_format import encode_header
from offload.tensor.context import TensorContext
from offload.tensor.offloaded import OffloadedTensor
from offload.tensor.storage import Conversion, Layout, OffloadedStorage

LEAST_PAGED_ELEMENTS = MIB // 4
_COPIES = 2  # PEFT makes a layer's factors in float32, and then casts them.
_STAND_IN = 0x6F66666C6F6164  # marks a tensor that holds a paged one's place in a saved file


def page_new_adapters(context: TensorContext) -> None:
    """From now on, PEFT's LoRA layers around this model's weights page their large factors."""
    watch_lora_layers(context, partial(_watch_layer, weakref.ref(context)))


def held_factors(block: Any) -> Iterator[OffloadedTensor]:
    """Yields the paged factors on stacks of experts, which a kernel holds all at once."""
    for module in block.modules():
        if hasattr(module, "parameter_name") and hasattr(module, "lora_A"):
            factors = (*module.lora_A.parameters(), *module.lora_B.parameters())
            yield from (each for each in factors if isinstance(each, OffloadedTensor))


def in_pages(context: TensorContext, values: torch.Tensor, by_columns: bool) -> OffloadedTensor:
    """Returns a matrix as a paged tensor. For a plan, that is zeros which take no room."""
    shape, dtype = tuple(values.shape), values.dtype
    layout = Layout(shape, (1, shape[0])) if by_columns else Layout.contiguous(shape)
    if not context.is_started:
        zeros = partial(_zeros, values.numel())
        storage = OffloadedStorage(context, Conversion(zeros, [], values.numel()), dtype)
        return OffloadedTensor(storage, layout)
    rows = values.detach().t() if by_columns else values.detach()
    pages = PagedArray(context.memory.pager, (len(rows), rows.shape[1]), Role.WEIGHTS)
    if rows.any():  # New pages read as zeros, without a byte being written.
        count = max(1, pages.step * pages.row_length // rows.shape[1])
        for first in range(0, len(rows), count):
            pages.write(first * rows.shape[1], rows[first : first + count].reshape(-1))
    storage = OffloadedStorage(context, None, dtype, values.device, pages=pages)
    return OffloadedTensor(storage, layout)


def save_streaming(
    save: Forward, subfolders: list[str], folder: str, *args: Any, **kwargs: Any
) -> None:
    """Calls PEFT's `save`, which would hold all tensors at once, with a tiny stand-in for each
    paged one of `state_dict`. Then it writes the files again, with the real tensors instead."""
    tensors = kwargs.get("state_dict") or {}
    paged = [name for name, each in tensors.items() if _is_paged(each)]
    uses_safetensors = args[0] if args else kwargs.get("safe_serialization", True)
    if not (paged and uses_safetensors and kwargs.get("is_main_process", True)):
        save(folder, *args, **kwargs)
        return
    stand_ins = {name: torch.tensor([_STAND_IN, index]) for index, name in enumerate(paged)}
    save(folder, *args, **kwargs | {"state_dict": tensors | stand_ins})
    for subfolder in subfolders:
        path = Path(folder, subfolder, "adapter_model.safetensors")
        saved = load_file(path)
        for name, each in saved.items():
            if each.dtype is torch.int64 and each.shape == (2,) and each[0] == _STAND_IN:
                saved[name] = tensors[paged[each[1]]]
        # Widest elements first, so that every tensor is aligned.
        saved = dict(sorted(saved.items(), key=lambda item: -item[1].itemsize))
        path.unlink()  # The small tensors may still be mapped from it.
        with path.open("wb") as output:
            output.write(encode_header(saved))
            for each in saved.values():
                output.writelines(slices_of(each))
                trim_heap()


def _watch_layer(own: weakref.ref[TensorContext], layer: nn.Module, base: nn.Module) -> None:
    if (context := own()) and context in _contexts_in(base):
        surround(layer, "update_layer", _add_adapter)
        surround_adapter_cast(context, _cast_lazily)


def _add_adapter(layer: Any, update: Forward, args: tuple[Any, ...], kwargs: Any) -> Any:
    """Stands around a LoRA layer's `update_layer`, which makes an adapter's factors."""
    given = dict(zip(("adapter_name", "r"), args, strict=False)) | kwargs
    config, name = given.get("config"), given["adapter_name"]
    context = next(iter(_contexts_in(layer.get_base_layer())), None)
    if not context or getattr(config, "inference_mode", given.get("inference_mode")):
        return update(*args, **kwargs)
    experts = getattr(layer, "num_experts", 1)
    widths = (getattr(layer, each, None) or 0 for each in ("in_features", "out_features"))
    sizes = [given["r"] * experts * width for width in widths]
    if context.is_started:
        kept = sum(size for size in sizes if size < LEAST_PAGED_ELEMENTS)
        context.memory.expect_adapter(4 * kept, 4 * _COPIES * sum(sizes))
    # A plan needs no values, and drawing those of a mixture takes seconds.
    is_sketch = not context.has_data and experts > 1 and min(sizes) >= LEAST_PAGED_ELEMENTS
    with torch.device("meta") if is_sketch else nullcontext():
        result = update(*args, **kwargs)
    # The columns of lora_B belong to the experts in turn, so a kernel wants each in one piece.
    for factors, by_columns in ((layer.lora_A, False), (layer.lora_B, experts > 1)):
        weight = getattr(factors[name], "weight", None) if name in factors else None
        if type(weight) is not nn.Parameter or (weight.is_meta and not is_sketch):
            continue
        if weight.ndim == 2 and weight.numel() >= LEAST_PAGED_ELEMENTS:
            paged = in_pages(context, weight, by_columns)
            factors[name].weight = nn.Parameter(paged, weight.requires_grad)
    return result


def _cast_lazily(cast: Forward, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Pages hold float32 already, so widening a factor must not copy them."""
    with ExitStack() as stack:
        for context in _contexts_in(model):
            stack.enter_context(context.converting())
        return cast(model, *args, **kwargs)


def _contexts_in(module: nn.Module) -> set[TensorContext]:
    offloaded = (each for each in module.parameters() if isinstance(each, OffloadedTensor))
    return {each.offloaded_storage.context for each in offloaded}


def _is_paged(tensor: object) -> bool:
    return isinstance(tensor, OffloadedTensor) and tensor.offloaded_storage.pages is not None


def _zeros(count: int, device: torch.device) -> torch.Tensor:
    return torch.zeros(count, device=device)
