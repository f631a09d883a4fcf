"""Runs a recording on a GPU. Each stretch between the host's steps is one graph, built once."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from offload.base import native, tracing
from offload.base.errors import one_line
from offload.base.notices import say_once
from offload.devices.launches import Launch
from offload.devices.registry import is_out_of_memory
from offload.graph.executor import ONE_TOKEN, Cursors, Executor, Tokens
from offload.graph.gpu.call_table import CallTable
from offload.graph.gpu.program import Program
from offload.graph.gpu.requests import Regions, Requests
from offload.graph.gpu.shared import GpuShared
from offload.graph.steps import (
    Attend,
    Call,
    Collect,
    Experts,
    Matmul,
    Recording,
    Recur,
    Step,
    UnfusableError,
    Value,
)
from offload.kernels.cuda import indexer, matvec, trust
from offload.memory.governor import Governor

_LEAST_CAPTURED = 3  # Fewer kernels are launched as quickly one by one.
_MOST_ROWS = 31  # of a matvec


@dataclass
class Stretch:
    """The steps from one place up to the next that the GPU cannot run by itself."""

    end: int
    launches: list[Launch] = field(default_factory=list)
    weight_bytes: int = 0
    requests: "native.core.Mailbox | None" = None
    has_experts: bool = False
    endings: list[Launch] = field(default_factory=list)  # of a request that is still open
    queue: Callable[[], None] = lambda: None
    is_graph: bool = False

    def end_request(self) -> None:
        self.launches += self.endings
        self.endings = []


class GpuExecutor(Executor):
    """Decodes in graphs. They hold the weights' addresses, and are dropped when those move."""

    def __init__(
        self,
        recording: Recording,
        governor: Governor,
        shared: GpuShared,
        allocate: Callable[[int], Tensor],
        tokens: Tokens = ONE_TOKEN,
    ) -> None:
        super().__init__(recording, governor, tokens)
        self._shared, self._gpu = shared, shared.gpu
        self._program = Program(shared.gpu, shared.schedule_of(recording), tokens, allocate)
        masks = self._masked if tokens.new == 1 else ()
        indexers = [each.layer for each in self.selections]
        batch = max((each.form.shape[0] for each in self.selections), default=0)
        if indexers and trust.failure_of(shared.gpu, indexer.PATH):
            raise UnfusableError("the kernels for its indexer have failed their self-test")
        self._table = CallTable(shared.gpu, recording.forms, masks, indexers, self.states, batch)
        self._requests = self._make_requests()
        self._tensors: dict[Value, Tensor] = {}
        self._scratches: dict[int, Tensor] = {}
        self._rooms: dict[int, Tensor] = {}
        self._stretches: dict[int, Stretch] = {}  # by their first steps
        self._graphs: dict[tuple[Launch, ...], Callable[[], None]] = {}
        self._bound_for: tuple[Any, ...] | None = None
        self._base = 0
        self._has_run_experts = False
        self._failure: str | None = None

    @property
    def graphs(self) -> int:
        return sum(stretch.is_graph for stretch in self._stretches.values())

    def point_at(self, layers: Any, cursors: Cursors, leaves: list[Any]) -> bool:
        if self._failure:
            raise UnfusableError(self._failure)
        if any(leaves[each].device != self._gpu.device for each in self._masked):
            return False
        if (indexers := self._open_indexers(layers, cursors, leaves)) is None:
            return False
        if self._requests:
            self._base = self._requests.mailbox.begin(len(self.recording.steps))
        self._table.fill(self._base, layers, cursors, leaves, indexers, self._found_states.values())
        return True

    def advance(self, place: int) -> int:
        self._bind(place)
        if (stretch := self._stretches.get(place)) is None:
            stretch = self._stretches[place] = self._make_stretch(place)
        if stretch.launches:
            with self._gpu.span("fused steps"):
                if stretch.requests:
                    self._serve(stretch, stretch.requests)
                else:
                    stretch.queue()
            launches = 1 if stretch.is_graph else len(stretch.launches)
            self._shared.splitter.note_fused(stretch.weight_bytes, launches)
        return stretch.end

    def account(self) -> None:
        experts = self._shared.experts
        if self._has_run_experts and experts and experts.gpu:
            self._has_run_experts = False
            self._governor.run(experts.gpu.vram.after_token)

    def tensor(self, value: Value) -> Tensor:
        if not value.buffer.is_in_arena:
            return self._outside(value)
        if value not in self._tensors:
            self._tensors[value] = self._program.by_token(value)[0]
        return self._tensors[value]

    def _make_requests(self) -> Requests | None:
        shared, regions = self._shared, Regions(self.recording.steps, self.tokens.new)
        if not (regions.indices and (mailbox := shared.mailbox(regions.nbytes))):
            return None
        parts = self._table.base, shared.stream, shared.experts
        return Requests(self._program, mailbox, regions, *parts)

    def _bind(self, place: int) -> None:
        """Drops the stretches if anything that they hold has moved. A graph whose launches come out
        the same is used again."""
        shared, predictions = self._shared, self._requests and self._requests.predictions
        has_slots = bool(shared.experts and shared.experts.ram.slot_count)
        state = self._has_weights, shared.tier.version, shared.stream.epoch, has_slots
        before = self._bound_for
        if not (place == 0 and predictions and predictions.review()) and state == before:
            return
        self._bound_for = None
        graphs = ((tuple(e.launches), e.queue) for e in self._stretches.values() if e.is_graph)
        self._graphs = dict(graphs) if before and before[:2] == state[:2] else {}
        self._stretches = {}
        if place == 0:
            self._make_every_stretch()
        self._bound_for = state

    def _make_every_stretch(self) -> None:
        """Precedes the first launch, so that a kernel that cannot be built loses nothing."""
        first = 0
        while first <= len(self.recording.steps):
            try:
                self._stretches[first] = self._make_stretch(first)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                self._failure = f"its kernels cannot be built ({one_line(error)})"
                say_once(f"Decoding on {self._gpu.name} is slower, since {self._failure}.")
                raise UnfusableError(self._failure) from error
            first = self._stretches[first].end + 1

    def _make_stretch(self, first: int) -> Stretch:
        stretch = Stretch(first)
        while stretch.end < len(self.recording.steps) and (count := self._extend(stretch)):
            stretch.end += count
        stretch.end_request()
        stretch.queue = self._gpu.prepare(stretch.launches)
        if self._captures(stretch) and not self._shared.capture_failure:
            try:
                known = self._graphs.get(tuple(stretch.launches))
                stretch.queue = known or self._gpu.make_graph(stretch.launches)
                stretch.is_graph = True
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                self._shared.capture_failure = reason = one_line(error)
                say_once(f"Decoding goes on without CUDA graphs, which is slower: {reason}")
        return stretch

    def _captures(self, stretch: Stretch) -> bool:
        return self._has_weights and len(stretch.launches) >= _LEAST_CAPTURED

    def _extend(self, stretch: Stretch) -> int:
        """Adds the launches of the next steps, and returns how many steps those are."""
        place, program = stretch.end, self._program
        step, unit = self.recording.steps[place], program.schedule.units[place]
        if unit.groups:
            stretch.launches += program.small_steps(place, self._table)
            return len(unit.steps)
        if type(step) is Collect:
            stretch.end_request()
        elif type(step) is Recur:
            stretch.launches += program.recurrence(step, place, self._table)
        elif type(step) is Attend:
            forms = self.recording.forms[step.layer]
            stretch.launches += program.attention(step, place, forms, self._table, self._scratch)
        elif not isinstance(step, Call):
            stretch.launches += program.indexing(step, place, self._table)
        elif not self._has_weights:
            return 0
        elif type(step) is Matmul:
            return self._add_matmuls(stretch, unit.steps[place - unit.first :])
        elif own := program.with_weight(step, place) or self._sparse_block(step, place):
            stretch.launches += own[0]
            stretch.weight_bytes += own[1]
        elif self._requests and (request := self._requests.of(step, place)):
            assert self._shared.isa.index is not None
            mailbox = self._requests.mailbox
            stretch.requests = stretch.requests or mailbox.new_requests(self._shared.isa.index)
            request.add_to(stretch.requests)
            stretch.launches += request.launches
            stretch.endings.append(request.ending)
            if type(step) is Experts:
                stretch.has_experts = True
            else:
                stretch.end_request()
        else:
            return 0
        return 1

    def _add_matmuls(self, stretch: Stretch, steps: list[Any]) -> int:
        products = []
        for step in steps:
            found = self._program.product(step, stretch.end)
            if not (found and self._is_matvec(found[0])):
                break
            products.append(found[0])
            stretch.weight_bytes += found[1]
        stretch.launches += matvec.multiply(self._gpu, products) if products else []
        return len(products)

    def _is_matvec(self, product: matvec.Product) -> bool:
        return len(product.x) <= _MOST_ROWS

    def _sparse_block(self, step: Step, place: int) -> tuple[list[Launch], int] | None:
        return self._program.sparse_block(step, place, self._floats)

    def _floats(self, count: int) -> Tensor:
        """Returns room that one step uses. That for converting weights is idle within a stretch."""
        if len(room := self._shared.splitter.get_scratch()) < 4 * count:
            if count not in self._rooms:
                self._rooms[count] = self._gpu.allocate(4 * count)
            room = self._rooms[count]
        return room[: 4 * count].view(torch.float32)

    def _scratch(self, nbytes: int) -> Tensor:
        return self._scratches.setdefault(nbytes, self._shared.attention_scratch(nbytes))

    def _serve(self, stretch: Stretch, requests: "native.core.Mailbox") -> None:
        shared, start = self._shared, time.perf_counter()
        assert self._requests
        threads = 1
        traced: AbstractContextManager[None] = tracing.UNTRACED
        if stretch.has_experts and (experts := shared.experts) and experts.gpu:
            experts.gpu.vram.before_token()
            self._has_run_experts, traced = True, experts.ram.traced()
            threads = 1 if experts.usage.is_in_vram[:-1].all() else torch.get_num_threads()
        with traced:
            waited = self._requests.mailbox.serve(requests, self._base, threads, stretch.queue)
        shared.splitter.note_served(waited, tracing.since(start, "serving the GPU"))
