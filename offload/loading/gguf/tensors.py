"""Makes a model's offloaded tensors from a GGUF file's, matched by name and with the converter's
changes undone. Nothing is read or expanded."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from offload.base.errors import CheckpointError
from offload.loading.gguf.families import Change, family_of
from offload.loading.gguf.metadata import Metadata
from offload.loading.gguf.names import (
    JOINED_IN_FILE,
    LAYER_NAMES,
    MLP_SYNONYM,
    OUTER_NAMES,
    ROTARY_TENSORS,
    SPLIT_IN_FILE,
)
from offload.loading.rearranged import latent_projection, rearranged
from offload.storage.assembly import Order, reordered, rows_of
from offload.storage.files import StoredTensor
from offload.tensor.context import TensorContext
from offload.tensor.offloaded import OffloadedTensor

_IN_LAYER = re.compile(r"(?:^|\.)(?:layers|h)\.(\d+)\.(.+)")
_IN_BLOCK = re.compile(r"blk\.(\d+)\.")
_NAME = re.compile(r"(blk\.\d+\.|)(.*?)(\.weight|\.bias|)")


class Wanted(NamedTuple):
    """One of the model's tensors, and what the file has for it."""

    leaf: str  # the part of its name in the file that gives its role, such as attn_q
    shape: tuple[int, ...]
    is_transposed: bool  # whether the model's layout is the transpose of the file's
    parts: list[StoredTensor]


class KeepStoredWeights(TorchFunctionMode):
    """Stops a model's initialisation from clearing part of a weight that the file has.

    transformers' Youtu clears the padding token's embedding after loading it. Its head is tied, so
    that token's logit would always be 0, and a file often names its end token for padding.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.zero_ and isinstance(args[0], OffloadedTensor):
            return args[0]
        return func(*args, **(kwargs or {}))


def match_tensors(metadata: Metadata, model: Any) -> dict[str, Wanted]:
    """Pairs each tensor of a meta-device model with the file's. One left over is an error."""
    stored, own = dict(metadata.tensors), model.state_dict()
    if "blk.0.ffn_down.0.weight" in stored:
        raise CheckpointError(
            f"{metadata.name} has a tensor for each expert, as llama.cpp wrote them until 2024. "
            "Use a newer GGUF of the model."
        )
    shapes = {name: tuple(tensor.shape) for name, tensor in own.items()}
    other_names = _other_names(metadata)
    candidates = {name: [*_names_for(name), *other_names(name)] for name in own}
    _separate(stored, {each: shapes[name] for name, found in candidates.items() for each in found})
    wanted = {}
    for name, found in candidates.items():
        module = model.get_submodule(name.rpartition(".")[0])
        is_turned = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
        is_matrix = len(shapes[name]) == (2 if isinstance(module, Conv1D) else 3)
        for block, leaf, suffix in map(_split_name, found):
            ways = [
                [block + each + suffix for each in way]
                for way in ([leaf], SPLIT_IN_FILE.get(leaf, [leaf]))
            ]
            if way := next((way for way in ways if stored.keys() >= set(way)), None):
                parts = [stored.pop(each) for each in way]
                wanted[name] = Wanted(leaf, shapes[name], is_turned and is_matrix, parts)
                break
    for name in stored:
        if not _is_unused(name, metadata):
            raise CheckpointError(
                f"{metadata.name} has the tensor {name!r}, for which {type(model).__name__} has no "
                "place. Without it the answers would be wrong."
            )
    return wanted


def _is_unused(name: str, metadata: Metadata) -> bool:
    """Whether the model rightly has no place for this tensor of the file."""
    block = _IN_BLOCK.match(name)
    is_predictor = block and metadata.layers <= int(block[1]) < metadata["block_count"]
    if is_predictor or name in ROTARY_TENSORS:  # A predictor's layer only predicts further tokens.
        return True
    # The last layers may take the keys and values of earlier ones, and leave their own unused.
    first = metadata.layers - metadata.get("attention.shared_kv_layers", 0)
    match = re.fullmatch(r"blk\.(\d+)\.attn_(k|v|k_norm)\.weight", name)
    return match is not None and int(match[1]) >= first


