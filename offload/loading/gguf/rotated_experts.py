"""Experts whose stacks have a Hadamard rotation folded into them.

The kernels and the cache take a stack only as it is stored. So the stacks stay rotated, and
modules of our own rotate what they multiply.
"""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import linear

from offload.base.errors import CheckpointError
from offload.integrations.experts import GatedExperts
from offload.kernels.rotation import Rotation
from offload.loading.rearranged import unrotated
from offload.tensor.offloaded import OffloadedTensor

_STACKS = ("gate_up_proj", "down_proj")


class RotatedExperts(nn.Module):
    """Wraps transformers' module. It rotates `before` the first matmul, and `between` the two."""

    def __init__(self, original: Any, before: Rotation | None, between: Rotation | None) -> None:
        super().__init__()
        self.input_rotation, self._between = before, between
        self.experts = _RotatingGate(original, between) if between else original
        self.train(original.training)

    def forward(self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        rotated = self.input_rotation.apply(x) if self.input_rotation else x
        return self.experts(rotated, chosen, weights)

    def state_dict(self, *, destination: Any = None, prefix: str = "", **_: Any) -> Any:
        """Gives the weights that transformers' own module would have, so that they can be saved."""
        state = {} if destination is None else destination
        for name, rotation in zip(_STACKS, (self.input_rotation, self._between), strict=True):
            stack = getattr(self.experts, name).detach()
            if rotation:
                is_lazy = isinstance(stack, OffloadedTensor)
                stack = unrotated(stack, rotation) if is_lazy else rotation.undo(stack)
            state[prefix + name] = stack
        return state


class _RotatingGate(GatedExperts):
    """Takes the stacks and the activation of transformers' module, and rotates the gated values."""

    def __init__(self, original: Any, rotation: Rotation) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj = original.gate_up_proj, original.down_proj
        self.act_fn, self.config, self.gate_rotation = original.act_fn, original.config, rotation

    def forward(self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        out = torch.zeros_like(x)
        for index in chosen[chosen < len(self.down_proj)].unique().tolist():
            tokens, places = (chosen == index).nonzero(as_tuple=True)
            values = self.activate(linear(x[tokens], self.gate_up_proj[index]))
            values = linear(values, self.down_proj[index]) * weights[tokens, places, None]
            out.index_add_(0, tokens, values.to(out.dtype))
        return out

    def activate(self, values: torch.Tensor) -> torch.Tensor:
        return self.gate_rotation.apply(super().activate(values))


def rotate_experts(model: Any, rotations: dict[str, Rotation]) -> None:
    """Replaces each module that has one of these stacks, which are named as in the state dict."""
    for path in {name.rpartition(".")[0] for name in rotations}:
        module = model.get_submodule(path)
        if not GatedExperts.can_replace(module):
            raise CheckpointError(
                f"{model.name_or_path} has a Hadamard rotation in {path}, which offload cannot "
                f"follow in a {type(module).__name__}. Use another GGUF of the model."
            )
        before, between = (rotations.get(f"{path}.{name}") for name in _STACKS)
        model.set_submodule(path, RotatedExperts(module, before, between))
