"""The C++ core, which is absent when the package was built without a compiler."""

import ctypes
import logging
from functools import cache

import torch  # First, so that the core binds to torch's OpenMP runtime.

try:
    import offload._native as core
except ImportError as error:
    MISSING: str | None = str(error)
else:
    MISSING = None

__all__ = ["MISSING", "bytes_at", "core", "tensor_at", "warn_if_missing"]


@cache
def warn_if_missing() -> None:
    if MISSING:
        logging.getLogger("offload").warning(
            "offload is running without its native core, so it is slow. Install a C++17 compiler "
            "and Python's headers, then reinstall it with `pip install --no-cache-dir`."
        )


def bytes_at(address: int, nbytes: int) -> memoryview:
    """Returns a writable view of memory that the caller keeps alive."""
    return _view_memory(address, nbytes, _WRITABLE)


def tensor_at(address: int, nbytes: int) -> torch.Tensor:
    return torch.frombuffer(bytes_at(address, nbytes), dtype=torch.uint8)


_WRITABLE = 0x200  # PyBUF_WRITE
_view_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
