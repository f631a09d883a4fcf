"""The VRAM tier's arithmetic, which needs no card."""

from types import SimpleNamespace

from offload.base.sizes import MIB
from offload.memory.gpu.staging_ring import RingShape, StagingRing
from offload.memory.gpu.vram import GpuShard, VramTier


def test_weights_that_fit_only_in_the_rings_place_count_as_missing():
    unit = SimpleNamespace(extent=SimpleNamespace(length=32 * MIB))
    shards = [GpuShard([unit]) for _ in range(32)]
    ring = StagingRing(SimpleNamespace(event=lambda **_: None), RingShape(4, 32 * MIB))
    tier = VramTier(ring, SimpleNamespace(demand=None), shards, len(shards), lambda: None)
    assert tier.missing_bytes(1024 * MIB) == 1024 * MIB
