"""Which of the machine's nodes are RAM to this process, and keeping memory and threads on them."""

import contextlib
import os
from collections.abc import Collection
from functools import cache
from pathlib import Path

from offload.machine import numa
from offload.machine.load import allowed_cpus
from offload.machine.topology import Kind, Topology, read_topology

_NOT_RAM = (Kind.CXL, Kind.PMEM, Kind.GPU)

_set_aside: set[int] = set()  # nodes that a user has named as the CXL tier


@cache
def topology() -> Topology:
    return read_topology()


def refresh_topology() -> Topology:
    """Reads the topology again, since memory can be brought online while a process runs."""
    topology.cache_clear()
    return topology()


def ram_nodes(without: Collection[int] = ()) -> list[int]:
    machine = topology()
    return [
        node.number
        for node in machine.nodes
        if node.number in machine.allowed and node.kind not in _NOT_RAM
        if node.number not in _set_aside and node.number not in without
    ]


def other_nodes() -> list[int]:
    """Returns the nodes whose memory the system counts, though it is not RAM to this process."""
    own = ram_nodes()
    return [node.number for node in topology().nodes if own and node.number not in own]


def set_aside(nodes: Collection[int]) -> None:
    """Stops using these nodes as RAM. It is for good, since bound arenas would not change back."""
    _set_aside.update(nodes)
    far = {cpu for node in topology().nodes if node.number in nodes for cpu in node.cpus}
    for thread in Path("/proc/self/task").iterdir() if far else ():
        with contextlib.suppress(OSError):  # it has ended
            if near := os.sched_getaffinity(int(thread.name)) - far:
                os.sched_setaffinity(int(thread.name), near)


def keep_in_ram(address: int, nbytes: int, near: int | None = None) -> None:
    """Keeps a range on RAM nodes, at best `near`. Under pressure the kernel would use any.

    Every thread reads some of each matrix, so without `near` the range is interleaved over the
    threads' nodes. A policy of the user's that names only RAM is left to act instead.
    """
    if len(topology().nodes) < 2:
        return
    own = ram_nodes()
    with contextlib.suppress(OSError):  # a container may forbid it
        chosen = numa.chosen_nodes()
        if chosen and chosen.issubset(own):
            return
        if near in own and len(own) > 1:
            numa.prefer(address, nbytes, near)
        elif chosen is None and len(homes := _nodes_to_interleave()) > 1:
            numa.bind(address, nbytes, homes, stripes=True)
        elif other_nodes():
            numa.bind(address, nbytes, own)


def _nodes_to_interleave() -> list[int]:
    """Returns the RAM nodes that the threads may run on. There are none if the process may use
    memory that is not RAM, since interleaved pages overflow from a full node onto any other."""
    machine, cpus = topology(), allowed_cpus()
    if machine.allowed.intersection(other_nodes()):
        return []
    own = ram_nodes()
    return [n.number for n in machine.nodes if n.number in own and not n.cpus.isdisjoint(cpus)]
