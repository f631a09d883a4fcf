"""Touches memory before it is needed, on a virtual machine that hands idle pages back to its host.

There the first touch of a page takes several times as long as reading it from a drive. Pages that
were touched and then freed are the next that the kernel gives out.
"""

import ctypes
import threading
import time
from pathlib import Path

from offload.base.errors import OffloadError
from offload.base.sizes import MIB
from offload.machine.arena import Arena
from offload.machine.cgroups import read_text
from offload.machine.system import process_bytes, system_memory

# Linux gives this a page order once a balloon driver reports free pages, and else -1, unsigned.
_REPORTED_ORDER = Path("/sys/module/page_reporting/parameters/page_reporting_order")
_MOST_ORDER = 20
_STEP_BYTES = 32 * MIB  # Each step has to wait for the interpreter's lock.
_WATCH_SECONDS = 0.02
_SYSTEM_SECONDS = 0.25  # Finding the free memory takes many waits for that lock.
_SHARERS = 4  # Between two such looks, this many commands can take their shares of it.

_running: list[tuple[threading.Thread, threading.Event]] = []


def gives_idle_pages_back() -> bool:
    order = read_text(_REPORTED_ORDER).strip()
    return order.isdigit() and int(order) <= _MOST_ORDER


def start_prefaulting(nbytes: int, most_process_bytes: int, least_free_bytes: int) -> None:
    """Has a thread touch up to `nbytes`. It holds only as much as leaves the process within
    `most_process_bytes` and the system with `least_free_bytes`, and gives way as others grow."""
    try:
        arena, is_over = Arena(nbytes), threading.Event()
    except OffloadError:  # such as a limit on address space
        return
    arguments = arena, most_process_bytes, least_free_bytes, is_over
    thread = threading.Thread(target=_touch, args=arguments, name="offload-prefault", daemon=True)
    thread.start()
    _running.append((thread, is_over))


def stop_prefaulting() -> None:
    """Frees what was touched, if anything. Call it before measuring the process or free memory,
    and no earlier, since the host soon takes freed pages back."""
    while _running:
        thread, is_over = _running.pop()
        is_over.set()
        thread.join()


def _touch(arena: Arena, most_process: int, least_free: int, is_over: threading.Event) -> None:
    held, most_held, next_look = 0, 0, 0.0
    try:
        while not is_over.is_set():
            if time.monotonic() >= next_look:
                spare = system_memory().available - least_free
                most_held = held + min(spare, spare // _SHARERS)
                next_look = time.monotonic() + _SYSTEM_SECONDS
            room = min(most_process - process_bytes(), most_held - held)
            if room < 0 and held:
                held = max(0, held + room) // _STEP_BYTES * _STEP_BYTES
                arena.release(held)
            elif min(room, arena.capacity - held) >= _STEP_BYTES:
                ctypes.memset(arena.address + held, 0, _STEP_BYTES)  # Other threads run meanwhile.
                held += _STEP_BYTES
            else:
                is_over.wait(_WATCH_SECONDS)
    except OSError:  # such as no descriptor to spare
        pass
    finally:
        arena.release()
