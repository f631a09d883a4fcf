"""Searches for the shares that make a pass quickest.

The search treats the matrices of a kind alike, so its length does not grow with a model's depth.
"""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from offload.base.sizes import MIB, round_up
from offload.hybrid.planning.cost import MatrixWork, Setting, Share, simulate
from offload.memory.gpu.staging_ring import RingShape
from offload.memory.resident_sets import Demand, spread

_MOST_SLOT_BYTES = 32 * MIB
_SIMULATED_MATMULS = 100_000  # bounds the search to about a second
_TRIALS_FOR_A_START = 50
_WORTHWHILE = 0.998  # a change must bring the time under this share of the best

Fractions = tuple[float, ...]  # for each kind: the share of what is not resident that is streamed
Point = TypeVar("Point")


def shares_of(
    matrices: Sequence[MatrixWork], resident: Sequence[int], fractions: Fractions
) -> list[Share]:
    return [
        Share(held, int((matrix.length - held) * fractions[matrix.kind]))
        for matrix, held in zip(matrices, resident, strict=True)
    ]


def choose_fractions(
    setting: Setting, resident: Sequence[int], start: Fractions | None = None
) -> Fractions:
    """Divides what is not in VRAM between the link and the CPU. With a `start` that was good
    before, the search is brief enough to run between two tokens."""
    matrices = setting.matrices
    count = 1 + max((matrix.kind for matrix in matrices), default=0)
    kinds = sorted({m.kind for m, held in zip(matrices, resident, strict=True) if held < m.length})
    if not kinds or not setting.ring.slots:
        return (0.0,) * count

    def seconds(fractions: Fractions) -> float:
        return simulate(setting, shares_of(matrices, resident, fractions)).seconds

    def nearby(fractions: Fractions, step: float) -> Iterator[Fractions]:
        for sign in (1, -1):
            yield _shifted(fractions, kinds, sign * step)
        for kind, sign in itertools.product(kinds, (1, -1)):
            yield _shifted(fractions, [kind], sign * step)

    starts = [(share,) * count for share in (0.0, 1.0, _balanced(setting))]
    if start:
        return _descend([start, *starts], seconds, nearby, (1 / 8, 1 / 32), 24)
    trials = _SIMULATED_MATMULS // 20 // (len(matrices) + 16)
    return _descend(starts, seconds, nearby, (1, 1 / 4, 1 / 8, 1 / 24), max(20, trials))


@dataclass(frozen=True)
class Placement:
    """Which bytes of the matrices stay in VRAM, and how the others reach the GPU."""

    resident: list[int]  # each matrix's bytes in VRAM
    ranking: list[int]  # the indices of the matrices in VRAM; those that leave last come first
    ring: RingShape
    fractions: Fractions | None = None  # those for decoding

    def within(self, allowance: int, matrices: Sequence[MatrixWork]) -> list[int]:
        """Returns each matrix's bytes that are left in VRAM when the allowance shrinks."""
        if allowance >= sum(matrix.length for matrix in matrices) == sum(self.resident):
            return self.resident
        resident, room = [0] * len(matrices), allowance - self.ring.bytes
        for index in self.ranking:
            room -= self.resident[index]
            if room < 0:
                break
            resident[index] = self.resident[index]
        return resident


def least_ring(largest_unit: int) -> RingShape:
    return RingShape(2, round_up(max(1, largest_unit), 256))


def with_ram(setting: Setting, resident: Sequence[int], demand: Demand, allowance: int) -> Setting:
    """Returns the setting once RAM has kept what it can of the rest."""
    held = sum(resident) * demand.cycle // max(1, sum(m.length for m in setting.matrices))
    demand = Demand(demand.total - held, demand.cycle - held, demand.largest_unit)
    ring = demand.ring_within(allowance)
    share = max(0, 1 - (allowance - ring) / demand.cycle) if demand.cycle else 0
    return replace(setting, drive_share=share, read_ahead_bytes=ring)


