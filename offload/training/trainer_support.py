"""Lets transformers' Trainer resume an offloaded model whole, and within the budget."""

from typing import Any

import torch
from torch.utils.serialization import config
from transformers.core_model_loading import revert_weight_conversion

from offload.base.errors import UsageError
from offload.engine.runtime import find_runtimes, runtime_of
from offload.integrations.patching import Forward
from offload.integrations.trainers import surround_optimizer_loading
from offload.machine.system import page_out
from offload.memory.paging.page import Role
from offload.tensor.gradients import make_trainable
from offload.tensor.offloaded import OffloadedTensor


def load_original_format(model: Any, given: dict[str, Any], prefix: str, *_: object) -> None:
    """A hook for `load_state_dict` that loads tensors which have their checkpoint's names.

    A Trainer saves a mixture with those names, and would otherwise resume without the experts.
    """
    own = model.state_dict()
    if prefix or given.keys() <= own.keys():
        return
    owners: dict[object, str] = {}
    for name, parameter in model.named_parameters():
        if isinstance(parameter, OffloadedTensor) and parameter.requires_grad:
            make_trainable(parameter)
            own[name] = parameter.detach()
        owners[_memory_of(own[name])] = name
    with runtime_of(model).parts.context.recording():
        places = revert_weight_conversion(model, dict(own))
    for key in sorted(given.keys() & places.keys() - own.keys()):
        place, values = places[key], given.pop(key)
        if (name := owners.get(_memory_of(place))) is None:
            raise UsageError(f"{key} cannot be loaded in place. Pass its folder to offload.load.")
        if isinstance(place, OffloadedTensor):
            place = OffloadedTensor(own[name].offloaded_storage, place.view_of)
        place.copy_(values)
        if type(values) is torch.Tensor and values.is_cpu:
            page_out(values.data_ptr(), values.nbytes)
        given[name] = own[name]


def _memory_of(tensor: torch.Tensor) -> object:
    if isinstance(tensor, OffloadedTensor):
        return tensor.offloaded_storage.pages or tensor.offloaded_storage
    return tensor.untyped_storage().data_ptr()


def map_optimizer_state(model: Any, *_: object) -> None:
    """A hook for `load_state_dict`, which a Trainer calls before it reads all of `optimizer.pt`."""
    surround_optimizer_loading(runtime_of(model), _load_mapped)


def _load_mapped(trainer: Any, load: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not find_runtimes(trainer.model):
        return load(*args, **kwargs)
    with config.patch({"load.mmap": True}):  # type: ignore[attr-defined]
        load(*args, **kwargs)
    return _page_state(trainer.optimizer)


def _page_state(optimizer: Any) -> None:
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if not isinstance(value, torch.Tensor) or isinstance(value, OffloadedTensor):
                continue
            is_like = value.shape == parameter.shape and value.is_floating_point()
            if isinstance(parameter, OffloadedTensor) and parameter.is_whole and is_like:
                parameter.paged()
                state[name] = parameter.zeros(Role.MOMENTS, value.dtype).copy_(value)
            else:  # the file may be replaced by a later save
                state[name] = value.clone()
