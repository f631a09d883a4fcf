"""Notices each layer that PEFT makes, even if PEFT is imported after the model was loaded."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from offload.integrations.patching import Forward, replace_while_alive

_watchers = weakref.WeakKeyDictionary[Any, Callable[[nn.Module, nn.Module], None]]()


def watch_lora_layers(holder: object, on_new: Callable[[nn.Module, nn.Module], None]) -> None:
    """While `holder` is alive, calls `on_new` with each new LoRA layer and the module that it
    wraps, before the layer has any adapter. `on_new` must not refer to the holder."""
    _install_hook()
    _watchers[holder] = on_new


@functools.cache
def _install_hook() -> None:
    """The hook stays, since a finalizer could remove it while torch is going through its hooks."""
    register_module_module_registration_hook(_on_registration)


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name != "base_layer" or child is None or "base_layer" in parent._modules:
        return
    if (peft := sys.modules.get("peft")) and isinstance(parent, peft.tuners.lora.LoraLayer):
        for on_new in [*_watchers.values()]:
            on_new(parent, child)


def surround_adapter_cast(holder: object, replacement: Forward) -> None:
    """Stands `replacement` in for the function with which PEFT widens a new adapter to float32."""
    module = sys.modules["peft"].tuners.tuners_utils
    replace_while_alive(holder, module, "cast_adapter_dtype", replacement)
