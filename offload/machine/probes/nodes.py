"""Measuring each node of memory, and the CXL tier beside RAM."""

import ctypes
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy

from offload.base import native
from offload.base.sizes import MIB
from offload.kernels.isa import Isa
from offload.machine import locality
from offload.machine.probes.cache import cached
from offload.machine.probes.disturbance import Conditions, report_disturbance
from offload.machine.probes.host import RamSample, processor_name, sample_bytes
from offload.machine.rates import CxlRates
from offload.machine.topology import node_memory

_BLOCK_BYTES = 4 * MIB  # a unit, which lies on one tier
_LINE_WORDS = 8
_HOPS = 2**19
_MOST_ROUNDS, _SECONDS = 9, 1.0


class NodeRates(NamedTuple):
    """The speed of one node's memory."""

    bandwidth: float  # bytes a second
    latency: float | None  # in seconds, or None without the native core


def measure_node(isa: Isa, node: int) -> NodeRates:
    """Measures a node from this process's CPUs. Raises OSError where binding is forbidden."""
    sample = RamSample(isa, node_memory(node).available // 2, [node])
    conditions, scans = Conditions(), [sample.read_rate() for _ in range(3)]
    latency = None if native.MISSING else _latency(sample)
    report_disturbance(conditions.busy_cores)
    return NodeRates(conditions.rate(scans), latency)


def probe_cxl(
    isa: Isa, nodes: Sequence[int], ram_room: int, cxl_room: int, refresh: bool = False
) -> CxlRates:
    found = cached(
        f"nodes {[*nodes]} beside {locality.ram_nodes()}, {processor_name(isa)}",
        sample_bytes(min(ram_room, cxl_room)),
        lambda nbytes: _measure_tier(isa, nodes, nbytes),
        ("ram", "cxl", "shared"),
        refresh,
    )
    return CxlRates(found["ram"], found["cxl"], found["shared"])


def _measure_tier(isa: Isa, nodes: Sequence[int], nbytes: int) -> dict[str, float]:
    near, far = RamSample(isa, nbytes), RamSample(isa, nbytes, nodes)

    def rate(share: float) -> float:
        """Times a matmul with this share of its blocks, evenly spread, on the tier."""
        blocks = []
        for index, offset in enumerate(range(0, nbytes, _BLOCK_BYTES)):
            is_far = math.ceil((index + 1) * share) > math.ceil(index * share)
            blocks.append((far if is_far else near).arena.address + offset)
        rates, deadline = list[float](), time.perf_counter() + _SECONDS
        conditions = Conditions()
        while len(rates) < _MOST_ROUNDS and (not rates or time.perf_counter() < deadline):
            rates.append(near.rate_over(blocks, _BLOCK_BYTES))
        return conditions.rate(rates)

    ram, cxl = rate(0), rate(1)
    return {"ram": ram, "cxl": cxl, "shared": rate(cxl / (ram + cxl))}


def _latency(sample: RamSample) -> float:
    """Returns the seconds of one load, on a random path where each line points to the next."""
    address = sample.arena.address
    words = numpy.ctypeslib.as_array((ctypes.c_uint64 * (sample.length // 8)).from_address(address))
    lines = len(words) // _LINE_WORDS
    path = numpy.random.default_rng(0).choice(lines, min(lines, _HOPS), replace=False) * _LINE_WORDS
    words[path] = address + 8 * numpy.roll(path, -1)
    sample.read_rate()  # which pushes the path out of the caches
    start = time.perf_counter()
    native.core.chase(address + 8 * int(path[0]), len(path))
    return (time.perf_counter() - start) / len(path)
