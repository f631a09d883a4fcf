"""From a config's quantization_config to weights that carry their scales."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from offload.base.errors import CheckpointError
from offload.storage.checkpoint import Checkpoint
from offload.storage.scaled.bitsandbytes import join_bitsandbytes
from offload.storage.scaled.grouped import join_awq, join_gptq
from offload.storage.scaled.parts import Parts
from offload.storage.scaled.small_floats import join_fp8, join_mxfp4

_METHODS: dict[str, Callable[[Parts, dict[str, Any]], None]] = {
    "fp8": join_fp8,
    "mxfp4": join_mxfp4,
    "bitsandbytes": join_bitsandbytes,
    "gptq": join_gptq,
    "awq": join_awq,
}


def method_of(name: str, settings: Any) -> str:
    """Refuses one that offload does not read."""
    settings = settings if isinstance(settings, dict) else {}
    is_bnb = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = settings.get("quant_method") or ("bitsandbytes" if is_bnb else "an unnamed method")
    if (method := str(getattr(method, "value", method)).lower()[:40]) not in _METHODS:
        raise Parts(name, {}).unsupported(method)
    return method


def with_scales(checkpoint: Checkpoint, settings: dict[str, Any] | None) -> Checkpoint:
    parts = Parts(checkpoint.folder.name, checkpoint.tensors)
    if settings:
        _METHODS[method_of(parts.name, settings)](parts, settings)
    for key, tensor in parts.tensors.items():
        if tensor.encoding is torch.float8_e4m3fn or key.endswith((".qweight", ".absmax", ".SCB")):
            raise CheckpointError(
                f"{parts.name} has quantized weights, such as {key}, that its config does not "
                "describe. config.json needs the quantization_config that came with them."
            )
    return replace(checkpoint, tensors=parts.tensors)
