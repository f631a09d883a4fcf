"""Checks and times the GPU's kernels for quantized weights and for neurons."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.gpu.context import GB, Context
from benchmarks.gpu.timing import SAMPLE_BYTES, copy_rate, seconds_on_device
from offload.base.sizes import MIB
from offload.devices.launches import Launch
from offload.formats import bit_fields
from offload.formats.encodings import QUANT_TYPES, QuantType
from offload.formats.layouts import LAYOUTS
from offload.kernels.cuda import indexed_experts, matvec, neurons, neurons_check, trust
from offload.kernels.device_matmul import multiply_into
from offload.kernels.gate import Gate
from offload.kernels.matmul import Matrix
from offload.kernels.mixture import ExpertShape
from offload.kernels.neurons import Limits, Neurons, Part, activate

COMMON_FORMATS = ("Q4_K", "Q6_K", "Q8_0", "MXFP4", "IQ4_XS", "INT4/32")

_TARGET = 70  # percent of the bandwidth, for one token and a large matrix
_DISTINCT_ROWS = 256
_PREFILL_TOKENS = 512
_ATTENTION_SHAPE = 2048, 4096  # This and the experts' sizes are those of Qwen3-30B-A3B.
_HIDDEN, _WIDTH, _TOP_K = 2048, 768, 8
_BLOCK_SIZE = 4096, 14336  # the inputs and neurons of Llama 3 8B's feed-forward block
_TOLERANCE = 0.03  # Rounding to bfloat16 gives about 0.01 in the worst element.


class _Weight(NamedTuple):
    """A matrix that draws its rows at random from a few, so that the CPU's reference is quick."""

    matrix: Matrix
    stored: Tensor  # on the GPU
    distinct: Tensor
    drawn: Tensor

    def multiply(self, x: Tensor) -> Tensor:
        return (x.double() @ self.distinct.double().t())[:, self.drawn]


def check_common_formats(context: Context) -> None:
    _check_formats(context, [QUANT_TYPES[name] for name in COMMON_FORMATS])


def check_other_formats(context: Context) -> None:
    _check_formats(context, [each for each in LAYOUTS if each.name not in COMMON_FORMATS])


def _check_formats(context: Context, quant_types: list[QuantType]) -> None:
    context.run_self_tests(trust.to_test(trust.GRAPHS, *map(matvec.path_of, quant_types)))
    bandwidth = copy_rate(context)
    context.report("The card's bandwidth, in a copy within VRAM", f"{bandwidth / GB:,.0f} GB/s")
    context.report("The target for one token", f"{_TARGET}% of that, inside a graph")
    side = 8192 if context.is_real else 256
    torch.manual_seed(0)
    for quant_type in quant_types:
        with context.attempt(quant_type.name):
            if failure := trust.failure_of(context.gpu, trust.GRAPHS, matvec.path_of(quant_type)):
                raise RuntimeError(f"Its self-test failed: {failure}")
            weight = _random_weight(context, quant_type, side, side)
            _check_decode(context, weight, 1, bandwidth)
            _check_prefill(context, weight)
            if quant_type.name in COMMON_FORMATS:
                for tokens in (2, 4, matvec.MOST_ROWS):
                    _check_decode(context, weight, tokens, bandwidth)
                _check_experts(context, quant_type, bandwidth)
            if quant_type.name == "Q4_K":
                shape = _ATTENTION_SHAPE if context.is_real else (64, 512)
                _check_decode(context, _random_weight(context, quant_type, *shape), 1, bandwidth)


def _random_weight(context: Context, quant_type: QuantType, outputs: int, inputs: int) -> _Weight:
    from support.blocks import random_rows

    rows = random_rows(quant_type, _DISTINCT_ROWS, inputs)
    values = bit_fields.decode(quant_type, rows.view(-1, quant_type.block_bytes))
    drawn = torch.randint(len(rows), (outputs,))
    stored, matrix = rows.to(context.gpu.device)[drawn], Matrix(quant_type, inputs, outputs, False)
    return _Weight(matrix, stored, values.view(len(rows), inputs), drawn)


