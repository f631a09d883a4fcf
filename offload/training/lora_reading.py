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
from offload.kernels.lora import Factors
from offload.loading.adapter_files import WEIGHTS, AdapterFiles
from offload.loading.gguf.adapter import PlacedAdapter
from offload.loading.gguf.placing import placement_in
from offload.loading.inspection import Inspection
from offload.loading.source import GgufSource
from offload.storage.checkpoint import Checkpoint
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
_COMPARED_ELEMENTS = 2**20


class UnshareableError(UsageError):
    """An adapter changes more than low-rank products can, so it needs a model of its own."""

    def __init__(self, adapter: str, reason: str) -> None:
        super().__init__(
            f"The adapter {adapter} cannot share a model with others, since {reason}. Give it "
            "alone and without a name, as --adapter PATH."
        )
        self.reason = reason


class Target(NamedTuple):
    """A matrix, or a stack of experts, that an adapter adds to."""

    path: str  # of its module in the model
    stack: str | None  # the name of the stack's parameter
    keys: tuple[str, str]  # of lora_A and lora_B in the adapter's file
    rank: int
    scale: float
    is_reversed: bool = False  # whether lora_B is the factor that meets the inputs
    is_by_input: bool = False  # whether the model's matrix has a row for each input

    @property
    def parameter(self) -> str:
        return f"{self.path}.{self.stack or 'weight'}"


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

    def factors(self, target: Target) -> Factors:
        """They need not be contiguous, and may map the file."""
        a, b = map(self.read, target.keys)
        for key, each in zip(target.keys, (a, b), strict=True):
            if not all(map(torch.isfinite, each.aminmax())):
                raise CheckpointError(f"{key} in {self.files.name} has values that are not finite.")
        if target.stack:
            return Factors.of_stack(a, b, target.rank, target.scale, target.is_reversed)
        return Factors(a, b.t(), target.scale)

    def require_unchanged_copies(self, model: Any) -> None:
        """PEFT saves a whole head beside the factors that adapt it, changed or not."""
        for key, parameter in self.copies.items():
            own = model.get_parameter(parameter).detach()
            step = max(1, _COMPARED_ELEMENTS * len(own) // own.numel())
            for start in range(0, len(own), step):
                with explained(self.files):
                    rows = self.read(key)[start : start + step]
                if not torch.equal(rows.to(own.dtype), own[start : start + step].cpu()):
                    reason = f"it replaces {parameter} with other values"
                    raise UnshareableError(self.files.name, reason)


@dataclass(frozen=True)
class _GgufLora(StoredLora):
    """Its headers are those of the factors that are made from its file."""

    placed: PlacedAdapter

    def factors(self, target: Target) -> Factors:
        by_row, by_column = self.placed.factors(target.parameter)
        a, b = (by_row, by_column) if target.is_by_input else (by_column, by_row)
        return Factors(a, b, 1.0) if target.stack else Factors(a[0], b[0], 1.0)


def find_lora(inspection: Inspection, files: AdapterFiles) -> StoredLora:
    """Raises UnshareableError for an adapter that only PEFT's own modules can run."""
    if files.gguf:
        return _find_in_gguf(inspection, files, files.gguf)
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


def _find_in_gguf(inspection: Inspection, files: AdapterFiles, adapter: Checkpoint) -> StoredLora:
    base = inspection.source
    if not isinstance(base, GgufSource) or inspection.profiled:
        raise UsageError(f"{files.name} is a GGUF, so it takes a GGUF as its base, and no profile.")
    bare = inspection.build().model
    placed = PlacedAdapter(adapter, placement_in(base.metadata, base.family, bare))
    targets, headers = [], {}
    for name, rank in placed.ranks.items():
        path, _, leaf = name.rpartition(".")
        module = bare.get_submodule(path)
        *stack, rows, columns = getattr(getattr(module, leaf, None), "shape", (0, 0))
        if not (stack or isinstance(module, nn.Linear | Conv1D)):
            raise UsageError(f"{files.name} adapts {name}, which is no linear module or expert.")
        by_input = getattr(module, "is_transposed", True) if stack else isinstance(module, Conv1D)
        keys = f"{name}.a", f"{name}.b"
        targets.append(Target(path, leaf if stack else None, keys, rank, 1.0, is_by_input=by_input))
        for key, length in zip(keys, (rows, columns) if by_input else (columns, rows), strict=True):
            headers[key] = torch.empty(*stack, rank, length, device="meta")
    return _GgufLora(files, adapter.local_files[0].path, targets, {}, headers, placed)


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
        is_reversed = takes_rows == is_stored_by_output(layer)
        return Target(path, stack, keys, *sizes, is_reversed, takes_rows)
    if type(module).forward not in (nn.Linear.forward, Conv1D.forward):
        raise UnshareableError(adapter, f"it adapts {path}, of the class {type(module).__name__}")
    return Target(path, None, keys, *sizes, is_by_input=isinstance(module, Conv1D))


def _without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "base_layer")
