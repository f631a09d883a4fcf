"""What transformers' Trainer and TRL need, to resume whole and to stay within the budget."""

import functools
import sys
from typing import Any

import torch
from torch.utils.serialization import config
from transformers.core_model_loading import revert_weight_conversion

from offload.base.errors import UsageError
from offload.engine.runtime import find_runtimes, runtime_of
from offload.machine.system import page_out
from offload.memory.paging.page import Role
from offload.tensor.gradients import make_trainable
from offload.tensor.offloaded import OffloadedTensor

_LOADS = "_load_optimizer_and_scheduler"
_TRL_ROWS = "_CHUNKED_LOGPROB_CHUNK_SIZE"


def load_original_format(model: Any, given: dict[str, Any], prefix: str, *_: object) -> None:
    """A hook for `load_state_dict`. A Trainer saves a mixture with the names of its checkpoint,
    and would then resume without the experts."""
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
        if (name := owners.get(_memory_of(place := places[key]))) is None:
            raise UsageError(f"{key} cannot be loaded in place. Pass its folder to offload.load.")
        if isinstance(place, OffloadedTensor):
            place = OffloadedTensor(own[name].offloaded_storage, place.view_of)
        place.copy_(values := given.pop(key))
        if type(values) is torch.Tensor and values.is_cpu:
            page_out(values.data_ptr(), values.nbytes)
        given[name] = own[name]


def _memory_of(tensor: torch.Tensor) -> object:
    if isinstance(tensor, OffloadedTensor):
        return tensor.offloaded_storage.pages or tensor.offloaded_storage
    return tensor.untyped_storage().data_ptr()


def narrow_trl_loss(rows: int) -> None:
    """TRL would copy 32,768 rows of the head at a time, and hold their logits several times."""
    if hasattr(utilities := sys.modules.get("trl.trainer.utils"), _TRL_ROWS):
        setattr(utilities, _TRL_ROWS, rows)


def support_trainer(*_: object) -> None:
    """A hook too, which comes before a Trainer would read all of `optimizer.pt`."""
    trainer = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    if (load := getattr(trainer, _LOADS, None)) is None or hasattr(load, "maps_files"):
        return

    @functools.wraps(load)
    def load_mapped(self: Any, *args: Any, **kwargs: Any) -> None:
        if not find_runtimes(self.model):
            return load(self, *args, **kwargs)
        with config.patch({"load.mmap": True}):  # type: ignore[attr-defined]
            load(self, *args, **kwargs)
        return _page_state(self.optimizer)

    vars(load_mapped)["maps_files"] = True
    setattr(trainer, _LOADS, load_mapped)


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
