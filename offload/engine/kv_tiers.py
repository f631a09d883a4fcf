"""Divides the budget between the weights and the KV cache, as the context grows.

A token reads all keys and values, as it does all dense weights, and keys that leave must be written
first. So weights make way until they are at their least. Only then does the cache go into KV
blocks, which the pager spreads over VRAM, RAM, CXL and the drive.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from transformers.cache_utils import DynamicLayer

from offload.activations.budget import EFFICIENT_CHUNK, LEAST_CHUNK
from offload.activations.footprint import Call
from offload.base.folders import require_spaces
from offload.engine import kv_inputs
from offload.engine.packed_batch import PackedBatch, PackedCache, UnpackableError
from offload.engine.parts import Parts
from offload.graph.fuser import Fuser
from offload.integrations.model_facts import default_cache_layers
from offload.kv_cache import blocks, caches
from offload.kv_cache.layers import GrowingLayer
from offload.kv_cache.tiered import TieredLayer
from offload.memory.paging.page import Role
from offload.memory.paging.pager import Pager, ring_for

_PURPOSE = "The KV cache"
_MARGIN = 4  # A cache becomes contiguous again only with a quarter to spare.
_AHEAD_SHARE = 16  # Reading a layer ahead takes at most 1/16 of the pages' room.


class KvTiers:
    """Decides where one model's KV cache lies, and owns its tiered layers' KV blocks."""

    def __init__(self, model: Any, parts: Parts, is_rounded: bool) -> None:
        self._activation_budget, self._governor = parts.activation_budget, parts.governor
        self._paging, self._isa, self.is_rounded = parts.paging, parts.context.isa, is_rounded
        self._footprint = footprint = parts.footprint
        self.rates = parts.rates if footprint.is_on_gpu else None
        self.joins_states = bool(footprint.latent_size or footprint.input_size)
        self._layers = len(default_cache_layers(model.config)) if footprint.is_pageable else 0
        self._attention_paths = kv_inputs.find_attentions(model) if footprint.input_size else []
        self._in_vram = object()  # names the claim for KV blocks in VRAM
        self.hands_out_kv_blocks = False

    @property
    def pager(self) -> Pager:
        return self._paging.pager

    def claim_gathering(self, nbytes: int) -> None:
        """Claims a contiguous copy of a layer. A model that joins states has claimed it already."""
        if self._activation_budget.is_in_pass and not self.joins_states:
            self._activation_budget.claim_fetch(nbytes // 2 + 1, 0)

    def new_cache(self, model: Any, call: Call, itemsize: int) -> Any:
        """Returns a cache for a pass that has none, or None if the model may make its own."""
        is_lean = self.is_rounded or bool(self._footprint.input_size)
        if is_lean or self.should_page(call, 0, itemsize, can_chunk=True):
            return caches.new_cache(model.config)
        return None

    def claim_pass(
        self, cache: Any, call: Call, itemsize: int, can_chunk: bool
    ) -> tuple[int, bool]:
        """Arranges the cache for a pass, and claims the pass's memory. Returns how many tokens to
        run at a time, and whether the cache is in KV blocks."""
        budget = self._activation_budget
        owners = [each.cache for each in cache.sequences] if call.sequences else [cache]
        tiered = [each for own in owners for each in _layers(own, TieredLayer)]
        held, count = budget.held_bytes(cache), len(tiered)
        if tiered and self.fits_whole(tiered, call, held, itemsize):
            self._make_contiguous(tiered, held)
            tiered = []
        elif self.is_rounded or (
            len(owners) == 1 and self.should_page(call, held, itemsize, can_chunk, bool(tiered))
        ):
            tiered += self._make_tiered(owners, call, held, itemsize)
        if len(tiered) != count:
            held = budget.held_bytes(cache)
        self._place(_in_order(tiered, cache), held, call, itemsize, can_chunk)
        is_in_kv_blocks = bool(tiered) and not call.sequences
        chunk = budget.claim_call(call, cache, held, itemsize, can_chunk, is_in_kv_blocks)
        return chunk, is_in_kv_blocks

    @contextmanager
    def around_pass(self, model: Any, has_own_attention: bool) -> Iterator[None]:
        paths = self._attention_paths
        try:
            self.hands_out_kv_blocks = has_own_attention and not self.joins_states
            with kv_inputs.keeping_inputs(model, paths) if paths else nullcontext():
                yield
        finally:
            self.hands_out_kv_blocks = False

    def run_packed(
        self, batch: PackedBatch, fuser: Fuser | None, forward: Callable[..., Any], /, **given: Any
    ) -> Any:
        if not (fuser and fuser.tiles_attention):
            raise UnpackableError("offload's attention cannot take the place of the model's")
        cache = PackedCache(batch, fuser.attention, self._isa, self.joins_states)
        return cache.run(forward, given)

    def sequence_bytes(self, tokens: int, itemsize: int) -> int:
        return self._footprint.cache(1, tokens, tokens, itemsize)

    def claim_prefix(self, cache: Any, tokens: int, itemsize: int, restored_bytes: int) -> None:
        """Claims what `cache` will hold outside KV blocks once it has a prefix of this length.
        `restored_bytes` is for what cannot stay in them."""
        needed = self._footprint.in_kv_blocks(1, itemsize).cache(1, tokens, 0, itemsize)
        needed += restored_bytes + self._activation_budget.held_bytes(cache)
        self._activation_budget.hold_only(needed, "A sequence's past")

    def release_room(self) -> None:
        """Gives the room of caches that are gone back to the weights."""
        self._activation_budget.hold_only(0, _PURPOSE)
        self._place([], self._activation_budget.held_bytes(None), Call(1, 1), 1, can_chunk=False)

    def open_ring(self, itemsize: int, batch: int = 1, ahead: int = 0) -> None:
        """Makes the pager's ring wide enough for a KV block. No page may be leased meanwhile."""
        with self.pager.working():
            self.pager.widen_ring(self._footprint.kv_block_bytes(batch, itemsize), ahead, _PURPOSE)

    def _room(self) -> int:
        ledger = self._activation_budget.ledger
        return ledger.room_for(self._activation_budget) + ledger.claim_of(self._in_vram)

    def _ring_to_come(self, call: Call, itemsize: int) -> int:
        """Returns the bytes that the ring still lacks. It takes nothing from a cache in VRAM."""
        pager = self._paging.pager_if_any
        wanted = ring_for(self._footprint.kv_block_bytes(call.batch, itemsize))
        missing = max(0, wanted - (pager.residency.ring_bytes if pager else 0))
        return 0 if self._footprint.is_on_gpu else missing

    def _needs(self, call: Call, held: int, itemsize: int, chunk: int) -> int:
        footprint = self._activation_budget.footprint
        return held + footprint.pass_bytes(call, min(chunk, call.length), itemsize)

    def should_page(
        self, call: Call, held: int, itemsize: int, can_chunk: bool, has_begun: bool = False
    ) -> bool:
        if has_begun or not self._footprint.is_pageable:
            return has_begun
        ring, chunk = self._ring_to_come(call, itemsize), EFFICIENT_CHUNK
        if self._needs(call, held, itemsize, chunk if can_chunk else 2**62) + ring <= self._room():
            return False
        tokens = call.past + call.length
        whole = self._footprint.cache(call.batch, tokens, LEAST_CHUNK, itemsize)
        in_kv_blocks = self._footprint.in_kv_blocks(call.batch, itemsize)
        paged = in_kv_blocks.cache(call.batch, tokens, LEAST_CHUNK, itemsize)
        can_spill = not self._paging.scratch.in_ram or self._footprint.is_on_gpu
        return whole > paged + ring and (can_spill or bool(self._governor.budget.far.limit))

    def fits_whole(self, tiered: list[Any], call: Call, held: int, itemsize: int) -> bool:
        if self.is_rounded:
            return False
        more = sum(map(_sealed_bytes, tiered))
        needed = self._needs(call, held + more, itemsize, EFFICIENT_CHUNK)
        return needed + needed // _MARGIN <= self._room()

    def _make_contiguous(self, tiered: list[Any], held: int) -> None:
        self._leave_vram_to(0)
        with self.pager.working():
            self.pager.expect(blocks.pages_of(run for layer in tiered for run in layer.runs))
        for layer in tiered:
            held += _sealed_bytes(layer)
            self._activation_budget.hold_only(held, _PURPOSE)
            layer.make_contiguous()

    def _make_tiered(self, owners: list[Any], call: Call, held: int, itemsize: int) -> list[Any]:
        """Goes layer by layer, so that the room which one leaves takes the next one's blocks."""
        for own in owners:
            if getattr(own, "layer_class_to_replicate", None) is DynamicLayer:
                own.layers += [GrowingLayer() for _ in range(self._layers - len(own.layers))]
        if not (whole := [each for own in owners for each in _layers(own, GrowingLayer)]):
            return []
        governor, scratch = self._governor, self._paging.scratch
        size = self._footprint.cache(call.batch, call.past + call.length, 0, itemsize)
        spilled = size // (itemsize if self.is_rounded else 1) - governor.room_for_pages - held
        require_spaces(scratch.uses(max(0, spilled)), _PURPOSE, "choose another `scratch`")
        self._activation_budget.hold_only(held, _PURPOSE)
        self.open_ring(itemsize, call.batch)
        for layer in whole:
            held -= caches.layer_bytes(layer)
            TieredLayer.take_over(layer, self)
            held += caches.layer_bytes(layer)
            if held and layer.runs:
                self._activation_budget.hold_only(held, _PURPOSE)
        return whole

    def _place(
        self, tiered: list[Any], held: int, call: Call, itemsize: int, can_chunk: bool
    ) -> None:
        """Gives the KV blocks their share of each tier, and starts to read the first layer's."""
        if (pager := self._paging.pager_if_any) is None:
            return
        if not tiered and (pager.has_failed or not any(pager.wanted[Role.KEYS :])):
            return
        pages = blocks.pages_of(run for layer in tiered for run in layer.runs)
        with pager.working():
            pager.reassign(pages, Role.KEYS)
            pager.review(Role.KEYS)
            pager.review(Role.PREFIXES)
            if self._footprint.is_on_gpu:
                chunk = min(EFFICIENT_CHUNK, call.length) if can_chunk else call.length
                untiled = replace(self._footprint, tiles_scores=False)
                paged = untiled.in_kv_blocks(call.batch, itemsize)
                working = held + paged.pass_bytes(call, chunk, itemsize)
                self._leave_vram_to(max(0, min(pager.wanted[Role.KEYS], self._room() - working)))
            spilled = sum(page.size for page in pages if not pager.resident_slots.is_kept(page))
            per_layer = spilled // max(1, len(tiered))
            ahead = min(per_layer, self._governor.room_for_pages // _AHEAD_SHARE)
            if ahead > 2 * pager.lingering + pager.page_bytes:
                self.open_ring(itemsize, call.batch, ahead)
            pager.expect(pages, ahead)

    def expect_again(self, cache: Any) -> None:
        """Restarts the read-ahead of the KV blocks, between the chunks of a prompt."""
        if tiered := _layers(cache, TieredLayer):
            with (pager := self.pager).working():
                pages = blocks.pages_of(run for layer in tiered for run in layer.runs)
                pager.expect(pages, pager.lingering)

    def _leave_vram_to(self, nbytes: int) -> None:
        ledger, pager, governor = self._activation_budget.ledger, self.pager, self._governor
        before = ledger.claim_of(self._in_vram)
        if ledger is governor or pager.has_training_state or nbytes == before:
            return
        if nbytes > before:
            self._activation_budget.drop_activations()
            ledger.claim(self._in_vram, nbytes, _PURPOSE)
        pager.plan((), nbytes)
        governor.run(governor.rebalance)
        ledger.claim(self._in_vram, nbytes, _PURPOSE)


def _layers(cache: Any, kind: type) -> list[Any]:
    return [each for each in getattr(cache, "layers", ()) if type(each) is kind]


def _in_order(tiered: list[Any], cache: Any) -> list[Any]:
    """Returns the tiered layers in the order in which a pass reads them."""
    if not (tiered and isinstance(cache, PackedBatch)):
        return tiered
    layers = zip(*(sequence.cache.layers for sequence in cache.sequences), strict=True)
    return [each for across in layers for each in across if type(each) is TieredLayer]


def _sealed_bytes(layer: TieredLayer) -> int:
    return blocks.tokens_of(layer.runs) * sum(each.token_bytes for each in layer.forms)
