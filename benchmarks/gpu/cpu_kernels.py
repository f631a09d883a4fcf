"""Measures how the CPU's kernels, and a fused token, scale from one core to all."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch

import offload
from benchmarks.gpu.context import GB, Context, relative_error
from benchmarks.gpu.models import flush, loaded
from benchmarks.models import true_shape
from offload.base import native
from offload.base.sizes import MIB
from offload.formats import bit_fields
from offload.formats.encodings import QUANT_TYPES, Encoding, QuantType
from offload.kernels.gate import Gate
from offload.kernels.isa import Isa, choose_isa
from offload.kernels.matmul import Matrix, start_matmul
from offload.kernels.mixture import ExpertShape, Routing, locate, run_experts
from offload.machine.cpu import best_thread_count, cores_to_bind, use_threads
from offload.machine.load import BUSY_CORES, LoadMeter, allowed_cpus
from offload.machine.probes.host import RamSample
from offload.machine.threads import Core, DecodingThreads

ENCODINGS = {"bfloat16": torch.bfloat16} | {n: QUANT_TYPES[n] for n in ("Q4_K", "Q6_K", "Q8_0")}

_SAMPLE_BYTES = 512 * MIB  # Several times the cache that a processor's cores share.
_HIDDEN, _EXPERT_WIDTH, _TOP_K = 2048, 512, 8  # As in Qwen3.5-35B-A3B.
# A token reads 300 MB of these 1.5 GB.
_TOKEN_SHAPE = replace(true_shape.SHAPES["qwen3-30b-a3b"], layers=8, experts=64, vocabulary=8192)
_WARMING_TOKENS = 3  # The first ones record the step, and check it.
_DISTINCT_ROWS = 64
_PREFILL_TOKENS = 256
_TOLERANCE = 0.03  # Activations are rounded to 8 bits where they meet quantized weights.


def thread_counts(cores: int, logical: int) -> list[int]:
    """Returns the powers of two up to `cores`, and the counts of physical and logical cores."""
    return sorted({*(2**power for power in range(cores.bit_length())), cores, logical})


def check_scaling(context: Context) -> None:
    isa, meter = choose_isa(), LoadMeter()
    context.report("Kernels", isa.name + (", with AMX" if isa.has_matrix_unit else ""))
    nbytes = _SAMPLE_BYTES if context.is_real else 16 * MIB
    sample = RamSample(isa, nbytes)
    weights = {name: _Weights(isa, encoding, nbytes) for name, encoding in ENCODINGS.items()}
    for threads in thread_counts(best_thread_count(), len(allowed_cpus())):
        use_threads(threads)
        _measure(context, threads, sample, weights)
    del sample, weights
    if isa.index is not None:
        _check_token(context)
    if (busy := meter.busy_cores()) > BUSY_CORES:
        context.report("Disturbed", f"other programs kept {busy:.1f} cores busy")


def _measure(
    context: Context, threads: int, sample: RamSample, weights: dict[str, "_Weights"]
) -> None:
    seconds = partial(_seconds, context.repeats)
    ram = sample.length / seconds(sample.read_rate)
    decode, prefill = {"Threads": threads, "Reading RAM": ram / GB}, {"Threads": threads}
    tokens = _PREFILL_TOKENS if context.is_real else 32
    for name, each in weights.items():
        for count in (1, tokens):
            error = each.matmul_error(count)
            context.expect(
                error < _TOLERANCE,
                f"{name} by {count} tokens on {threads} threads is off by {error:.2g}.",
            )
        decode[name] = each.nbytes / seconds(partial(each.multiply_all, each.inputs(1))) / GB
        one_matrix = partial(each.multiply, each.inputs(tokens), 0)
        prefill[name] = 2 * tokens * each.matrix.inputs * each.matrix.outputs / seconds(one_matrix)
        prefill[name] /= 1e9
    context.add_row("Decode, in GB/s of weights", decode)
    context.add_row(f"Prefill of {tokens} tokens, in GFLOP/s", prefill)
    if choose_isa().index is None:  # The experts' kernel is in the native core.
        return
    experts = _Experts(weights["Q4_K"])
    error, taken = experts.error(), seconds(experts.run_all)
    context.expect(error < _TOLERANCE, f"Experts on {threads} threads are off by {error:.2g}.")
    row = {"Threads": threads, "Microseconds": taken / experts.layers * 1e6}
    row |= {"GB/s": experts.nbytes / taken / GB, "% of RAM's": 100 * experts.nbytes / taken / ram}
    context.add_row(f"A layer's {_TOP_K} experts in Q4_K, for one token", row)


def _check_token(context: Context) -> None:
    """Times a mixture's fused token. Where threads are bound, it also times them unbound."""
    path = context.scratch / "mixture.gguf"
    shape = _TOKEN_SHAPE if context.is_real else true_shape.shrink(_TOKEN_SHAPE)
    true_shape.write_gguf(path, shape)
    flush(path)
    cores, texts = cores_to_bind(), set()
    with loaded(path, gpu=0) as model:
        for threads in thread_counts(best_thread_count(), len(allowed_cpus())):
            use_threads(threads)
            for bound in ((), cores) if threads == len(cores) else ((),):
                text, figures = _decode(context, model, bound)
                texts.add(text)
                row = {"Threads": threads, "Bound": "yes" if bound else "no"} | figures
                context.add_row(f"A fused token of {shape.layers} layers of experts", row)
        fusion = offload.stats(model).fusion
    context.expect(not fusion.unfused, f"The token is not all fused. {fusion}")
    context.expect(len(texts) == 1, "The tokens depend on the count of threads.")


