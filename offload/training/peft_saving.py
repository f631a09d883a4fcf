"""Makes PEFT's own ways of saving an adapter record its base, keep its trained precision, and
replace an earlier adapter only once the new one is whole."""

import functools
import shutil
from pathlib import Path
from typing import Any

import torch

from offload.base.staging import staging_in
from offload.engine.precision import unrounded
from offload.engine.runtime import find_runtimes
from offload.engine.saving import publish
from offload.integrations.model_facts import has_added_adapter
from offload.integrations.patching import Forward, replace_method
from offload.loading.base_record import base_of
from offload.tensor.offloaded import OffloadedTensor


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
    base = base_of(model) if find_runtimes(model) else None
    return base is not None and base.is_private


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy to save. Saving takes a tensor's address, which would move the model's own
    weight into memory for good, and round its float32 master to the model's dtype."""
    if not isinstance(tensor, OffloadedTensor) or tensor.offloaded_storage.written is not None:
        return tensor
    return unrounded(tensor) if tensor.offloaded_storage.pages else tensor.lazy_copy()
