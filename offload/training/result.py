"""What `finetune` and `merge` leave behind: a whole model or adapter, ready to be used alone."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel

from offload.base.errors import CheckpointError, OffloadError, one_line
from offload.base.privacy import is_any_private
from offload.base.staging import staging_in
from offload.config import Options
from offload.engine import saving
from offload.engine.precision import read_in_slices
from offload.engine.runtime import runtime_of
from offload.loading.adapter_files import with_end_tokens
from offload.loading.inspection import Inspection, inspect_model
from offload.loading.source import GgufSource
from offload.tensor.gradients import make_trainable
from offload.tensor.offloaded import OffloadedTensor
from offload.training.lora.stored import read_factors
from offload.training.optimizers.state import master_of
from offload.training.side_files import copy_code, copy_side_files

SHARD_SIZE = "5GB"  # the most that one file of a saved model holds


@dataclass(frozen=True)
class Result:
    """A model to be saved, with all that goes with it.

    Attributes:
        model: A transformers model, or PEFT's wrapper of one if only the adapter is to be saved.
        inspection: What the model was loaded from.
        end_tokens: Those that it was taught to end with. Its generation config gains them.
        dtype: The one to round a whole model to. With None, no weight loses precision.
        data: The files that it was trained on.
    """

    model: Any
    inspection: Inspection
    tokenizer: Any
    end_tokens: Collection[int]
    dtype: torch.dtype | None
    data: Collection[Path] = ()

    @property
    def is_adapter(self) -> bool:
        return not isinstance(self.model, PreTrainedModel)

    def run_dry(self, folder: Path) -> None:
        """Saves all but a whole model's weights, and throws that away. So whatever would stop the
        save is raised before the long work, and the files that it needs are downloaded."""
        with _explained(folder), staging_in(folder) as staging:
            if self.is_adapter:
                self._write_adapter(staging)
            else:
                context = runtime_of(self.model).parts.context
                saving.save_without_weights(self.model, context, staging)
            self._write_other_files(staging)
            names = [path.name for path in staging.iterdir() if path.is_file()]
            for name in (*names, "model.safetensors", "model.safetensors.index.json"):
                if (folder / name).is_dir():
                    raise OffloadError(f"{folder / name} is a folder, where a file must be saved.")

    def save(self, folder: Path) -> None:
        """Saves the result. An earlier one is replaced only once this one is whole."""
        with _explained(folder), staging_in(folder) as staging:
            if self.is_adapter:
                self._write_adapter(staging)
            else:
                self.model.save_pretrained(staging, dtype=self.dtype, max_shard_size=SHARD_SIZE)
            self._write_other_files(staging)
            saving.publish(staging, folder, self._is_private)

    def become_as_saved(self) -> None:
        """Makes a fully trained model compute as its saved copy will, so that it can be measured.
        Rounding changes the master weights, so training cannot go on afterwards."""
        if self.is_adapter or self.dtype is None:
            return
        if self.dtype.itemsize < 4:
            with torch.no_grad():
                for master in _masters(self.model).values():
                    for index, values in read_in_slices(master):
                        master[index].copy_(values.to(self.dtype).to(values.dtype))
        elif self.model.dtype is not self.dtype:
            self.model.to(self.dtype)

    def restore(self, folder: Path) -> None:
        """Gives the model the trained weights of the result that is saved in the folder."""
        if self.is_adapter:
            read_factors(self.model, folder)
            return
        model, threads = self.model, torch.get_num_threads()
        options = Options(threads=threads, gpu=0, model_class=type(model), config=model.config)
        stored = inspect_model(folder, options).build(has_data=True).model.state_dict()
        kept = model.state_dict().keys()
        own = _masters(model) | {n: b for n, b in model.named_buffers() if n in kept}
        _require_same_shapes(folder, own, stored)
        with torch.no_grad():
            for name, tensor in own.items():
                for index, values in read_in_slices(stored[name]):
                    tensor[index].copy_(values)

    @property
    def _is_private(self) -> bool:
        """Whether it is made from anything that other users cannot read."""
        adapter = self.inspection.adapter
        if adapter and adapter.is_private:
            return True
        return self.inspection.checkpoint.is_private or is_any_private(self.data)

    def _write_adapter(self, staging: Path) -> None:
        self.model.save_pretrained(staging, save_embedding_layers=False)

    def _write_other_files(self, staging: Path) -> None:
        self.tokenizer.save_pretrained(staging)
        if self.model.can_generate():
            config = self.model.generation_config or GenerationConfig()
            saving.write_generation_config(with_end_tokens(config, self.end_tokens), staging)
        if isinstance(self.inspection.source, GgufSource):  # the files around it are not its own
            return
        folder, adapter = self.inspection.source.folder, self.inspection.adapter
        if self.is_adapter:
            copy_code(folder, staging)
        else:
            of_tokenizer = adapter.folder if adapter and adapter.has_vocabulary else folder
            copy_side_files(folder, of_tokenizer, staging)


def has_result(folder: Path) -> bool:
    names = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")
    return any((folder / name).exists() for name in names)


def is_saved_in(folder: Path, dtype: torch.dtype) -> bool:
    """Whether the whole model in the folder has this dtype."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        return f"torch.{config.get('dtype') or config['torch_dtype']}" == str(dtype)
    except (OSError, ValueError, KeyError, AttributeError):
        return False


def _masters(model: Any) -> dict[str, torch.Tensor]:
    """Returns the trained parameters. A paged one is in float32, as its pages hold it."""
    masters: dict[str, torch.Tensor] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and isinstance(parameter, OffloadedTensor):
            make_trainable(parameter)
            masters[name] = master_of(parameter, None)
        elif parameter.requires_grad:
            masters[name] = parameter.detach()
    return masters


def _require_same_shapes(folder: Path, own: dict[str, Any], stored: dict[str, Any]) -> None:
    for name, tensor in own.items():
        if name not in stored or stored[name].shape != tensor.shape:
            raise CheckpointError(f"The result in {folder} is not of this run: {name} differs.")


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OffloadError:
        raise
    except Exception as error:  # transformers, PEFT and each tokenizer fail in their own ways
        raise OffloadError(f"Cannot save the result in {folder}: {one_line(error)}") from error
