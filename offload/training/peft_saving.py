"""Makes PEFT's own ways of saving an adapter record its base, keep its trained precision, and
replace an earlier adapter only once the new one is whole."""

import functools
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from offload.base.staging import staging_in
from offload.engine.precision import unrounded
from offload.engine.runtime import find_runtimes
from offload.engine.saving import publish
from offload.integrations.patching import replace_method
from offload.loading.base_record import base_of
from offload.tensor.offloaded import OffloadedTensor


def support_peft_saving() -> None:
    """Wraps `PeftModel.save_pretrained` once PEFT is imported. Other models save as before."""
    peft_model = getattr(sys.modules.get("peft.peft_model"), "PeftModel", None)
    if peft_model is None or hasattr(save := peft_model.save_pretrained, "records_base"):
        return

    @functools.wraps(save)
    def save_with_base(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        if not find_runtimes(model):
            return save(model, save_directory, *args, **kwargs)
        # To convert PiSSA and its like, PEFT adds an adapter, whose tensors it must then see.
        if not kwargs.get("path_initial_model_for_weight_conversion"):
            tensors = kwargs.get("state_dict") or model.state_dict()
            kwargs["state_dict"] = {name: _detached(tensor) for name, tensor in tensors.items()}
        with _staged(model, save_directory, kwargs) as folder:
            save(model, str(folder), *args, **kwargs)
            if kwargs.get("is_main_process", True):
                for name in kwargs.get("selected_adapters") or model.peft_config:
                    _record_base(model, folder / ("" if name == "default" else name))
        return None

    vars(save_with_base)["records_base"] = True
    peft_model.save_pretrained = save_with_base


def record_base_of_added_adapters(model: Any) -> None:
    """After transformers' `add_adapter`, the model's own `save_pretrained` saves the adapter.
    Without one, it is told whether the weights are private."""
    save = model.save_pretrained.__func__

    @functools.wraps(save)
    def save_with_base(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        if not getattr(model, "_hf_peft_config_loaded", False):
            return save(model, save_directory, *args, is_private=_is_private(model), **kwargs)
        with _staged(model, save_directory, kwargs) as folder:
            save(model, str(folder), *args, **kwargs)
            if kwargs.get("is_main_process", True):
                _record_base(model, folder)
        return None

    replace_method(model, "save_pretrained", save_with_base)


@contextmanager
def _staged(model: Any, save_directory: Any, options: dict[str, Any]) -> Iterator[Path]:
    """The folder to write an adapter in. An upload takes its name from the real one."""
    folder = Path(save_directory)
    if folder.is_file() or options.get("push_to_hub") or not options.get("is_main_process", True):
        yield folder
        return
    with staging_in(folder) as staging:
        if (card := folder / "README.md").is_file():  # PEFT adds to the card that it finds.
            shutil.copyfile(card, staging / card.name)
        yield staging
        publish(staging, folder, _is_private(model))


def _is_private(model: Any) -> bool:
    return bool(find_runtimes(model) and (base := base_of(model)) and base.is_private)


def _record_base(model: Any, folder: Path) -> None:
    base = base_of(model)
    if base and (folder / "adapter_config.json").exists():
        base.write(folder)


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    """Saving takes a tensor's address. On the model's own weight, that would move it into memory
    for good, and round its float32 master to the model's dtype."""
    if not isinstance(tensor, OffloadedTensor) or tensor.offloaded_storage.written is not None:
        return tensor
    return unrounded(tensor) if tensor.offloaded_storage.pages else tensor.lazy_copy()
