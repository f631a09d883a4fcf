"""What must stay as it is for a recording to hold, and what rules one out from the start."""

import sys
from itertools import chain
from operator import is_
from typing import Any

import torch
from transformers import PreTrainedConfig

from offload.integrations.hooks import has_users_hooks, is_patched
from offload.layers.peft_layers import is_from_peft, is_fusable, settings_of
from offload.tensor.offloaded import OffloadedTensor


def find_obstacle(block: torch.nn.Module) -> str | None:
    """Returns why the block cannot be recorded, or None."""
    for path, module in block.named_modules():
        if is_from_peft(module):
            if not is_fusable(module):
                return f"{path} has an adapter that is not plain LoRA on a matmul"
        elif is_patched(module):
            return f"{path or 'it'} runs code that is not the model's own"
        if path and has_users_hooks(module):  # the block's own run around it
            return f"{path} has a hook"
    return None


class Guard:
    """Notices changes to a block's attributes, parameters, hooks, config and classes' code."""

    def __init__(self, block: torch.nn.Module) -> None:
        self._modules = modules = list(block.modules())
        inner = modules[1:]
        self._hooks = [d for e in inner for d in (e._forward_hooks, e._forward_pre_hooks)]
        self._hook_count = sum(map(len, self._hooks))
        configs = {
            id(c): c for e in modules if isinstance(c := vars(e).get("config"), PreTrainedConfig)
        }
        classes = {base for each in modules for base in type(each).__mro__[:-2]}
        sources = {sys.modules.get(each.__module__) for each in classes} - {None}
        self._tables: list[Any] = [
            *self._hooks,
            *(table for e in modules for table in (vars(e), e._parameters, e._buffers, e._modules)),
            *map(vars, (*configs.values(), *classes, *sources)),
        ]
        nested = [value for config in configs.values() for value in vars(config).values()]
        for value in nested:
            nested += value.values() if type(value) is dict else ()
        self._tables += [each for each in nested if type(each) is dict]
        self._lists = [each for each in nested if type(each) is list]
        tensors = [*block.parameters(), *block.buffers()]
        self._offloaded_tensors = [each for each in tensors if isinstance(each, OffloadedTensor)]
        self._plain = [each for each in tensors if not isinstance(each, OffloadedTensor)]
        self._adapted = [each for each in modules if is_from_peft(each) and is_fusable(each)]
        self._settings = list(map(settings_of, self._adapted))
        self._objects, self._numbers = list(self._find_objects()), self._find_numbers()
        self._addresses = list(map(torch.Tensor.data_ptr, self._plain))

    def seems_to_hold(self) -> bool:
        """Checks only addresses, hooks and adapters, which is quick enough for every token."""
        if list(map(settings_of, self._adapted)) != self._settings:
            return False
        is_in_place = list(map(torch.Tensor.data_ptr, self._plain)) == self._addresses
        return is_in_place and sum(map(len, self._hooks)) == self._hook_count

    def holds(self) -> bool:
        is_same = self.seems_to_hold() and self._find_numbers() == self._numbers
        return is_same and all(map(is_, self._find_objects(), self._objects))

    def _find_objects(self) -> Any:
        values = chain.from_iterable([table.values() for table in self._tables] + self._lists)
        storages = [each.offloaded_storage for each in self._offloaded_tensors]
        return chain(values, map(type, self._modules), storages)

    def _find_numbers(self) -> list[int]:
        changes = [each.offloaded_storage.is_changed for each in self._offloaded_tensors]
        return [*map(len, self._tables), *map(len, self._lists), *changes]
