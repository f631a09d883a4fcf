"""Where the pages of arenas land, by move_pages and by the kernel's own counts for each node."""

import contextlib
import ctypes
import mmap

import numpy
from guest.hardware import CXL_NODE, DRAM_NODE, NVDIMM_NODE, PLAIN_NODE
from guest.usage import anonymous_bytes

from offload.machine import locality, numa
from offload.machine.arena import Arena

LENGTH = 16 << 20
LEAST_PLACED = 0.99
_SET_MEMPOLICY, _DEFAULT, _PREFERRED = 238, 0, 1


def check_binding(report):
    locality.refresh_topology()
    with report.section("Binding"):
        for node in (DRAM_NODE, PLAIN_NODE, NVDIMM_NODE, CXL_NODE):
            _check_bound(report, node)
        _check_moved(report)
        _check_striped(report)
        for node in (NVDIMM_NODE, CXL_NODE):
            _check_ram_stays_off(report, node)


def _check_bound(report, node):
    arena, before = Arena(LENGTH), anonymous_bytes()
    numa.bind(arena.address, LENGTH, [node])
    ctypes.memset(arena.address, 1, LENGTH)
    counted = (anonymous_bytes() - before)[node] / LENGTH
    share = _share(arena.address, node)
    measured = f"{share:.1%} by move_pages, {counted:.1%} by numa_maps"
    report.check(min(share, counted) >= LEAST_PLACED, f"an arena bound to node {node}", measured)


def _check_moved(report):
    arena, contents = Arena(LENGTH), numpy.random.default_rng(0).bytes(LENGTH)
    ctypes.memmove(arena.address, contents, LENGTH)
    for node in (CXL_NODE, DRAM_NODE):
        numa.bind(arena.address, LENGTH, [node], moves=True)
        share = _share(arena.address, node)
        is_intact = ctypes.string_at(arena.address, LENGTH) == contents
        measured = f"{share:.1%} there, {'intact' if is_intact else 'changed'}"
        report.check(share >= LEAST_PLACED and is_intact, f"pages moved to node {node}", measured)


def _check_striped(report):
    arena, nodes = Arena(LENGTH), [PLAIN_NODE, CXL_NODE]
    numa.bind(arena.address, LENGTH, nodes, stripes=True)
    ctypes.memset(arena.address, 1, LENGTH)
    shares = [_share(arena.address, node) for node in nodes]
    measured = " and ".join(f"{share:.1%}" for share in shares)
    report.check(min(shares) >= LEAST_PLACED / 2, f"stripes over nodes {nodes}", measured)


def _check_ram_stays_off(report, node):
    """A preference for the node stands in for DRAM being full. Plain memory shows that it acts."""
    plain = mmap.mmap(-1, LENGTH, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    arena = Arena(LENGTH)
    addresses = [ctypes.addressof(ctypes.c_char.from_buffer(plain)), arena.address]
    with _preferring(node):
        for address in addresses:
            ctypes.memset(address, 1, LENGTH)
    strayed, leaked = (_share(address, node) for address in addresses)
    measured = f"{leaked:.1%} of it is there, against {strayed:.1%} of plain memory"
    report.check(
        not leaked and strayed >= LEAST_PLACED, f"a RAM arena avoids node {node}", measured
    )


@contextlib.contextmanager
def _preferring(node):
    call, mask = ctypes.CDLL(None).syscall, ctypes.c_ulong(1 << node)
    call(_SET_MEMPOLICY, _PREFERRED, ctypes.byref(mask), ctypes.c_ulong(64))
    try:
        yield
    finally:
        call(_SET_MEMPOLICY, _DEFAULT, None, ctypes.c_ulong(0))


def _share(address, node):
    return numa.nodes_of(address, LENGTH)[node] / LENGTH
