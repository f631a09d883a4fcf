"""Claims memory for the KV cache, activations and logits before they are allocated.

A pass over text is sized in advance. Anything else is sized from the operands of each operation on
a weight, just before it runs.
"""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from offload.activations.footprint import Call, Footprint
from offload.base.sizes import MB
from offload.kernels.matmul import Matrix
from offload.kv_cache import caches
from offload.machine.system import trim_heap
from offload.memory.governor import Governor
from offload.memory.gpu.vram_governor import VramGovernor
from offload.memory.ledger import Ledger

LEAST_CHUNK = 16
TRAINING = "training"  # the signature of every training pass
FETCH_COPIES = 2  # a convolution reorders its weight
EFFICIENT_CHUNK = 256  # fewer tokens than this waste arithmetic
_LIVE_ACTIVATIONS = 6  # copies of its input that are alive around an operation but a matmul
_REVIEW_PASSES = 64
_LEAST_TRIMMED_BYTES = 4 * MB
_SLACK_SHARE = 4
_EVICTION_COST = 8  # a byte that leaves VRAM is read from the drive, not sent over the link
_VRAM_SPEEDUP = 16  # over the link
_CPU_EXPERT_SHARE = 4  # Experts give up a quarter of RAM at most, for the CPU's part of a prompt.
_ELSEWHERE = ". A larger `ctx_size` lets offload keep the KV cache in RAM"
_SHORTER = ", or use a shorter input or a smaller batch"


@dataclass(frozen=True)
class _Claim:
    """The bytes that the current pass has claimed, by their use."""

    cache: int = 0
    activations: int = 0
    outputs: int = 0
    fetched: int = 0  # copies of weights, for operators that have no kernel
    slack: int = 0  # for the heap's holes; it gives way to the others

    @property
    def total(self) -> int:
        return self.cache + self.activations + self.outputs + self.fetched + self.slack