def _operands(context: Context, matrix: Matrix, tokens: int) -> tuple[Tensor, Tensor]:
    """Returns x, and a result in which an element that is not written shows."""
    dtype = torch.bfloat16 if context.gpu.has_bf16 else torch.float16
    x = (torch.randn(tokens, matrix.inputs) / matrix.inputs**0.5).to(dtype).to(context.gpu.device)
    return x, x.new_full((tokens, matrix.outputs), torch.nan)


def _check_decode(context: Context, weight: _Weight, tokens: int, bandwidth: float) -> None:
    matrix = weight.matrix
    x, out = _operands(context, matrix, tokens)

    def launches_for(stored: Tensor) -> list[Launch]:
        return matvec.multiply(context.gpu, [matvec.Product(x, stored, matrix, None, out)])

    speeds = _speeds_in_a_graph(context, launches_for, weight.stored, bandwidth)
    error = _judge(context, f"{matrix.encoding} by {tokens} tokens", out, weight.multiply(x.cpu()))
    title = "Decode: one token" if tokens == 1 else f"Decode: {tokens} tokens"
    context.add_row(title, _row_of(matrix) | speeds | error)


def _check_experts(context: Context, quant_type: QuantType, bandwidth: float) -> None:
    """Each chosen expert has the same weights, in a slot of its own."""
    gpu, gate = context.gpu, Gate(has_up=True)
    hidden, width, top_k = (_HIDDEN, _WIDTH, _TOP_K) if context.is_real else (256, 256, 2)
    up = _random_weight(context, quant_type, 2 * width, hidden)
    down = _random_weight(context, quant_type, hidden, width)
    slots = torch.cat([up.stored.flatten(), down.stored.flatten()]).repeat(top_k, 1)
    x, _ = _operands(context, up.matrix, 1)
    scratch = torch.zeros(top_k, width), torch.zeros(1, hidden)
    routing = torch.arange(top_k)[None], torch.full((1, top_k), 1 / top_k)
    operands = [each.to(gpu.device) for each in (*routing, *scratch)]
    shape, tables = ExpertShape(up.matrix, down.matrix, None, gate), []

    def launches_for(slots: Tensor) -> list[Launch]:
        tables.append(torch.tensor([each.data_ptr() for each in slots]).to(gpu.device))
        return indexed_experts.run(gpu, shape, [0, up.stored.nbytes], tables[-1], x, *operands)

    speeds = _speeds_in_a_graph(context, launches_for, slots, bandwidth)
    expected = down.multiply(gate.apply(up.multiply(x.cpu())))
    error = _judge(context, f"A layer of {quant_type} experts", operands[-1], expected)
    row = {"Format": quant_type.name, "Experts": f"{top_k} of {hidden} x {width}"}
    context.add_row("Decode: a layer's chosen experts", row | speeds | error)


def _check_prefill(context: Context, weight: _Weight) -> None:
    matrix, tokens = weight.matrix, _PREFILL_TOKENS if context.is_real else 32
    x, out = _operands(context, matrix, tokens)
    scratch = context.gpu.allocate(32 * MIB if context.is_real else MIB)
    multiply = partial(multiply_into, out, x, weight.stored, matrix, lambda: scratch)
    ours = seconds_on_device(context, multiply)
    error = _judge(context, f"{matrix.encoding} by {tokens} tokens", out, weight.multiply(x.cpu()))
    plain = weight.distinct.to(x.dtype).to(x.device)[weight.drawn]
    theirs = seconds_on_device(context, partial(torch.mm, x, plain.t(), out=out))
    speeds = {"TFLOP/s": 2 * tokens * matrix.inputs * matrix.outputs / ours / 1e12}
    speeds |= {"Microseconds": ours * 1e6, "Times 16-bit speed": theirs / ours}
    context.add_row(f"Prefill: {tokens} tokens", _row_of(matrix) | speeds | error)


def _row_of(matrix: Matrix) -> dict[str, Any]:
    return {"Format": str(matrix.encoding), "Matrix": f"{matrix.outputs} x {matrix.inputs}"}


