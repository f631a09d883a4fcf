"""Sorts the keywords of `load` and `plan`, and refuses those that cannot be honoured."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from offload.base.errors import UsageError
from offload.base.folders import parse_paths
from offload.base.sizes import ProcessSize, Size, parse_size
from offload.devices import registry
from offload.kv_cache.mode import KvCacheMode
from offload.loading.architecture import parse_dtype
from offload.loading.hardware import GpuRequest
from offload.loading.quantization import Quantization, parse_quantization
from offload.memory.budget import check_size
from offload.memory.cxl.budget import CxlRequest
from offload.memory.paging.stripes import Folders, Scratch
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
NGRAM = "ngram"  # the draft that is no model
_FOR_TRANSFORMERS = ("attn_implementation", "generation_config", "key_mapping")


@dataclass(frozen=True)
class Options:
    ram: Size | ProcessSize | None
    gpu: GpuRequest
    cxl: CxlRequest
    dtype: torch.dtype | None
    ctx_size: int | None
    model_class: Any
    expert_profile: Path | None
    quantization: Quantization | None
    adapter: str | None
    trains: bool
    fuses: bool
    kv_cache_mode: KvCacheMode
    profile: Path | None
    sparsity: float
    draft: str | None
    drafts_alone_on_gpu: bool
    scratch: Scratch
    mirrors: tuple[Path, ...]
    gguf_file: str | None
    hub: HubOptions
    filenames: list[str]
    trusts_code: bool
    config: Any
    for_transformers: dict[str, Any]
    config_overrides: dict[str, Any]


def sort_options(
    ram: Size | ProcessSize | None = None,
    gpu: Size | None = None,
    device: Any = None,
    cxl: Size | None = None,
    cxl_nodes: int | Iterable[int] | None = None,
    dtype: torch.dtype | str | None = None,
    ctx_size: int | None = None,
    model_class: Any = None,
    expert_profile: str | os.PathLike[str] | None = None,
    quantize: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    train: bool = False,
    fuse: bool = True,
    kv_cache: str | None = None,
    draft: str | os.PathLike[str] | None = None,
    profile: str | os.PathLike[str] | None = None,
    sparsity: float | None = None,
    scratch: Folders | Scratch | None = None,
    mirror: Folders | None = None,
    **keywords: Any,
) -> Options:
    rest = {name: value for name, value in keywords.items() if name not in _IMPLIED}
    older = {name: True for name in ("load_in_4bit", "load_in_8bit") if rest.pop(name, None)}
    quantization = parse_quantization(
        quantize, rest.pop("quantization_config", None) or older or None
    )
    gguf_file = rest.pop("gguf_file", None)
    if not isinstance(gguf_file, str | None):
        raise UsageError(f"gguf_file must be a file's name, not {gguf_file!r}.")
    limits = dict(rest.pop("max_memory", None) or {})
    limits.pop("disk", None)
    if "cpu" in limits and ram is not None:
        raise UsageError("Give either `ram` or max_memory['cpu'], not both.")
    if not isinstance(draft, str | os.PathLike | None):
        raise UsageError(f"draft must be a model's name or folder, or '{NGRAM}', not {draft!r}.")
    if not isinstance(adapter, str | os.PathLike | None):
        raise UsageError(f"adapter must be a folder or a Hub id, not {adapter!r}.")
    if draft and train:
        raise UsageError("A draft is for decoding. Leave it out to train.")
    _check_neurons(profile, sparsity, train=train, quantize=quantization, draft=sparsity and draft)
    if (mirrors := parse_paths("mirror", mirror)) and (quantization or profile):
        raise UsageError(
            f"mirror does not go with {'profile' if profile else 'quantize'}, whose weights are "
            "read from offload's cache."
        )
    drafts_alone = draft not in (None, NGRAM) and str(device) == "cpu" and gpu is not None
    request = gpu_request(
        gpu, None if drafts_alone else device, rest.pop("device_map", None), limits
    )
    ram = limits.get("cpu", ram)
    check_size(ram)
    require_count("ctx_size", ctx_size)
    hub = {field.name: rest.pop(field.name, None) for field in fields(HubOptions)}
    passed = {name: rest.pop(name, None) for name in _FOR_TRANSFORMERS}
    older_dtype = rest.pop("torch_dtype", None)
    return Options(
        ram=ram,
        gpu=request,
        cxl=CxlRequest.of(cxl, cxl_nodes),
        dtype=parse_dtype(dtype or older_dtype),
        ctx_size=ctx_size,
        model_class=model_class,
        expert_profile=_path("expert_profile", expert_profile),
        quantization=quantization,
        adapter=os.fspath(adapter) if adapter else None,
        trains=bool(train),
        fuses=bool(fuse),
        kv_cache_mode=KvCacheMode.parse(kv_cache),
        draft=os.fspath(draft) if draft else None,
        profile=_path("profile", profile),
        sparsity=float(sparsity or 0),
        drafts_alone_on_gpu=drafts_alone,
        scratch=Scratch.of(scratch),
        mirrors=mirrors,
        gguf_file=gguf_file,
        hub=HubOptions(**{name: value for name, value in hub.items() if value is not None}),
        filenames=weight_filenames(rest.pop("variant", None), rest.pop("use_safetensors", None)),
        trusts_code=bool(rest.pop("trust_remote_code", False)),
        config=rest.pop("config", None),
        for_transformers={name: value for name, value in passed.items() if value is not None},
        config_overrides=rest,
    )


def _check_neurons(profile: object, sparsity: object, **others: object) -> None:
    if sparsity is not None and not (isinstance(sparsity, int | float) and 0 <= sparsity < 1):
        raise UsageError(
            f"sparsity is the share of neurons to skip: at least 0 and below 1, not {sparsity!r}."
        )
    if sparsity and not profile:
        raise UsageError(
            "sparsity needs a profile. Make one with `offload calibrate MODEL --output PATH`, and "
            "name it with profile= (--profile)."
        )
    if profile and (name := next((name for name, value in others.items() if value), None)):
        raise UsageError(f"{'sparsity' if sparsity else 'profile'} does not go with {name}.")


def _path(name: str, value: object) -> Path | None:
    if not isinstance(value, str | os.PathLike | None):
        raise UsageError(f"{name} must be a path, not {value!r}.")
    return Path(value).expanduser().resolve() if value else None


def require_count(name: str, value: int | None) -> None:
    if value is not None and (type(value) is not int or value < 1):
        raise UsageError(f"{name} must be a positive whole number, not {value!r}.")


def gpu_request(
    size: Size | None, device: Any, device_map: Any = None, limits: dict[Any, Size] | None = None
) -> GpuRequest:
    """Reconciles our two arguments with accelerate's two."""
    if isinstance(device_map, dict) and list(device_map) == [""]:
        device_map = device_map[""]
    if device_map not in (None, "auto", "sequential", "balanced"):
        if isinstance(device_map, dict) or device not in (None, "auto"):
            raise UsageError(
                f"device_map={device_map!r} cannot be followed: offload places the weights itself. "
                "Use 'auto' or one device, or leave it out."
            )
        device = device_map
    device_type, index = _parse_device(device)
    is_cpu = device_type == "cpu"
    is_named = not is_cpu and (device_type is not None or index is not None)
    cards = {key: value for key, value in (limits or {}).items() if key != "cpu"}
    if cards and size is not None:
        raise UsageError("Give either `gpu` or a GPU in max_memory, not both.")
    used = {key: value for key, value in cards.items() if not _is_zero(value)}
    if len(used) > 1:
        raise UsageError(f"offload uses one GPU, and max_memory names {len(used)}.")
    for key, value in used.items():
        listed_type, listed = _parse_device(key)
        is_other_kind = is_named and listed_type and device_type not in (None, listed_type)
        if is_other_kind or index not in (None, listed):
            name = device_type or registry.device_types()[0]
            shown = name if index is None else f"{name}:{index}"
            raise UsageError(f"The device is {shown}, and max_memory is for GPU {key}.")
        size, index, device_type = value, listed, device_type or listed_type
    # For accelerate too, a max_memory that lists no GPU means none.
    is_off = _is_zero(size) if size is not None else bool(limits) and not is_named
    if (is_named and is_off) or (is_cpu and size is not None and not is_off):
        raise UsageError(f"device={device!r} and a GPU budget of {size!r} contradict each other.")
    gpu_type = None if device_type == "cpu" else device_type
    return GpuRequest(size, index, is_off or is_cpu, is_named, gpu_type)


def _parse_device(device: Any) -> tuple[str | None, int | None]:
    """Returns the device type and the index, where given. A bare number is a GPU of any kind."""
    if device is None or device == "auto":
        return None, None
    name = str(device)
    if name in ("cpu", "cpu:0"):
        return "cpu", None
    if name in registry.device_types():
        return name, None
    match = re.fullmatch(r"(?:(\w+):)?(\d{1,3})", name, re.ASCII)
    if not match or match[1] not in (None, *registry.device_types()):
        raise UsageError(f"device={device!r} is not one of {registry.device_choices('and')}.")
    return match[1], int(match[2])


def _is_zero(size: Size) -> bool:
    return not parse_size(size, "gpu", whole=10**12)
