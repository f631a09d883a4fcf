"""A made-up CXL node. Its pages really lie on node 0; tests/guest has a kernel with a real one."""

from collections import Counter

import pytest

from offload.base.sizes import round_up
from offload.machine import locality, numa, system
from offload.machine.arena import SLAB_BYTES, Arena
from offload.machine.cgroups import MemoryLimit
from offload.machine.rates import CxlRates
from offload.machine.topology import Kind, Node, Topology
from offload.memory.cxl import budget

SIZE = 10**9
RAM = Node(0, Kind.DRAM, frozenset({0}), 8 * SIZE, (10, 20), 4, False, ())
CXL = Node(1, Kind.CXL, frozenset(), SIZE, (20, 10), 22, False, ("region0",))
BIND, NODES_OF = numa.bind, numa.nodes_of


def require_mbind():
    try:
        arena = Arena(SLAB_BYTES)
        BIND(arena.address, SLAB_BYTES, [0], stripes=True)
        NODES_OF(arena.address, SLAB_BYTES)
    except OSError as error:
        pytest.skip(f"this system refuses mbind or move_pages: {error.strerror}")


def pretend(monkeypatch, topology):
    monkeypatch.setattr(locality, "_set_aside", set())
    monkeypatch.setattr(locality, "refresh_topology", lambda: topology)
    monkeypatch.setattr(locality, "topology", lambda: topology)


class FarNode:
    def __init__(self, monkeypatch):
        require_mbind()
        self.slabs, self.rates = set(), CxlRates(40e9, 20e9, 40e9)
        pretend(monkeypatch, Topology((RAM, CXL), (), frozenset({0, 1})))
        monkeypatch.setattr(numa, "bind", self._bind)
        monkeypatch.setattr(numa, "nodes_of", self._nodes_of)
        monkeypatch.setattr(budget, "probe_cxl", lambda *_: self.rates)
        for module in (budget, system):
            monkeypatch.setattr(module, "node_memory", lambda _: MemoryLimit(SIZE, SIZE))

    def has(self, address):
        return address // SLAB_BYTES * SLAB_BYTES in self.slabs

    def resident(self, arena):
        """As the kernel counts them: the arena's bytes in RAM, and on this node."""
        found = self._nodes_of(arena.address, round_up(arena.capacity, SLAB_BYTES))
        return found[0], found[1]

    def _bind(self, address, length, nodes, moves=False, stripes=False):
        BIND(address, length, [0], moves)
        slabs = range(round_up(address, SLAB_BYTES), address + length, SLAB_BYTES)
        self.slabs = self.slabs.union(slabs) if 1 in nodes else self.slabs.difference(slabs)

    def _nodes_of(self, address, length, step=4096):
        found = Counter()
        for slab in range(address, address + length, SLAB_BYTES):
            found[int(self.has(slab))] += NODES_OF(slab, SLAB_BYTES, step).total()
        return +found