def make_tensors(
    wanted: dict[str, Wanted], changes: Change, config: Any, context: TensorContext
) -> dict[str, torch.Tensor]:
    """Returns the state dict, while the context is recording. A tensor of the wrong shape is passed
    on as it is, for transformers to report."""
    tensors = {}
    for name, each in wanted.items():
        count, expected = sum(math.prod(part.shape) for part in each.parts), math.prod(each.shape)
        if count == expected and _have_shape(each):
            tensor = _undo_values(name, each, changes, _undo_order(each, changes, config, context))
            tensor = tensor.transpose(-1, -2) if each.is_transposed else tensor
            tensors[name] = tensor.view(each.shape) if tensor.shape != each.shape else tensor
        else:
            tensors[name] = OffloadedTensor.of(context, each.parts[0])
    return tensors


def _have_shape(wanted: Wanted) -> bool:
    """Whether the stored parts make up the wanted shape, axes of size 1 aside."""
    first, shape = wanted.parts[0].shape, [*wanted.shape]
    if wanted.leaf == "attn_kv_b" and len(wanted.parts) > 1:
        keys, values = (part.shape for part in wanted.parts)
        return len(keys) == len(values) == 3 and keys[:2] == values[::2] == (keys[0], shape[1])
    if wanted.is_transposed:
        shape[-2:] = shape[:-3:-1]
    if wanted.leaf == "ffn_gate_up_exps":
        shape[1] //= len(wanted.parts)
        return all(part.shape == tuple(shape) for part in wanted.parts)
    if len(wanted.parts) > 1:
        return all(part.shape[1:] == wanted.shape[1:] for part in wanted.parts)
    return [size for size in first if size != 1] == [size for size in shape if size != 1]


def _split_name(name: str) -> tuple[str, ...]:
    return cast(re.Match[str], _NAME.fullmatch(name)).groups()


def _names_for(name: str) -> Iterator[str]:
    _, stem, suffix = _split_name(name.replace(MLP_SYNONYM, "mlp"))
    if layer := _IN_LAYER.search(stem):
        yield from (f"blk.{layer[1]}.{e}{suffix}" for e in LAYER_NAMES.get(layer[2], ()))
    else:
        yield from (e + suffix for e in OUTER_NAMES.get(stem.rpartition(".")[2], ()))


def _other_names(metadata: Metadata) -> Callable[[str], list[str]]:
    """Returns the gguf package's lookup of names, for an architecture that needs a config."""
    if family_of(metadata).model_type:
        return lambda _: []
    try:
        import gguf
    except ImportError:
        raise CheckpointError(f"{metadata.name} needs `pip install gguf`.") from None
    known = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    if metadata.architecture not in known:
        return lambda _: []
    names = gguf.get_tensor_name_map(known[metadata.architecture], metadata.layers)
    return lambda name: [*filter(None, [names.get_name(name, try_suffixes=(".weight", ".bias"))])]


def _separate(stored: dict[str, StoredTensor], shapes: dict[str, tuple[int, ...]]) -> None:
    """Cuts up what the file joins and the model does not."""
    for name in [name for name in stored if name not in shapes]:
        block, leaf, suffix = _split_name(name)
        names = [block + each + suffix for each in JOINED_IN_FILE.get(leaf, ())]
        sizes = [shapes[each][0] for each in names if each in shapes]
        if names and len(sizes) == len(names) and sum(sizes) == stored[name].shape[0]:
            whole, start = stored.pop(name), 0
            for each, size in zip(names, sizes, strict=True):
                stored[each], start = rows_of(whole, range(start, start + size)), start + size


