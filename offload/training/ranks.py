"""The processes of a run under torchrun, and all that passes between them. Nothing is pickled."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from offload.base.errors import OffloadError, UsageError, one_line
from offload.devices.interface import CPU, GpuKind

Wait = Callable[[], None]


class LostRankError(OffloadError):
    """Another rank cannot be reached, or has stopped."""


@dataclass
class Ranks:
    """This process's place among the ranks, and their collectives. By default it is alone."""

    rank: int = 0
    count: int = 1
    local_rank: int = 0
    local_count: int = 1
    device: torch.device = CPU  # where large tensors are exchanged
    gpu_type: str | None = None  # the device type that the process group has a back end for

    @classmethod
    def of_launcher(cls) -> "Ranks":
        """Reads torchrun's variables. A cluster may set WORLD_SIZE alone, so RANK decides."""
        if "RANK" not in os.environ:
            return cls()
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        texts = [os.environ.get(name, default) for name, default in zip(names, "0101", strict=True)]
        if all(map(str.isdecimal, texts)):
            rank, count, local_rank, local_count = map(int, texts)
            if rank < count:
                return cls(rank, count, local_rank, max(local_count, local_rank + 1))
        found = ", ".join(f"{name}={text}" for name, text in zip(names, texts, strict=True))
        raise UsageError(f"{found} do not describe a rank. Start the run with torchrun.")

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @contextmanager
    def joined(self, timeout: float, kind: GpuKind | None) -> Iterator[None]:
        """Joins the process group for the block. `timeout` is in seconds."""
        if self.count == 1:
            yield
            return
        backend = "gloo"
        if kind and (gpu_backend := kind.collective_backend()):
            backend = f"cpu:gloo,{kind.device_type}:{gpu_backend}"
            self.gpu_type = kind.device_type
        try:
            distributed.init_process_group(backend, timeout=timedelta(seconds=timeout))
        except (RuntimeError, ValueError) as error:
            message = f"Rank {self.rank} cannot reach the others: {one_line(error)}"
            raise LostRankError(message) from error
        yield
        # Not after an error, when it could wait for a rank that is gone.
        with suppress(RuntimeError):
            distributed.destroy_process_group()

    def agree_on(self, device: torch.device) -> None:
        """Has large tensors exchanged on the GPU, but only if every rank computes on one."""
        self.device = device if all(self.gather(device.type == self.gpu_type)) else CPU

    def sum(self, *values: float) -> list[float]:
        """Returns each value's sum over the ranks. It also serves as a barrier."""
        if self.count == 1:
            return [*values]
        total = torch.tensor(values, dtype=torch.float64, device=CPU)
        self._start(distributed.all_reduce, total)()
        return total.tolist()

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's value, in order of rank. The values must be plain JSON."""
        if self.count == 1:
            return [value]
        text = bytearray(json.dumps(value).encode())
        sizes = self.sum(*(len(text) if rank == self.rank else 0 for rank in range(self.count)))
        found = []
        for rank, nbytes in enumerate(sizes):
            data = text if rank == self.rank else bytearray(int(nbytes))
            self.broadcast(torch.frombuffer(data, dtype=torch.uint8), rank)()
            found.append(json.loads(data))
        return found

    def reduce(self, values: torch.Tensor, owner: int) -> Wait:
        """Starts summing all ranks' values into the owner's, and returns what waits for that."""
        return self._start(distributed.reduce, values, owner)

    def broadcast(self, values: torch.Tensor, owner: int) -> Wait:
        return self._start(distributed.broadcast, values, owner)

    def _start(self, collective: Any, *arguments: Any) -> Wait:
        with self._explained():
            work = collective(*arguments, async_op=True)

        def wait() -> None:
            with self._explained():
                work.wait()

        return wait

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            is_late = any(sign in str(error).lower() for sign in ("timed out", "timeout"))
            cause = "has not answered within --rank-timeout" if is_late else "has stopped"
            raise LostRankError(f"Another rank {cause}, so rank {self.rank} stops too.") from error
