"""Lets PEFT, transformers' Trainer and TRL train, save and resume a model within its budget.

A saved adapter records its base, keeps its trained precision, and replaces an earlier one only once
it is whole.
"""

import functools
import shutil
from pathlib import Path
from typing import Any

import torch
from torch.utils.serialization import config
from transformers.core_model_loading import revert_weight_conversion

from offload.base.errors import UsageError
from offload.base.staging import staging_in
from offload.engine.precision import unrounded
from offload.engine.runtime import find_runtimes, runtime_of
from offload.engine.saving import publish, slices_of
from offload.integrations.model_facts import has_added_adapter
from offload.integrations.patching import Around, Forward, replace_method
from offload.integrations.trainers import surround_optimizer_loading
from offload.integrations.trl_patches import Support, support_trainers
from offload.loading.base_record import BaseRecord, base_of
from offload.loading.stored_weights import has_stored_weights
from offload.machine.system import page_out
from offload.memory.paging.page import Role
from offload.tensor.gradients import make_trainable
from offload.tensor.offloaded import OffloadedTensor
from offload.training.paged_adapters import save_streaming
from offload.training.reference import reference_of
from offload.training.token_scores import SCORER


def support_trl(model: Any, around_rollouts: Around) -> None:
    """Gives TRL's trainers their reference, their loss and their rollouts within the budget."""
    support = Support(_is_loaded, reference_of, slices_of, SCORER, around_rollouts)
    support_trainers(runtime_of(model), support)


def _is_loaded(module: torch.nn.Module) -> bool:
    return has_stored_weights(module) and runtime_of(module).runner.training is not None


def save_peft_model(model: Any, save: Forward, args: tuple[Any, ...], kwargs: Any) -> Any:
    """Stands around `PeftModel.save_pretrained`. Models that are not offloaded save as before."""
    if not find_runtimes(model):
        return save(*args, **kwargs)
    # To convert PiSSA and its like, PEFT adds an adapter, whose tensors it must then see.
    if not kwargs.get("path_initial_model_for_weight_conversion"):
        tensors = kwargs.get("state_dict") or model.state_dict()
        kwargs["state_dict"] = {name: _detached(tensor) for name, tensor in tensors.items()}
    adapters = kwargs.get("selected_adapters") or model.peft_config
    subfolders = ["" if name == "default" else name for name in adapters]
    save = functools.partial(save_streaming, save, subfolders)
    return _save_adapter(model, save, subfolders, *args, **kwargs)


def record_base_of_added_adapters(model: Any) -> None:
    """Does the same for the model's own `save_pretrained`, which saves an adapter if it has one."""
    save = model.save_pretrained.__func__

    @functools.wraps(save)
    def save_with_base(model: Any, *args: Any, **kwargs: Any) -> Any:
        if has_added_adapter(model):
            return _save_adapter(model, functools.partial(save, model), [""], *args, **kwargs)
        return save(model, *args, is_private=_is_private(model), **kwargs)

    replace_method(model, "save_pretrained", save_with_base)


def _save_adapter(
    model: Any, save: Forward, subfolders: list[str], save_directory: Any, *args: Any, **kwargs: Any
) -> None:
    target, is_main = Path(save_directory), kwargs.get("is_main_process", True)

    def save_in(folder: Path) -> None:
        save(str(folder), *args, **kwargs)
        if is_main and (base := base_of(model)):
            for name in subfolders:
                if (folder / name / "adapter_config.json").exists():
                    base.write(folder / name)

    # An upload takes its name from the folder, so it needs the real one.
    if target.is_file() or kwargs.get("push_to_hub") or not is_main:
        return save_in(target)
    with staging_in(target) as staging:
        if (card := target / "README.md").is_file():  # PEFT adds to the card that it finds.
            shutil.copyfile(card, staging / card.name)
        save_in(staging)
        return publish(staging, target, _is_private(model))


def _is_private(model: Any) -> bool:
    bases = (each.origin for each in find_runtimes(model))
    return any(isinstance(base, BaseRecord) and base.is_private for base in bases)


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy to save. Saving takes a tensor's address, which would move the model's own
    weight into memory for good, and round its float32 master to the model's dtype."""
    if not isinstance(tensor, OffloadedTensor) or tensor.offloaded_storage.written is not None:
        return tensor
    return unrounded(tensor) if tensor.offloaded_storage.pages else tensor.lazy_copy()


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
