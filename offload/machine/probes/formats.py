"""Measures how fast the CPU multiplies by each quant type."""

import ctypes
import time
from collections.abc import Iterable
from functools import cache, partial

import numpy
import torch

from offload.base.sizes import MIB
from offload.formats.encodings import QuantType, row_bytes
from offload.kernels.isa import Isa
from offload.kernels.matmul import Matrix, start_matmul
from offload.machine.probes.cache import cached
from offload.machine.probes.host import (
    BATCH_TOKENS,
    RamSample,
    probe_room,
    processor_name,
    sample_bytes,
)
from offload.machine.rates import FormatSpeed

_INPUTS = 2048
_ROUNDS = 5
_ROUND_BYTES, _ROUND_SECONDS = 24 * MIB, 0.01
_TRIAL_ROWS = 256
_PROMPT_TOKENS, _PROMPT_ROWS = 256, 1024
# Whatever float these bytes make is a normal number. Denormal scales would slow the arithmetic.
_LEAST_BYTE, _MOST_BYTE = 0x28, 0x47


def probe_formats(
    isa: Isa, quant_types: Iterable[QuantType], room: int, refresh: bool = False
) -> tuple[FormatSpeed, ...]:
    """Returns the speed of each type, from the cache or measured within `room` bytes."""
    by_name = {each.name: each for each in quant_types}
    sample_of = cache(partial(_random_sample, isa))  # The types that are measured share it.
    processor = f"{processor_name(isa)}, {'rounded' if isa.rounds else 'unrounded'}"

    def speed_of(name: str) -> FormatSpeed:
        fields = f"{name} token", f"{name} prompt"

        def measure(length: int) -> dict[str, float]:
            return dict(zip(fields, _measure(isa, sample_of(length), by_name[name]), strict=True))

        nbytes = sample_bytes(probe_room(room))
        found = cached(f"{processor} {name}", nbytes, measure, fields, refresh)
        return FormatSpeed(name, *(found[each] for each in fields))

    return tuple(map(speed_of, sorted(by_name)))


def _random_sample(isa: Isa, length: int) -> RamSample:
    sample, random = RamSample(isa, length), numpy.random.default_rng(0)
    pattern = random.integers(_LEAST_BYTE, _MOST_BYTE, MIB, numpy.uint8, endpoint=True)
    for offset in range(0, sample.length, MIB):
        ctypes.memmove(sample.arena.address + offset, pattern.ctypes.data, MIB)
    return sample


def _measure(isa: Isa, sample: RamSample, quant_type: QuantType) -> tuple[float, float]:
    """Returns the two figures of a `FormatSpeed`.

    Each is a ratio to one of the processor's rates, which is taken beside it. So other
    programs disturb it little, and it follows when that rate is corrected.
    """

    def weights_per_second(offset: int, rows: int, tokens: int) -> float:
        x, start = torch.ones(1, tokens, _INPUTS), time.perf_counter()
        matmul = start_matmul(isa, x, Matrix(quant_type, _INPUTS, rows, transposed=False), None)
        matmul.multiply([(sample.arena.address + offset, 0, rows)])
        return rows * _INPUTS / (time.perf_counter() - start)

    # A short trial bounds the time, since unpacking in torch is a hundred times slower.
    trial = max(weights_per_second(0, _TRIAL_ROWS, 1) for _ in range(2))
    length, one_token, prompt = min(_ROUND_BYTES, sample.length), [], []
    in_time = max(_TRIAL_ROWS, int(trial * _ROUND_SECONDS) // _INPUTS)
    rows = min(in_time, length // row_bytes(quant_type, _INPUTS))
    for turn in range(_ROUNDS):
        offset = turn % (sample.length // length) * length  # Each turn reads other bytes, from RAM.
        one_token.append((weights_per_second(offset, rows, 1), sample.unpacking_rate(isa.rounds)))
        rate = weights_per_second(offset, min(rows, _PROMPT_ROWS), _PROMPT_TOKENS)
        prompt.append((2 * _PROMPT_TOKENS * rate, BATCH_TOKENS * sample.batch_rate()))
    return _ratio_of_best(one_token), _ratio_of_best(prompt)


def _ratio_of_best(pairs: list[tuple[float, float]]) -> float:
    """Other programs can only slow a round down, so the fastest of each side counts."""
    return max(own for own, _ in pairs) / max(reference for _, reference in pairs)
