"""Sorts the keywords of `load` and `plan`, and refuses those that cannot be honoured."""

from dataclasses import dataclass, fields
from typing import Any

import torch

from offload.base.errors import UsageError
from offload.base.sizes import ProcessSize, Size, parse_size
from offload.memory.budget import check_size
from offload.models.architecture import parse_dtype
from offload.storage.checkpoint import weight_filenames
from offload.storage.hub import HubOptions

# What these ask for is what offload does anyway.
_IMPLIED = (
    "low_cpu_mem_usage",
    "offload_folder",
    "offload_state_dict",
    "offload_buffers",
    "weights_only",
)
_QUANTIZING = ("gguf_file", "quantization_config", "load_in_4bit", "load_in_8bit")
_FOR_TRANSFORMERS = ("attn_implementation", "generation_config", "key_mapping")


@dataclass(frozen=True)
class Options:
    ram: Size | ProcessSize | None
    dtype: torch.dtype | None
    ctx_size: int | None
    model_class: Any
    hub: HubOptions
    filenames: list[str]
    trusts_code: bool
    config: Any
    for_transformers: dict[str, Any]
    config_overrides: dict[str, Any]


def sort_options(
    ram: Size | ProcessSize | None = None,
    gpu: Size | None = None,
    dtype: torch.dtype | str | None = None,
    ctx_size: int | None = None,
    model_class: Any = None,
    **keywords: Any,
) -> Options:
    rest = {name: value for name, value in keywords.items() if name not in _IMPLIED}
    for name in _QUANTIZING:
        if rest.pop(name, None):
            raise UsageError(f"`{name}` is not supported: offload reads unquantized checkpoints.")
    if str(device_map := rest.pop("device_map", None)) not in (
        "None",
        "auto",
        "cpu",
        "{'': 'cpu'}",
    ):
        raise UsageError(
            f"device_map={device_map!r} cannot be followed: offload places the weights itself, "
            "and computes on the CPU. Use 'auto', or leave it out."
        )
    for device, size in (rest.pop("max_memory", None) or {}).items():
        if device == "cpu" and ram is not None:
            raise UsageError("Give either `ram` or max_memory['cpu'], not both.")
        if device == "cpu":
            ram = size
        elif device != "disk":
            _refuse_gpu(size)
    _refuse_gpu(gpu)
    check_size(ram)
    require_count("ctx_size", ctx_size)
    hub = {field.name: rest.pop(field.name, None) for field in fields(HubOptions)}
    passed = {name: rest.pop(name, None) for name in _FOR_TRANSFORMERS}
    older_dtype = rest.pop("torch_dtype", None)
    return Options(
        ram=ram,
        dtype=parse_dtype(dtype or older_dtype),
        ctx_size=ctx_size,
        model_class=model_class,
        hub=HubOptions(**{name: value for name, value in hub.items() if value is not None}),
        filenames=weight_filenames(rest.pop("variant", None), rest.pop("use_safetensors", None)),
        trusts_code=bool(rest.pop("trust_remote_code", False)),
        config=rest.pop("config", None),
        for_transformers={name: value for name, value in passed.items() if value is not None},
        config_overrides=rest,
    )


def require_count(name: str, value: int | None) -> None:
    if value is not None and (type(value) is not int or value < 1):
        raise UsageError(f"{name} must be a positive whole number, not {value!r}.")


def _refuse_gpu(size: Size | None) -> None:
    if size is not None and parse_size(size, "gpu", whole=100):
        raise UsageError("offload computes on the CPU only. Leave out the GPU budget, or pass 0.")
