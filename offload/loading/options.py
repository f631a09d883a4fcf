"""Parses the options that need torch or the machine, and refuses those that clash."""

import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from offload.base.errors import UsageError
from offload.base.folders import parse_paths
from offload.base.sizes import ProcessSize, Size, parse_size
from offload.config import NGRAM, Options, PathName
from offload.devices import registry
from offload.kv_cache.mode import KvCacheMode
from offload.loading.architecture import parse_dtype
from offload.loading.quantization import Quantization, parse_quantization
from offload.memory.budget import check_size
from offload.memory.cxl.budget import CxlRequest
from offload.memory.paging.stripes import Scratch
from offload.storage.hub import HubOptions


@dataclass(frozen=True)
class GpuRequest:
    """What the user has asked of a GPU. The defaults take one if there is one."""

    size: Size | None = None
    index: int | None = None
    is_off: bool = False
    is_named: bool = False  # as the device of the model, which must then be its `model.device`
    device_type: str | None = None  # the kind of GPU, if one was named

    @property
    def is_explicit(self) -> bool:
        return not self.is_off and (self.size is not None or self.is_named)


@dataclass(frozen=True)
class ParsedOptions:
    """Holds only the options that need parsing. The others are read straight from `Options`."""

    ram: Size | ProcessSize | None
    gpu: GpuRequest
    cxl: CxlRequest
    dtype: torch.dtype | None
    quantization: Quantization | None
    kv_cache_mode: KvCacheMode
    scratch: Scratch
    mirrors: tuple[Path, ...]
    profile: Path | None
    expert_profile: Path | None  # the one that the user named
    keeps_expert_profile: bool
    drafts_alone_on_gpu: bool


def parse_options(options: Options, covers_process: bool = False) -> ParsedOptions:
    """With `covers_process`, the RAM budget is for the whole process."""
    quantization = parse_quantization(options.quantize, options.quantization_config)
    mirrors = parse_paths("mirror", options.mirror)
    _refuse_clashes(options, bool(quantization), bool(mirrors))
    limits = {key: size for key, size in (options.max_memory or {}).items() if key != "disk"}
    if "cpu" in limits and options.ram is not None:
        raise UsageError("Give either `ram` or max_memory['cpu'], not both.")
    ram = limits.get("cpu", options.ram)
    check_size(ram)
    has_draft_model = options.has_draft and options.draft != NGRAM
    drafts_alone = has_draft_model and str(options.device) == "cpu" and options.gpu is not None
    device = None if drafts_alone else options.device
    keeps_expert_profile = str(options.expert_profile) != "off"
    return ParsedOptions(
        ram=ProcessSize(ram) if covers_process else ram,
        gpu=gpu_request(options.gpu, device, options.device_map, limits),
        cxl=CxlRequest.of(options.cxl, options.cxl_nodes),
        dtype=parse_dtype(options.dtype),
        quantization=quantization,
        kv_cache_mode=KvCacheMode.parse(options.kv_cache),
        scratch=Scratch.of(options.scratch),
        mirrors=mirrors,
        profile=_resolved(options.profile),
        expert_profile=_resolved(options.expert_profile) if keeps_expert_profile else None,
        keeps_expert_profile=keeps_expert_profile,
        drafts_alone_on_gpu=drafts_alone,
    )


def hub_options(options: Options, is_for_another: bool = False) -> HubOptions:
    """Returns where the model's files are. Another repository, such as an adapter's, shares only
    the way to reach the Hub."""
    names = [each.name for each in fields(HubOptions)]
    if is_for_another:
        names = ["token", "cache_dir", "local_files_only"]
    return HubOptions(**{name: value for name, value in options.given().items() if name in names})


def _refuse_clashes(options: Options, quantizes: bool, has_mirrors: bool) -> None:
    profile, sparsity = options.profile, options.sparsity
    if options.has_draft and options.train:
        raise UsageError("A draft is for decoding. Leave it out to train.")
    if sparsity and not profile:
        raise UsageError(
            "sparsity needs a profile. Make one with `offload calibrate MODEL --output PATH`, and "
            "name it with profile= (--profile)."
        )
    others = {"train": options.train, "draft": bool(sparsity) and options.has_draft}
    if profile and (clashing := [name for name, is_given in others.items() if is_given]):
        raise UsageError(f"{'sparsity' if sparsity else 'profile'} does not go with {clashing[0]}.")
    if has_mirrors and (quantizes or profile):
        raise UsageError(
            f"mirror does not go with {'profile' if profile else 'quantize'}, whose weights are "
            "read from offload's cache."
        )


def _resolved(path: PathName | None) -> Path | None:
    return Path(path).expanduser().resolve() if path else None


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