def heap_slack(burst: int, spare: int) -> int:
    """Returns the bytes for the heap's holes, which save trimming it before each matmul.

    A trim is costly because the tensors that follow must fault their pages in again.
    """
    return max(0, min(2 * burst, spare // _SLACK_SHARE))


class ActivationBudget:
    """One model's claim on RAM, or on VRAM, for all that is not a weight.

    A claim only rises while passes have the same signature, so a decoding step rarely changes it.
    """

    def __init__(
        self, governor: Governor, footprint: Footprint, vram: VramGovernor | None = None
    ) -> None:
        self.governor, self.vram = governor, vram
        self._on_gpu = vram if footprint.is_on_gpu else None  # None while activations are in RAM
        self.ledger: Ledger = self._on_gpu or governor
        self.footprint = self._with_scores = footprint
        self._tiled = replace(footprint, tiles_scores=True)
        self._claim = _Claim()
        self._cache: weakref.ref[Any] | None = None
        self._signature: Hashable = None
        self._claimed_matmuls: dict[tuple[torch.Size, Matrix], bool] = {}
        self._operand_bytes = 0  # VRAM for a matmul's operands, while activations are in RAM
        self._cpu_expert_bytes = 0  # RAM for the CPU's experts, while activations are in VRAM
        self._burst = self._held = 0  # see `leave_slack`, and `held` in `claim_training`
        self._cpu_tokens: dict[tuple[int, Matrix], int] = {}
        self._last_prompt: Call | None = None
        self._is_new = True
        self._has_encoded = False  # so a long operand is the source's keys, not self-attention
        self.is_in_pass = False
        self.is_prompt = True  # whether the latest pass over text was a prefill
        self.is_answering = False  # whether the token ids are ones that the model sampled
        self.passes = self._restarts = self._reviewed = 0
        self._awaited = weakref.WeakKeyDictionary[Any, int]()  # see `keep_for_backward`
        self.others: Sequence[Any] = ()  # the caches of a server's running requests

    @property
    def cache_bytes(self) -> int:
        return self._claim.cache

    @property
    def changes(self) -> Hashable:
        """Stays the same from the end of one pass to the next, unless the claim was touched."""
        return self.passes, self._restarts, self._claim, len(self.others)

    def resize_vocabulary(self, tokens: int) -> None:
        self.footprint = self._with_scores = replace(self._with_scores, vocabulary=tokens)
        self._tiled = replace(self._tiled, vocabulary=tokens)
        self._start_anew(None)

    def enter_pass(self) -> None:
        self.is_in_pass = True

    def leave_pass(self, is_nested: bool = False) -> None:
        self.is_in_pass = is_nested

    def track_caches(self, live: Sequence[Any]) -> None:
        """Counts these caches in every claim, whether a pass uses them or not."""
        self.others = live

    def held_bytes(self, cache: Any) -> int:
        """Returns the bytes that this cache and the tracked ones hold."""
        own = 0 if any(each is cache for each in self.others) else caches.held_bytes(cache)
        return own + sum(map(caches.held_bytes, self.others))

    def hold_only(self, nbytes: int, purpose: str) -> None:
        """Drops the claim for activations, and claims this much for caches."""
        self._start_anew(self._signature)
        self._raise_to(purpose, cache=nbytes)
        self._is_new = True

    def drop_activations(self) -> None:
        self.hold_only(self._claim.cache, "The KV cache")

    def expect(self, nbytes: int) -> None:
        """Sets memory aside until the first pass, so that it is not filled only to be emptied."""
        self.ledger.claim(self, min(nbytes, self.ledger.room_for(self)), "The model")

    def clear_for(self, nbytes: int, purpose: str) -> None:
        """Drops the last pass's claim, and checks that this much could be claimed."""
        self._start_anew(None)
        self._has_encoded = False
        self.ledger.claim(self, nbytes, purpose, self._hint)
        self.ledger.disclaim(self)

    def begin(self, signature: Hashable, tiles_attention: bool = False) -> None:
        """Starts a pass. One with the same signature as the last needs the same again."""
        footprint = self._tiled if tiles_attention else self._with_scores
        if signature != self._signature or footprint is not self.footprint:
            self._start_anew(signature)
        self.footprint = footprint
        self._has_encoded = False
        self.passes += 1

    def claim_call(
        self, call: Call, cache: Any, held: int, itemsize: int, can_chunk: bool, in_kv_blocks: bool
    ) -> int:
        """Claims what a pass over text needs, and returns how many tokens to run at a time. `held`
        is the cache's `held_bytes`."""
        footprint = self.footprint
        footprint = footprint.in_kv_blocks(call.batch, itemsize) if in_kv_blocks else footprint
        is_repeated, self.is_prompt = not self._is_new, not call.is_decoding
        self._review(held, call)
        self._has_encoded = call.has_encoded
        held += footprint.cache(call.batch, caches.unallocated_tokens(cache), 0, itemsize)
        chunk = self.choose_chunk(footprint, call, held, itemsize) if can_chunk else call.length
        self._cache = None if cache is None or self.others else weakref.ref(cache)
        count = len(call.sequences) or call.batch
        sequences = f"{count} sequences" if count > 1 else "A sequence"
        self._raise_to(
            f"{sequences} of {call.past + call.length} tokens",
            cache=held + footprint.cache_growth(call, chunk, itemsize),
            activations=footprint.activations(call, chunk, itemsize),
            outputs=footprint.outputs(call, chunk, itemsize),
        )
        if call.sequences and call.is_decoding:  # many short passes, each with tensors of some size
            self.leave_slack(self._claim.activations)
        self.make_room(cache, call)
        # Weights come back to VRAM once the claim is known, which for operands takes a pass.
        if self.vram and (not call.past if self._on_gpu else is_repeated):
            self.vram.refill()
        return chunk

    def claim_training(self, purpose: str, activations: int, held: int) -> None:
        """Claims a training pass. `held` bytes are claimed already, for small trained tensors."""
        self._review(held * 3 // 4, None, is_due=True)
        self._raise_to(purpose, cache=0, activations=activations)
        self._held = held

    def claim_more(self, purpose: str, activations: int) -> None:
        """Raises the claim for activations within a training pass."""
        self._raise_to(purpose, activations=activations)

    def keep_for_backward(self, graph: object) -> None:
        """Keeps the present claim for activations through passes of other kinds, until `graph` is
        collected or given to `begin_backward`."""
        self._awaited[graph] = self._claim.activations

    def begin_backward(self, graph: object) -> None:
        self._awaited.pop(graph, None)

    def leave_slack(self, burst: int) -> None:
        """Claims room for the heap's holes. `burst` is the most bytes made between two matmuls."""
        self._burst = max(self._burst, burst)
        if not self._on_gpu:
            spare = self.ledger.room_for(self) - self._claim.total + self._claim.slack
            self._raise_to("This input", slack=heap_slack(self._burst, spare))

    @property
    def is_training(self) -> bool:
        return self.is_in_pass and self._signature == TRAINING

    def is_decoding(self, cache: Any) -> bool:
        """Whether this is the cache of the latest pass."""
        return cache is not None and self._cache is not None and self._cache() is cache

    def make_room(self, cache: Any, call: Call) -> None:
        if self._on_gpu:
            caches.make_room(cache, call.past + call.length, self._on_gpu.tier.gpu.release_cached)

    def begin_unsized_pass(self, held: int = 0) -> None:
        """`held` is the bytes of the caches that stay in memory meanwhile."""
        self._review(held, None)
        if held:
            self._cache = None
            self._raise_to("The KV cache", cache=held)
        if self.vram and not self._is_new:
            self.vram.refill()

    def claim_matmul(self, x: torch.Tensor, matrix: Matrix, is_head: bool) -> bool:
        """Claims the activations around a matmul, and returns whether its operands fit the GPU."""
        self.trim_heap_if_due()
        if (fits := self._claimed_matmuls.get((x.shape, matrix))) is not None:
            return fits
        footprint, rows, itemsize = self.footprint, x.numel() // matrix.inputs, x.itemsize
        if is_head:
            if x.dtype is torch.float16:  # It is computed in float32.
                itemsize += 4
            part = "activations" if self._signature == TRAINING else "outputs"  # it has the loss
            self._raise_to("This input", **{part: footprint.logits(rows, matrix.outputs, itemsize)})
        else:
            narrow, wide = sorted((matrix.inputs, matrix.outputs))
            length = x.shape[-2] if x.ndim > 2 else 1
            needed = footprint.matmul(rows, narrow, wide, itemsize)
            if length > 1 and not self._has_encoded:
                needed += footprint.attention(rows // length, length, length, itemsize)
            self._raise_to("This input", activations=needed)
        fits = self._claim_operands(rows, matrix, x.itemsize)
        self._claimed_matmuls[x.shape, matrix] = fits
        return fits

    def claim_experts(self, x: torch.Tensor, up: Matrix) -> int:
        """Claims the experts' activations, and returns for how many tokens the CPU has room."""
        self.trim_heap_if_due()
        key = len(x), up
        if (count := self._cpu_tokens.get(key)) is not None:
            return count
        count, each = len(x), self.footprint.matmul(1, up.inputs, up.outputs, x.itemsize)
        self._raise_to("This input", activations=count * each)
        if self._on_gpu:
            room = self.governor.room_for(self)
            fitting = room // each
            count = min(count, max(1, min(LEAST_CHUNK, fitting), fitting // _CPU_EXPERT_SHARE))
            if count * each > self._cpu_expert_bytes:
                self._cpu_expert_bytes = count * each
                self.governor.claim(self, self._cpu_expert_bytes, "This input", _SHORTER)
        self._cpu_tokens[key] = count
        return count

    def claim_scores(self, batch: int, length: int, context: int, itemsize: int) -> None:
        """Claims the scores of attention that turns out not to be tiled."""
        needed = self._with_scores.attention(batch, length, context, itemsize)
        footprint = self.footprint
        needed += footprint.matmul(batch * length, footprint.hidden, footprint.widest, itemsize)
        self._raise_to("This input", activations=needed)

    def claim_replay(self, arena_bytes: int, tokens: int, context: int, itemsize: int) -> bool:
        """Claims a fused prompt's arena, and what its largest step makes besides. Returns whether
        there is room."""
        footprint = self.footprint
        needed = arena_bytes + footprint.attention(1, tokens, context, itemsize)
        needed += footprint.matmul(tokens, footprint.hidden, footprint.widest, itemsize) // 2
        others = self._claim.total - self._claim.activations
        if fits := others + needed <= self.ledger.room_for(self):
            self._raise_to("This input", activations=needed)
        return fits

    def claim_fetch(self, fetched: int, activation: int) -> None:
        activations = _LIVE_ACTIVATIONS * activation
        self._raise_to("This input", fetched=FETCH_COPIES * fetched, activations=activations)
        self.trim_heap_if_due()

    @property
    def _hint(self) -> str:
        return _SHORTER + _ELSEWHERE if self._on_gpu else _SHORTER

    def _start_anew(self, signature: Hashable) -> None:
        kept = _Claim(activations=max(self._awaited.values(), default=0))
        self._signature, self._claim, self._is_new = signature, kept, True
        self.governor.weights.is_training = signature == TRAINING
        self._restarts += 1
        self._operand_bytes = self._cpu_expert_bytes = self._burst = self._held = 0
        self._claimed_matmuls.clear()
        self._cpu_tokens.clear()

    def _claim_operands(self, rows: int, matrix: Matrix, itemsize: int) -> bool:
        if self._on_gpu or not (vram := self.vram):
            return True
        sums = 4 + itemsize if matrix.transposed else itemsize
        needed = rows * (matrix.inputs * itemsize + matrix.outputs * sums)
        room = vram.room_for(self)
        # One that does not fit takes all the room, so that the CPU finds every row in RAM.
        if min(needed, room) > self._operand_bytes:
            self._operand_bytes = min(needed, room)
            vram.claim(self, self._operand_bytes, "This input", _SHORTER)
        return needed <= room

    def trim_heap_if_due(self) -> None:
        """Freed activations fragment the heap, which can grow to several times what is in use."""
        churn = self._claim.activations + self._claim.fetched
        if churn > _LEAST_TRIMMED_BYTES and not self._on_gpu:
            self.governor.trim_unless_room(self, (self._burst or churn * 3 // 4) - self._held)

    def _review(self, held: int, call: Call | None, is_due: bool = False) -> None:
        """Now and then, has the governors compare their books with the memory really in use."""
        if self._on_gpu:
            self._on_gpu.note_in_use(held)
        if not (is_due or self._is_new or self.passes >= self._reviewed + _REVIEW_PASSES):
            return
        self._reviewed = self.passes
        trim_heap()
        self.governor.review(0 if self._on_gpu else held)
        if self._on_gpu:
            self.governor.run(self.governor.rebalance)
        if self.vram:
            is_prompt = call is None or call.length > 1 or not call.past
            # What the allocator kept of a prompt is of use only to one of the same size.
            is_different = is_prompt and self._is_new and (not call or call != self._last_prompt)
            self.vram.review(is_different)
            self._last_prompt = call if is_prompt else self._last_prompt

    def _raise_to(self, purpose: str, **needed: int) -> None:
        claim = self._claim
        if self._cache is not None and self._cache() is None:
            claim, self._cache = replace(claim, cache=0), None
        cache = needed.pop("cache", claim.cache)
        raised = {part: max(size, getattr(claim, part)) for part, size in needed.items()}
        claim = replace(claim, cache=cache, **raised)
        # Even a claim that stays the same loses room when the process grows.
        if claim.slack and (excess := claim.total - self.ledger.room_for(self)) > 0:
            claim = replace(claim, slack=max(0, claim.slack - excess))
        if claim != self._claim or self._is_new:
            self.ledger.claim(self, claim.total, purpose, self._hint)
            self._claim, self._is_new = claim, False

    def choose_chunk(self, footprint: Footprint, call: Call, held: int, itemsize: int) -> int:
        """Longer chunks evict more weights; shorter ones read those that stream more often."""
        room = self.ledger.room_for(self) - held
        block_bytes = 0
        if footprint.tail_tokens and not self._on_gpu:  # KV blocks compete with weights for RAM.
            midway = call.past + call.length // 2
            block_bytes = self.footprint.cache(call.batch, midway, 0, itemsize)
        options, count = [], 1
        while True:
            chunk = -(-call.length // count)
            spare = room - footprint.pass_bytes(call, chunk, itemsize)
            if spare >= 0:
                options.append((self._bytes_moved(count, spare - block_bytes), -chunk))
            if chunk <= (2 * EFFICIENT_CHUNK if options else LEAST_CHUNK):
                return -min(options)[1] if options else chunk
            count += 1 + count // 8

    def _bytes_moved(self, chunks: int, spare: int) -> int:
        governor = self.governor
        if not self._on_gpu:
            kept = governor.least + spare + governor.budget.far.limit
            return chunks * max(0, governor.prompt_bytes - kept)
        tier = self._on_gpu.tier
        evicted = max(0, tier.held_bytes - tier.least - spare)
        cached = tier.weight_room - tier.resident_bytes  # the experts that need not cross the link
        crossing = max(0, governor.prompt_bytes - cached) + cached // _VRAM_SPEEDUP
        return chunks * (crossing + evicted) + _EVICTION_COST * evicted
