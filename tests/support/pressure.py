"""A tiny model fits in the slack of any budget. These make it behave as one that does not fit."""

from offload.activations.budget import ActivationBudget
from offload.engine import steady
from offload.engine.kv_tiers import KvTiers
from offload.engine.runtime import runtime_of
from offload.hybrid.planning.expert_needs import ExpertNeeds
from offload.kv_cache import blocks
from offload.memory.cyclic import CyclicStream
from offload.tensor import weight

_RAM_SLOTS = ExpertNeeds.ram_slots


def stream_weights(monkeypatch):
    """Cuts them up, and keeps a third at most."""
    resize = CyclicStream.resize

    def resize_to_a_third(stream, near, far=0):
        resize(stream, min(near + far, max(stream.demand.least, stream.demand.total // 3)))

    monkeypatch.setattr(weight, "UNIT_BYTES", 4096)
    monkeypatch.setattr(CyclicStream, "resize", resize_to_a_third)


def hold_experts(monkeypatch, count):
    """RAM holds so many at most. With none, they stream."""
    monkeypatch.setattr(weight, "UNIT_BYTES", 4096)
    monkeypatch.setattr(ExpertNeeds, "ram_slots", lambda *a: min(count, _RAM_SLOTS(*a)))


def prefetch_from(model, chance):
    """Predictions with this chance are read, however busy the drive is."""
    odds = runtime_of(model).parts.mixture.ram.native.odds
    odds.least_chance = odds.most_chance = chance


def split_prompts(monkeypatch, tokens=16):
    monkeypatch.setattr(ActivationBudget, "choose_chunk", lambda *_: tokens)


def shrink_kv_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "LEAST_BLOCK_TOKENS", 5)
    monkeypatch.setattr(blocks, "MOST_BLOCK_TOKENS", 5)


def send_to_kv_blocks(monkeypatch, length=0):
    """A cache goes there once it has so many tokens."""
    monkeypatch.setattr(steady, "_MOST_STEPS", 0)  # The length may lie within a claimed page.
    monkeypatch.setattr(KvTiers, "fits_whole", lambda *_: False)
    monkeypatch.setattr(
        KvTiers, "should_page", lambda tiers, call, *_, **__: call.past + call.length > length
    )
