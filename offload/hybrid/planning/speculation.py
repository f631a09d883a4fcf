"""Chooses how many draft tokens a pass checks. Time is priced in the tokens that it would yield."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy

from offload.hybrid.planning.cost import Timing

FIRST_ACCEPTANCE = 0.7  # the share of first draft tokens that is taken to be right, at first
DRAFT_PASS_TOKENS = 16  # the most that a draft model takes in one pass
FUSED_CHAIN_TOKENS = 8  # the most that a fused step verifies
FUSED_PACK_TOKENS = 31  # the most that several sequences bring to one fused step
# The sizes of a pass, in tokens. The kernels take them in fours, and then in whole vectors.
SIZES = (1, 2, 3, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)

# Variances of the log of a pass's time: of all sizes together, of like sizes, and of one pass.
_LEVEL, _SHAPE, _NOISE = 0.25, 0.06, 0.008
_UNLIKE = 0.37  # the correlation of a fused and an unfused pass of one size
_LEVEL_DRIFT = 0.003
_FORGETTING = 0.004  # for each pass, so that a size which was once slow is tried again
_MOST_SURPRISE = 0.7
_OPTIMISM = 0.25  # standard deviations, so that a size which may be better is tried
_RATE_MEMORY = 0.85


def first_estimate(timing: Timing) -> float:
    """Returns a pass's seconds as if reading and computing did not overlap. Otherwise draft tokens
    would seem free up to the drive's time, and no smaller tree would ever be tried."""
    return timing.seconds + min(timing.cpu + timing.python, timing.drive)


class PassTimes:
    """The cost model's time for each size of pass, corrected by a Kalman filter. So a slow spell
    of the machine counts for all sizes, and a size that is not in use follows its neighbours."""

    def __init__(
        self,
        predict: Callable[[int], float],
        most: int = SIZES[-1],
        *,
        predict_chain: Callable[[int], float] | None = None,
    ) -> None:
        """Given `predict_chain`, it also has the times of fused chains, from one token up."""
        self.sizes = [size for size in SIZES if size <= most]
        lengths = range(2, FUSED_CHAIN_TOKENS + 1) if predict_chain else range(0)
        predicted = [*map(predict, self.sizes), *map(predict_chain or predict, lengths)]
        self._predicted = numpy.maximum(predicted, 1e-6)
        places = numpy.log2([*self.sizes, *lengths])
        is_fused = numpy.array([size == 1 for size in self.sizes] + [True] * len(lengths))
        likeness = numpy.where(is_fused[:, None] == is_fused, 1, _UNLIKE)
        self._prior = _LEVEL + _SHAPE * likeness * numpy.exp(-abs(places[:, None] - places) / 2)
        self._covariance, self._errors = self._prior.copy(), numpy.zeros(len(places))
        self._has_run = [False, False]  # the first step and the first wider pass set things up
        self._publish(self._predicted)

    def observe(self, size: int, seconds: float, is_fused_chain: bool = False) -> None:
        """Notes the time of a pass. A size between two counts as the larger."""
        if is_fused_chain:
            index = len(self.sizes) + size - 2
        else:
            has_run, self._has_run[size > 1] = self._has_run[size > 1], True
            if not has_run or size > self.sizes[-1]:
                return
            index = bisect.bisect_left(self.sizes, size)
        if seconds <= 0:
            return
        covariance = self._covariance
        covariance += _LEVEL_DRIFT + _FORGETTING * (self._prior - covariance)
        self._errors += _FORGETTING * (self._errors[index] - self._errors)
        surprise = numpy.log(seconds / self._predicted[index]) - self._errors[index]
        gain = covariance[index] / (covariance[index, index] + _NOISE)
        self._errors += gain * min(max(surprise, -_MOST_SURPRISE), _MOST_SURPRISE)
        covariance -= numpy.outer(gain, covariance[index])
        apart = covariance.diagonal() + covariance[index, index] - 2 * covariance[index]
        hoped = self._errors - _OPTIMISM * numpy.sqrt(apart.clip(0))
        self._publish(self._predicted * numpy.exp(hoped))

    def _publish(self, estimates: numpy.ndarray) -> None:
        found, count = estimates.tolist(), len(self.sizes)
        self.seconds: list[float] = found[:count]
        self.chain_seconds: list[float] = [found[0], *found[count:]] if found[count:] else []


class Sizer:
    """Sizes a draft tree. Its methods take its tokens' chances, falling from the root's 1."""

    def __init__(self, times: PassTimes) -> None:
        self.times = times
        self.most = times.sizes[-1]  # the most tokens that the next pass may take
        self._tokens = self._seconds = 0.0

    @property
    def plain_seconds(self) -> float:
        return self.times.seconds[0]

    @property
    def drafting_seconds(self) -> float:
        """The least time that rounds of chains have lately taken outside their pass, for each draft
        token. It is 0 if that is not known."""
        return 0

    def note_round(self, tokens: int, seconds: float) -> None:
        """Notes the tokens and the time of one pass, with its drafting."""
        self._tokens = _RATE_MEMORY * self._tokens + tokens
        self._seconds = _RATE_MEMORY * self._seconds + seconds

    def choose(self, chances: Sequence[float]) -> int:
        """Returns how many of the tokens the next pass should take."""
        return self._best(chances, self._rate(chances))[1]

    def gain(self, chances: Sequence[float], more: Sequence[float], seconds: float) -> float:
        """Returns the tokens that are gained by spending that time on `more` draft tokens."""
        rate, richer = self._rate(chances), sorted([*chances, *more], reverse=True)
        return self._best(richer, rate)[0] - self._best(chances, rate)[0] - rate * seconds

    def _rate(self, chances: Sequence[float]) -> float:
        """Returns the recent tokens/s, or with no record yet, the best that this tree offers."""
        if self._seconds:
            return max(1 / self.plain_seconds, self._tokens / self._seconds)
        return max(tokens / seconds for _, tokens, seconds in self._passes(chances))

    def _best(self, chances: Sequence[float], rate: float) -> tuple[float, int]:
        """Returns the best pass's tokens less the price of its time, and its size."""
        return max((tokens - rate * seconds, n) for n, tokens, seconds in self._passes(chances))

    def _passes(self, chances: Sequence[float]) -> Iterator[tuple[int, float, float]]:
        """Yields the size, the expected tokens and the seconds of each pass that may be chosen."""
        sums = list(itertools.accumulate(chances[: self.most]))
        for size, seconds in zip(self.times.sizes, self.times.seconds, strict=True):
            count = min(size, len(sums))
            yield count, sums[count - 1], seconds
            if size >= len(sums):
                return
