"""Reads the config of NVIDIA's Model Optimizer, from config.json or hf_quant_config.json."""

import json
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from offload.base.errors import CheckpointError, one_line
from offload.storage.folder import Folder
from offload.storage.scaled.by_input import join_stack_by_input
from offload.storage.scaled.floats import MX_BLOCK, NVFP4_GROUP
from offload.storage.scaled.parts import Parts
from offload.storage.scaled.schemes import Scheme, SchemesOf, join_by_scheme
from offload.storage.scaled.settings import Keys, Settings, text_of
from offload.storage.scaled.tiles import BY_ROW, BY_TENSOR

_FILENAME = "hf_quant_config.json"
_MIXED = "mixed_precision"
# Algorithms that share a scheme differ only in how they round activations.
_SCHEMES = {
    "fp8": Scheme(True, 8, BY_TENSOR),
    "fp8_per_channel_per_token": Scheme(True, 8, BY_ROW),
    **dict.fromkeys(("fp8_pb_wo", "fp8_block_scales"), Scheme(True, 8, (128, 128))),
    "mxfp8": Scheme(True, 8, (1, MX_BLOCK)),
    "w8a16": Scheme(False, 8, BY_ROW),
    **dict.fromkeys(("nvfp4", "w4a16_nvfp4", "w4a8_nvfp4_fp8"), Scheme(True, 4, (1, NVFP4_GROUP))),
    **dict.fromkeys(("mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"), Scheme(True, 4, (1, MX_BLOCK))),
}
_LAYER = Keys("quant_algo group_size")


def with_own_file(folder: Folder, given: dict[str, Any] | None) -> dict[str, Any] | None:
    """Returns the settings of config.json, over those of hf_quant_config.json. Older releases
    wrote only that file, and some later ones left the list of layers out of config.json."""
    if (path := folder.fetch(_FILENAME)) is None:
        return given
    try:
        found = json.loads(path.read_bytes())
        if not isinstance(found, dict):
            raise ValueError("it is not a JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(
            f"Cannot read {path}: {one_line(error)}. Download it again."
        ) from error
    return {"quant_method": "modelopt", **_flat(found), **_flat(given or {})}


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(inner := config.get("quantization"), dict):
        return config
    return {key: value for key, value in config.items() if key != "quantization"} | inner


def join_modelopt(parts: Parts, settings: Settings) -> None:
    schemes_of = _schemes(parts, settings)
    for key in parts.prefixes("_weight_scale"):
        join_stack_by_input(parts, key, schemes_of)
    join_by_scheme(parts, schemes_of)


def _schemes(parts: Parts, settings: Settings) -> SchemesOf:
    common = settings.common
    if text_of(common.get("quant_algo")) != _MIXED:
        only = [_scheme(parts, common)] if common.get("quant_algo") else []
        return lambda _: only
    layers, by_name = settings.section(common, "quantized_layers"), {}
    for name in layers:
        place, layer = f" for {name[:100]}", settings.section(layers, name)
        by_name[name] = _scheme(parts, layer, place)
        settings.check(layer, _LAYER, place)
    everything = list(dict.fromkeys(by_name.values()))

    def schemes_of(module: str) -> Sequence[Scheme]:
        """One entry may stand for all the experts of a layer."""
        names = accumulate(module.split("."), "{}.{}".format)
        return [by_name[name] for name in names if name in by_name][-1:] or everything

    return schemes_of


def _scheme(parts: Parts, settings: Mapping[str, Any], place: str = "") -> Scheme:
    algorithm, size = settings.get("quant_algo"), settings.get("group_size")
    if (scheme := _SCHEMES.get(text_of(algorithm))) is None:
        raise parts.unsupported(f"ModelOpt's {str(algorithm)[:40]}{place}")
    height, width = scheme.tile
    if size is None or width is None:
        return scheme
    if type(size) is not int or size <= 0:
        raise parts.unsupported(f"group_size={repr(size)[:40]}{place}")
    return scheme._replace(tile=(1 if height == 1 else size, size))
