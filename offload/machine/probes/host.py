"""Measuring the machine. Results are cached, for each processor setting and each drive."""

import contextlib
import ctypes
import itertools
import os
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from offload.base import native
from offload.base.errors import OffloadError
from offload.base.folders import cache_folder, nearest_existing
from offload.base.sizes import MIB
from offload.formats.encodings import QUANT_TYPES
from offload.kernels.isa import Isa
from offload.kernels.matmul import Matrix, start_matmul
from offload.machine import numa
from offload.machine.arena import Arena
from offload.machine.cpu import cpu_name
from offload.machine.probes.cache import cached
from offload.machine.probes.disturbance import Conditions
from offload.machine.rates import Rates
from offload.machine.system import system_memory
from offload.storage.files import Extent, LocalFile
from offload.storage.reader import Priority, Reader, Ticket
from offload.storage.scratch import write_scratch

RAM_SAMPLE_BYTES = 512 * MIB  # several times the cache that a processor's cores share
_LEAST_SAMPLE_BYTES = 16 * MIB
DRIVE_SAMPLE_BYTES = 256 * MIB  # the size of the file that is written to time a drive
_READ_BYTES = 4 * MIB
_READS_AHEAD = 16
_SINGLE_READS = 16
BATCH_TOKENS = 64
PROCESSOR_SECONDS = 1.0  # how long the processor is timed for
DRIVE_SECONDS = 1.5  # how long the drive's bulk reads are timed for
_FREE_READING = 1e15  # the `reading` rate of a drive whose reads do not slow the matmuls
_LEAST_LATENCY = 1e-6
_MATRIX = Matrix(torch.bfloat16, 2048, 4096, transposed=False)
_MATRIX_BYTES = 2 * _MATRIX.inputs * _MATRIX.outputs
PROBED_QUANT_TYPE = QUANT_TYPES["Q4_K"]


def probe(
    isa: Isa, folder: Path, files: Sequence[LocalFile], room: int, refresh: bool = False
) -> Rates:
    """Returns the rates of this machine and of the drive under `folder`, within `room` bytes."""
    room = probe_room(room)
    device = files[0].device if files else nearest_existing(folder).stat().st_dev
    processor = cached(
        processor_name(isa),
        sample_bytes(room),
        lambda length: measure_processor(isa, length),
        ("ram", "kernel", "flops", "step_seconds", "rounded", "unrounded"),
        refresh,
    )
    drive = cached(
        drive_name(device, all(file.is_direct for file in files)),
        min(room, _READS_AHEAD * _READ_BYTES + DRIVE_SAMPLE_BYTES),
        lambda length: measure_drive(isa, folder, device, files, length),
        ("drive", "reading", "latency"),
        refresh,
    )
    return Rates(
        ram=processor["ram"],
        kernel=processor["kernel"],
        flops=processor["flops"],
        step_seconds=processor["step_seconds"],
        drive=drive.get("drive"),
        gpu=None,
        reading=drive.get("reading"),
        unpacking=processor["rounded" if isa.rounds else "unrounded"],
        drive_latency=drive.get("latency"),
    )


