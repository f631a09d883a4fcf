"""Divides the weights' RAM and far memory between the dense weights and a cache."""

from collections.abc import Callable
from typing import NamedTuple

from offload.memory.client import NO_CACHE, Client
from offload.memory.cyclic import CyclicStream
from offload.memory.far_tier import NO_FAR_TIER, FarTier
from offload.memory.resident_sets import USUAL_RING_BYTES, Demand

_READ_AHEAD_SHARE = 0.75  # of the weights' RAM, at most, goes to a cache's reading ahead
_BUFFER_SHARE = 2  # The weights' buffers take this part of the room for pages, at most.


class CacheDemand(NamedTuple):
    """What the division asks a cache, as in `Client`. A plan has these before there is a cache."""

    least: int
    total: int
    dense_share: Callable[[int, Demand], int]
    read_ahead: int = 0  # the room that it needs to overlap its reads with other work


class Allowance(NamedTuple):
    """The bytes that a client may hold on each tier."""

    ram: int
    far: int


def divide_weights(
    ram: int, far_room: int, tier: FarTier, demand: Demand, cache: CacheDemand
) -> tuple[Allowance, Allowance]:
    """Returns the allowances of the dense weights and of the cache. Their buffers stay in RAM, and
    both have the same share of the rest on the far tier."""
    far = tier.part_of(demand.total + cache.total, demand.cycle + cache.total, ram, far_room)
    ahead = min(cache.read_ahead, cache.total, int(_READ_AHEAD_SHARE * ram))
    dense = min(cache.dense_share(ram + far, demand), max(demand.least, ram + far - ahead))
    dense_held = min(dense, demand.total)
    cached = ram + far - dense_held
    dense_kept = max(0, dense_held - demand.least)
    cache_kept = max(0, min(cached, cache.total) - cache.least)
    dense_far = min(dense_kept, far * dense_kept // max(1, dense_kept + cache_kept))
    cache_far = min(cache_kept, far - dense_far)
    cache_ram = min(cached - cache_far, ram - (dense_held - dense_far))
    return Allowance(dense - dense_far, dense_far), Allowance(cache_ram, cache_far)


def buffer_bytes(room: int, demand: Demand, cache: CacheDemand) -> int:
    """Returns the part of the `room` beyond their least that frozen weights get before any page
    does. Without it their reads would overlap nothing, which costs more than a page's traffic."""
    if not cache.read_ahead:
        return 0
    wanted = min(demand.total, USUAL_RING_BYTES) + min(cache.read_ahead, cache.total)
    return max(0, min(wanted - demand.least - cache.least, room // _BUFFER_SHARE))


class HostWeights(Client):
    """All the weights outside VRAM: the dense ones, and a cache of experts."""

    def __init__(
        self, stream: CyclicStream, cache: Client = NO_CACHE, far: FarTier = NO_FAR_TIER
    ) -> None:
        self.stream, self._cache, self._far = stream, cache, far
        self._cache_demand = CacheDemand(cache.least, cache.total, cache.dense_share)
        self.least = stream.least + cache.least
        self.is_training = False  # In other passes, dense weights have the first call on the RAM.
        self.room_to_hold = 0, 0  # for the dense weights and the cache; the governor sets it aside

    @property
    def total(self) -> int:
        return self.stream.demand.total + self._cache_demand.total

    @property
    def prompt_bytes(self) -> int:
        """The weights that each chunk of a prompt may need."""
        return self.stream.demand.cycle + self._cache_demand.total

    @property
    def enough(self) -> int:
        """The allowance with which decoding reads nothing from the drive."""
        return self.stream.demand.enough + self._cache_demand.total

    @property
    def held_bytes(self) -> int:
        return self.stream.held_bytes + self._cache.held_bytes

    @property
    def far_bytes(self) -> int:
        return self.stream.far_bytes + self._cache.far_bytes

    def read_ahead(self, nbytes: int) -> None:
        """From the next `resize` on, keeps so many bytes from the pages. In training, the
        cache reads ahead into them."""
        self._cache_demand = self._cache_demand._replace(read_ahead=nbytes)

    def buffers_within(self, room: int) -> int:
        return buffer_bytes(room, self.stream.demand, self._cache_demand)

    def ready_bytes(self) -> int:
        return self.stream.ready_bytes() + self._cache.ready_bytes()

    def resize(self, near: int, far: int = 0, spare: int = 0) -> None:
        cache = (
            self._cache_demand if self.is_training else self._cache_demand._replace(read_ahead=0)
        )
        dense, cached = divide_weights(near, far, self._far, self.stream.demand, cache)
        self.stream.room_to_hold, for_cache = self.room_to_hold
        cached = cached._replace(ram=cached.ram + for_cache)
        in_ram, in_far = self._cache.taken
        if cached.ram < in_ram or cached.far < in_far:  # It makes room before the stream grows.
            self._cache.resize(*cached)
        self.stream.resize(*dense)
        self._cache.resize(*cached)

    def hold(self, is_holding: bool) -> None:
        self.stream.hold(is_holding)
        self._cache.hold(is_holding)

    def recover(self) -> None:
        self._cache.recover()  # It cancels every read, so it comes before the stream starts any.
        self.stream.recover()

    def close(self) -> None:
        self._cache.close()
        self.stream.close()
