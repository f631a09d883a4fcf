"""Finds the CXL tier's nodes, and sets its budget."""

import ctypes
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from offload.base.errors import UsageError
from offload.base.notices import say_once
from offload.base.sizes import MIB, Size, format_size, parse_size
from offload.devices.interface import Gpu
from offload.kernels.isa import Isa
from offload.machine import locality, numa
from offload.machine.arena import SLAB_BYTES, Arena
from offload.machine.description import CxlMemory, Machine
from offload.machine.probes.nodes import probe_cxl
from offload.machine.system import container_memory, system_memory
from offload.machine.topology import Kind, Topology, node_memory
from offload.memory.cxl.zone import CxlTier
from offload.memory.far_tier import NO_FAR_TIER, FarTier

_MARGIN_SHARE = 0.03  # a bound page that finds its node full ends the process
_LEAST_MARGIN = 16 * SLAB_BYTES
_LEAST_BYTES = 16 * MIB  # the probe's least sample


@dataclass(frozen=True)
class CxlRequest:
    """What the user has asked of the tier. The defaults take what is free."""

    size: Size | None = None
    nodes: tuple[int, ...] = ()

    @classmethod
    def of(cls, size: Size | None, nodes: int | Iterable[int] | None) -> "CxlRequest":
        given = () if nodes is None else tuple(nodes) if isinstance(nodes, Iterable) else (nodes,)
        if not all(type(each) is int and each >= 0 for each in given):
            raise UsageError(f"cxl_nodes takes node numbers, such as [2, 3], not {nodes!r}.")
        request = cls(size, tuple(sorted(set(given))))
        if request.is_off and given:
            raise UsageError("cxl_nodes and a CXL budget of 0 contradict each other.")
        return request

    @property
    def is_off(self) -> bool:
        return self.size is not None and not parse_size(self.size, "cxl", whole=10**12)

    @property
    def is_explicit(self) -> bool:
        return not self.is_off and (self.size is not None or bool(self.nodes))


