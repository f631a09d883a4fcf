"""Finds what a LoRA adapter adds to which of a model's matrices, before its weights are read.

PEFT places the adapter on a copy of the model that has no data, so its own rules decide the
targets, ranks and scales. Anything but plain LoRA is refused by name.
"""

import warnings
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import nn
from transformers.pytorch_utils import Conv1D

from offload.base.errors import CheckpointError, UsageError
from offload.integrations.peft_patches import is_stored_by_output
from offload.loading.adapter_files import WEIGHTS, AdapterFiles
from offload.loading.inspection import Inspection
from offload.training.adapters import PREFIX, explained, read_adapter_config, require_peft

# These settings describe the adapter, serve its training, or are followed through PEFT.
_UNDERSTOOD = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode"),
    *("base_model_name_or_path", "revision", "runtime_config", "megatron_core"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "fan_in_fan_out"),
    *("target_modules", "target_parameters", "exclude_modules"),
    *("layers_to_transform", "layers_pattern"),
    *("lora_dropout", "init_lora_weights", "eva_config", "qalora_group_size"),
}
# The other ways to initialise an adapter change the base's weights too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "nora")


class UnshareableError(UsageError):
    """An adapter changes more than low-rank products can, so it needs a model of its own."""

    def __init__(self, adapter: str, reason: str) -> None:
        super().__init__(
            f"The adapter {adapter} cannot share a model with others, since {reason}. Give it "
            "alone and without a name, as --adapter PATH."
        )


class Target(NamedTuple):
    """A matrix, or a stack of experts, that an adapter adds to."""

    path: str  # of its module in the model
    stack: str | None  # the name of the stack's parameter
    keys: tuple[str, str]  # of lora_A and lora_B in the adapter's file
    rank: int
    scale: float
    is_reversed: bool = False  # whether lora_B is the factor that meets the inputs


@dataclass(frozen=True)
class StoredLora:
    """An adapter that has been checked against a model's shapes."""

    files: AdapterFiles
    path: Path
    targets: list[Target]
    copies: dict[str, str]  # the model's parameter that each other tensor must equal, by its key
    headers: dict[str, torch.Tensor]  # each stored tensor, without data

    @property
    def factor_headers(self) -> list[torch.Tensor]:
        return [self.headers[key] for target in self.targets for key in target.keys]

    def read(self, key: str) -> torch.Tensor:
        """Returns a tensor that maps the file, and so takes memory only while it is held."""
        if self.path.name == WEIGHTS[0]:
            with safe_open(self.path, "pt") as file:
                return file.get_tensor(key)
        return torch.load(self.path, "cpu", weights_only=True, mmap=True)[key]


def find_lora(inspection: Inspection, files: AdapterFiles) -> StoredLora:
    """Raises UnshareableError for an adapter that only PEFT's own modules can run."""
    config = read_adapter_config(files)
    if reason := _unshareable_setting(config):
        raise UnshareableError(files.name, reason)
    if inspection.profiled:
        raise UnshareableError(files.name, "--profile skips the neurons of the base")
    path = files.folder.find([*WEIGHTS])
    assert path
    bare, peft = inspection.build().model, require_peft()
    own = dict(bare.named_parameters(remove_duplicate=False))
    named_stacks = {each.rpartition(".")[2] for each in config.target_parameters or ()}
    with explained(files), warnings.catch_warnings(action="ignore"):
        headers = _read_headers(files.folder.path / path)
        config.init_lora_weights = False
        peft.inject_adapter_in_model(config, bare, low_cpu_mem_usage=True)
    targets, left = [], dict(headers)
    for place, layer in bare.named_modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            target = _target_of(files.name, place, layer)
            is_stored = not left.keys().isdisjoint(target.keys)
            if target.stack and target.stack not in named_stacks and not is_stored:
                continue  # PEFT takes a shared expert's name for the stack's too.
            targets.append(target)
            for key, factor in zip(target.keys, (layer.lora_A, layer.lora_B), strict=True):
                stored = left.pop(key, None)
                if stored is None or stored.shape != factor["default"].weight.shape:
                    raise UnshareableError(files.name, f"its {key} does not fit this model")
    copies = {key: _without_wrappers(key.removeprefix(PREFIX)) for key in left}
    for key, name in copies.items():
        if name not in own or own[name].shape != left[key].shape:
            raise UnshareableError(files.name, f"its {key} does not fit this model")
    return StoredLora(files, files.folder.path / path, targets, copies, headers)


def _unshareable_setting(config: Any) -> str | None:
    peft = require_peft()
    if config.peft_type != peft.PeftType.LORA:
        return f"it is of the type {peft.PeftType(config.peft_type).value}, and not LORA"
    if config.task_type not in (None, "CAUSAL_LM"):
        return f"its task_type is {peft.TaskType(config.task_type).value}"
    if config.init_lora_weights not in _PLAIN_STARTS:
        return f"its init_lora_weights is {config.init_lora_weights}, which changes the base"
    usual = peft.LoraConfig()
    for name in (each.name for each in fields(config) if each.name not in _UNDERSTOOD):
        if getattr(config, name) and getattr(config, name) != getattr(usual, name):
            return f"it sets {name}"
    return None


def _read_headers(path: Path) -> dict[str, torch.Tensor]:
    if path.name != WEIGHTS[0]:
        found = torch.load(path, "meta", weights_only=True, mmap=True)
    else:
        with safe_open(path, "pt") as file:
            found = {key: file.get_tensor(key).to("meta") for key in file.keys()}  # noqa: SIM118
    if not all(torch.is_tensor(each) for each in found.values()):
        raise CheckpointError(f"{path} holds more than tensors.")
    return dict(found)


def _target_of(adapter: str, place: str, layer: Any) -> Target:
    path, module = _without_wrappers(place), layer.get_base_layer()
    keys = f"{PREFIX}{place}.lora_A.weight", f"{PREFIX}{place}.lora_B.weight"
    sizes = layer.r["default"], float(layer.scaling["default"])
    if stack := getattr(layer, "parameter_name", None):
        if layer.get_param().ndim != 3:
            raise UnshareableError(adapter, f"it adapts the bare parameter {path}.{stack}")
        takes_rows = getattr(module, "is_transposed", True)
        return Target(path, stack, keys, *sizes, takes_rows == is_stored_by_output(layer))
    if type(module).forward not in (nn.Linear.forward, Conv1D.forward):
        raise UnshareableError(adapter, f"it adapts {path}, of the class {type(module).__name__}")
    return Target(path, None, keys, *sizes)


def _without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "base_layer")
