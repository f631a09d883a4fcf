"""All that offload asks of a GPU.

A kind of GPU is one module that implements `GpuKind`, `Gpu` and `Event`, and an entry in
`registry.py`. `cuda.py` is the example, and the tests have a strict stand-in.
"""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend

from offload.base import tracing
from offload.devices.launches import Launch

CPU = torch.device("cpu")


def is_flash_attention_enabled() -> bool:
    """Whether `sdpa_kernel` allows it. torch keeps this switch under CUDA for all devices."""
    return torch.backends.cuda.flash_sdp_enabled()


class GpuKind(ABC):
    """A family of GPUs with one runtime, such as CUDA: what can be asked before a card is open."""

    name: str  # of the runtime, in messages
    device_type: str  # as in `device=`, and the key of its random states in training checkpoints
    host_bytes: int  # the RAM that the runtime takes once a model has run
    later_host_bytes: int  # the part of that which comes after a card is opened

    @abstractmethod
    def version(self) -> str:
        """Returns the runtime's version. Self-tests run again if it or the kind's file changes."""

    @abstractmethod
    def count_cards(self) -> int:
        """Returns how many cards this process sees, without starting the runtime."""

    @abstractmethod
    def choose_index(self, asked: int | None) -> int:
        """Returns the index of the card to use, without starting the runtime. Raises NoGpuError."""

    @abstractmethod
    def open(self, index: int) -> "Gpu":
        """Starts the runtime on a card, or raises NoGpuError. Callers use `registry.open_gpu`."""

    @abstractmethod
    def make_current(self, index: int) -> None:
        """Makes this the card that `choose_index(None)` and torch's collectives take."""

    @abstractmethod
    def total_bytes(self) -> int:
        """Returns the size of the current card, for benchmarks of other engines."""

    @abstractmethod
    def peak_bytes(self) -> int | None:
        """Returns the most that torch has reserved on the current card, or None without one."""

    @abstractmethod
    def random_state(self) -> list[torch.Tensor]:
        """Returns the state of each card's generator, or nothing if the runtime has not started."""

    @abstractmethod
    def set_random_state(self, states: list[torch.Tensor]) -> None:
        """Restores what `random_state` gave, perhaps on a machine with more or fewer cards."""

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, torch.OutOfMemoryError)

    def attention_kernels(self) -> list[SDPBackend]:
        """Returns the kernels of attention that torch may now choose from on this kind."""
        switches = torch.backends.cuda  # they hold for all devices
        states = {
            SDPBackend.FLASH_ATTENTION: switches.flash_sdp_enabled(),
            SDPBackend.EFFICIENT_ATTENTION: switches.mem_efficient_sdp_enabled(),
            SDPBackend.MATH: switches.math_sdp_enabled(),
        }
        return [kernel for kernel, is_enabled in states.items() if is_enabled]

    def rounds_float32(self) -> bool:
        """Whether float32 matmuls may now round their operands, as TF32 does."""
        return False

    def collective_backend(self) -> str | None:
        """Returns torch.distributed's back end for this kind. With None, ranks exchange in RAM."""
        return None

    def card_of_node(self, node: int, root: Path) -> str | None:
        """Names the card whose memory is this NUMA node, if any, from the files under `root`."""
        return None


class GpuStream(Enum):
    """Work in one stream runs in order, and only events order it against the other streams."""

    COMPUTE = tracing.GPU  # torch's current stream
    COPY = tracing.TO_GPU
    RETURN = tracing.FROM_GPU  # copies to RAM wait for kernels, and would hold up those to the GPU


class Event(ABC):
    """Stands for the work before its latest `record`. One that was never recorded is done."""

    @abstractmethod
    def record(self, stream: GpuStream) -> None: ...

    @abstractmethod
    def hold(self, stream: GpuStream) -> None:
        """Makes the stream's later work wait for this event. The host goes on."""

    @abstractmethod
    def wait(self) -> None:
        """Blocks the host until the event is done."""

    @abstractmethod
    def is_done(self) -> bool: ...

    @abstractmethod
    def seconds_until(self, later: "Event") -> float:
        """Returns the time between two events, which must be timed and done."""


