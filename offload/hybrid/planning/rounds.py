"""Sizes the rounds of one sequence's speculation, so that they never lose much to plain steps."""

import bisect
import itertools
import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from offload.hybrid.planning.account import ALLOWANCE, Account
from offload.hybrid.planning.expert_waits import ExpertWaits
from offload.hybrid.planning.set_ups import SetUps
from offload.hybrid.planning.speculation import PassTimes, Sizer

_MOST_OVERRUN = 1.5  # A pass that takes longer than so many times its price was disturbed.
# A round is charged for drafting up to so many times its pass. The first also reads the prompt.
_MOST_FOR_DRAFTING, _MOST_FOR_A_PROMPT = 6, 2
_TIMED_DRAFTS = 6
_DEAR_TREES = 1.25  # times a fused chain of as many tokens
_NEVER_TIMED = 150
_PLAIN_STEPS = 4  # After the first few, so many are timed together.


class PassRecord(NamedTuple):
    """What a pass of the target took."""

    nodes: int  # the root and the draft tokens
    seconds: float
    waited: float  # the part of them that it waited for experts
    is_chain: bool = False
    was_fused: bool = False
    was_set_up: bool = False  # If so, its time says nothing of the next one's.


class _Choice(NamedTuple):
    worth: float  # the expected tokens, less the price of the time
    nodes: int
    is_line: bool


