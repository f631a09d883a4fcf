"""Decides when a fused chain of another length is worth the time that it takes to set up."""

# That time, as a multiple of what the first decoding step took to record and check its own.
_FIRST_CHAIN, _ANOTHER_LENGTH = 2, 0.5
_QUIET_TOKENS = 8  # Gains are averaged as if so many tokens had come without any.
_HORIZON = 256  # An answer is not expected to go on for more tokens, whatever its limit.


class SetUps:
    """The lengths that are ready. Another is set up once the gains that were passed up for lack of
    it, and those to come at that pace, cover its price. So a few lucky guesses in a short answer do
    not start what they cannot pay for."""

    def __init__(self) -> None:
        self.first_step_seconds = 0.0
        self.tokens = 0  # of this answer, since the latest set-up
        self._lengths: set[int] = set()
        self._forgone = self._lately = 0.0  # gains passed up: in all, and over those tokens

    def __contains__(self, length: int) -> bool:
        return length in self._lengths

    def add(self, length: int) -> None:
        if length not in self._lengths:
            self._lengths.add(length)
            self._forgone = 0
            self.begin_answer()

    def begin_answer(self) -> None:
        self._lately, self.tokens = 0, 0

    def pays(self, gain: float, left: int, plain_seconds: float) -> bool:
        """Notes that a new length would `gain` so many tokens now, with at most `left` to come."""
        self._forgone, self._lately = self._forgone + gain, self._lately + gain
        if not self.first_step_seconds:  # The price is not known yet.
            return False
        to_come = self._lately / (self.tokens + _QUIET_TOKENS) * min(left, _HORIZON)
        recording = self.first_step_seconds / plain_seconds - 1
        return self._forgone + to_come >= recording * (
            _ANOTHER_LENGTH if self._lengths else _FIRST_CHAIN
        )
