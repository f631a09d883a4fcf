"""Takes over the call of each stack of experts. The model's own code runs where that cannot."""

from collections.abc import Sequence
from functools import partial
from types import MethodType
from typing import Any

import torch

from offload.experts.layer import ExpertLayer, Steps
from offload.models.expert_survey import Calling, ExpertModule, activate
from offload.models.handle import Handle, needs_dispatcher
from offload.models.lookahead import EarlyRouter
from offload.models.store import Store


def take_over(found: Sequence[tuple[ExpertModule, ExpertLayer]], store: Store) -> None:
    calls = [_Call(each, layer, store) for each, layer in found if each.stacks]
    modules = [each.module for each, _ in found if each.stacks]
    for place, (call, module) in enumerate(zip(calls, modules, strict=True)):
        call.following = calls[place + 1 :][:4]
        # A function, not a method of ours: a deep copy of the model then binds it to the copy.
        module.forward = MethodType(_as_function(call), module)


def _as_function(call: "_Call") -> Any:
    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        out = None if kwargs else call.run(module, args)
        return type(module).forward(module, *args, **kwargs) if out is None else out

    return forward


class _Call:
    """Holds no module, so that the model can be collected."""

    def __init__(self, found: ExpertModule, layer: ExpertLayer, store: Store) -> None:
        self.layer, self._store, self._calling = layer, store, found.calling
        self._stacks = [(n, each.contents.weight, each.view_of) for n, each in found.stacks.items()]
        self.router = EarlyRouter(found)
        self.following: list[_Call] = []

    def run(self, module: Any, args: tuple[Any, ...]) -> torch.Tensor | None:
        is_batched = self._calling is Calling.BATCHED
        if len(args) != (1 if is_batched else 3) or not self._applies(module, args):
            return None
        x, steps = args[0], self._steps(module, args[0].device)
        if is_batched:
            return self._run_batched(x, steps)
        _, chosen, weights = args
        if chosen.ndim != 2 or chosen.shape != weights.shape or len(chosen) != len(x):
            return None
        lookahead = []
        if depth := self._store.expert_depth:
            if not self.router.is_calibrated:
                self.router.calibrate(x, chosen)
            for later in self.following[:depth]:
                if (guess := later.router.guess(self.router, x)) is None:
                    break
                lookahead.append((later.layer, guess))
        return self._store.run_experts(self.layer, steps, x, chosen, weights, lookahead)

    def _applies(self, module: Any, args: tuple[Any, ...]) -> bool:
        """Not to gradients or autocast, nor to a weight that was changed or replaced."""
        x, shape, parameters = args[0], self.layer.shape, module._parameters
        if any(type(each) is not torch.Tensor or each.device != x.device for each in args):
            return False
        assert shape is not None
        if x.ndim != 2 or x.shape[1] != shape.up.inputs or not all(each.numel() for each in args):
            return False
        handles = [parameters.get(name) for name, _, _ in self._stacks]
        for handle, (_, weight, layout) in zip(handles, self._stacks, strict=True):
            if type(handle) is not Handle or handle.contents.weight is not weight:
                return False
            if handle.view_of != layout or handle.contents.device != x.device:
                return False
        is_same_dtype = handles[0].contents.dtype is x.dtype
        return is_same_dtype and not needs_dispatcher((*args, *handles))

    def _steps(self, module: Any, device: torch.device) -> Steps:
        """The module's own small weights lie on its device, wherever the values do."""
        calling = self._calling

        def at_home(values: torch.Tensor) -> torch.Tensor:
            return activate(module, calling, values.to(device)).to(values.device)

        has_norm = getattr(module, "has_post_expert_norm", False)
        return Steps(at_home, partial(_normalise, module, device) if has_norm else None)

    def _run_batched(self, x: torch.Tensor, steps: Steps) -> torch.Tensor:
        """A row of zeros gives zeros, so only the others are run."""
        out, rows = torch.zeros_like(x), x.any(dim=1).nonzero()
        if len(rows):
            chosen = rows // (len(x) // len(self.layer.experts))
            weights = torch.ones_like(chosen, dtype=torch.float32)
            found = self._store.run_experts(self.layer, steps, x[rows[:, 0]], chosen, weights, ())
            out.index_copy_(0, rows[:, 0], found)
        return out


def _normalise(module: Any, device: torch.device, values: torch.Tensor, index: int) -> torch.Tensor:
    indices = torch.full((len(values),), index, device=device)
    return module._apply_post_expert_norm(values.to(device), indices).to(values.device)
