"""Takes over the call of each bundled block. The model's own code runs where that cannot."""

from typing import Any

import torch

from offload.activations.budget import ActivationBudget
from offload.base.notices import say_once
from offload.devices.interface import CPU
from offload.integrations.hooks import has_users_hooks
from offload.integrations.patching import replaced_forward, surround
from offload.kernels.matmul import Matrix
from offload.kernels.neurons import Neurons
from offload.layers.expert_forward import LayerCall
from offload.memory.governor import Governor
from offload.memory.use_order import Ordered, assume_order
from offload.neurons.bundled import Bundled, BundledBlocks
from offload.neurons.gathering import Gatherer, NeuronLayer
from offload.neurons.predictor import at_share, prepared, scores_of
from offload.neurons.profile import BlockProfile
from offload.tensor.matmul import WeightMatmul
from offload.tensor.offloaded import OffloadedTensor, needs_dispatcher

_MOST_SKIPPING_TOKENS = 4  # between them, more need so many neurons that all are quicker


class NeuronCalls:
    """Runs all the bundled blocks of one model."""

    def __init__(
        self,
        blocks: BundledBlocks,
        gatherer: Gatherer,
        matmul: WeightMatmul,
        governor: Governor,
        activation_budget: ActivationBudget,
    ) -> None:
        self.matmul, self.governor, self.activation_budget = matmul, governor, activation_budget
        self.gatherer, self.counts, self.skips = gatherer, gatherer.counts, blocks.skips
        self.sparsity = max(each.sparsity for each in blocks)
        self.masks_prompts = False
        self._calls = [_Call(*each, self) for each in zip(blocks, gatherer.layers, strict=True)]
        # The order is not learned, since the profile predicts each input from the previous block's.
        assume_order(self._calls)

    @property
    def stall_seconds(self) -> float:
        return self.gatherer.recent.stall_seconds

    def skip_in_prompts(self, sparsity: float | None = None) -> None:
        """Skips neurons in prompts too, so that a perplexity shows what decoding would lose. A
        `sparsity` replaces the one that the model was loaded with."""
        self.masks_prompts = True
        if sparsity is not None:
            self.sparsity = sparsity

    def expect_drive(self, request_bytes: int) -> None:
        """Fits the reads to the drive, once the weights are placed, and warns if it is too slow."""
        if self.governor.run(self.gatherer.expect_drive, request_bytes) and self.sparsity:
            say_once(
                "This drive is slow at small reads, so sparsity may make decoding slower. A draft "
                "(--draft) or 8-bit weights (--quantize q8_0) are likely to do better."
            )

    def take_over(self, model: Any) -> None:
        for call in self._calls:
            module = model.get_submodule(call.block.path)
            surround(module, "forward", call)
            call.note_parts(module)


