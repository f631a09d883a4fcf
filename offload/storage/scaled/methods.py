"""Reads a quantization_config, and joins each weight with its scales."""

from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch

from offload.base.errors import CheckpointError
from offload.storage.checkpoint import Checkpoint
from offload.storage.files import StoredTensor
from offload.storage.scaled.auto_round import join_auto_round
from offload.storage.scaled.bitsandbytes import join_bitsandbytes
from offload.storage.scaled.compressed_tensors import join_compressed_tensors
from offload.storage.scaled.fine_grained import join_fp8, join_mxfp4, join_sharded_tables
from offload.storage.scaled.grouped import join_awq, join_gptq
from offload.storage.scaled.modelopt import join_modelopt, with_own_file
from offload.storage.scaled.parts import Parts
from offload.storage.scaled.settings import Settings

_JOINS = {
    "fp8": join_fp8,
    "mxfp8": join_fp8,
    "mxfp4": join_mxfp4,
    "bitsandbytes": join_bitsandbytes,
    "gptq": join_gptq,
    "awq": join_awq,
    "compressed-tensors": join_compressed_tensors,
    "modelopt": join_modelopt,
    "auto-round": join_auto_round,
}
# These scales only serve to round activations or the KV cache, which offload keeps as floats.
_ATTENTION_SCALES = (
    *(f".{of}_{what}" for of in "qkv" for what in ("scale", "global_scale", "zero_point")),
    *(".kv_scale", ".prob_scale", "k_proj.k_bias", "v_proj.v_bias"),
)
_ACTIVATION_SCALES = (
    *(".input_scale", ".input_global_scale", ".input_zero_point", ".act_scale", ".qscale_act"),
    *(".activation_scale", ".output_scale", ".output_zero_point", *_ATTENTION_SCALES),
)
# These change what a weight means, so none may be left over beside any weight.
_WEIGHT_PARTS = (
    *("_scale_inv", "weight_scale", "weight_scale_2", ".weight_zero_point", ".weight_g_idx"),
    *(".qzeros", ".g_idx", ".pre_quant_scale", "_proj_scale", "_proj_scales"),
    ".qscale_weight",
)
_SMALL_FLOATS = (torch.float8_e4m3fn, torch.float8_e8m0fnu)
_PACKED = (".qweight", ".absmax", ".SCB", ".weight_packed")


def method_of(name: str, settings: Any) -> str:
    """Returns the quantization method. Refuses one, or a setting, that offload does not read."""
    return Settings(name, settings).method


def with_scales(checkpoint: Checkpoint, settings: dict[str, Any] | None) -> Checkpoint:
    """Returns the checkpoint with each quantized weight and its scales as one tensor."""
    parts = Parts(checkpoint.folder.name, checkpoint.tensors)
    # Asking for ModelOpt's file may be a request to a server, so plain checkpoints are spared it.
    if method_of(parts.name, settings) == "modelopt" if settings else _has_scales(parts):
        settings = with_own_file(checkpoint.folder, settings)
    if settings:
        checked = Settings(parts.name, settings)
        join_sharded_tables(parts)
        _JOINS[checked.method](parts, checked)
        _account_for_the_rest(parts, checkpoint.tensors, checked)
    for key, tensor in parts.tensors.items():
        if tensor.encoding in _SMALL_FLOATS or key.endswith(_PACKED):
            raise CheckpointError(
                f"{parts.name} has quantized weights, such as {key}, that its config does not "
                "describe. config.json needs the quantization_config that came with them."
            )
    return replace(checkpoint, tensors=parts.tensors)


def _has_scales(parts: Parts) -> bool:
    return any(key.endswith("weight_scale") for key in parts.tensors)


def _account_for_the_rest(
    parts: Parts, stored: dict[str, StoredTensor], settings: Settings
) -> None:
    """Refuses a tensor that no reader took and that may belong to a weight, such as a rotation."""
    joined = {key for key, tensor in parts.tensors.items() if tensor is not stored.get(key)}
    modules = {key.removesuffix(".weight") for key in joined}
    for key in [key for key in parts.tensors if key not in joined]:
        parents = accumulate(key.split(".")[:-1], "{}.{}".format)
        is_in_quantized_module = not modules.isdisjoint(parents)
        is_for_attention = settings.rounds_attention and key.endswith(_ATTENTION_SCALES)
        if is_for_attention or (is_in_quantized_module and key.endswith(_ACTIVATION_SCALES)):
            parts.drop(key)
        elif key.endswith(_WEIGHT_PARTS) or (is_in_quantized_module and not key.endswith("bias")):
            raise parts.unsupported(f"the tensor {key}")
