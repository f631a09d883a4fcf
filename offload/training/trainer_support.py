"""Keeps the budget while transformers' Trainer resumes. It would read all of `optimizer.pt`."""

import functools
import sys
from typing import Any

import torch
from torch.utils.serialization import config

from offload.memory.pages import Role
from offload.models.handle import Handle
from offload.models.runtime import find_runtimes

_LOADS = "_load_optimizer_and_scheduler"


def support_trainer(*_: object) -> None:
    """A hook for `load_state_dict`, which a Trainer calls before it loads the optimizer."""
    trainer = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    if (load := getattr(trainer, _LOADS, None)) is None or hasattr(load, "maps_files"):
        return

    @functools.wraps(load)
    def load_mapped(self: Any, *args: Any, **kwargs: Any) -> None:
        if not find_runtimes(self.model):
            return load(self, *args, **kwargs)
        with config.patch({"load.mmap": True}):  # type: ignore[attr-defined]
            load(self, *args, **kwargs)
        return _page_state(self.optimizer)

    vars(load_mapped)["maps_files"] = True
    setattr(trainer, _LOADS, load_mapped)


def _page_state(optimizer: Any) -> None:
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if not isinstance(value, torch.Tensor) or isinstance(value, Handle):
                continue
            is_like = value.shape == parameter.shape and value.is_floating_point()
            if isinstance(parameter, Handle) and parameter.is_whole and is_like:
                parameter.paged()
                state[name] = parameter.zeros(Role.MOMENTS, value.dtype).copy_(value)
            else:  # the file may be replaced by a later save
                state[name] = value.clone()
