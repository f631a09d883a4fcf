"""Takes over the call of each stack of experts. The model's own code runs where that cannot."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from offload.experts.layer import ExpertLayer, Steps
from offload.integrations.experts import apply_post_norm, gate_settings
from offload.integrations.patching import Forward, around_forward, surround
from offload.integrations.peft_patches import PeftLora, adapters_of
from offload.kernels.neurons import Neurons, Part
from offload.layers.adapters import AdaptedExperts
from offload.layers.early_router import EarlyRouter
from offload.layers.expert_modules import Calling, ExpertModule, activate
from offload.layers.router_inputs import InputWatcher, RouterInputs
from offload.memory.use_order import Ordered, UseOrder
from offload.tensor.frozen_experts import FrozenExperts, StackLora
from offload.tensor.gpu_frozen_experts import run_on_gpu
from offload.tensor.matmul import WeightMatmul
from offload.tensor.offloaded import OffloadedTensor, needs_dispatcher
from offload.tensor.row_tables import Factor
from offload.tensor.trained_experts import PagedStack, TrainedExperts

Experts = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]  # x, chosen, weights


class SparseOperands(NamedTuple):
    """A feed-forward block that skips neurons, with its matrices by output."""

    neurons: Neurons
    weights: dict[Part, OffloadedTensor]


class LayerCall(ABC):
    """Wraps a module's forward. It holds no module, so that the model can be collected."""

    def __call__(self, module: Any, forward: Forward, args: Any, kwargs: Any) -> Any:
        out = None if kwargs else self.run(module, args)
        return forward(*args, **kwargs) if out is None else out

    @abstractmethod
    def run(self, module: Any, args: tuple[Any, ...]) -> torch.Tensor | None:
        """Returns the module's result, or None where its own code must run."""

    def take_extra_arguments(self) -> tuple[torch.Tensor | None, ...]:
        """Returns values from earlier in the pass, which a recording must add to the arguments."""
        return ()

    def is_one_step(self, args: tuple[Any, ...]) -> bool:
        """Whether a recording keeps this call whole, instead of following the module's code."""
        return True

    def sparse_operands(self, module: Any, x: torch.Tensor) -> SparseOperands | None:
        """Returns what the native core needs to skip neurons for tokens like these, if it can."""
        return None


def take_over(found: Sequence[tuple[ExpertModule, ExpertLayer]], matmul: WeightMatmul) -> None:
    """Makes each module that holds a stack of experts run them through `matmul`."""
    order = UseOrder()
    for each, layer in found:
        if each.stacks:
            surround(each.module, "forward", _Call(each, layer, matmul, order))


def call_of(module: Any) -> Any:
    """Returns the `LayerCall` that has taken over this module's forward, or None."""
    around = around_forward(module)
    return around if isinstance(around, LayerCall) else None


