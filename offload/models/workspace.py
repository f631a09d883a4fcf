"""Claims memory for the KV cache, activations and logits before they are allocated.

A pass over text is sized in advance. Anything else is sized from the operands of each operation on
a weight, just before it runs.
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch

from offload.base.sizes import MB
from offload.kernels.product import Matrix
from offload.memory.governor import Governor
from offload.memory.system import trim_heap
from offload.models import kv_cache
from offload.models.footprint import Call, Footprint

LEAST_CHUNK = 16
FETCH_COPIES = 2  # a convolution reorders its weight
_EFFICIENT_CHUNK = 256  # fewer tokens than this waste arithmetic
_LIVE_ACTIVATIONS = 6  # around an operation that is not a product
_REVIEW_PASSES = 64
_UNTIDY_BYTES = 4 * MB
_SHORTER = ", or use a shorter input or a smaller batch"


@dataclass(frozen=True)
class _Claim:
    cache: int = 0
    activations: int = 0
    outputs: int = 0
    fetched: int = 0

    @property
    def total(self) -> int:
        return self.cache + self.activations + self.outputs + self.fetched


class Workspace:
    def __init__(self, governor: Governor, footprint: Footprint) -> None:
        self.governor = governor
        self._footprint = footprint
        self._claim = _Claim()
        self._cache: weakref.ref[Any] | None = None
        self._signature: Hashable = None
        self._covered: set[tuple[torch.Size, Matrix]] = set()
        self._is_new = True
        self._has_encoded = False  # so a long operand is the source's keys, not self-attention
        self.is_in_pass = False
        self.passes = 0

    def expect(self, length: int) -> None:
        """Sets memory aside until the first pass, so that it is not filled only to be emptied."""
        governor = self.governor
        governor.claim(self, min(length, governor.room_for(self)), "The model")

    def clear_for(self, length: int, purpose: str) -> None:
        """Drops the last pass's claim, and checks that this much could be claimed."""
        self._signature, self._claim, self._is_new, self._has_encoded = None, _Claim(), True, False
        self._covered.clear()
        self.governor.claim(self, length, purpose, _SHORTER)
        self.governor.disclaim(self)

    def begin(self, signature: Hashable) -> None:
        """Starts a pass. One with the same signature as the last needs the same again."""
        if signature != self._signature:
            self._signature, self._claim = signature, _Claim()
            self._covered.clear()
            self._is_new = True
        self._has_encoded = False
        self.passes += 1

    def cover_call(self, call: Call, cache: Any, itemsize: int, can_chunk: bool) -> int:
        """Claims what a pass over text needs, and says how many tokens to run at a time."""
        footprint, held = self._footprint, kv_cache.held_bytes(cache)
        self._review(held)
        self._has_encoded = call.has_encoded
        held += footprint.cache(call.batch, kv_cache.unallocated_tokens(cache), 0, itemsize)
        chunk = self._choose_chunk(call, held, itemsize) if can_chunk else call.length
        self._cache = None if cache is None else weakref.ref(cache)
        sequences = f"{call.batch} sequences" if call.batch > 1 else "A sequence"
        self._raise_to(
            f"{sequences} of {call.past + call.length} tokens",
            cache=held + footprint.cache_growth(call, chunk, itemsize),
            activations=footprint.activations(call, chunk, itemsize),
            outputs=footprint.outputs(call, chunk, itemsize),
        )
        return chunk

    def cover_other_call(self) -> None:
        self._review(0)

    def cover_product(self, x: torch.Tensor, matrix: Matrix, is_head: bool) -> None:
        self._tidy_heap()
        if (x.shape, matrix) in self._covered:
            return
        footprint, rows, itemsize = self._footprint, x.numel() // matrix.inputs, x.itemsize
        if is_head:
            itemsize += 4 * (x.dtype is torch.float16)  # it is computed in float32
            self._raise_to("This input", outputs=footprint.logits(rows, matrix.outputs, itemsize))
        else:
            narrow, wide = sorted((matrix.inputs, matrix.outputs))
            length = x.shape[-2] if x.ndim > 2 else 1
            needed = footprint.product(rows, narrow, wide, itemsize)
            if length > 1 and not self._has_encoded:
                needed += footprint.attention(rows // length, length, length, itemsize)
            self._raise_to("This input", activations=needed)
        self._covered.add((x.shape, matrix))

    def cover_fetch(self, fetched: int, activation: int) -> None:
        activations = _LIVE_ACTIVATIONS * activation
        self._raise_to("This input", fetched=FETCH_COPIES * fetched, activations=activations)
        self._tidy_heap()

    def _tidy_heap(self) -> None:
        """Freed activations fragment the heap, which can grow to several times what is in use."""
        if (churn := self._claim.activations + self._claim.fetched) > _UNTIDY_BYTES:
            self.governor.trim_unless_room(self, churn * 3 // 4)

    def _review(self, held: int) -> None:
        if self._is_new or self.passes % _REVIEW_PASSES == 0:
            trim_heap()
            self.governor.review(held)

    def _raise_to(self, purpose: str, **needed: int) -> None:
        claim = self._claim
        if self._cache is not None and self._cache() is None:
            claim, self._cache = replace(claim, cache=0), None
        cache = needed.pop("cache", claim.cache)
        raised = {part: max(size, getattr(claim, part)) for part, size in needed.items()}
        claim = replace(claim, cache=cache, **raised)
        if claim != self._claim or self._is_new:
            self.governor.claim(self, claim.total, purpose, _SHORTER)
            self._claim, self._is_new = claim, False

    def _choose_chunk(self, call: Call, held: int, itemsize: int) -> int:
        """Longer chunks evict more weights; shorter ones read those that stream more often."""
        room = self.governor.room_for(self) - held
        demand = self.governor.stream.demand
        options, count = [], 1
        while True:
            chunk = -(-call.length // count)
            spare = room - self._footprint.workspace(call, chunk, itemsize)
            if spare >= 0:
                streamed = max(0, demand.cycle - demand.least - spare)
                options.append((count * streamed, -chunk))
            if chunk <= (2 * _EFFICIENT_CHUNK if options else LEAST_CHUNK):
                return -min(options)[1] if options else chunk
            count += 1 + count // 8