def _judge(context: Context, title: str, found: Tensor, expected: Tensor) -> dict[str, float]:
    """Returns the worst element's relative error as a column. A norm would hide one wrong row."""
    typical = expected.square().mean().sqrt()
    error = ((found.cpu() - expected).abs() / (expected.abs() + typical)).max().item()
    context.expect(error < _TOLERANCE, f"{title} is off by {error:.2g}.")
    return {"Worst error": error}


def _speeds_in_a_graph(
    context: Context,
    launches_for: Callable[[Tensor], list[Launch]],
    stored: Tensor,
    bandwidth: float,
) -> dict[str, float]:
    """Times the launches in a graph over many copies of the weights.

    The copies keep the weights out of the GPU's cache, and the graph keeps Python out of the time.
    """
    count = -(-SAMPLE_BYTES // stored.nbytes) if context.is_real else 1
    copies = [stored.clone() for _ in range(count)]
    replay = context.gpu.make_graph([each for copy in copies for each in launches_for(copy)])
    seconds = seconds_on_device(context, replay) / count
    rate = stored.nbytes / seconds
    return {
        "GB/s": rate / GB,
        "% of bandwidth": 100 * rate / bandwidth,
        "Microseconds": seconds * 1e6,
    }


def check_neurons(context: Context) -> None:
    """Times a block that skips shares of its neurons, beside three plain products."""
    gpu, quant_type = context.gpu, QUANT_TYPES["Q8_0"]
    paths = trust.GRAPHS, matvec.path_of(quant_type), neurons_check.path_of(quant_type)
    context.run_self_tests(trust.to_test(*paths))
    if failure := trust.failure_of(gpu, *paths):
        raise RuntimeError(f"A self-test failed: {failure}")
    hidden, width = _BLOCK_SIZE if context.is_real else (128, 384)
    torch.manual_seed(0)
    gate, up, by_neuron = (_random_weight(context, quant_type, width, hidden) for _ in Part)
    down = _random_weight(context, quant_type, hidden, width)
    matrices = {Part.GATE: gate.matrix, Part.UP: up.matrix}
    matrices[Part.DOWN] = Matrix(quant_type, width, hidden, transposed=True)
    x, out = _operands(context, Matrix(quant_type, hidden, hidden, False), 1)
    scratch = x.new_zeros(neurons.scratch_floats(hidden, width), dtype=torch.float32)
    bandwidth, first, second = copy_rate(context), *scratch[: 2 * width].view(2, 1, width)

    def microseconds(launches_for: Callable[..., list[Launch]], last: _Weight) -> float:
        stored = torch.stack([each.stored.flatten() for each in (gate, up, last)])
        speeds = _speeds_in_a_graph(context, lambda each: launches_for(*each), stored, bandwidth)
        return speeds["Microseconds"]

    def plain(*stored: Tensor) -> list[Launch]:
        operands = zip((x, x, first), stored, (gate, up, down), (first, second, out), strict=True)
        products = [matvec.Product(a, rows, e.matrix, None, b) for a, rows, e, b in operands]
        return [*matvec.multiply(gpu, products[:2]), *matvec.multiply(gpu, products[2:])]

    def skipping(block: Neurons, *stored: Tensor) -> list[Launch]:
        return neurons.run(gpu, block, dict(zip(Part, stored, strict=True)), x, out, scratch)

    of_all, values = microseconds(plain, down), [each.multiply(x.cpu()) for each in (gate, up)]
    for share in (1, 0.5, 0.1):
        limits = Limits(torch.where(torch.rand(width) < share, 0, torch.inf), torch.zeros(width))
        there = Limits(*(each.to(gpu.device) for each in limits))
        block = Neurons(Gate(True), matrices, dict.fromkeys(Part), there, neurons.CountsWithGpu())
        ours, title = (
            microseconds(partial(skipping, block), by_neuron),
            f"{share:.0%} of a block's neurons",
        )
        context.report(title, f"{of_all / ours:.2f}x the speed of three plain products")
        kept = activate(block.gate, values, Limits(*(each.double() for each in limits)))
        _judge(
            context, f"The sum of {title}", out, kept @ by_neuron.distinct.double()[by_neuron.drawn]
        )
