"""What the optimizers share: their state, the gradient's norm, and a rank's part of the work."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch

from offload.base.errors import UsageError
from offload.base.interrupts import uninterrupted
from offload.engine.runtime import open_runtime_with
from offload.kernels.adamw import add_up, sum_of_squares
from offload.memory.paging.paged_array import apply_all_updates
from offload.tensor.gradients import gradient_of, make_trainable
from offload.tensor.offloaded import OffloadedTensor
from offload.training.needs import UpdateNeeds, announce_needs
from offload.training.optimizers.split import UpdateSplit
from offload.training.optimizers.state import Kind, master_of
from offload.training.optimizers.target import Target, dense
from offload.training.sharding import Shard

Parameters = torch.nn.Module | Iterable[Any]
Group = dict[str, Any]


class PagedOptimizer(torch.optim.Optimizer):
    """The base of offload's optimizers. A subclass gives a parameter's state and its update.

    Attributes:
        grad_norm: The norm of the latest step's gradient, before clipping.
        skipped_steps: How many steps changed nothing because their gradient was not finite.
    """

    def __init__(self, params: Parameters, defaults: Group, max_grad_norm: float | None) -> None:
        if isinstance(params, torch.nn.Module):
            params = trained_parameters(params)
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise UsageError(f"max_grad_norm must be above zero or None, not {max_grad_norm!r}.")
        self.max_grad_norm = max_grad_norm
        self.grad_norm: float | None = None
        self.skipped_steps = 0
        self.shard = Shard()
        self.split: UpdateSplit | None = None
        self._places: dict[torch.Tensor, tuple[int, int]] = {}  # each one's group and number
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        self._check_group(self.defaults | param_group)
        super().add_param_group(param_group)
        for parameter in param_group["params"]:
            self._places[parameter] = len(self.param_groups) - 1, len(self._places)
        self._announce_needs()

    def use_shard(self, shard: Shard) -> None:
        """Divides the parameters among the shard's ranks. Call it before the first step."""
        self.shard = shard
        shard.divide({each: self._state_bytes(each) for each in self._places})
        self._announce_needs()

    @property
    def state_bytes(self) -> int:
        """The bytes of the moments and projections on this rank."""
        return sum(self._state_bytes(each) for each in self._places if self.shard.owns(each))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._require_trained()
        with torch.no_grad(), uninterrupted():
            self._step([each for each in self._places if each.grad is not None])
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads the state in float32. torch's own method would round it to the model's dtype."""
        saved, old, name = state_dict["state"], self.state, type(self).__name__
        groups = state_dict["param_groups"]
        if any(group.get("amsgrad") or group.get("maximize") for group in groups):
            raise UsageError(f"offload.{name} has no amsgrad and no maximize.")
        numbers = [number for group in groups for number in group["params"]]
        for number, parameter in zip(numbers, self._places, strict=False):
            if saved.get(number) and not self._kinds_for(parameter).keys() <= saved[number].keys():
                raise UsageError(f"This state is another optimizer's, not offload.{name}'s.")
        self.apply_updates()
        super().load_state_dict(state_dict | {"state": {}})
        self.state = old
        with torch.no_grad():
            for number, parameter in zip(numbers, self._places, strict=True):
                if not (given := saved.get(number)):
                    self.state.pop(parameter, None)
                    continue
                for key, own in self.state_of(parameter).items():
                    if key in given and given[key] is not own:
                        own.copy_(torch.as_tensor(given[key]))

    def state_of(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        """Returns the state, making what it lacks. A 16-bit parameter has a float32 `master`."""
        state = self.state[parameter]
        state.setdefault("step", torch.zeros((), dtype=torch.float32, device="cpu"))
        if isinstance(parameter, OffloadedTensor):
            make_trainable(parameter)
        kinds = self._kinds_for(parameter) if self.shard.owns(parameter) else {}
        state |= {name: kind.make(parameter) for name, kind in kinds.items() if name not in state}
        if parameter.itemsize < 4:
            state["master"] = master_of(parameter, state.get("master"))
        return state

    def stored_tensors(self, parameter: torch.Tensor) -> list[torch.Tensor]:
        """Returns the master, the state if this rank owns it, and the count of steps."""
        state = self.state_of(parameter)
        own = [state[name] for name in self._kinds_for(parameter) if name in state]
        return [state.get("master", parameter.detach()), *own, state["step"]]

    def apply_updates(self) -> None:
        """Completes the updates that wait for their pages' next use."""
        apply_all_updates([each.paged() for each in self._paged() if each.offloaded_storage.pages])

    def _kinds(self, group: Group, parameter: torch.Tensor) -> dict[str, Kind]:
        raise NotImplementedError

    def _update(self, group: Group, target: Target, scale: float) -> None:
        """Updates one parameter, whose gradient has yet to be multiplied by `scale`."""
        raise NotImplementedError

    def _working_needs(self) -> UpdateNeeds:
        """Returns the memory that an update takes besides the state."""
        return UpdateNeeds()

    def _check_group(self, group: Group) -> None:
        for name in ("lr", "eps", "weight_decay"):
            value = group[name]
            if not (isinstance(value, int | float | torch.Tensor) and 0 <= value < math.inf):
                raise UsageError(f"{name} must be a number of zero or more, not {value!r}.")
        betas = group.get("betas", (0, 0))
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise UsageError(f"betas must be two numbers from 0 to below 1, not {betas!r}.")

    def _group_of(self, parameter: torch.Tensor) -> Group:
        return self.param_groups[self._places[parameter][0]]

    def _kinds_for(self, parameter: torch.Tensor) -> dict[str, Kind]:
        return self._kinds(self._group_of(parameter), parameter)

    def _state_bytes(self, parameter: torch.Tensor) -> int:
        kinds = self._kinds_for(parameter).values() if parameter.requires_grad else ()
        return 4 * sum(kind.elements(parameter) for kind in kinds)

    def _paged(self) -> list[OffloadedTensor]:
        return [each for each in self._trained() if isinstance(each, OffloadedTensor)]

    def _trained(self) -> list[torch.Tensor]:
        return [each for each in self._places if each.requires_grad]

    def _announce_needs(self) -> None:
        """Tells the next pass how much memory the updates take."""
        needs, paged = self._working_needs(), self._paged()
        for context in {each.offloaded_storage.context for each in paged}:
            own = [e for e in paged if e.offloaded_storage.context is context]
            moments = sum(self._state_bytes(each) for each in own if self.shard.owns(each))
            announce_needs(context, self.shard.added_to(needs._replace(moments=moments)))

    def _require_trained(self) -> None:
        if not any(each.requires_grad or each.grad is not None for each in self._places):
            raise UsageError(
                "All of this optimizer's parameters are frozen. With PEFT, call get_peft_model "
                "first, and make the optimizer from what it gives."
            )

    def _step(self, parameters: list[torch.Tensor]) -> None:
        paged = [each for each in parameters if isinstance(each, OffloadedTensor)]
        for each in paged:
            make_trainable(each)
            gradient_of(each)
        self.apply_updates()
        squares = [_sum_of_squares(cast(torch.Tensor, each.grad)) for each in parameters]
        (total,) = self.shard.ranks.sum(float(add_up(squares)))
        if (clip := self._clip(math.sqrt(total))) is None:
            return
        for group, target in self._targets(parameters):
            self._update(group, target, clip * target.gradient_factor)
        if self.shard.ranks.count > 1:
            self.apply_updates()
            self.shard.share_weights()

    def _clip(self, norm: float) -> float | None:
        """Returns the factor for a gradient of this norm, or None if the step is skipped."""
        self.grad_norm = norm
        if math.isfinite(norm):
            return min(1.0, self.max_grad_norm / (norm + 1e-6)) if self.max_grad_norm else 1.0
        self.skipped_steps += 1
        logging.getLogger("offload").warning(
            f"The gradient's norm is {norm}, so this step is skipped ({self.skipped_steps} so "
            "far). If that goes on, lower the learning rate."
        )
        return None

    def _targets(self, parameters: list[torch.Tensor]) -> Iterator[tuple[Group, Target]]:
        states = [*map(self.state_of, parameters)]  # first, since it may be refused
        self.split = self._new_split()
        for parameter, state in zip(parameters, states, strict=True):
            state["step"] += 1
            yield self._group_of(parameter), Target(parameter, state, self.split)

    def _new_split(self) -> UpdateSplit | None:
        contexts = {each.offloaded_storage.context for each in self._paged()}
        runtime = open_runtime_with(contexts.pop()) if len(contexts) == 1 else None
        if not (runtime and (gpu := runtime.parts.gpu) and runtime.parts.footprint.is_on_gpu):
            return None
        return UpdateSplit(gpu.current_rates, gpu.gpu.device, self.split)


def trained_parameters(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    found = [each for each in model.parameters() if each.requires_grad]
    if not found:
        raise UsageError("This model has nothing to train. Load it with train=True.")
    return found


def _sum_of_squares(gradient: torch.Tensor) -> float | torch.Tensor:
    if isinstance(gradient, OffloadedTensor):
        return gradient.paged().sum_of_squares()
    return sum_of_squares(dense(gradient))
