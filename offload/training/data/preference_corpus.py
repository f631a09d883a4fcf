"""Tokenized pairs of a chosen and a rejected sequence."""

from collections.abc import Iterator

from offload.base.errors import UsageError
from offload.training.data.corpus import Corpus
from offload.training.data.examples import Example
from offload.training.data.preferences import PreferenceReader
from offload.training.data.samples import Preference


class PreferenceCorpus(Corpus):
    """A data set for DPO. Each example has two sequences: the chosen, and then the rejected.

    Tokens are scored from the first in which the two differ. Those before it would add the same
    log-probability to both, which cancels in the loss.
    """

    _READER = PreferenceReader
    _TITLES = ("The first chosen sequence", "The rejected one")
    _EXAMPLES = "pairs"
    _WHY_DROPPED = "an answer is empty, or the two do not differ"

    def _groups_of_sequences(self) -> Iterator[list[Example]]:
        for preference in self._samples:
            self.rows += 1
            if pair := self._pair(preference):
                yield pair
            else:
                self.dropped += 1

    def _pair(self, preference: Preference) -> list[Example] | None:
        first, second = map(self._encoder.encode, (preference.chosen, preference.rejected))
        # A template can split a chat into several sequences. Those of the shared turns are equal.
        sides = [
            [each for each in own if each not in other and any(each.is_scored)]
            for own, other in ((first, second), (second, first))
        ]
        if any(len(side) > 1 for side in sides):
            raise UsageError(
                f"{preference.place}: an answer has several turns, which this chat template cannot "
                "write as one sequence. End both answers after the first turn in which they differ."
            )
        if not all(sides):
            return None
        (chosen,), (rejected,) = sides
        differing = (
            at for at, (a, b) in enumerate(zip(chosen.ids, rejected.ids, strict=False)) if a != b
        )
        shared = next(differing, min(len(chosen.ids), len(rejected.ids)))
        pair = [_scored_between(each, shared, self.length) for each in (chosen, rejected)]
        if not all(any(each.is_scored[1:]) for each in pair):
            return None
        self.cut += max(len(chosen.ids), len(rejected.ids)) > self.length
        return pair


def _scored_between(example: Example, start: int, stop: int) -> Example:
    """Cuts the example at `stop`, and takes the loss off the tokens before `start`."""
    is_scored = [flag and at >= start for at, flag in enumerate(example.is_scored[:stop])]
    return Example(example.ids[:stop], is_scored)
