"""Reads the config of compressed-tensors, which llm-compressor writes and Kimi is published in."""

from collections.abc import Mapping, Sequence
from typing import Any

from offload.storage.scaled.parts import Parts
from offload.storage.scaled.schemes import Scheme, join_by_scheme
from offload.storage.scaled.settings import Keys, Settings, is_pair, text_of
from offload.storage.scaled.tiles import BY_ROW, BY_TENSOR, Tile

_FORMATS = (
    *("dense", "mixed-precision", "naive-quantized", "int-quantized", "float-quantized"),
    *("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_GROUP = Keys("targets weights input_activations output_activations", {"format": _FORMATS})
_WEIGHTS = Keys(
    "group_size block_structure scale_dtype zp_dtype observer observer_kwargs",
    {
        "type": ("int", "float"),
        "num_bits": tuple(range(1, 9)),
        "symmetric": (True, False),
        "strategy": ("tensor", "channel", "group", "tensor_group", "block"),
        "dynamic": (False,),
        "actorder": (False, "weight", "static", True, "group", "dynamic"),
    },
)
# The other orders only changed how the codes were found.
_STORED_ORDERS = ("true", "group", "dynamic")
# Sparse weights that are stored densely just have many zeros.
_SPARSITY = Keys(
    "targets ignore global_sparsity sparsity_structure registry_requires_subclass",
    {"format": ("dense",)},
)
# A transform at these places was multiplied into the weights. Any other must run with the model.
_FOLDED = ("weight_input", "weight_output")


def join_compressed_tensors(parts: Parts, settings: Settings) -> None:
    common = settings.common
    settings.check({"format": common.get("format")}, _GROUP)
    sparsity = settings.section(common, "sparsity_config")
    settings.check(sparsity, _SPARSITY, " in sparsity_config")
    _refuse_running_transforms(parts, settings)
    groups = settings.section(common, "config_groups")
    by_target: dict[str, Scheme] = {}
    for name in groups:
        settings.check(group := settings.section(groups, name), _GROUP, f" in {name[:60]}")
        if weights := settings.section(group, "weights"):
            settings.check(weights, _WEIGHTS, f" for the weights of {name[:60]}")
            by_target |= dict.fromkeys(_targets(parts, group), _scheme(parts, weights))
    everything = list(dict.fromkeys(by_target.values()))
    patterns = [
        (settings.pattern(target.removeprefix("re:"), "the target"), by_target[target])
        for target in sorted(by_target)
        if target.startswith("re:") and len(everything) > 1
    ]

    def schemes_of(module: str) -> Sequence[Scheme]:
        """As in the library, a name comes before a pattern, and that before a class."""
        if module in by_target:
            return [by_target[module]]
        return [scheme for matches, scheme in patterns if matches(module)] or everything

    join_by_scheme(parts, schemes_of)


def _targets(parts: Parts, group: Mapping[str, Any]) -> list[str]:
    targets = group.get("targets")
    if not isinstance(targets, list) or not all(isinstance(each, str) for each in targets):
        raise parts.unsupported(f"targets={str(targets)[:60]}")
    return targets


def _scheme(parts: Parts, weights: Mapping[str, Any]) -> Scheme:
    """The defaults are the library's."""
    is_float, bits = text_of(weights.get("type")) == "float", int(weights.get("num_bits") or 8)
    is_symmetric = text_of(weights.get("symmetric")) != "false"
    is_reordered = text_of(weights.get("actorder")) in _STORED_ORDERS
    if is_float and bits not in (4, 8):
        raise parts.unsupported(f"floats of {bits} bits")
    if is_float and (is_reordered or not is_symmetric):
        raise parts.unsupported(f"floats with {'actorder' if is_reordered else 'zero points'}")
    return Scheme(is_float, bits, _tile(parts, weights), is_symmetric, is_reordered)


def _tile(parts: Parts, weights: Mapping[str, Any]) -> Tile:
    size, block = weights.get("group_size"), weights.get("block_structure")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy = text_of(weights.get("strategy") or implied)
    if strategy in ("tensor", "channel"):
        return BY_TENSOR if strategy == "tensor" else BY_ROW
    if strategy != "block":
        if type(size) is not int or size <= 0:
            raise parts.unsupported(f"group_size={repr(size)[:40]}")
        return 1, size
    if isinstance(block, str):  # old releases wrote "128x128"
        block = [int(each) if each.isdecimal() else each for each in block[:40].split("x")]
    if not is_pair(block):
        raise parts.unsupported(f"block_structure={str(block)[:40]}")
    return block[0], block[1]


def _refuse_running_transforms(parts: Parts, settings: Settings) -> None:
    config = settings.section(settings.common, "transform_config")
    settings.check(config, Keys("config_groups"), " in transform_config")
    for name in (groups := settings.section(config, "config_groups")):
        steps = (group := settings.section(groups, name)).get("apply") or []
        for step in steps if isinstance(steps, list) else [steps]:
            place = step.get("location") if isinstance(step, dict) else step
            if text_of(place) not in _FOLDED:
                transform = f"the {str(group.get('type'))[:40]} transform {name[:40]!r}"
                raise parts.unsupported(f"{transform}, which runs at {str(place)[:40]!r}")
