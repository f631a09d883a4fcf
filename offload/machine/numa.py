"""The system calls that put pages on a node, and that say where they are."""

import ctypes
import errno
import mmap
import os
import platform
import sys
from collections import Counter
from collections.abc import Collection

import numpy

# The C library wraps none of them, and libnuma is seldom installed.
_NUMBERS = {"x86_64": (237, 239, 279), "aarch64": (235, 236, 239)}
_MBIND, _GET_MEMPOLICY, _MOVE_PAGES = _NUMBERS.get(platform.machine(), (0, 0, 0))
_PREFERRED, _BIND, _INTERLEAVE = 1, 2, 3
_STRICT, _MOVE = 1, 2
_WORD_BITS = 64
_MOST_NODES = 1024
_PAGES_AT_ONCE = 65536

_libc = ctypes.CDLL(None, use_errno=True)


def bind(
    address: int, nbytes: int, nodes: Collection[int], moves: bool = False, stripes: bool = False
) -> None:
    """Puts pages on the nearest of the nodes, or `stripes` them over all. Raises OSError, with EIO
    if it `moves` pages that are pinned or being read into."""
    mode = _INTERLEAVE if stripes and len(nodes) > 1 else _BIND
    _set_policy(address, nbytes, mode, nodes, _STRICT | _MOVE if moves else 0)


def prefer(address: int, nbytes: int, node: int) -> None:
    _set_policy(address, nbytes, _PREFERRED, [node], 0)


def chosen_nodes() -> set[int] | None:
    """Returns the nodes that this thread's own policy names, such as numactl's, or None if it has
    no policy. Raises OSError."""
    mode, mask = ctypes.c_int(), ctypes.create_string_buffer(_MOST_NODES // 8)
    _call(_GET_MEMPOLICY, ctypes.addressof(mode), ctypes.addressof(mask), _MOST_NODES + 1, 0, 0)
    bits = int.from_bytes(mask.raw, sys.byteorder)
    return {node for node in range(bits.bit_length()) if bits >> node & 1} if mode.value else None


def nodes_of(address: int, nbytes: int, step: int = mmap.PAGESIZE) -> Counter[int]:
    """Returns the resident bytes on each node, from one page in each `step`. Raises OSError."""
    found = Counter[int]()
    for start in range(address, address + nbytes, step * _PAGES_AT_ONCE):
        stop = min(address + nbytes, start + step * _PAGES_AT_ONCE)
        pages = numpy.arange(start, stop, step, dtype=numpy.uint64)
        nodes = numpy.empty(len(pages), numpy.int32)
        _call(_MOVE_PAGES, 0, len(pages), pages.ctypes.data, 0, nodes.ctypes.data, 0)
        counts = numpy.bincount(nodes[nodes >= 0])
        found.update({node: int(count) * step for node, count in enumerate(counts) if count})
    return found


def _set_policy(address: int, nbytes: int, mode: int, nodes: Collection[int], flags: int) -> None:
    words = max(nodes) // _WORD_BITS + 1
    bits = sum(1 << node for node in nodes).to_bytes(words * _WORD_BITS // 8, sys.byteorder)
    mask = ctypes.create_string_buffer(bits)
    # The kernel reads one bit less than it is told.
    _call(_MBIND, address, nbytes, mode, ctypes.addressof(mask), words * _WORD_BITS + 1, flags)


def _call(number: int, *arguments: int) -> None:
    if sys.platform != "linux" or not number:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if _libc.syscall(*map(ctypes.c_long, (number, *arguments))) < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
