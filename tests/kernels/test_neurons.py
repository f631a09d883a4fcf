"""The native block that skips neurons, beside the same rule in float64."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from support.tiny import relative_error
from torch.nn import functional

from offload.base import native
from offload.formats.encodings import QUANT_TYPES, QuantType
from offload.formats.quantizing import pack
from offload.kernels.gate import Gate
from offload.kernels.isa import available_isas, choose_isa
from offload.kernels.matmul import Matrix
from offload.kernels.neurons import Limits, NativeBlock, NeuronCounts, Neurons, Part, activate
from offload.kernels.unpacking import unpack

NATIVE = [each for each in available_isas() if choose_isa(each).index is not None]
ENCODINGS = [torch.float32, torch.bfloat16, torch.float16, QUANT_TYPES["Q8_0"], QUANT_TYPES["Q4_1"]]


class Case:
    def __init__(self, isa, seed):
        self.isa, rng = isa, random.Random(seed)
        torch.manual_seed(seed)
        encoding, has_up = ENCODINGS[seed % len(ENCODINGS)], seed % 3 > 0
        step = 32 if isinstance(encoding, QuantType) else 1
        hidden, self.width = step * rng.randint(1, 330 // step), step * rng.randint(1, 900 // step)
        self.x, self.stored, self.values = torch.randn(1, hidden), {}, {}
        matrices, biases = {}, {}
        for part in Part if has_up else (Part.GATE, Part.DOWN):
            shape = (self.width, hidden) if part is Part.DOWN else (hidden, self.width)
            by_neuron = part is Part.DOWN and encoding is not QUANT_TYPES["Q4_1"]
            weight = torch.randn(shape if by_neuron else shape[::-1]) / shape[0] ** 0.5
            stored = pack(encoding, weight) if step > 1 else weight.to(encoding)
            values = unpack(isa, stored.view(torch.uint8), encoding, weight.shape[1]).double()
            self.stored[part], self.values[part] = stored, values.t() if by_neuron else values
            matrices[part] = Matrix(encoding, *shape, by_neuron)
            biases[part] = torch.randn(shape[1]) / 4 if seed % 2 else None
        limits = Limits(torch.rand(self.width) / 4, torch.rand(self.width) / 4)
        self.neurons = Neurons(Gate(has_up), matrices, biases, limits, NeuronCounts())

    def linear(self, part, x):
        bias = self.neurons.biases[part]
        return functional.linear(
            x.double(), self.values[part], bias if bias is None else bias.double()
        )

    def activations(self):
        limits, found = self.neurons.limits, functional.silu(self.linear(Part.GATE, self.x))
        if Part.UP in self.values:
            found = found * (found.abs() > limits.of_gate) * self.linear(Part.UP, self.x)
        return found * (found.abs() > limits.of_whole)

    def run(self, rng=None):
        block = NativeBlock(self.isa, self.x, self.neurons)
        for part, stored in self.stored.items():
            cuts = {rng.randrange(len(stored)) for _ in range(5)} if rng else set()
            pairs = itertools.pairwise(sorted({0, len(stored), *cuts}))
            blocks = [(stored[first].data_ptr(), first, end - first) for first, end in pairs]
            while blocks:
                count = rng.randint(1, 3) if rng else 1
                block.multiply(part, blocks[:count])
                del blocks[:count]
        return block.result()


@pytest.mark.parametrize("isa", NATIVE)
@pytest.mark.parametrize("seed", range(15))
def test_the_rule_holds_in_any_blocks_and_on_any_threads(isa, seed):
    case = Case(replace(choose_isa(isa), rounds=False), seed)
    kept, found = case.activations(), case.run()
    assert relative_error(found, case.linear(Part.DOWN, kept)) < 1e-5
    assert case.neurons.counts.table[:2].tolist() == [kept.numel(), kept.count_nonzero()]
    assert 0 < kept.count_nonzero() < kept.numel()
    threads = torch.get_num_threads()
    try:
        for way in range(native.core.FETCH_WAYS):
            native.core.force_fetch(way)
            torch.set_num_threads(1 + way)
            assert torch.equal(case.run(random.Random(way)), found)
    finally:
        native.core.force_fetch(-1)
        torch.set_num_threads(threads)


@pytest.mark.parametrize("isa", NATIVE)
@pytest.mark.parametrize("seed", [4, 8, 13, 14])
def test_with_rounded_activations(isa, seed):
    case = Case(replace(choose_isa(isa), rounds=True), seed)
    for each in case.neurons.limits:
        each.mul_(torch.rand_like(each) < 0.5).mul_(1e9)  # No rounding moves a value past these.
    assert relative_error(case.run(), case.linear(Part.DOWN, case.activations())) < 0.02


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_rule_in_torch(seed):
    case = Case(choose_isa(), seed)
    values = [case.linear(part, case.x).float() for part in case.stored if part is not Part.DOWN]
    found = activate(case.neurons.gate, values, case.neurons.limits)
    assert relative_error(found, case.activations()) < 1e-5


@pytest.mark.skipif(not NATIVE, reason="It needs the native core.")
def test_skipped_rows_do_not_count():
    case = Case(choose_isa(), 10)
    expected, is_kept = case.run(), case.activations().any(0)
    is_passed = functional.silu(case.linear(Part.GATE, case.x)).abs() > case.neurons.limits.of_gate
    assert not is_passed.any(0).all()
    case.stored[Part.UP][~is_passed.any(0)] = case.stored[Part.DOWN][~is_kept] = torch.nan
    assert torch.equal(case.run(), expected)