class Gpu(ABC):
    """One open card: its memory, its streams, and copies to and from it."""

    name: str
    identity: str  # names the card and its driver; the outcomes of self-tests are kept under it
    has_bf16: bool
    capability: tuple[int, int]  # CUDA's compute capability, by which kernels choose instructions
    multiprocessors: int
    link: str  # such as "PCIe 4.0 x16"
    address: str | None = None  # on the PCI bus
    runtime_bytes: int  # the VRAM that the libraries' workspaces and the allocator's rounding take

    def __init__(self, kind: GpuKind, device: torch.device) -> None:
        self.kind, self.device = kind, device
        self.tested: dict[str, str | None] = {}  # why each fast path failed its self-test, or None

    @abstractmethod
    def opener(self) -> "Callable[[], Gpu] | None":
        """Returns a picklable function that opens this card in another process, if one can."""

    @abstractmethod
    def memory(self) -> tuple[int, int]:
        """Returns the card's total bytes, and those that this process could still allocate."""

    @abstractmethod
    def cached_bytes(self) -> int:
        """Returns the bytes that are freed, but kept by the allocator."""

    @abstractmethod
    def release_cached(self) -> None:
        """Gives freed VRAM back to the driver, which waits for the whole device."""

    @abstractmethod
    def pin(self, address: int, nbytes: int) -> bool:
        """Returns False if the system refuses. No copy may span two pinned ranges."""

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
        """Queues copies. Pinned RAM is read or written later; other RAM, before this returns."""

    @abstractmethod
    def map(self, nbytes: int) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Returns new pinned bytes as a CPU tensor, and as a tensor that kernels reach over the
        link. Only the first keeps them alive. Returns None if the system refuses."""

    @abstractmethod
    def prepare(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """Compiles and loads the kernels, and returns a function that queues them in the compute
        stream. Raises RuntimeError."""

    @abstractmethod
    def make_graph(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """Is like `prepare`, but its function queues them all as one graph."""

    @abstractmethod
    def is_idle(self) -> bool:
        """Whether the compute stream has finished its work. Raises if a kernel has faulted."""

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
        """Makes this the current card, where work goes that names no device."""
        return nullcontext()

    def launch(self, launches: Sequence[Launch]) -> None:
        self.prepare(launches)()

    def upload(
        self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], is_pinned: bool
    ) -> None:
        nbytes = sum(each.nbytes for each in sources) if tracing.active else 0
        with self.span("copy", nbytes, GpuStream.COPY):
            self.copy(GpuStream.COPY, targets, sources, is_pinned)

    def download(self, target: torch.Tensor, source: torch.Tensor, is_pinned: bool) -> None:
        with self.span("copy", target.nbytes, GpuStream.RETURN):
            self.copy(GpuStream.RETURN, [target], [source], is_pinned)

    def span(
        self, name: str, nbytes: int = 0, stream: GpuStream = GpuStream.COMPUTE
    ) -> AbstractContextManager[None]:
        """Shows in a trace when the work queued in this block ran."""
        if not (timeline := tracing.active):
            return tracing.UNTRACED
        return timeline.log_of(self, lambda: _TimedWork(self)).around(name, nbytes, stream)

    def unmap(self, host: torch.Tensor) -> None:
        """Must be called before the last reference to bytes from `map` is dropped."""
        self.drain()

    def for_another_thread(self, queue: Callable[[], object]) -> Callable[[], object]:
        """Returns a function that calls `queue` with this thread's compute stream as its own."""
        return queue

    def running_a_model(self) -> AbstractContextManager[None]:
        """Surrounds each call of a model, for settings that are to hold only meanwhile."""
        return nullcontext()

    def allocate(self, nbytes: int) -> torch.Tensor:
        """Returns VRAM that kernels and uploads may use at once. Raises torch.OutOfMemoryError."""
        with torch.inference_mode(False):
            memory = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        # The allocator may hand out memory that a queued kernel has yet to finish with.
        self.mark(GpuStream.COMPUTE).hold(GpuStream.COPY)
        return memory

    def mark(self, stream: GpuStream, is_timed: bool = False) -> Event:
        """Returns an event that stands for the work queued in the stream so far."""
        event = self.event(is_timed)
        event.record(stream)
        return event

    def drain(self) -> None:
        """Waits for every stream, as is needed before memory that they use is freed."""
        for stream in GpuStream:
            self.mark(stream).wait()


class _TimedWork:
    """Places a GPU's events on the host's clock, by their distance from one that it waited for."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._anchor = gpu, gpu.mark(GpuStream.COMPUTE, is_timed=True)
        self._anchor.wait()
        self._anchor_time = time.perf_counter()
        self._queued: deque[tuple[GpuStream, str, Event, Event, int]] = deque()

    @contextmanager
    def around(self, name: str, nbytes: int, stream: GpuStream) -> Iterator[None]:
        start = self._gpu.mark(stream, is_timed=True)
        yield
        self._queued.append((stream, name, start, self._gpu.mark(stream, is_timed=True), nbytes))

    def take(self, is_last: bool) -> Iterator[tracing.Slice]:
        if is_last:
            self._gpu.drain()
        while self._queued and self._queued[0][3].is_done():
            stream, name, start, end, nbytes = self._queued.popleft()
            began = self._anchor_time + self._anchor.seconds_until(start)
            yield tracing.Slice(stream.value, name, began, began + start.seconds_until(end), nbytes)
