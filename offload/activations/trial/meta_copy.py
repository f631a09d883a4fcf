"""A copy of a model's decoder that has no data, and only one layer of each kind."""

import copy
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from offload.activations.trial.allocations import META
from offload.integrations.attention_names import (
    AttentionBackend,
    attention_name,
    looks_attention_up,
    set_attention_name,
)
from offload.integrations.blocks import find_blocks

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_COPIED = (dict, list, tuple, set, torch.Tensor, PreTrainedConfig)  # Other attributes are shared.


@torch.inference_mode(False)
def make_meta_copy(model: Any, experts: Collection[nn.Module]) -> Any:
    """Returns the copy, without users' hooks and patches. Layers that are alike become one module.
    Attention and these `experts`, which offload runs itself, allocate only their results."""
    decoder = model.get_decoder()
    decoder = decoder if find_blocks(decoder) else model.base_model  # Some call their head so.
    memo: dict[int, Any] = {id(each): _Experts() for each in experts}
    blocks, firsts = find_blocks(decoder), dict[Hashable, nn.Module]()
    first_of = {each: firsts.setdefault(_kind_of(each, experts), each) for each in blocks}
    skipped = {*experts, *(each for each in blocks if first_of[each] is not each)}
    for module in _modules_of(decoder, skipped):
        state = vars(module)
        memo |= {id(state[name]): OrderedDict() for name in _HOOKS}
        if "forward" in state:
            memo[id(state["forward"])] = pass_through
        held = (*module._parameters.values(), *module._buffers.values(), *state.values())
        memo |= {id(each): _without_data(each) for each in held if torch.is_tensor(each)}
        for value in state.values():  # Such as a lock or an open file, which cannot be copied.
            if not isinstance(value, _COPIED) and not callable(value):
                memo.setdefault(id(value), value)
    for block in blocks:
        memo[id(block)] = copy.deepcopy(first_of[block], memo)
    meta_copy = copy.deepcopy(decoder, memo)
    for module in meta_copy.modules():
        vars(module).pop("forward", None)
        if looks_attention_up(module) and isinstance(vars(module).get("config"), PreTrainedConfig):
            module.config = copy.copy(module.config)  # The masks are still made as before.
            name, aliases = attention_name(module.config), _BACKEND.aliases
            set_attention_name(module.config, aliases.get(name, aliases["sdpa"]))
    _BACKEND.register_for(meta_copy)
    return meta_copy


def pass_through(hidden: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    """The forward of a module whose insides are not to be counted."""
    return hidden.clone()


def _modules_of(module: nn.Module, skipped: Collection[nn.Module]) -> Iterator[nn.Module]:
    if module not in skipped:
        yield module
        for child in module.children():
            yield from _modules_of(child, skipped)


def _without_data(tensor: torch.Tensor) -> torch.Tensor:
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device=META)
    return nn.Parameter(empty, requires_grad=False) if isinstance(tensor, nn.Parameter) else empty


def _kind_of(block: nn.Module, experts: Collection[nn.Module]) -> tuple[Any, ...]:
    """Numbers are left out, since each layer has its own index and may have its own scale."""
    return tuple(
        (
            type(module),
            *(e if isinstance(e, bool | str) else type(e) for e in vars(module).values()),
            *(each.shape for each in module.parameters(recurse=False)),
        )
        for module in _modules_of(block, experts)
    )


class _Experts(nn.Module):
    def forward(self, hidden: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return pass_through(hidden)


class _Attention(torch.autograd.Function):
    """Keeps for its backward what a fused kernel does."""

    @staticmethod
    def forward(context: Any, query: Any, keys: Any, values: Any) -> Any:
        batch, heads, length, _ = query.shape
        result = query.new_empty(batch, length, heads, values.shape[-1])
        context.save_for_backward(query, keys, values, result)
        return result

    @staticmethod
    def backward(context: Any, _: Any) -> Any:
        return tuple(map(torch.empty_like, context.saved_tensors[:3]))


def _attend(name: str, module: Any, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> Any:
    return _Attention.apply(query, key, value), None


_BACKEND = AttentionBackend("dataless", _attend)