class _Call(LayerCall, Ordered):
    def __init__(
        self, found: ExpertModule, layer: ExpertLayer, matmul: WeightMatmul, order: UseOrder
    ) -> None:
        super().__init__()
        self.layer, self._calling = layer, found.calling
        self._matmul, self._order = matmul, order
        self._stacks = {
            n: (each.offloaded_storage.origin, each.view_of) for n, each in found.stacks.items()
        }
        self.stack_names = [*found.stacks][:2]  # of up and down
        self.is_routed = found.calling is Calling.ROUTED
        self.adapted: AdaptedExperts | None = None  # set when adapters are loaded
        self._numbers = [name for name, each in vars(found.module).items() if type(each) is float]
        self._gate = self._gate_of(found.module)
        self.router, self._watcher = EarlyRouter(found), InputWatcher()
        if layer.shape and found.calling is Calling.ROUTED:
            self._watcher.watch(found, layer.shape.up.inputs)

    def __call__(self, module: Any, forward: Forward, args: Any, kwargs: Any) -> Any:
        if self._watcher.is_watching and len(args) > 3:  # A recording has called.
            self._watcher.note(RouterInputs(*args[3:]))
            args = args[:3]
        if self.adapted and self.adapted.is_used:
            out = None if kwargs or not args[0].is_cpu else self.run(module, args)
            return self.adapted.run_own_code(module, forward, args, kwargs) if out is None else out
        return super().__call__(module, forward, args, kwargs)

    def take_extra_arguments(self) -> tuple[torch.Tensor | None, ...]:
        return self._watcher.take() if self._watcher.is_watching else ()

    def run(self, module: Any, args: tuple[Any, ...]) -> torch.Tensor | None:
        inputs = self._watcher.take()
        is_batched = self._calling is Calling.BATCHED
        if len(args) != (1 if is_batched else 3) or not self._is_usual(module, args):
            return None
        x = args[0]
        if self._is_inference(module, args):
            experts: Experts | None = partial(self._run, self._steps(module, x), inputs)
        else:
            experts = self._for_training(module, x)
        if experts is None:
            return None
        if is_batched:
            return self._run_batched(x, experts)
        return experts(*args) if _is_routing(*args) else None

    def routed_layer(self, module: Any, args: tuple[Any, ...]) -> ExpertLayer | None:
        """Returns its layer, if `run` would do no more than pass these arguments on to it."""
        if (
            self._calling is not Calling.ROUTED
            or len(args) != 3
            or not self._is_usual(module, args)
        ):
            return None
        return self.layer if self._is_inference(module, args) and _is_routing(*args) else None

    def later_calls(self, depth: int) -> list["_Call"]:
        """Returns up to so many of the layers that followed this one in the same pass."""
        calls = [self]
        while (later := calls[-1].successor) and len(calls) <= depth:
            if later.layer.number <= calls[-1].layer.number:
                break
            calls.append(later)
        return calls[1:]

    def usable(self, inputs: RouterInputs) -> RouterInputs:
        """Drops the residual streams while a hyper-connection's weights may stream, since a
        prediction would read those out of their order."""
        return inputs._replace(streams=None) if self._matmul.stream.drive_share else inputs

    def lacks(self, inputs: RouterInputs) -> bool:
        """Whether the host would know more about this layer's routing than these inputs."""
        return any(getattr(inputs, name) is None for name in self._watcher.names)

    def _run(
        self,
        steps: Steps,
        inputs: RouterInputs,
        x: torch.Tensor,
        chosen: torch.Tensor,
        weights: torch.Tensor,
    ) -> torch.Tensor:
        self._order.note(self)
        depth, lookahead = self._matmul.lookahead_depth, list[Any]()
        inputs = self.usable(inputs)
        if depth and not self.router.is_calibrated:
            self.router.calibrate(x, inputs, chosen, weights)
        if depth:
            self.router.calibrate_streams(x, inputs)
        for later in self.later_calls(depth):
            if (prediction := later.router.predict(self.router, x, inputs)) is None:
                break
            lookahead.append((later.layer, prediction))
        return self._matmul.run_experts(self.layer, steps, x, chosen, weights, lookahead)

    def _gate_of(self, module: Any) -> list[object]:
        """Returns all that a user could change about the gate that was recognised at the load."""
        parts = [
            (type(each), bool(each._forward_hooks or each._forward_pre_hooks))
            for each in module._modules.values()
        ]
        return [gate_settings(module), parts, *map(vars(module).get, self._numbers)]

    def _is_usual(self, module: Any, args: tuple[Any, ...]) -> bool:
        """Whether the arguments are plain tensors of tokens, and the gate has not changed."""
        x, shape = args[0], self.layer.shape
        if any(type(each) is not torch.Tensor or each.device != x.device for each in args):
            return False
        if self._gate_of(module) != self._gate:
            return False
        assert shape is not None
        return x.ndim == 2 and x.shape[1] == shape.up.inputs and all(each.numel() for each in args)

    def _tensors_of(self, module: Any) -> list[Any]:
        return [getattr(module, name, None) for name in self._stacks]

    def _is_inference(self, module: Any, args: tuple[Any, ...]) -> bool:
        """Whether the call needs no gradient or autocast, and PEFT adds nothing to it."""
        tensors = self._tensors_of(module)
        return self._are_stored(tensors, args[0]) and not needs_dispatcher((*args, *tensors))

    def _are_stored(self, tensors: list[Any], x: torch.Tensor) -> bool:
        """Whether the stacks are those of the checkpoint, in x's dtype and on its device."""
        for tensor, (origin, layout) in zip(tensors, self._stacks.values(), strict=True):
            if type(tensor) is not OffloadedTensor or tensor.view_of != layout:
                return False
            storage = tensor.offloaded_storage
            if storage.origin is not origin or storage.is_changed or storage.device != x.device:
                return False
        return tensors[0].offloaded_storage.dtype is x.dtype

    def _for_training(self, module: Any, x: torch.Tensor) -> Experts | None:
        """Returns what runs the experts with gradients, or with one adapter of PEFT's."""
        tensors, adapters = map(list, zip(*map(adapters_of, self._tensors_of(module)), strict=True))
        if (self.adapted and self.adapted.is_used) or not all(map(torch.is_tensor, tensors)):
            return None
        # The functions give no gradient to a weight of the gate's, and know no norm.
        others = (e for name, e in module.named_parameters() if name not in self._stacks)
        if any(e.requires_grad for e in others) or getattr(module, "has_post_expert_norm", False):
            return None
        takes_rows = getattr(module, "is_transposed", True)
        is_trained = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        if is_trained or not self._are_stored(tensors, x):
            return None if any(adapters) else self._in_pages(module, tensors, x, takes_rows)
        if any(len(each) > 1 for each in adapters) or any(adapters[2:]):
            return None
        if not self._matmul.can_train_experts(self.layer, x):
            return None
        up, down = (_stack_lora(each[0], takes_rows) if each else None for each in adapters[:2])
        gate = partial(activate, module, self._calling)
        experts = FrozenExperts(self._matmul, self.layer, up, down, gate)
        return experts.run if x.is_cpu else partial(run_on_gpu, experts)

    def _in_pages(
        self, module: Any, tensors: list[Any], x: torch.Tensor, takes_rows: bool
    ) -> Experts | None:
        """Returns what runs stacks that are being trained."""
        if any((each.dtype, each.device) != (x.dtype, x.device) for each in tensors):
            return None
        pairs = zip(tensors[:2], tensors[2:] or (None, None), strict=True)
        up, down = (PagedStack.of(stack, bias, takes_rows) for stack, bias in pairs)
        if up is None or down is None:
            return None
        return TrainedExperts(self._matmul, up, down, partial(activate, module, self._calling)).run

    def _steps(self, module: Any, x: torch.Tensor) -> Steps:
        """Returns the module's activation and norm, which run where its small weights are, and the
        adapters of these tokens."""
        device = x.device

        def on_own_device(values: torch.Tensor) -> torch.Tensor:
            return activate(module, self._calling, values.to(device)).to(values.device)

        has_norm = getattr(module, "has_post_expert_norm", False)
        finish = partial(_normalise, module, device) if has_norm else None
        return Steps(on_own_device, finish, self.adapted.for_tokens(x) if self.adapted else None)

    def _run_batched(self, x: torch.Tensor, experts: Experts) -> torch.Tensor:
        """Skips the rows of zeros, since they give zeros."""
        out, rows = torch.zeros_like(x), x.any(dim=1).nonzero()
        if len(rows):
            chosen = rows // (len(x) // len(self.layer.experts))
            weights = torch.ones_like(chosen, dtype=torch.float32)
            out.index_copy_(0, rows[:, 0], experts(x[rows[:, 0]], chosen, weights))
        return out


def _is_routing(x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> bool:
    return chosen.ndim == 2 and chosen.shape == weights.shape and len(chosen) == len(x)


def _stack_lora(lora: PeftLora, takes_rows: bool) -> StackLora:
    """`takes_rows` says that the model multiplies by [inputs, outputs]. Where PEFT believes
    otherwise, its lora_B is the factor that multiplies the input."""
    a, b = Factor(lora.a), Factor(lora.b, by_columns=True)
    if takes_rows == lora.is_stored_by_output:
        a, b = b, a
    return StackLora(a, b, lora.scale)


def _normalise(module: Any, device: torch.device, values: torch.Tensor, index: int) -> torch.Tensor:
    indices = torch.full((len(values),), index, device=device)
    return apply_post_norm(module, values.to(device), indices).to(values.device)
