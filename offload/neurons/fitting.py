"""Samples a block's activations as a text runs through it, and makes its profile from them."""

import torch

from offload.devices.interface import CPU
from offload.neurons.feed_forward import BlockSize
from offload.neurons.profile import QUANTILES, BlockProfile

_SAMPLES = 2**15
# Skipping a neuron by its gate saves two rows, and skipping it later saves one. If up's values are
# normal, both cost the same error for each row where the gate's threshold is this much higher.
_GATE_FACTOR = 1.28


def sample_bytes(size: BlockSize) -> int:
    """Returns the memory that a block's `Samples` hold."""
    return 16 * _SAMPLES + 16 * size.width


class Samples:
    """Random pairs of a token and a neuron, with the size of each neuron's up values."""

    def __init__(self, size: BlockSize, tokens: int) -> None:
        """`tokens` is how many will be added."""
        self._gate, self._for_a_token = size.gate, -(-_SAMPLES // tokens)
        self._generator = torch.Generator().manual_seed(0)
        self._squares, self._tokens = torch.zeros(size.width, device=CPU), 0
        self._taken: list[tuple[torch.Tensor, ...]] = []

    def add(self, gates: torch.Tensor, ups: torch.Tensor | None = None) -> None:
        """Takes the results of the gate and of any up matrix, as [tokens, width]."""
        shape = len(gates), self._for_a_token
        neurons = torch.randint(gates.shape[1], shape, generator=self._generator, device=CPU)
        chosen = gates.gather(1, neurons.to(gates.device)).to(CPU, torch.float32)
        of_gate = of_whole = self._gate._replace(has_up=False).apply(chosen)
        if ups is not None:
            factors = self._gate.up_factor(ups.to(CPU, torch.float32))
            of_whole = of_gate * factors.gather(1, neurons)
            self._squares += factors.square_().sum(0)
        self._tokens += len(gates)
        self._taken.append((neurons.flatten(), of_gate.abs().flatten(), of_whole.abs().flatten()))

    def fit(self, reach: torch.Tensor) -> BlockProfile:
        """`reach` has the length of each neuron's column in the last matrix."""
        neurons, of_gate, of_whole = map(torch.cat, zip(*self._taken, strict=True))
        gate_reach = reach
        if self._gate.has_up:
            gate_reach = reach * (self._squares / self._tokens).sqrt() / _GATE_FACTOR
        by_gate, by_whole = of_gate * gate_reach[neurons], of_whole * reach[neurons]
        scores = torch.minimum(by_gate, by_whole)
        places = torch.linspace(0, len(scores) - 1, QUANTILES, device=CPU).long()
        thresholds = scores.sort()[0][places]

        def above(values: torch.Tensor) -> torch.Tensor:
            return len(values) - torch.searchsorted(values.sort()[0], thresholds, right=True)

        recalls = (above(scores) / above(by_whole)).nan_to_num(1)
        return BlockProfile(reach, gate_reach, thresholds, above(by_gate) / len(scores), recalls)
