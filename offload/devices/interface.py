"""All that offload asks of a GPU. `cuda.py` supplies it, and the tests supply a strict stand-in."""

import time
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum

import torch
from torch.nn.attention import SDPBackend

from offload.base import tracing

CPU = torch.device("cpu")


def is_out_of_memory(error: BaseException) -> bool:
    """torch's allocator has an exception for a full card. The driver and the libraries do not."""
    signs = ("CUDA error: out of memory", "_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def attention_kernels() -> list[SDPBackend]:
    """Those that torch may choose from now, as `sdpa_kernel` takes them."""
    flags = torch.backends.cuda
    states = {
        SDPBackend.CUDNN_ATTENTION: flags.cudnn_sdp_enabled(),
        SDPBackend.FLASH_ATTENTION: flags.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: flags.mem_efficient_sdp_enabled(),
        SDPBackend.MATH: flags.math_sdp_enabled(),
    }
    return [kernel for kernel, is_enabled in states.items() if is_enabled]


class GpuStream(Enum):
    """A stream. Work in one lane runs in order; only events order it against the others."""

    COMPUTE = tracing.GPU  # torch's current stream
    COPY = tracing.TO_GPU
    RETURN = (
        tracing.FROM_GPU
    )  # of copies to RAM, which wait for kernels and would hold up the others


class Event(ABC):
    """Stands for the work before its latest `record`. One that was never recorded is done."""

    @abstractmethod
    def record(self, stream: GpuStream) -> None: ...

    @abstractmethod
    def hold(self, stream: GpuStream) -> None:
        """Makes the lane's later work wait for this event. The host goes on."""

    @abstractmethod
    def wait(self) -> None:
        """Blocks the host."""

    @abstractmethod
    def is_done(self) -> bool: ...

    @abstractmethod
    def seconds_until(self, later: "Event") -> float:
        """Both must be timed, and done."""


class Gpu(ABC):
    name: str
    identity: str  # of the card and its driver, for the outcomes of self-tests
    has_bf16: bool
    link: str  # such as "PCIe 4.0 x16"
    address: str | None = None  # on the PCI bus
    runtime_bytes: int  # of VRAM: the libraries' workspaces, and the allocator's rounding

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tested: dict[str, str | None] = {}  # why each fast path failed its self-test, or None
        _opened[device] = self

    @abstractmethod
    def opener(self) -> "Callable[[], Gpu] | None":
        """Something picklable that opens the same card in another process, if anything can."""

    @abstractmethod
    def memory(self) -> tuple[int, int]:
        """The card's bytes, and those that this process could still allocate."""

    @abstractmethod
    def cached_bytes(self) -> int:
        """Freed, and kept by the allocator."""

    @abstractmethod
    def release_cached(self) -> None:
        """Gives freed VRAM back to the driver, which waits for the whole device."""

    @abstractmethod
    def pin(self, address: int, length: int) -> bool:
        """False if the system refuses. No copy may cross from one pinned range into the next."""

    @abstractmethod
    def unpin(self, address: int) -> None: ...

    @abstractmethod
    def event(self, is_timed: bool = False) -> Event: ...

    @abstractmethod
    def copy(
        self,
        stream: GpuStream,
        targets: Sequence[torch.Tensor],
        sources: Sequence[torch.Tensor],
        is_pinned: bool,
    ) -> None:
        """Pinned RAM is read or written later; other RAM, before this returns."""

    @abstractmethod
    def map(self, length: int) -> tuple[torch.Tensor, torch.Tensor] | None:
        """New pinned bytes, as a CPU tensor and as one that kernels reach over the link. The second
        does not keep them alive. None if the system refuses."""

    @abstractmethod
    def capture(self, launch: Callable[[], object]) -> Callable[[], object]:
        """Notes the kernels that `launch` queues, without running them, and gives what queues them
        again at the same addresses. They must neither allocate nor make the host wait. Raises
        RuntimeError."""

    @abstractmethod
    def fuses_attention(
        self,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        mask: torch.Tensor | None,
        is_causal: bool,
    ) -> bool:
        """Whether torch has a kernel for these that does not build all of the scores. The query
        has as many heads as the keys."""

    def as_current(self) -> AbstractContextManager[object]:
        """Triton launches its kernels on the current device, wherever their operands lie."""
        return nullcontext()

    def upload(
        self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], is_pinned: bool
    ) -> None:
        length = sum(each.nbytes for each in sources) if tracing.active else 0
        with self.span("copy", length, GpuStream.COPY):
            self.copy(GpuStream.COPY, targets, sources, is_pinned)

    def download(self, target: torch.Tensor, source: torch.Tensor, is_pinned: bool) -> None:
        with self.span("copy", target.nbytes, GpuStream.RETURN):
            self.copy(GpuStream.RETURN, [target], [source], is_pinned)

    def span(
        self, name: str, length: int = 0, stream: GpuStream = GpuStream.COMPUTE
    ) -> AbstractContextManager[None]:
        """A trace shows when the work that is queued inside it ran. Not within a capture."""
        if not (timeline := tracing.active):
            return tracing.UNTRACED
        return timeline.log_of(self, lambda: _TimedWork(self)).around(name, length, stream)

    def unmap(self, host: torch.Tensor) -> None:
        """Before the last reference to mapped bytes is dropped."""
        self.drain()

    @contextmanager
    def running_a_model(self) -> Iterator[None]:
        """From Hopper on, torch prefers cuDNN's attention, which compiles for each new length of
        the KV cache: 83 ms a token on an H100. A user who leaves only that one on keeps it."""
        flags = torch.backends.cuda
        was_enabled = flags.cudnn_sdp_enabled()
        has_others = flags.flash_sdp_enabled() and flags.mem_efficient_sdp_enabled()
        try:
            flags.enable_cudnn_sdp(was_enabled and not has_others)
            yield
        finally:
            if was_enabled:
                flags.enable_cudnn_sdp(True)

    def allocate(self, length: int) -> torch.Tensor:
        """Bytes that either lane may use at once. Raises torch.OutOfMemoryError."""
        with torch.inference_mode(False):
            memory = torch.empty(length, dtype=torch.uint8, device=self.device)
        # The allocator may hand out memory that a queued kernel has yet to finish with.
        self.mark(GpuStream.COMPUTE).hold(GpuStream.COPY)
        return memory

    def mark(self, stream: GpuStream, is_timed: bool = False) -> Event:
        event = self.event(is_timed)
        event.record(stream)
        return event

    def drain(self) -> None:
        """Waits for every lane, before memory that they use is freed."""
        for stream in GpuStream:
            self.mark(stream).wait()


_opened = weakref.WeakValueDictionary[torch.device, Gpu]()


def gpu_of(device: torch.device) -> Gpu | None:
    """None unless offload has opened it."""
    return _opened.get(device)


class _TimedWork:
    """Places a GPU's events on the host's clock, by their distance from one that it waited for."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._anchor = gpu, gpu.mark(GpuStream.COMPUTE, is_timed=True)
        self._anchor.wait()
        self._anchor_time = time.perf_counter()
        self._queued: deque[tuple[GpuStream, str, Event, Event, int]] = deque()

    @contextmanager
    def around(self, name: str, length: int, stream: GpuStream) -> Iterator[None]:
        start = self._gpu.mark(stream, is_timed=True)
        yield
        self._queued.append((stream, name, start, self._gpu.mark(stream, is_timed=True), length))

    def take(self, is_last: bool) -> Iterator[tracing.Slice]:
        if is_last:
            self._gpu.drain()
        while self._queued and self._queued[0][3].is_done():
            stream, name, start, end, length = self._queued.popleft()
            began = self._anchor_time + self._anchor.seconds_until(start)
            yield tracing.Slice(stream.value, name, began, began + start.seconds_until(end), length)