def probe_room(room: int) -> int:
    """Returns the bytes that a probe takes, if it may have `room`."""
    return max(_LEAST_SAMPLE_BYTES, min(room, system_memory().available // 2))


def processor_name(isa: Isa) -> str:
    """Returns the name under which the processor's rates are cached."""
    return f"{cpu_name()}, {isa.name}, {torch.get_num_threads()} threads"


def drive_name(device: int, is_direct: bool) -> str:
    """Returns the name under which a drive's rates are cached."""
    return f"drive {device}, {'direct' if is_direct else 'buffered'}, {cpu_name()}"


class RamSample:
    """Memory that is filled with weights, on which scans and matmuls are timed."""

    def __init__(self, isa: Isa, room: int, nodes: Sequence[int] = ()) -> None:
        self._isa = isa
        self.length = sample_bytes(room)
        self.arena = Arena(self.length)
        if nodes:
            numa.bind(self.arena.address, self.length, nodes, stripes=True)
        ctypes.memset(self.arena.address, 0x3C, self.length)  # a small normal number in any format

    def read_rate(self) -> float:
        address, start = self.arena.address, time.perf_counter()
        if self._isa.index is None:
            torch.frombuffer(native.bytes_at(address, self.length), dtype=torch.float32).sum()
        else:
            native.core.sum(self._isa.index, torch.get_num_threads(), address, self.length // 4)
        return self.length / (time.perf_counter() - start)

    def kernel_rate(self, tokens: int = 1, most_bytes: int | None = None) -> float:
        nbytes = min(self.length, most_bytes or self.length)
        return self.rate_over([self.arena.address], nbytes, tokens)

    def batch_rate(self) -> float:
        """Returns the bytes a second of a matmul of `BATCH_TOKENS` tokens. With two bytes to a
        weight and two operations on each, a byte is one operation for a token."""
        return self.kernel_rate(BATCH_TOKENS, _MATRIX_BYTES)

    def rate_over(self, addresses: Sequence[int], length: int, tokens: int = 1) -> float:
        """Returns the bytes a second of a matmul over blocks of `length` bytes at these places."""
        rows = length // (2 * _MATRIX.inputs)
        matrix = _MATRIX._replace(outputs=rows * len(addresses))
        x, start = self.activations(tokens), time.perf_counter()
        matmul = start_matmul(self._isa, x, matrix, None)
        matmul.multiply([(each, index * rows, rows) for index, each in enumerate(addresses)])
        return 2 * matrix.outputs * matrix.inputs / (time.perf_counter() - start)

    def unpacking_rate(self, rounds: bool) -> float:
        """Returns the weights a second of a matmul in the commonest quant type."""
        matrix = _MATRIX._replace(encoding=PROBED_QUANT_TYPE)
        matmul = start_matmul(replace(self._isa, rounds=rounds), self.activations(1), matrix, None)
        start = time.perf_counter()
        matmul.multiply([(self.arena.address, 0, matrix.outputs)])
        return matrix.inputs * matrix.outputs / (time.perf_counter() - start)

    def activations(self, tokens: int) -> torch.Tensor:
        dtype = torch.bfloat16 if self._isa.has_bf16 else torch.float32
        return torch.ones(1, tokens, _MATRIX.inputs, dtype=dtype)


def sample_bytes(room: int) -> int:
    return max(1, min(room, RAM_SAMPLE_BYTES) // _MATRIX_BYTES) * _MATRIX_BYTES


def measure_processor(isa: Isa, length: int) -> dict[str, float]:
    sample = RamSample(isa, length)
    x, conditions = sample.activations(1), Conditions()
    scans: list[float] = []
    matmuls, steps, rounded, unrounded = [], [], [], []
    deadline = time.perf_counter() + PROCESSOR_SECONDS
    while len(scans) < 3 or time.perf_counter() < deadline:
        rounded.append(sample.unpacking_rate(rounds=True))
        unrounded.append(sample.unpacking_rate(rounds=False))
        scans.append(sample.read_rate())
        for offset in range(0, length, _MATRIX_BYTES):
            matmul = start_matmul(isa, x, _MATRIX, None)
            start = time.perf_counter()
            matmul.multiply([(sample.arena.address + offset, 0, _MATRIX.outputs)])
            middle = time.perf_counter()
            wide = x.to(torch.float32)
            x * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
            steps.append(time.perf_counter() - middle)
            matmuls.append(_MATRIX_BYTES / (middle - start))
    batched = [sample.batch_rate() for _ in range(5)]
    kernel = conditions.parallel_rate(matmuls, sample.kernel_rate, is_bound_by_cores=False)
    arithmetic_rate = partial(conditions.parallel_rate, is_bound_by_cores=True)
    if conditions.busy_cores:  # A scan is too long to go uninterrupted, and a matmul reads RAM too.
        scans.append(kernel)
    return {
        "flops": BATCH_TOKENS * arithmetic_rate(batched, sample.batch_rate),
        "ram": conditions.rate(scans),
        "kernel": kernel,
        "step_seconds": conditions.seconds(steps),
        "rounded": arithmetic_rate(rounded, partial(sample.unpacking_rate, rounds=True)),
        "unrounded": arithmetic_rate(unrounded, partial(sample.unpacking_rate, rounds=False)),
    }


def read_rate(
    files: Sequence[LocalFile],
    buffer_bytes: int,
    seconds: float,
    between: Callable[[], object] = lambda: None,
) -> float:
    """Returns the bytes a second at which the drive gives these files, read over and over."""
    extents = [
        Extent(file, offset, min(_READ_BYTES, file.size - offset))
        for file in files
        for offset in range(0, file.size, _READ_BYTES)
    ]
    arena, reader = Arena(buffer_bytes), Reader()
    ctypes.memset(arena.address, 0, buffer_bytes)
    slots = range(arena.address, arena.address + buffer_bytes, _READ_BYTES)
    tickets: deque[Ticket] = deque()
    start = time.perf_counter()
    try:
        for extent, slot in zip(itertools.cycle(extents), itertools.cycle(slots)):
            if len(tickets) == len(slots):
                between()
                reader.wait(tickets.popleft())
                if time.perf_counter() - start > seconds:
                    break
            tickets.append(reader.submit((extent,), slot, Priority.PREFETCH))
        return reader.bytes_read / (time.perf_counter() - start)
    finally:
        reader.cancel_all()


def measure_drive(
    isa: Isa, folder: Path, device: int, files: Sequence[LocalFile], room: int
) -> dict[str, float]:
    """Times reads of the checkpoint if it is a fair sample, since a file that has just been written
    is read faster than an old one. Otherwise it reads a scratch file, if it can write one."""
    for place in () if is_fair_sample(files) else (cache_folder(), folder):
        existing = nearest_existing(place)
        if existing.stat().st_dev == device:
            with contextlib.suppress(OffloadError):
                chunks = (os.urandom(MIB) for _ in range(DRIVE_SAMPLE_BYTES // MIB))
                files = [write_scratch(existing, chunks)]
                break
    if not files:
        return {}
    buffer_bytes = min(room // _READ_BYTES, _READS_AHEAD) * _READ_BYTES
    found = {"drive": read_rate(files, buffer_bytes, DRIVE_SECONDS)}
    largest = max(files, key=lambda file: file.size)
    late = min(_READ_BYTES, largest.size) * (1 / _single_read_rate(largest) - 1 / found["drive"])
    found["latency"] = max(_LEAST_LATENCY, late)
    if room - buffer_bytes < DRIVE_SAMPLE_BYTES // 2:  # too little to be out of the CPU's cache
        return found | {"reading": _FREE_READING}
    sample = RamSample(isa, room - buffer_bytes)
    return found | {"reading": _measure_reading(isa, sample, files, buffer_bytes)}


def is_fair_sample(files: Sequence[LocalFile]) -> bool:
    """Whether the files are large and come from the drive, unlike holes and cached pages."""
    stored = sum(512 * os.fstat(file.descriptor).st_blocks for file in files if file.is_direct)
    return 2 * stored >= max(2 * DRIVE_SAMPLE_BYTES, sum(file.size for file in files))


def _single_read_rate(file: LocalFile) -> float:
    """Returns the rate with one read in flight. Under load, the best single read counts."""
    conditions, rate = Conditions(), read_rate([file], _READ_BYTES, DRIVE_SECONDS / 10)
    if not conditions.busy_cores:
        return rate
    return max(rate, *(read_rate([file], _READ_BYTES, 0) for _ in range(_SINGLE_READS)))


def _measure_reading(
    isa: Isa, sample: RamSample, files: Sequence[LocalFile], buffer_bytes: int
) -> float:
    """Returns the bytes read for each second by which reading slows the matmuls. The two share the
    RAM's bandwidth, and in a virtual machine the cores too."""
    x, offsets = sample.activations(1), itertools.cycle(range(0, sample.length, _MATRIX_BYTES))
    times: list[float] = []
    conditions = Conditions()

    def multiply() -> None:
        start = time.perf_counter()
        block = sample.arena.address + next(offsets), 0, _MATRIX.outputs
        matmul = start_matmul(isa, x, _MATRIX, None)
        matmul.multiply([block])
        times.append(time.perf_counter() - start)

    read_rate(files, buffer_bytes, DRIVE_SECONDS / 2, multiply)
    count = len(times)
    for _ in range(count):
        multiply()
    # Under load, the means would mostly compare the waits for other programs.
    typical: Callable[[list[float]], float] = min if conditions.busy_cores else statistics.mean
    lost = typical(times[:count]) - typical(times[count:])
    return _READ_BYTES / max(lost, _READ_BYTES / _FREE_READING)
