"""Keeps account of what speculation has gained over plain decoding, and so limits its losses.

Gains and losses are counted in tokens, each of which stands for the time of a plain step.
"""

import math

ALLOWANCE = 0.01  # what may be lost for each token of the text, to find out what pays

_MOST_CREDIT, _INHERITED_CREDIT = 12, 2
_FIRST_STAKE, _CREDIT_FOR_ANY_STAKE = 1.5, 8
_REPAYING_ROUNDS = 12
_MOST_DEFERRED, _INSTALMENTS = 3, 32
_DRAFTER_SET_UP = 12  # A drafter's first steps are slow, since they record and check themselves.


class Account:
    """Small losses fall due in instalments. Even a good drafter has unlucky rounds and must first
    read the prompt, and a debt for that would stop it for hundreds of tokens."""

    def __init__(self) -> None:
        self._balance = 0.0
        self._deferred = 0.0  # the losses that the balance does not show yet
        self._grant: float = _DRAFTER_SET_UP  # the drafting that is still free, if it succeeds

    @property
    def least_gain(self) -> float:
        """What a pass must promise, to repay any debt within a few rounds."""
        return max(0, -self._balance) / _REPAYING_ROUNDS

    @property
    def most_stake(self) -> float:
        """How much more than the shortest chain a pass may cost. It grows with the gains, since one
        large pass that fails can lose more than a whole answer's allowance."""
        if self._balance >= _CREDIT_FOR_ANY_STAKE:
            return math.inf
        return _FIRST_STAKE + max(0, self._balance - self._deferred)

    def begin_answer(self) -> None:
        """Little of what earlier answers gained is this one's to lose."""
        self._deferred = max(0, self._deferred - max(0, self._balance - _INHERITED_CREDIT))
        self._balance = min(_INHERITED_CREDIT, self._balance)

    def note_round(self, tokens: int, checking: float, drafting: float) -> None:
        """Notes a round's tokens, and the time of its pass and of its drafting."""
        granted = min(drafting, self._grant) if tokens > 1 else 0
        self._grant -= granted
        gain = (1 + ALLOWANCE) * tokens - checking - drafting + granted
        deferred = min(max(0, -gain), _MOST_DEFERRED - self._deferred)
        deferred -= self._deferred / _INSTALMENTS
        self._deferred += deferred
        self._balance = min(_MOST_CREDIT, self._balance + gain + deferred)