def place(
    setting: Setting, vram: int, demand: Demand, ram: int, most_ring: int, prompt_bytes: int = 0
) -> Placement:
    """Spends these allowances for weights on the quickest decoding. Prompts multiply by
    `prompt_bytes` of other weights."""
    matrices, rings = setting.matrices, ring_choices(min(most_ring, vram // 2), demand.largest_unit)
    if vram >= sum(matrix.length for matrix in matrices):
        resident = [matrix.length for matrix in matrices]
        spare = vram - sum(resident)
        most = vram // 16 if spare >= prompt_bytes else min(spare, vram // 16)
        fitting = [ring for ring in rings if ring.bytes <= most] or rings[:1]
        return Placement(resident, _ranking(matrices, resident), fitting[-1])
    search = _Search(setting, vram, demand, ram, rings)
    choice = search.run()
    resident = search.resident(choice)
    return Placement(resident, _ranking(matrices, resident), rings[choice.ring], choice.fractions)


class _Choice(NamedTuple):
    ring: int  # an index into the choices of ring
    order: tuple[int, ...]  # VRAM goes to the kinds in this order; empty for layer after layer
    whole: int  # this many of them are filled one by one, and the rest share what is left
    fractions: Fractions
    extra: tuple[int, ...]  # bytes that each kind takes first


class _Search:
    def __init__(
        self, setting: Setting, vram: int, demand: Demand, ram: int, rings: list[RingShape]
    ) -> None:
        self._setting, self._vram, self._demand, self._ram = setting, vram, demand, ram
        self._rings = rings
        self._matrices = matrices = setting.matrices
        kinds = range(1 + max(matrix.kind for matrix in matrices))
        self._members = [spread([i for i, m in enumerate(matrices) if m.kind == k]) for k in kinds]
        # A small matrix spares as many handoffs as a large one, for less VRAM.
        self._smallest_first = tuple(sorted(kinds, key=lambda k: matrices[self._members[k][0]]))

    def run(self) -> _Choice:
        order, count = self._smallest_first, len(self._members)
        ring, nothing = min(len(self._rings) - 1, max(0, len(self._rings) - 3)), (0,) * count
        layouts = [(order, whole) for whole in range(count + 1)] + [(order[::-1], count), ((), 0)]
        starts = [
            _Choice(ring if share else 0, *layout, (share,) * count, nothing)
            for layout in layouts
            for share in (0.0, 1.0, _balanced(self._setting))
        ]
        trials = max(60, _SIMULATED_MATMULS // (len(self._matrices) + 16))
        # The fewer the matrices, the rougher the ground, and the more trials there are to spare.
        rng = random.Random(0)
        starts += [self._any_choice(rng) for _ in range(trials // _TRIALS_FOR_A_START)]
        return _descend(starts, self._seconds, self._nearby, (1, 1 / 4, 1 / 8, 1 / 24), trials)

    def _any_choice(self, rng: random.Random) -> _Choice:
        order = tuple(rng.sample(self._smallest_first, len(self._members)))
        fractions = tuple(rng.choice((0, 1, rng.random())) for _ in order)
        ring, whole = rng.randrange(len(self._rings)), rng.randint(0, len(order))
        return _Choice(ring, order, whole, fractions, (0,) * len(order))

    def resident(self, choice: _Choice) -> list[int]:
        matrices, members = self._matrices, self._members
        resident, room = [0] * len(matrices), self._vram - self._rings[choice.ring].bytes

        def give(indices: Iterable[int], most: int, share: float = 1) -> None:
            nonlocal room
            most, owed = min(most, room), 0.0
            for index in indices:
                missing, unit = matrices[index].length - resident[index], matrices[index].unit_bytes
                owed += missing * share
                wanted = min(most, int(owed))
                wanted = missing if wanted >= missing else wanted // unit * unit
                resident[index] += wanted
                room, most, owed = room - wanted, most - wanted, owed - wanted

        for kind, extra in enumerate(choice.extra):
            give(members[kind], extra)
        for kind in choice.order[: choice.whole]:
            give(members[kind], room)
        rest = [index for kind in choice.order[choice.whole :] for index in members[kind]]
        if missing := sum(matrices[index].length - resident[index] for index in rest):
            give(rest, room, min(1, room / missing))
        give(range(len(matrices)), room)
        return resident

    def _seconds(self, choice: _Choice) -> float:
        resident = self.resident(choice)
        setting = with_ram(self._setting, resident, self._demand, self._ram)
        shares = shares_of(self._matrices, resident, choice.fractions)
        return simulate(replace(setting, ring=self._rings[choice.ring]), shares).seconds

    def _nearby(self, choice: _Choice, step: float) -> Iterator[_Choice]:
        kinds = range(len(self._members))
        for ring in (choice.ring + 1, choice.ring - 1):
            if 0 <= ring < len(self._rings):
                yield choice._replace(ring=ring)
        for sign in (1, -1):
            yield choice._replace(fractions=_shifted(choice.fractions, kinds, sign * step))
        for kind, sign in itertools.product(kinds, (1, -1)):
            fractions = _shifted(choice.fractions, [kind], sign * step)
            yield choice._replace(fractions=fractions)
            size = sum(self._matrices[index].length for index in self._members[kind])
            extra = list(choice.extra)
            extra[kind] = min(size, max(0, extra[kind] + int(sign * step * size)))
            yield choice._replace(extra=tuple(extra))
        for whole in (choice.whole + 1, choice.whole - 1):
            if 0 <= whole <= len(choice.order):
                yield choice._replace(whole=whole)


def _descend(
    starts: Sequence[Point],
    seconds: Callable[[Point], float],
    nearby: Callable[[Point, float], Iterable[Point]],
    steps: Sequence[float],
    trials: int,
) -> Point:
    """Walks downhill from the best start, in ever smaller steps, then from the next best."""
    known = {start: seconds(start) for start in dict.fromkeys(starts)}
    limit = len(known) + trials
    for point in sorted(known, key=known.__getitem__):
        for step in steps:
            has_moved = True
            while has_moved:
                has_moved = False
                for other in nearby(point, step):
                    if other not in known and len(known) < limit:
                        known[other] = seconds(other)
                    if known.get(other, known[point]) < known[point] * _WORTHWHILE:
                        point, has_moved = other, True
                        break
        if len(known) >= limit:
            break
    return min(known, key=known.__getitem__)


def _shifted(fractions: Fractions, kinds: Sequence[int], change: float) -> Fractions:
    return tuple(
        round(min(1.0, max(0.0, value + change)), 6) if kind in kinds else value
        for kind, value in enumerate(fractions)
    )


def _balanced(setting: Setting) -> float:
    """Returns the streamed share at which the link and the CPU would take equally long."""
    rates = setting.rates
    assert rates.gpu is not None
    link = sum(m.length for m in setting.matrices) / rates.gpu.link
    cpu = sum(m.length * m.cpu_seconds(rates, setting.tokens) for m in setting.matrices)
    return round(cpu / (link + cpu), 6)


def ring_choices(most_bytes: int, largest_unit: int) -> list[RingShape]:
    """Returns shapes for the staging ring, growing from the least that works."""
    rings = [least_ring(largest_unit)]
    while True:
        slots, slot_bytes = rings[-1]
        can_widen = slots >= 4 and 2 * slot_bytes <= _MOST_SLOT_BYTES * 1.01
        ring = RingShape(slots, 2 * slot_bytes) if can_widen else RingShape(2 * slots, slot_bytes)
        if ring.slots > 16 or ring.bytes > most_bytes:
            return rings
        rings.append(ring)


def _ranking(matrices: Sequence[MatrixWork], resident: Sequence[int]) -> list[int]:
    """Partial matrices leave VRAM before whole ones, which spare a handoff; large before small."""
    held = spread([index for index, nbytes in enumerate(resident) if nbytes])
    return sorted(held, key=lambda i: (resident[i] < matrices[i].length, matrices[i].length))