class RoundSizer(Sizer):
    """Prices a pass by its arithmetic, by the experts that its draft tokens add, and by the tokens
    that must be read again after a rejection. It keeps account of what speculation has gained."""

    def __init__(self, times: PassTimes, waits: ExpertWaits) -> None:
        """`times` leave the waits for experts out."""
        super().__init__(times)
        self._waits = waits
        self._fuses = bool(times.chain_seconds)  # as the latest short chain did
        self._unread, self._has_states = 0, False
        self._account = Account()
        self._plain: list[float] = []  # the seconds of plain steps that `times` has yet to see
        self._steps, self._set_ups = 0, SetUps()
        self._since_step = _NEVER_TIMED  # the tokens since a plain step was timed
        self._charges: tuple[float, float] | None = None  # the open round's, for the account
        self._is_first_round = True
        self._drafting = deque[float](maxlen=_TIMED_DRAFTS)  # seconds for each token of a chain

    @property
    def plain_seconds(self) -> float:
        return self.times.seconds[0] + self._waits.seconds(1)

    @property
    def drafting_seconds(self) -> float:
        return min(self._drafting) if len(self._drafting) == _TIMED_DRAFTS else 0

    @property
    def prefers_chains(self) -> bool:
        """Whether a drafter had better spend nothing on branches."""
        if not self._fuses:
            return False
        most = len(self.times.chain_seconds)
        return self._seconds_of(most, False) > _DEAR_TREES * self._seconds_of(most, True)

    def begin_answer(self) -> None:
        self._charges, self._is_first_round = None, True
        self._account.begin_answer()
        self._set_ups.begin_answer()

    def begin_round(self, most: int, unread: int, has_states: bool) -> None:
        """The pass may take `most` nodes, after `unread` tokens that the cache lacks."""
        self.most, self._unread, self._has_states = most, unread, has_states

    def choose_shape(self, chain: list[float], tree: list[float], left: int) -> tuple[int, bool]:
        """Takes the chances of the likeliest line, and of the tree if one may be checked. Returns
        how many nodes the pass should take, and whether from the line. The answer has at most
        `left` more tokens."""
        rate, fused = self._rate(tree or chain), self._most_fused(is_chain=True)
        choices = [
            _Choice(tokens - rate * seconds, count, is_line)
            for chances, is_line in ((chain, True), (tree, False))
            for count, tokens, seconds in (self._passes(chances, is_line) if chances else ())
            if is_line or tree[:count] != chain[:count]
        ]
        ready = (
            e
            for e in choices
            if not (e.is_line and 1 < e.nodes <= fused) or e.nodes in self._set_ups
        )
        best, at_hand, plain = max(choices), max(ready), choices[0]
        if not self._unread and best.worth - plain.worth < ALLOWANCE * self._since_step:
            return 1, True  # Only a plain step tells dear draft tokens from a slow machine.
        if best != at_hand and not self._set_ups.pays(
            best.worth - at_hand.worth, left, self.plain_seconds
        ):
            best = at_hand
        return best.nodes, best.is_line

    def note_pass(self, record: PassRecord, drafting: float) -> None:
        """Follows each pass. `drafting` is the seconds that the round took before it."""
        nodes, tokens, plain = record.nodes, self._unread + record.nodes, self.plain_seconds
        if record.is_chain and 1 < nodes == tokens <= len(self.times.chain_seconds):
            self._fuses = record.was_fused
            self._set_ups.add(nodes)
        price = self._seconds_of(nodes, record.was_fused)
        is_measured = tokens > 1 and not record.was_set_up
        seconds = min(record.seconds, _MOST_OVERRUN * price) if is_measured else price
        most = _MOST_FOR_A_PROMPT if self._is_first_round else _MOST_FOR_DRAFTING
        self._charges = seconds / plain, min(drafting, most * price) / plain
        self._is_first_round = False
        if record.is_chain and is_measured and nodes > 1:
            self._drafting.append(drafting / (nodes - 1))
        self._waits.observe(nodes, record.waited)
        if record.was_set_up:
            return
        if tokens == 1:
            self._note_step(record.seconds - record.waited)
        else:
            self._observe_steps()
            self.times.observe(tokens, record.seconds - record.waited, record.was_fused)

    def _note_step(self, seconds: float) -> None:
        if not self._steps:
            self._set_ups.first_step_seconds = seconds
        else:
            self._since_step = -1  # Its own token is about to be counted.
        self._steps += 1
        self._plain.append(seconds)
        if self._steps <= _PLAIN_STEPS or len(self._plain) == _PLAIN_STEPS:
            self._observe_steps()

    def _observe_steps(self) -> None:
        if self._plain:
            self.times.observe(1, statistics.median_low(self._plain))
            self._plain.clear()

    def note_round(self, tokens: int, seconds: float) -> None:
        super().note_round(tokens, seconds)
        self._set_ups.tokens += tokens
        self._since_step += tokens
        if self._charges:
            self._account.note_round(tokens, *self._charges)
            self._charges = None

    def _passes(
        self, chances: Sequence[float], is_chain: bool = True
    ) -> Iterator[tuple[int, float, float]]:
        sums = list(itertools.accumulate(chances[: self.most]))
        unread, debt = self._unread, self._account.least_gain
        fused = self._most_fused(is_chain)
        shortest = self._seconds_of(2, self._most_fused(is_chain=True) > 1)
        longest = shortest + self._account.most_stake * self.plain_seconds
        counts = [
            *range(2, fused + 1),
            *(e - unread for e in self.times.sizes if e - unread > fused),
        ]
        yield 1, sums[0], self._seconds_of(1, False)
        for count in counts if len(sums) > 1 else ():
            taken = min(count, len(sums))
            if (seconds := self._seconds_of(taken, taken <= fused)) > longest:
                if taken > fused:
                    return
                continue  # An unfused pass may yet be cheaper.
            if self._has_states and taken > fused:
                seconds += self._rereading(taken, sums[taken - 1], chances[taken - 1])
            yield taken, sums[taken - 1] - debt, seconds
            if count >= len(sums):
                return

    def _most_fused(self, is_chain: bool) -> int:
        return len(self.times.chain_seconds) if is_chain and self._fuses and not self._unread else 1

    def _seconds_of(self, nodes: int, is_fused: bool) -> float:
        """The tokens that are read again find their experts cached, and cost only arithmetic."""
        tokens, times = self._unread + nodes, self.times
        own = times.chain_seconds[tokens - 1] if is_fused else self._unfused_seconds(tokens)
        return own + self._waits.seconds(nodes)

    def _unfused_seconds(self, tokens: int) -> float:
        return self.times.seconds[bisect.bisect_left(self.times.sizes[:-1], tokens)]

    def _rereading(self, nodes: int, expected: float, last_chance: float) -> float:
        """Returns the seconds that a chain is expected to add to the next pass. It yields
        `expected` tokens, and all of them with the `last_chance`."""
        if (rejection := 1 - last_chance) <= 0:
            return 0
        unread = self._unread + max(1, round((expected - nodes * last_chance) / rejection))
        return rejection * max(0, self._unfused_seconds(unread + 1) - self.times.seconds[0])
