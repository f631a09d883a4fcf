"""The methods fp8, mxfp8 and mxfp4, as DeepSeek, Qwen, MiniMax, Mistral and OpenAI publish them."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from offload.storage.files import StoredTensor
from offload.storage.scaled.floats import EXPONENTS, MX_BLOCK, NVFP4_GROUP, fp8, mxfp4
from offload.storage.scaled.parts import FLOATS, Parts
from offload.storage.scaled.schemes import Scheme, join_by_scheme
from offload.storage.scaled.settings import Settings, is_pair, text_of
from offload.storage.scaled.tiles import BY_ROW, BY_TENSOR, Tile, Tiles

_USUAL_TILE = (128, 128)  # transformers takes this if the config has no weight_block_size
_MX_TILE = (1, MX_BLOCK)
_NVFP4 = Scheme(True, 4, (1, NVFP4_GROUP))
_OVERALL_SCALES = ("weight_scale_2", "weight_global_scale")


def join_fp8(parts: Parts, settings: Settings) -> None:
    _named_tile(parts, settings.common)
    if settings.common.get("moe_quant_algo"):  # NVIDIA's DeepSeek-V4, and MiniMax-M3.1
        join_by_scheme(parts, lambda _: [_NVFP4], _OVERALL_SCALES)
    for key, tensor in list(parts.tensors.items()):
        if len(tensor.shape) < 2 or key not in parts.tensors:
            continue
        if tensor.encoding is torch.float8_e4m3fn:
            _join_fp8_weight(parts, settings, key)
        elif tensor.encoding is torch.int8 and _scale_name(parts, key) in parts.tensors:
            _join_fp4_weight(parts, settings, key)


def _scale_name(parts: Parts, key: str) -> str:
    module = key.removesuffix(".weight")
    names = f"{key}_scale_inv", f"{key}_scale", f"{module}.scale", f"{module}.qscale_weight"
    return next((each for each in names if each in parts.tensors), names[0])


def _join_fp8_weight(parts: Parts, settings: Settings, key: str) -> None:
    own, name = settings.of(key.removesuffix(".weight")), _scale_name(parts, key)
    has_exponents = settings.method == "mxfp8" or text_of(own.get("scale_fmt")) == "ue8m0"
    codes, scales = parts.take(key), parts.take(name, FLOATS + EXPONENTS * has_exponents)
    named = _named_tile(parts, own)
    allowed: list[Tile] = [named] if named else [BY_TENSOR, BY_ROW, _USUAL_TILE]
    if name == f"{key}_scale" and math.prod(scales.shape) == 1:
        # transformers stores an embedding so, even where the other weights have tiles.
        allowed.append(BY_TENSOR)
    if scales.encoding in EXPONENTS:
        # MXFP8 needs no naming, and DeepSeek keeps its tables so among weights that have tiles.
        allowed.append(_MX_TILE)
    cuts = (Tiles.of(codes.shape, tile) for tile in allowed)
    if (tiles := next((each for each in cuts if each.fit(scales)), None)) is None:
        raise parts.misfit(name, f"the shape {list(scales.shape)}")
    # Under the same name, GPTQModel stores a divisor where the others store a factor.
    parts.tensors[key] = fp8(codes, scales, tiles, own.get("weight_scale_semantics") is not None)
    parts.drop(f"{key}_activation_scale")  # activations are not rounded to FP8 here


def _join_fp4_weight(parts: Parts, settings: Settings, key: str) -> None:
    """DeepSeek-V4's experts are MXFP4, in tensors of int8. Not every config says so."""
    if text_of(settings.common.get("expert_dtype") or "fp4") != "fp4":
        raise parts.misfit(key, "int8")
    codes, name = parts.take(key), _scale_name(parts, key)
    tiles = Tiles.of((*codes.shape[:-1], 2 * codes.shape[-1]), _MX_TILE)
    if not tiles.fit(exponents := parts.take(name, EXPONENTS)):
        raise parts.misfit(name, f"the shape {list(exponents.shape)}")
    parts.tensors[key] = mxfp4(codes, exponents, tiles)


def _named_tile(parts: Parts, settings: Mapping[str, Any]) -> Tile | None:
    if (tile := settings.get("weight_block_size")) is None:
        return None
    if not is_pair(tile) or tile[1] % 32:
        raise parts.unsupported(f"FP8 in blocks of {str(tile)[:40]}")
    return tile[0], tile[1]


def join_sharded_tables(parts: Parts) -> None:
    """Qwen4's table of n-grams is in FP8 shards with one scale, whatever its other weights are."""
    for table in parts.prefixes(".shard_0.weight"):
        if (name := f"{table}.weight_scale") not in parts.tensors:
            continue
        if math.prod((scale := parts.take(name, FLOATS)).shape) != 1:
            raise parts.misfit(name, f"the shape {list(scale.shape)}")
        for key in [each for each in parts.tensors if each.startswith(f"{table}.shard_")]:
            codes = parts.take(key, [torch.float8_e4m3fn], (-1, -1))
            parts.tensors[key] = fp8(codes, scale, Tiles.of(codes.shape, BY_TENSOR))


def join_mxfp4(parts: Parts, settings: Settings) -> None:
    """Joins each weight as a transposed view, which is how transformers multiplies by it."""
    for key in parts.prefixes("_blocks"):
        codes = parts.take(f"{key}_blocks", [torch.uint8], (-1, -1, -1, MX_BLOCK // 2))
        exponents = parts.take(f"{key}_scales", [torch.uint8], codes.shape[:3])
        experts, rows, length = *codes.shape[:2], MX_BLOCK * codes.shape[2]
        stored = mxfp4(codes, exponents, Tiles.of((experts, rows, length), _MX_TILE))
        shape, stride = (experts, length, rows), (rows * length, 1, length)
        parts.tensors[key] = StoredTensor(stored.extent, stored.encoding, shape, stride)
