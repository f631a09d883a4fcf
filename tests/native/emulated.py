"""The core, built for aarch64 and run under qemu-user, on tensors that this process can see."""

import mmap
import subprocess
from pathlib import Path

import torch
from native.builds import build, library_path, require

_MEMORY_BYTES = 2**28


def build_driver():
    compiler = require("aarch64-linux-gnu-g++", "g++-aarch64-linux-gnu")
    settings = {"CMAKE_SYSTEM_NAME": "Linux", "CMAKE_SYSTEM_PROCESSOR": "aarch64"}
    settings |= {"CMAKE_CXX_COMPILER": compiler, "CMAKE_EXE_LINKER_FLAGS": "-static"}
    settings |= {"OpenMP_gomp_LIBRARY": library_path(compiler, "libgomp.a")}
    return build(Path(__file__).parent, "neon", **settings) / "driver"


class EmulatedCore:
    def __init__(self, driver, path):
        with path.open("w+b") as file:
            file.truncate(_MEMORY_BYTES)
            self._memory = mmap.mmap(file.fileno(), _MEMORY_BYTES)
        self.address, self._used = torch.frombuffer(self._memory, dtype=torch.uint8).data_ptr(), 0
        # The oldest 64-bit core: the kernels may use nothing that came later.
        command = [require("qemu-aarch64", "qemu-user"), "-cpu", "cortex-a53", driver, path]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen([*command, str(self.address)], **pipes)

    def share(self, tensor, skew=0):
        """A copy with the same strides that the core can reach, `skew` bytes off alignment."""
        if tensor is None:
            return None
        stored = tensor.untyped_storage()
        start = self._used + skew
        self._used = start + stored.nbytes() + -(start + stored.nbytes()) % 64
        room = torch.frombuffer(
            self._memory, dtype=torch.uint8, count=stored.nbytes(), offset=start
        ).untyped_storage()
        room.copy_(stored)
        return tensor.new_empty(0).set_(
            room, tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    def call(self, name, *arguments):
        """In the order in which driver.cpp reads them."""
        print(name, *_words(arguments), file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == "neon\n"

    def close(self):
        self._process.communicate()
        assert self._process.returncode == 0


def _words(value):
    if isinstance(value, tuple | list):
        length = [len(value)] if isinstance(value, list) else []
        return length + [word for item in value for word in _words(item)]
    if isinstance(value, torch.Tensor):
        return [value.data_ptr()]
    return [int(bool(value)) if value is None or isinstance(value, bool) else value]
