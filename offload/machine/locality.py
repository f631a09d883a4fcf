"""Which of the machine's nodes are RAM to this process, and keeping memory and threads on them."""

import contextlib
import os
from collections.abc import Collection
from functools import cache
from pathlib import Path

from offload.machine import numa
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
    """Keeps a range on RAM nodes, at best `near`. Under pressure the kernel would use any."""
    own = ram_nodes()
    with contextlib.suppress(OSError):  # a container may forbid it
        if near in own and len(own) > 1:
            numa.prefer(address, nbytes, near)
        elif other_nodes():
            numa.bind(address, nbytes, own)
