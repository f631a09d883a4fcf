"""Telling a user's hooks from those that transformers leaves behind."""

from typing import Any

from torch.nn.modules import module as every_module


def has_users_hooks(module: Any) -> bool:
    """transformers' own do nothing unless a call asks for hidden states or the like."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(getattr(each, "__name__", None) != "output_capturing_hook" for each in hooks)


def has_global_hooks() -> bool:
    return bool(every_module._global_forward_hooks or every_module._global_forward_pre_hooks)