def _decode(
    context: Context, model: Any, cores: tuple[Core, ...]
) -> tuple[tuple[int, ...], dict[str, float]]:
    """Returns the tokens, and the median token's time and counts."""
    names, marks = ("barriers", "loops", "tasks", "atomics"), []

    def mark(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        native.core.use_cores(cores)  # whether or not the machine is busy
        counts = native.core.team_counts()
        marks.append([1000 * time.perf_counter(), *(getattr(counts, name) for name in names)])
        return scores

    with mock.patch.object(DecodingThreads, "cores", ()):
        tokens = model.generate(
            torch.tensor([context.prompt[:8]]),
            max_new_tokens=_WARMING_TOKENS + context.new_tokens,
            do_sample=False,
            eos_token_id=None,
            logits_processor=[mark],
        )
    native.core.use_cores(())
    steps = torch.tensor(marks[_WARMING_TOKENS - 1 :], dtype=torch.float64).diff(dim=0)
    milliseconds, *counts = steps.median(0).values.tolist()
    figures = {name.capitalize(): int(count) for name, count in zip(names, counts, strict=True)}
    return tuple(tokens[0].tolist()), {"Milliseconds": milliseconds} | figures


class _Weights:
    """Matrices of a layer's size, in all about `nbytes` bytes, that repeat a few random rows."""

    def __init__(self, isa: Isa, encoding: Encoding, nbytes: int) -> None:
        from support.blocks import random_rows

        self.isa, self.matrix = isa, Matrix(encoding, _HIDDEN, 2 * _HIDDEN, transposed=False)
        if isinstance(encoding, QuantType):
            rows = random_rows(encoding, _DISTINCT_ROWS, _HIDDEN)
            values = bit_fields.decode(encoding, rows.view(-1, encoding.block_bytes))
        else:
            rows = values = _noise(_DISTINCT_ROWS, _HIDDEN).to(encoding)
        self._values = values.view(_DISTINCT_ROWS, _HIDDEN).double()
        one = rows.repeat(self.matrix.outputs // _DISTINCT_ROWS, 1)
        self.stored = one.repeat(max(2, nbytes // one.nbytes), 1, 1)
        self.nbytes = self.stored.nbytes

    def inputs(self, tokens: int) -> torch.Tensor:
        return _noise(tokens, _HIDDEN).to(torch.bfloat16 if self.isa.has_bf16 else torch.float32)

    def multiply(self, x: torch.Tensor, index: int) -> torch.Tensor:
        matmul = start_matmul(self.isa, x, self.matrix, None)
        matmul.multiply([(self.stored[index].data_ptr(), 0, self.matrix.outputs)])
        return matmul.result()

    def multiply_all(self, x: torch.Tensor) -> None:
        for index in range(len(self.stored)):
            self.multiply(x, index)

    def matmul_error(self, tokens: int) -> float:
        x = self.inputs(tokens)
        expected = (x.double() @ self._values.t()).repeat(1, self.matrix.outputs // _DISTINCT_ROWS)
        return relative_error(self.multiply(x, 0), expected)


class _Experts:
    """Takes the bytes of quantized `weights` as layers of experts, of which a token uses all."""

    def __init__(self, weights: _Weights) -> None:
        self._isa, self._quant_type = weights.isa, weights.matrix.encoding
        up = Matrix(self._quant_type, _HIDDEN, 2 * _EXPERT_WIDTH, transposed=False)
        down = Matrix(self._quant_type, _EXPERT_WIDTH, _HIDDEN, transposed=False)
        self._shape = ExpertShape(up, down, None, Gate(True))
        # Each expert is three equal parts: the gate, up and down.
        part_bytes = int(_HIDDEN * _EXPERT_WIDTH * self._quant_type.itemsize)
        self.layers = weights.nbytes // (_TOP_K * 3 * part_bytes)
        self.nbytes = self.layers * _TOP_K * 3 * part_bytes
        self._stored = weights.stored.view(-1)[: self.nbytes].view(self.layers, _TOP_K, 3, -1)
        self._located = [
            [
                locate(index, [[(gate.data_ptr(), 0, up.outputs)], [(last.data_ptr(), 0, _HIDDEN)]])
                for index, (gate, _, last) in enumerate(layer)
            ]
            for layer in self._stored
        ]
        chosen, sums = torch.arange(_TOP_K)[None], torch.zeros(1, _HIDDEN, dtype=torch.float64)
        self._routing = Routing(weights.inputs(1), chosen, torch.ones(1, _TOP_K), sums)

    def run_all(self) -> None:
        for experts in self._located:
            run_experts(self._isa, self._shape, self._routing, experts)

    def error(self) -> float:
        """Returns the first layer's relative error against torch."""
        self._routing.sums.zero_()
        run_experts(self._isa, self._shape, self._routing, self._located[0])
        x, expected = self._routing.x[0].float(), torch.zeros(_HIDDEN)
        for expert in self._stored[0]:
            blocks = expert.view(-1, self._quant_type.block_bytes)
            gate, up, down = bit_fields.decode(self._quant_type, blocks).view(3, -1)
            active = torch.nn.functional.silu(gate.view(-1, _HIDDEN) @ x)
            expected += down.view(_HIDDEN, -1) @ (active * (up.view(-1, _HIDDEN) @ x))
        return relative_error(self._routing.sums[0], expected)


def _noise(rows: int, columns: int) -> torch.Tensor:
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows))


def _seconds(repeats: int, work: Callable[[], object]) -> float:
    """Returns the median time of `work`, after one run that warms up."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])