class CxlSource:
    """The CXL memory of this machine or of a described one, from which a model gets its tier."""

    def __init__(self, isa: Isa, request: CxlRequest, machine: Machine | None) -> None:
        self._isa, self._size = isa, request.size
        self.nodes = () if machine else find_nodes(request)
        self._tier: FarTier = NO_FAR_TIER
        if machine and machine.cxl and not request.is_off:
            limit = cxl_limit(request.size, machine.cxl.total_bytes, machine.cxl.free_bytes, None)
            self._tier = CxlTier((), limit, machine.cxl.rates)
        elif machine and request.is_explicit:
            raise UsageError(f"{machine.name} has no CXL memory. The machine cxl-server has some.")

    def measure(self, ram_room: int) -> CxlMemory | None:
        """Probes the nodes afresh, with at most `ram_room` bytes of RAM."""
        if not self.nodes:
            return None
        total, free = cxl_memory(self.nodes)
        return CxlMemory(total, free, probe_cxl(self._isa, self.nodes, ram_room, free // 2, True))

    def tier(self, useful: int | None, ram: int, probe_room: int, gpu: Gpu | None) -> FarTier:
        """Returns the same tier each time, so that the plan and the load agree. `useful` and `ram`
        are as in `cxl_limit`, and the probe may use `probe_room` bytes of RAM."""
        if self._tier is not NO_FAR_TIER or not self.nodes:
            return self._tier
        total, free = cxl_memory(self.nodes)
        limit = cxl_limit(self._size, total, free, useful, ram)
        if min(limit, free) >= _LEAST_BYTES:
            probe_room = min(probe_room, system_memory().available // 2)
            rates = probe_cxl(self._isa, self.nodes, probe_room, min(limit, free // 2))
            self._tier = CxlTier(self.nodes, limit, rates, not gpu or _can_pin(self.nodes, gpu))
        else:
            least = format_size(_LEAST_BYTES)
            say_once(f"offload goes on without the CXL tier, which takes at least {least}.")
        return self._tier


def find_nodes(request: CxlRequest) -> tuple[int, ...]:
    """Returns the tier's NUMA nodes. If it was asked for and has none, it raises the reason."""
    if request.is_off:
        return ()
    machine = locality.refresh_topology()
    usable = [node for node in machine.nodes if node.number in machine.allowed]
    nodes = request.nodes or tuple(node.number for node in usable if node.kind is Kind.CXL)
    if unknown := set(nodes) - {node.number for node in usable}:
        raise UsageError(
            f"There is no node {min(unknown)} with memory that this process may use. "
            f"{_listed(machine)} {_offline(machine)}".strip()
        )
    if obstacle := _obstacle(machine, nodes):
        if request.is_explicit:
            raise UsageError(f"The CXL tier was asked for, and cannot be used. {obstacle}")
        if machine.offline or any(node.kind is Kind.CXL for node in machine.nodes):
            say_once(f"offload goes on without the CXL tier. {obstacle}")
        return ()
    locality.set_aside(nodes)
    return nodes


def cxl_memory(nodes: Sequence[int]) -> tuple[int, int]:
    """Returns the total and the free bytes. Stripes are even, so the smallest node sets both."""
    total, free = (len(nodes) * min(each) for each in zip(*map(node_memory, nodes), strict=True))
    return total, free


def cxl_limit(size: Size | None, total: int, free: int, useful: int | None, ram: int = 0) -> int:
    """Returns the tier's budget, as `make_budget` does for RAM. A container's limit covers this
    tier and the model's `ram` bytes together."""
    asked = None if size is None else parse_size(size, "cxl", total)
    if ram and (container := container_memory()):
        free = min(free, container.available - ram)
    spare = max(0, free - max(_LEAST_MARGIN, int(_MARGIN_SHARE * free)))
    if asked is not None and (useful is None or min(asked, useful) <= spare):
        return asked if useful is None else min(asked, spare)
    if asked is not None:
        logging.getLogger("offload").warning(
            f"The CXL budget is {format_size(asked)}, but only {format_size(max(0, free))} is "
            f"free there, so offload uses {format_size(spare)}."
        )
    return spare


def _can_pin(nodes: Sequence[int], gpu: Gpu) -> bool:
    """Whether pinned pages stay there. They leave ZONE_MOVABLE, the default for CXL memory."""
    arena = _trial(nodes)
    if not gpu.pin(arena.address, arena.capacity):
        return True  # nothing will be pinned, so nothing will move
    try:
        stayed = numa.nodes_of(arena.address, arena.capacity).keys() <= set(nodes)
    finally:
        gpu.unpin(arena.address)
    if not stayed:
        say_once(
            "Pinning would move pages off the CXL tier, so copies from it to the GPU are slower. "
            "Bring it online with `daxctl reconfigure-device --mode=system-ram --no-movable`."
        )
    return stayed


def _trial(nodes: Sequence[int]) -> Arena:
    arena = Arena(SLAB_BYTES * len(nodes))
    numa.bind(arena.address, arena.capacity, nodes, stripes=True)
    ctypes.memset(arena.address, 0, arena.capacity)
    return arena


def _obstacle(machine: Topology, nodes: Sequence[int]) -> str | None:
    if not nodes:
        if any(node.kind is Kind.CXL for node in machine.nodes):
            return "This process's cpuset leaves its nodes out. Add them to cpuset.mems."
        return _offline(machine) or (
            f"This machine has no CXL memory. {_listed(machine)} Leave `cxl` out, or name a far "
            "node with cxl_nodes= (--cxl-nodes)."
        )
    if not locality.ram_nodes(without=nodes):
        return f"It would leave no node for RAM. {_listed(machine)} Name a node that is farther."
    try:
        arena = _trial(nodes)
        found = numa.nodes_of(arena.address, arena.capacity)
    except OSError as error:
        return (
            f"The system refuses mbind or move_pages ({error.strerror}). In a container, allow "
            "both: `docker run --cap-add SYS_NICE`, with a seccomp profile that has move_pages."
        )
    return None if found.keys() <= set(nodes) else "Its nodes are full. Free some memory there."


def _listed(machine: Topology) -> str:
    usable = [node for node in machine.nodes if node.number in machine.allowed]
    nodes = ", ".join(f"{n.number} ({n.kind}, {format_size(n.total_bytes)})" for n in usable)
    return f"Its nodes: {nodes}." if nodes else "It shows no NUMA nodes."


def _offline(machine: Topology) -> str:
    return " ".join(
        f"{each.name} ({format_size(each.size_bytes)} of CXL memory) is not online. "
        f"Run `{each.hint}`."
        for each in machine.offline
    )
