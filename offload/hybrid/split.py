"""Carries out a matmul on the GPU and the CPU at once."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn.functional import linear

from offload.base import tracing
from offload.base.native import tensor_at
from offload.devices.interface import Event, GpuStream
from offload.hybrid.planning.scheduler import Observed, Scheduler, size_class
from offload.hybrid.routes import Route, RowDivider, Stored, divide, resident_rows
from offload.kernels.device_matmul import DeviceMatmul
from offload.kernels.isa import Isa
from offload.kernels.matmul import Block, Matrix, NativeMatmul, ReferenceMatmul, start_matmul
from offload.kernels.neurons import NativeBlock, Part
from offload.machine.rates import Rates
from offload.memory.cyclic import CyclicStream, Span
from offload.memory.gpu.exchange import Exchange
from offload.memory.gpu.slots import Slot
from offload.memory.gpu.staging_ring import StagingRing


class Splitter:
    """Multiplies by dense weights wherever their rows lie, and times that for the scheduler. It is
    not thread-safe, and after any exception `recover` must be called first."""

    def __init__(
        self,
        isa: Isa,
        stream: CyclicStream,
        staging_ring: StagingRing,
        scheduler: Scheduler,
        row_divider: RowDivider,
        exchange: Exchange,
        scratch_bytes: int,
    ) -> None:
        self._isa, self._stream, self.staging_ring = isa, stream, staging_ring
        self.scheduler, self._row_divider, self.exchange = scheduler, row_divider, exchange
        self.gpu, self._residency = staging_ring.gpu, stream.residency
        self._scratch_bytes = scratch_bytes
        self._scratch: torch.Tensor | None = None
        self._cycle_bytes = sum(matrix.length for matrix in scheduler.setting.matrices)
        self.launches = 0
        self.cpu_bytes = self.gpu_bytes = 0
        self.cpu_seconds = 0.0
        self._unscheduled_seconds = 0.0
        self._pass_start: tuple[float, ...] = ()

    @property
    def rates(self) -> Rates:
        return self.scheduler.setting.rates

    @property
    def divides(self) -> bool:
        """Whether a token needs a dense weight that VRAM lacks, so that there is a share to set."""
        return self._stream.demand.cycle > 0

    def multiply(
        self,
        x: torch.Tensor,
        weight: Stored,
        span: Span,
        matrix: Matrix,
        bias: torch.Tensor | None,
        fits_gpu: bool = True,
    ) -> torch.Tensor:
        """Returns the result on x's device. Unless it `fits_gpu`, no row may be in VRAM."""
        tokens = size_class(x.numel() // matrix.inputs)
        route = self._row_divider.route(weight, span, tokens, None if fits_gpu else 0)
        whole = route.resident if route.gpu_rows == route.rows and not route.streams else None
        if whole is not None and whole.dtype is x.dtype and not x.is_cpu:
            self._stream.pass_by(span)
            self.launches += 1
            self.gpu_bytes += span.length
            with self.gpu.span("product", span.length):
                return linear(x, whole.t() if matrix.transposed else whole, bias)
        if route.gpu_rows < route.rows and not x.is_cpu:
            widest = x.numel() // matrix.inputs * max(matrix.inputs, matrix.outputs) * x.itemsize
            if widest > self.exchange.half_bytes:  # its copies in RAM would be outside the budget
                route = self._row_divider.route(weight, span, tokens, 1)
        out = self._split(x, weight, matrix, route)
        return out if bias is None else out.add_(bias)

    def multiply_neurons(
        self,
        x: torch.Tensor,
        start: Callable[[torch.Tensor], NativeBlock],
        rows: Mapping[Part, tuple[Stored, Span]],
    ) -> torch.Tensor | None:
        """Runs a block that skips neurons on the CPU, with one handoff. Returns None if the GPU
        takes any of its rows."""
        tokens = size_class(x.numel() // x.shape[-1])
        if any(self._row_divider.route(*each, tokens).gpu_rows for each in rows.values()):
            return None
        given = x if x.is_cpu else self.exchange.fetch(x)
        self.exchange.wait()
        block = start(given.view(x.shape))

        def consume(part: Part, blocks: list[Block]) -> None:
            began = time.perf_counter()
            block.multiply(part, blocks)
            self.cpu_seconds += tracing.since(began, "product")

        for part, (_, span) in rows.items():
            self._stream.read(span, partial(consume, part))
            self.cpu_bytes += span.length
        if x.is_cpu:
            return block.result()
        out = x.new_empty((x.numel() // x.shape[-1], x.shape[-1]))
        self.exchange.send(block.result().view(out.shape), out)
        self.launches += 2
        return out.view(x.shape)

    @staticmethod
    def whole_in_vram(weight: Stored, span: Span) -> torch.Tensor | None:
        rows = resident_rows(weight, span)
        return rows if rows is not None and rows.nbytes == span.length else None

    def note_fused(self, nbytes: int, launches: int) -> None:
        """Counts a stretch of a fused step, which multiplied so many bytes of weights in VRAM. The
        order of use leaves them out, so that reading ahead goes on past them."""
        self._stream.count_fused(nbytes, 0, 0)
        self.gpu_bytes += nbytes
        self.launches += launches
        self.exchange.forget_input()

    def note_served(self, waited_seconds: float, seconds: float) -> None:
        """Counts the time for which the CPU answered a graph's requests, as one wait."""
        self.exchange.syncs += 1
        self.exchange.wait_seconds += waited_seconds
        self._unscheduled_seconds += seconds - waited_seconds

    def run_unscheduled(self, action: Callable[..., torch.Tensor], *args: object) -> torch.Tensor:
        """Runs other work, such as experts, and keeps its time from what the scheduler observes."""
        start = time.perf_counter() - self.exchange.wait_seconds
        out = action(*args)
        self._unscheduled_seconds += time.perf_counter() - self.exchange.wait_seconds - start
        return out

    def forget_routes(self) -> None:
        self._row_divider.forget()

    def begin_pass(self) -> None:
        self._pass_start = self._clocks()

    def end_pass(self, tokens: int) -> None:
        """Tells the scheduler how a step of decoding went."""
        now, start = self._clocks(), self._pass_start
        whole, cpu, waiting, read, reading, used = (a - b for a, b in zip(now, start, strict=True))
        if abs(used - self._cycle_bytes) > self._cycle_bytes / 20:  # some matrices were skipped
            return
        drive = read / reading if read and reading else None
        # Without the kernels, unpacking limits what can be streamed, however fast the link is.
        link = None if self._row_divider.lacks_kernels else self.staging_ring.take_rate()
        observed = Observed(whole - cpu - waiting, cpu, link, drive)
        self.scheduler.observe(size_class(tokens), observed)

    def recover(self) -> None:
        self._row_divider.forget()
        self.exchange.recover()

    def close(self) -> None:
        self._row_divider.forget()
        self._scratch = None
        self.exchange.close()

    def _clocks(self) -> tuple[float, ...]:
        residency = self._residency
        waiting = self.exchange.wait_seconds + residency.stall_seconds + self._unscheduled_seconds
        reads = residency.reader.bytes_read, residency.reader.busy_seconds
        return time.perf_counter(), self.cpu_seconds, waiting, *reads, self._stream.bytes_used

    def _split(self, x: torch.Tensor, weight: Stored, matrix: Matrix, route: Route) -> torch.Tensor:
        span, split, row_bytes = route.span, route.gpu_rows, weight.row_bytes
        is_shared = split < route.rows
        on_cpu = CpuShare(self._isa, self.exchange, x, matrix, split) if is_shared else None
        on_gpu = self._start_on_gpu(x, matrix, route) if split or not x.is_cpu else None
        if route.is_kept:
            self._stream.pass_by(span)
            if on_gpu:
                self._multiply_chunks(on_gpu, weight, route)
            if on_cpu:
                on_cpu.multiply(route.blocks)
        else:
            is_pinned = self._residency.is_pinned
            feed = Feed(self.staging_ring, is_pinned, on_gpu, weight, split) if on_gpu else None

            def consume(blocks: list[Block]) -> Event | None:
                streamed, rest = divide(blocks, split, row_bytes)
                copied = feed.send(streamed) if feed and streamed else None
                if on_cpu and rest:
                    on_cpu.multiply(rest)
                return copied

            self._stream.read(span, consume)
        self.gpu_bytes += split * row_bytes
        self.cpu_bytes += span.length - split * row_bytes
        self.cpu_seconds += on_cpu.seconds if on_cpu else 0
        out = self.join(x, matrix, split, on_gpu, on_cpu.result() if on_cpu else None)
        return out.view(*x.shape[:-1], matrix.outputs)

    def _start_on_gpu(self, x: torch.Tensor, matrix: Matrix, route: Route) -> DeviceMatmul:
        flat, rows = x.reshape(-1, matrix.inputs), route.rows
        if x.is_cpu:
            rows, values = route.gpu_rows, flat
            flat = torch.empty(flat.shape, dtype=x.dtype, device=self.gpu.device)
            self.exchange.send(values, flat)
        matmul = DeviceMatmul(flat, matrix, rows, self.get_scratch)
        if route.resident is not None:
            with self.gpu.span("product", route.resident.nbytes):
                matmul.multiply(route.resident, 0)
        return matmul

    def _multiply_chunks(self, matmul: DeviceMatmul, weight: Stored, route: Route) -> None:
        staging_ring = self.staging_ring
        for index, chunk in enumerate(route.chunks):
            if not staging_ring.expects(chunk):
                staging_ring.follow(self._row_divider.upcoming(route, index))
            slot = staging_ring.receive()
            rows = staging_ring.matrix(slot, chunk.rows, chunk.nbytes, weight.storage_dtype)
            with self.gpu.span("product", chunk.nbytes):
                matmul.multiply(rows, chunk.first_row)
            staging_ring.release(slot)

    def join(
        self,
        x: torch.Tensor,
        matrix: Matrix,
        split: int,
        on_gpu: DeviceMatmul | None,
        from_cpu: torch.Tensor | None,
    ) -> torch.Tensor:
        """Returns the whole result on x's device. The GPU had the rows before `split`."""
        if on_gpu is None:
            assert from_cpu is not None
            return from_cpu
        out = on_gpu.out
        self.launches += on_gpu.launches + (2 if x.is_cpu or from_cpu is not None else 0)
        if x.is_cpu:
            from_gpu = self.exchange.fetch(out)
            self.exchange.wait()
            if from_cpu is None:
                return from_gpu.to(x.dtype, copy=True)
            if matrix.transposed:
                return (from_gpu + from_cpu).to(x.dtype)
            return torch.cat((from_gpu, from_cpu), dim=1)
        if from_cpu is not None and matrix.transposed:
            part = torch.empty_like(out, dtype=x.dtype)
            self.exchange.send(from_cpu, part)
            out += part
        elif from_cpu is not None:
            self.exchange.send(from_cpu, out[:, split:] if split else out)
        return out.to(x.dtype) if matrix.transposed else out

    def get_scratch(self) -> torch.Tensor:
        if self._scratch is None:
            self._scratch = self.gpu.allocate(self._scratch_bytes)
        return self._scratch


class CpuShare:
    """The CPU's rows. It asks for the input at once, and waits only once the GPU has its work."""

    def __init__(
        self, isa: Isa, exchange: Exchange, x: torch.Tensor, matrix: Matrix, split: int
    ) -> None:
        self._isa, self._exchange, self._matrix, self._split = isa, exchange, matrix, split
        self._x = x if x.is_cpu else exchange.fetch(x)
        self._matmul: NativeMatmul | ReferenceMatmul | None = None
        self.seconds = 0.0

    def multiply(self, blocks: list[Block]) -> None:
        if self._matmul is None:
            self._exchange.wait()
            self._matmul = self._start(self._x.reshape(-1, self._matrix.inputs))
        start = time.perf_counter()
        self._matmul.multiply(blocks)
        self.seconds += tracing.since(start, "product")

    def result(self) -> torch.Tensor:
        assert self._matmul is not None
        return self._matmul.result()

    def _start(self, x: torch.Tensor) -> NativeMatmul | ReferenceMatmul:
        encoding, inputs, outputs, transposed = self._matrix
        if transposed:
            x, inputs = x[:, self._split :], inputs - self._split
        else:
            outputs -= self._split
        return start_matmul(self._isa, x, Matrix(encoding, inputs, outputs, transposed), None)


@dataclass(eq=False, slots=True)
class Feed:
    """Sends rows to the GPU as the drive delivers them, and multiplies each full slot."""

    ring: StagingRing
    is_pinned: Callable[[int], bool]
    matmul: DeviceMatmul
    weight: Stored
    end_row: int
    slot: Slot | None = None  # the one that is being filled, with `rows` from `first_row` on
    first_row: int = 0
    rows: int = 0

    def send(self, blocks: list[Block]) -> Event:
        """Copies the blocks, and returns an event after which they may be overwritten."""
        ring, row_bytes = self.ring, self.weight.row_bytes
        for address, first, rows in blocks:
            if (self.rows + rows) * row_bytes > ring.shape.slot_bytes:
                self._flush()
            if self.slot is None:
                self.slot, self.first_row = ring.claim(), first
            source = tensor_at(address, rows * row_bytes)
            ring.copy(self.slot, self.rows * row_bytes, source, self.is_pinned(address))
            self.rows += rows
        copied = ring.gpu.mark(GpuStream.COPY)
        if self.first_row + self.rows == self.end_row:
            self._flush()
        return copied

    def _flush(self) -> None:
        slot, ring = self.slot, self.ring
        assert slot is not None
        slot.publish()
        slot.receive()
        nbytes = self.rows * self.weight.row_bytes
        rows = ring.matrix(slot, self.rows, nbytes, self.weight.storage_dtype)
        with ring.gpu.span("product", nbytes):
            self.matmul.multiply(rows, self.first_row)
        ring.release(slot)
        self.slot, self.rows = None, 0
