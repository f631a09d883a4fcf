"""AdamW whose large tensors are paged, and updated just before their next use."""

import logging
import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import torch

from offload.base.errors import UsageError
from offload.base.interrupts import uninterrupted
from offload.kernels.adamw import AdamStep, sum_of_squares, update
from offload.memory.page import Access, Role
from offload.memory.paged_array import Chore, PagedArray, settle_all
from offload.models.contents import Contents
from offload.models.gradients import gradient_of, make_trainable
from offload.models.handle import Handle

MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamW(torch.optim.Optimizer):
    """Makes the updates of `torch.optim.AdamW`, on float32 master weights.

    Args:
        params: A model, whose trained parameters it takes, or parameters, or groups of them.
        max_grad_norm: Clips the gradient of all groups together, as `clip_grad_norm_` does.

    Attributes:
        grad_norm: Of the latest step, before clipping.
        skipped_steps: Those whose gradient was not finite. They change nothing.
    """

    def __init__(
        self,
        params: torch.nn.Module | Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        max_grad_norm: float | None = None,
    ) -> None:
        if isinstance(params, torch.nn.Module):
            params = [each for each in params.parameters() if each.requires_grad]
            if not params:
                raise UsageError("This model has nothing to train. Load it with train=True.")
        for name, value in (("lr", lr), ("eps", eps), ("weight_decay", weight_decay)):
            if not 0 <= value < math.inf:
                raise UsageError(f"{name} must be a number of zero or more, not {value!r}.")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise UsageError(f"betas must be two numbers from 0 to below 1, not {betas!r}.")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise UsageError(f"max_grad_norm must be above zero or None, not {max_grad_norm!r}.")
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )
        self.max_grad_norm = max_grad_norm
        self.grad_norm: float | None = None
        self.skipped_steps = 0

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        groups = [(g, p) for g in self.param_groups for p in g["params"] if p.grad is not None]
        if not (groups or any(p.requires_grad for g in self.param_groups for p in g["params"])):
            raise UsageError(
                "All of this optimizer's parameters are frozen. With PEFT, call get_peft_model "
                "first, and make the optimizer from what it gives."
            )
        with torch.no_grad(), uninterrupted():
            self._step(groups)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes `torch.optim.AdamW`'s. torch's own would round it to the model's dtype."""
        saved, old = state_dict["state"], self.state
        if any(
            group.get("amsgrad") or group.get("maximize") for group in state_dict["param_groups"]
        ):
            raise UsageError("offload.AdamW has no amsgrad and no maximize.")
        super().load_state_dict(state_dict | {"state": {}})
        self.state = old
        numbers = (number for group in state_dict["param_groups"] for number in group["params"])
        parameters = (each for group in self.param_groups for each in group["params"])
        with torch.no_grad():
            for number, parameter in zip(numbers, parameters, strict=True):
                if not (given := saved.get(number)):
                    self.state.pop(parameter, None)
                    continue
                for name, own in self.state_of(parameter).items():
                    if name in given and given[name] is not own:
                        own.copy_(torch.as_tensor(given[name]))

    def state_of(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        """It has a `master` unless the parameter is one itself."""
        state = self.state[parameter]
        state.setdefault("step", torch.zeros((), dtype=torch.float32, device="cpu"))
        if isinstance(parameter, Handle):
            make_trainable(parameter)
            make: Any = partial(parameter.zeros, Role.MOMENTS, torch.float32)
        else:
            wide = torch.promote_types(parameter.dtype, torch.float32)
            make = partial(parameter.new_zeros, parameter.shape, dtype=wide)
        state |= {name: make() for name in MOMENTS if name not in state}
        if parameter.itemsize < 4:
            state["master"] = _master(parameter, state.get("master"))
        return state

    def _step(self, groups: list[tuple[dict[str, Any], torch.Tensor]]) -> None:
        paged = [each for _, each in groups if isinstance(each, Handle)]
        for each in paged:
            make_trainable(each)
            gradient_of(each)
        settle_all([each.paged() for each in paged])
        squares = [_sum_of_squares(cast(torch.Tensor, each.grad)) for _, each in groups]
        self.grad_norm = norm = math.sqrt(sum(map(float, squares)))
        if not math.isfinite(norm):
            self.skipped_steps += 1
            logging.getLogger("offload").warning(
                f"The gradient's norm is {norm}, so this step is skipped ({self.skipped_steps} so "
                "far). If that goes on, lower the learning rate."
            )
            return
        clip = min(1.0, self.max_grad_norm / (norm + 1e-6)) if self.max_grad_norm else 1.0
        states = [self.state_of(each) for _, each in groups]  # first, since it may be refused
        for (group, parameter), state in zip(groups, states, strict=True):
            state["step"] += 1
            settings = float(group["lr"]), group["betas"], group["eps"], group["weight_decay"]
            step = AdamStep.of(int(state["step"]), *settings)._replace(gradient_scale=clip)
            tensors = cast(torch.Tensor, parameter.grad), *(state[name] for name in MOMENTS)
            if isinstance(parameter, Handle):
                others = [cast(Handle, each).paged() for each in tensors]
                step = step._replace(gradient_scale=clip * others[0].factor)
                parameter.paged().defer(Chore(partial(_update_page, step, others), others))
            else:
                master = state.get("master", parameter)
                update(step, master, _dense(tensors[0]).to(master.dtype), *tensors[1:])
                parameter.copy_(master)  # which autograd notices, as it must


def _update_page(step: AdamStep, others: list[PagedArray], weights: PagedArray, index: int) -> None:
    gradient, first, second = others
    device = first.device_of(index)
    with ExitStack() as leases:
        pages = [
            leases.enter_context(
                each.lease_as_is(index, Access.READ if each is gradient else Access.UPDATE, device)
            )
            for each in (weights, gradient, first, second)
        ]
        update(step, *pages)


def _master(parameter: torch.Tensor, old: torch.Tensor | None) -> torch.Tensor:
    if isinstance(parameter, Handle):
        contents = Contents(parameter.contents.store, None, torch.float32, parameter.device)
        contents.pages = parameter.paged()
        return Handle(contents, parameter.view_of)
    wide = parameter.detach().float()
    # The parameter may have been set since the last step.
    return wide if old is None else torch.where(old.to(parameter.dtype) == parameter, old, wide)


def _sum_of_squares(gradient: torch.Tensor) -> float | torch.Tensor:
    if isinstance(gradient, Handle):
        return gradient.paged().sum_of_squares()
    return sum_of_squares(_dense(gradient))


def _dense(gradient: Any) -> torch.Tensor:
    return gradient.to_dense() if gradient.is_sparse else gradient