class _Call(LayerCall, Ordered):
    layer = None  # of experts

    def __init__(self, bundled: Bundled, cold: NeuronLayer, calls: NeuronCalls) -> None:
        super().__init__()
        self._bundled, self.cold, self._calls = bundled, cold, calls
        self.block, weight = bundled.block, bundled.bundles
        hidden, width, gate = bundled.block.size
        self._neurons = Neurons(weight.dtype, hidden, width, gate)
        self._profiles = {CPU: bundled.profile}
        self._biases: list[torch.Tensor] = []  # as they were when they were put in order

    def note_parts(self, module: Any) -> None:
        self._parts = self._parts_of(module)

    def run(self, module: Any, args: tuple[Any, ...]) -> torch.Tensor | None:
        if not self._applies(module, args):
            say_once(
                "A feed-forward block runs its own code, which is slow with a profile: it has a "
                "hook, an adapter, a changed weight or gradients."
            )
            return None
        calls, (hidden, width, _) = self._calls, self.block.size
        x, neurons = args[0].reshape(-1, hidden), self._with_biases(module)
        matrix = Matrix(x.dtype, hidden, width, True)
        fits_gpu = calls.activation_budget.claim_matmul(x, matrix, False)
        is_prompt = calls.activation_budget.is_prompt
        may_skip = not is_prompt if calls.sparsity else self._bundled.is_exact
        if may_skip and len(x) <= _MOST_SKIPPING_TOKENS:
            out = self._gather(module, x, neurons)
        else:
            if calls.sparsity and calls.masks_prompts:
                mask = (self._score(x) >= self._threshold).cpu()
                mask[:: args[0].shape[-2]] = True  # a text's first token is never a decoded one
                mask = calls.governor.run(calls.gatherer.widen, self.cold, mask)
                neurons = neurons._replace(mask=mask)
            out = calls.matmul.multiply_neurons(x, self._bundled.bundles, neurons, fits_gpu)
        down = getattr(module, self.block.down)
        out = out.to(down.weight.dtype).view(args[0].shape)
        return out if down.bias is None else out.add_(down.bias)

    def _gather(self, module: Any, x: torch.Tensor, neurons: Neurons) -> torch.Tensor:
        bundled, gatherer, run = self._bundled, self._calls.gatherer, self._calls.governor.run
        if bundled.predictor:
            mask, chooser = self._score(x) >= self._threshold, bundled.predictor
        else:
            name, first = self.block.inputs[0]
            order = self._profile(x.device).order
            mask = ~(getattr(module, name)(x)[:, first:].index_select(1, order) <= 0)
            chooser = getattr(module, name).weight.offloaded_storage.weight
        gatherer.counts.used_bytes += chooser.nbytes
        matters = self._matters if bundled.predictor else None
        out = run(lambda: gatherer.run(self.cold, x, neurons, mask, matters))
        following = self.successor
        if following and not run(gatherer.prefetch_unasked, following.cold) and bundled.predictor:
            following.prefetch(x)
        return out

    def prefetch(self, earlier: torch.Tensor) -> None:
        """Predicts from the previous block's input, so that the drive works during attention."""
        profile, gatherer = self._profile(earlier.device), self._calls.gatherer
        scores = self._score(earlier * profile.slope + profile.intercept, turn=1).amax(0).cpu()
        likely = (scores >= self._threshold).nonzero()[:, 0]
        likeliest = likely[scores[likely].argsort(descending=True)].numpy()
        self._calls.governor.run(gatherer.prefetch, self.cold, likeliest)

    @property
    def _threshold(self) -> float:
        return at_share(self._bundled.profile.thresholds, self._calls.sparsity)

    def _score(self, x: torch.Tensor, turn: int = 0) -> torch.Tensor:
        weight, size, profile = self._bundled.predictor, self.block.size, self._profile(x.device)
        assert weight is not None
        matrix = Matrix(weight.encoding, size.padded, weight.rows, False)
        span = weight.span(0, weight.rows, turn)
        values = self._calls.matmul.multiply(prepared(x, profile, size), weight, span, matrix, None)
        values = torch.addcmul(profile.shift, values, profile.gain)
        return scores_of(size.gate, values, profile.error, profile.reach)

    def _matters(self, activations: torch.Tensor) -> torch.Tensor:
        profile = self._bundled.profile
        return activations.abs() * profile.reach > at_share(profile.bars, self._calls.sparsity)

    def _profile(self, device: torch.device) -> BlockProfile:
        if device not in self._profiles:
            with torch.inference_mode(False):
                self._profiles[device] = BlockProfile(*(e.to(device) for e in self._profiles[CPU]))
        return self._profiles[device]

    def _with_biases(self, module: Any) -> Neurons:
        """Compares the biases by value, since a change through `.data` leaves no other trace."""
        own = (getattr(module, rows.child).bias for rows in self.block.inputs)
        biases = [bias for bias in own if bias is not None]
        if len(biases) != len(self._biases) or not all(map(torch.equal, biases, self._biases)):
            order = self._bundled.profile.order
            found = [
                torch.zeros(len(order), device=CPU) if bias is None else bias.detach().cpu()[order]
                for bias in self.block.biases(module)
            ]
            self._neurons = self._neurons._replace(bias=torch.stack(found).float())
            self._biases = [each.detach().clone() for each in biases]
        return self._neurons

    def _applies(self, module: Any, args: tuple[Any, ...]) -> bool:
        if len(args) != 1 or type(x := args[0]) is not torch.Tensor or not x.numel():
            return False
        if module.training or self._parts_of(module) != self._parts:
            return False
        storage = getattr(module, self.block.inputs[0].child).weight.offloaded_storage
        is_alike = (x.dtype, x.device) == (storage.dtype, storage.device)
        is_alike &= x.shape[-1:] == (self.block.size.hidden,)
        return is_alike and not needs_dispatcher((x, *module.parameters()))

    def _parts_of(self, module: Any) -> list[object]:
        """Returns whatever a user could change of the block that was recognised."""
        parts: list[object] = [e for e in vars(module).values() if type(e) is float]
        for child in module._modules.values():
            weight = child._parameters.get("weight")
            is_offloaded = type(weight) is OffloadedTensor
            stored = (weight.offloaded_storage.weight, weight.view_of) if is_offloaded else None
            parts += [type(child), stored, has_users_hooks(child), bool(replaced_forward(child))]
        return parts