def _undo_order(
    wanted: Wanted, changes: Change, config: Any, context: TensorContext
) -> torch.Tensor:
    leaf, parts, first = wanted.leaf, wanted.parts, wanted.parts[0]
    tensors = [OffloadedTensor.of(context, each) for each in parts]
    if Change.ROTARY_PAIRS in changes and leaf in ("attn_q", "attn_k"):
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        order = partial(_interleaved_rows, size // 2, 2)
        stored = reordered(parts, first.shape, order, size, math.prod(first.shape[1:]))
        return OffloadedTensor.of(context, stored)
    if leaf == "ffn_gate_up_exps" and len(parts) == 2:
        if Change.SPLIT_GATED_EXPERTS not in changes:
            return torch.cat(cast(list[torch.Tensor], tensors), 1)
        if first.encoding is not parts[-1].encoding:
            return torch.stack(cast(list[torch.Tensor], tensors), 2).flatten(1, 2)
        shape = (first.shape[0], 2 * first.shape[1], *first.shape[2:])
        in_turn: Order = lambda rows: (rows % 2 << 40) + rows // 2  # noqa: E731
        stored = reordered(parts, shape, in_turn, 2, math.prod(shape[2:]))
        return OffloadedTensor.of(context, stored)
    if leaf in ("ffn_gate_up", "ffn_gate_up_shexp") and len(parts) == 2:
        return rearranged(tensors)
    if leaf == "attn_kv_b" and len(parts) == 2:
        return latent_projection(*tensors)
    if leaf == "ssm_in" and len(parts) == 2:
        return rearranged(tensors, rows=partial(_by_key_head, config))
    is_tiled = Change.TILED_VALUE_HEADS in changes
    if is_tiled and (order_of := _value_order(leaf, first.shape, config)):
        if leaf == "ssm_out":
            return rearranged(tensors, columns=lambda: order_of().argsort())
        return rearranged(tensors, rows=order_of)
    return tensors[0]


def _undo_values(name: str, wanted: Wanted, changes: Change, tensor: torch.Tensor) -> torch.Tensor:
    if wanted.leaf == "ssm_a":
        return tensor.neg().log()
    is_shifted = wanted.leaf.endswith("norm") and wanted.leaf != "ssm_norm" and "bias" not in name
    return tensor - 1 if is_shifted and Change.NORMS_PLUS_ONE in changes else tensor


def _interleaved_rows(count: int, ways: int, rows: Any) -> Any:
    """Returns where each row is stored, if `ways` runs of `count` rows are interleaved."""
    within = rows % (count * ways)
    return rows - within + within % count * ways + within // count


def _value_order(
    leaf: str, shape: tuple[int, ...], config: Any
) -> Callable[[], torch.Tensor] | None:
    """Returns a function that gives each row's or column's stored index. Value heads come last."""
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    sizes = dict.fromkeys(("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"), 1)
    head_size = config.linear_value_head_dim
    sizes |= dict.fromkeys(("attn_qkv", "attn_gate", "ssm_conv1d", "ssm_out"), head_size)
    if keys == values or leaf not in sizes:
        return None

    def order() -> torch.Tensor:
        places = torch.arange(shape[1 if leaf == "ssm_out" else 0], device="cpu")
        others, own = places.split([len(places) - values * sizes[leaf], values * sizes[leaf]])
        return torch.cat([others, own.view(-1, keys, sizes[leaf]).transpose(0, 1).flatten()])

    return order


def _by_key_head(config: Any) -> torch.Tensor:
    """Returns the order that puts each key head's query, key, value and gate rows together."""
    heads = config.linear_num_key_heads
    sizes = [heads * config.linear_key_head_dim] * 2
    sizes += [config.linear_num_value_heads * config.linear_value_head_dim] * 2
    runs = torch.arange(sum(sizes), device="cpu").split(sizes)
    return torch.cat([run.view(heads, -1) for run in runs], 1).flatten()
