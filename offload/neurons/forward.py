"""Takes over the call of each block that skips neurons. Its own code runs where that cannot."""

from functools import partial
from typing import Any

import torch
from torch.nn.functional import linear

from offload.activations.budget import ActivationBudget
from offload.base.notices import say_once
from offload.devices.interface import CPU
from offload.devices.registry import gpu_of
from offload.integrations.hooks import has_users_hooks
from offload.integrations.patching import replaced_forward, surround
from offload.kernels.cuda import neurons as on_gpu
from offload.kernels.cuda import neurons_check, trust
from offload.kernels.cuda.building import FLOATS
from offload.kernels.isa import Isa
from offload.kernels.neurons import (
    DTYPES,
    Limits,
    NativeBlock,
    Neurons,
    Part,
    activate,
)
from offload.layers.expert_forward import LayerCall, SparseOperands
from offload.neurons.blocks import SparseBlock, SparseBlocks
from offload.neurons.profile import at_sparsity
from offload.tensor.matmul import WeightMatmul
from offload.tensor.offloaded import OffloadedTensor, needs_dispatcher


class NeuronCalls:
    """Runs all the blocks of one model that skip neurons."""

    def __init__(
        self,
        blocks: SparseBlocks,
        isa: Isa,
        matmul: WeightMatmul,
        activation_budget: ActivationBudget,
    ) -> None:
        self.isa, self.matmul, self.activation_budget = isa, matmul, activation_budget
        self.counts, self.masks_prompts = on_gpu.CountsWithGpu(), False
        self.sparsity = max(each.sparsity for each in blocks)
        self._calls = [_Call(each, self) for each in blocks]

    @property
    def recall(self) -> float | None:
        """The share of the neurons that mattered in calibration which their gates let pass."""
        found = [at_sparsity(each.sparse.profile.recalls, self.sparsity) for each in self._calls]
        return sum(found) / len(found) if self.sparsity else None

    def skip_in_prompts(self, sparsity: float | None = None) -> None:
        """Drops neurons in prompts too, so that a perplexity shows what decoding would lose. A
        `sparsity` replaces the one that the model was loaded with."""
        self.masks_prompts = True
        if sparsity is not None:
            self.sparsity = sparsity
            for call in self._calls:
                call.set_sparsity(sparsity)

    def take_over(self, model: Any) -> None:
        for call in self._calls:
            module = model.get_submodule(call.block.path)
            surround(module, "forward", call)
            call.note_parts(module)


