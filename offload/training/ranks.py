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
from offload.devices.interface import CPU

Wait = Callable[[], None]


class LostRankError(OffloadError):
    pass


@dataclass
class Ranks:
    """By default, this process alone."""

    rank: int = 0
    count: int = 1
    local_rank: int = 0
    local_count: int = 1
    device: torch.device = CPU  # where large tensors are exchanged

    @classmethod
    def of_launcher(cls) -> "Ranks":
        """A cluster may set WORLD_SIZE for every process, so RANK must be there too."""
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
    def joined(self, timeout: float, uses_gpu: bool) -> Iterator[None]:
        if self.count == 1:
            yield
            return
        backend = "cpu:gloo,cuda:nccl" if uses_gpu and distributed.is_nccl_available() else "gloo"
        try:
            distributed.init_process_group(backend, timeout=timedelta(seconds=timeout))
        except (RuntimeError, ValueError) as error:
            raise LostRankError(
                f"Rank {self.rank} cannot reach the others: {one_line(error)}"
            ) from error
        yield
        # Not after an error, when it could wait for a rank that is gone.
        with suppress(RuntimeError):
            distributed.destroy_process_group()

    def agree_on(self, device: torch.device) -> None:
        """NCCL is used only if every rank computes on a GPU."""
        is_nccl = self.count > 1 and "nccl" in distributed.get_backend_config()
        self.device = device if all(self.gather(device.type == "cuda" and is_nccl)) else CPU

    def sum(self, *values: float) -> list[float]:
        if self.count == 1:
            return [*values]
        total = torch.tensor(values, dtype=torch.float64, device=CPU)
        self._start(distributed.all_reduce, total)()
        return total.tolist()

    def gather(self, value: Any) -> list[Any]:
        """Each rank's, which must be plain JSON."""
        if self.count == 1:
            return [value]
        text = bytearray(json.dumps(value).encode())
        lengths = self.sum(*(len(text) * (rank == self.rank) for rank in range(self.count)))
        found = []
        for rank, length in enumerate(lengths):
            data = text if rank == self.rank else bytearray(int(length))
            self.broadcast(torch.frombuffer(data, dtype=torch.uint8), rank)()
            found.append(json.loads(data))
        return found

    def reduce(self, values: torch.Tensor, owner: int) -> Wait:
        """Starts adding all ranks' up, in the owner's."""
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
