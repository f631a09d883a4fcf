"""Remembers which recordings have matched the model's own code on several tokens."""

import weakref
from collections.abc import Callable
from typing import Any

from offload.graph.check import Check
from offload.graph.dry_run import running_dry
from offload.graph.executor import Executor
from offload.graph.state import FusionState
from offload.graph.steps import Recording, UnfusableError
from offload.integrations.patching import Forward


class Verdicts:
    """Checks each recording once, for one way of running it."""

    def __init__(self, state: FusionState) -> None:
        self._state = state
        self._refusals = weakref.WeakKeyDictionary[Recording, str | None]()

    def __contains__(self, recording: Recording) -> bool:
        return recording in self._refusals

    def check(
        self,
        recording: Recording,
        make_executor: Callable[[], Executor],
        forward: Forward,
        call: tuple[Any, list[Any]],
    ) -> None:
        """Compares the executor with `forward` on a call's description and leaves."""
        state = self._state

        def compare() -> None:
            check = Check(state.model, make_executor(), state.positions, state.model.dtype)
            check.require_agreement(forward, *call)

        self.judge(recording, compare)

    def judge(self, recording: Recording, compare: Callable[[], None]) -> None:
        """Notes whether `compare`, which is run dry, raises UnfusableError."""
        try:
            with running_dry(), self._state.attention.chosen(is_ours=False):
                compare()
            self._refusals[recording] = None
        except UnfusableError as error:
            self._refusals[recording] = str(error)

    def require_passed(self, recording: Recording) -> None:
        if refusal := self._refusals[recording]:
            raise UnfusableError(refusal)