class _Call(LayerCall):
    layer = None  # of experts

    def __init__(self, sparse: SparseBlock, calls: NeuronCalls) -> None:
        self.sparse, self.block, self._calls = sparse, sparse.block, calls
        self._limits = {CPU: sparse.limits(sparse.sparsity)}

    def note_parts(self, module: Any) -> None:
        self._parts = self._parts_of(module)
        *inputs, down = self.block.matrices(module)
        self._weights = dict(zip(Part, inputs, strict=False))
        if (columns := self.sparse.columns) is not None:
            down = columns.lazy_copy(down.dtype, down.device).t()
        self._weights[Part.DOWN] = down
        weights = {getattr(module, e).weight.offloaded_storage.weight for e in self.block.children}
        self._nbytes = sum(each.nbytes for each in weights)

    def set_sparsity(self, sparsity: float) -> None:
        """The limits keep their addresses, which a fused step may have."""
        for limits in self._limits.values():
            for own, new in zip(limits, self.sparse.limits(sparsity), strict=True):
                own.copy_(new)

    def run(self, module: Any, args: tuple[Any, ...]) -> torch.Tensor | None:
        calls = self._calls
        if calls.activation_budget.is_prompt and not calls.masks_prompts:
            return None
        if len(args) != 1 or not self._applies(module, x := args[0]):
            say_once(
                "A feed-forward block runs its own code, with every neuron: it has a hook, an "
                "adapter, a changed weight or gradients."
            )
            return None
        if calls.activation_budget.is_prompt:
            return self._run_densely(module, x, is_prompt=True)
        if not self.is_one_step(args):
            return None
        out = self._run_on_cpu(module, x)
        return self._run_densely(module, x, is_prompt=False) if out is None else out

    def is_one_step(self, args: tuple[Any, ...]) -> bool:
        """Only a lone token skips neurons. Two need most of them, and are slower apart."""
        return len(args) == 1 and args[0].numel() == self.block.size.hidden

    def sparse_operands(self, module: Any, x: torch.Tensor) -> SparseOperands | None:
        if not self.is_one_step((x,)) or not self._applies(module, x):
            return None
        if x.is_cpu and self._calls.matmul.uses_gpu:  # Only the host knows where the rows are.
            return None
        return self._operands(module, x.dtype, x.device)

    def _run_on_cpu(self, module: Any, x: torch.Tensor) -> torch.Tensor | None:
        """Runs the native block, unless the core lacks its kernels or a GPU has a share in it."""
        calls = self._calls
        if not (found := self._operands(module, x.dtype, CPU)):
            return None
        calls.activation_budget.claim_matmul(x, found.neurons.matrices[Part.GATE], False)
        rows = {part: (e.weight, e.span) for part, w in found.weights.items() if (e := w.operand())}
        start = partial(NativeBlock, calls.isa, neurons=found.neurons)
        return calls.matmul.multiply_neurons(x, start, rows)

    def _operands(
        self, module: Any, dtype: torch.dtype, device: torch.device
    ) -> SparseOperands | None:
        """Describes the block to the kernels of this device, if they take it."""
        calls, size, is_cpu = self._calls, self.block.size, device == CPU
        if dtype not in (DTYPES if is_cpu else FLOATS) or (is_cpu and calls.isa.index is None):
            return None
        matrices = {part: e.matrix for part, w in self._weights.items() if (e := w.operand())}
        biases = dict(zip(self._weights, self.block.biases(module), strict=True))
        given = [each for each in biases.values() if each is not None]
        if not all(
            type(e) is torch.Tensor and (e.dtype, e.device) == (dtype, device) for e in given
        ):
            return None
        neurons = Neurons(size.gate, matrices, biases, self._limits_on(device), calls.counts)
        is_whole = len(matrices) == len(self._weights) and all(e.is_contiguous() for e in given)
        can_run = is_whole and (neurons.is_native or not is_cpu)
        return SparseOperands(neurons, self._weights) if can_run else None

    def _run_densely(self, module: Any, x: torch.Tensor, is_prompt: bool) -> torch.Tensor:
        """Drops the same neurons as the kernels do, but saves no work."""
        block = self.block
        results = {name: getattr(module, name)(x) for name in block.children[:-1]}
        values = block.values_in(results)
        if is_prompt:  # A text's first token is never a decoded one.
            kept = activate(block.size.gate, values, self._limits_on(x.device))
            firsts = torch.cat([each[:: x.shape[-2]] for each in values], dim=1)
            kept[:: x.shape[-2]] = block.size.gate.apply(firsts)
        else:
            kept = self._activate_and_count(values)
        down = getattr(module, block.down)
        kept = kept.view(*x.shape[:-1], -1).to(down.weight.dtype)
        if is_prompt or x.is_cpu or self.sparse.columns is None:
            return down(kept)
        return linear(kept, self._weights[Part.DOWN], down.bias)  # as in the token's graph

    def _activate_and_count(self, values: list[torch.Tensor]) -> torch.Tensor:
        """On a GPU this is one launch, and the host does not wait for it."""
        gate, counts, first = self.block.size.gate, self._calls.counts, values[0]
        limits, nbytes = self._limits_on(first.device), (self._nbytes, self._nbytes)
        gpu = None if first.is_cpu else gpu_of(first.device)
        is_usual = first.dtype in FLOATS and all(each.is_contiguous() for each in values)
        if gpu and is_usual and not trust.failure_of(gpu, neurons_check.ACTIVATION):
            kept, table = first.new_empty(first.shape), counts.table_on(first.device)
            gpu.launch([on_gpu.activate(gate, values, limits, kept, table, nbytes)])
            return kept
        kept = activate(gate, values, limits)
        active = kept.count_nonzero()
        counts.add(kept.numel(), int(active) if first.is_cpu else 0, *nbytes)
        if not first.is_cpu:
            counts.table_on(first.device)[1].add_(active)
        return kept

    def _limits_on(self, device: torch.device) -> Limits:
        if device not in self._limits:
            with torch.inference_mode(False):
                self._limits[device] = Limits(*(each.to(device) for each in self._limits[CPU]))
        return self._limits[device]

    def _applies(self, module: Any, x: Any) -> bool:
        if type(x) is not torch.Tensor or not x.numel():
            return False
        if module.training or self._parts_of(module) != self._parts:
            return False
        storages = [getattr(module, e).weight.offloaded_storage for e in self.block.children]
        is_alike = (x.dtype, x.device) == (storages[0].dtype, storages[0].device)
        is_alike &= x.shape[-1:] == (self.block.size.hidden,)
        return is_alike and not needs_dispatcher((x, *module.parameters()))

    def _parts_of(self, module: Any) -> list[object]:
        """Returns whatever a user could change of the block that was recognised."""
        parts: list[object] = [e for e in vars(module).values() if type(e) is float]
        for child in module._modules.values():
            weight, stored = child._parameters.get("weight"), None
            if type(weight) is OffloadedTensor and not weight.offloaded_storage.is_changed:
                stored = weight.offloaded_storage.weight, weight.view_of
            parts += [type(child), stored, has_users_hooks(child), bool(replaced_forward(child))]
        return parts
