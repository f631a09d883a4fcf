"""Collects the target's hidden states for the tokens that the text has taken."""

import copy
import weakref
from collections.abc import Callable, Sequence
from functools import partial

import torch

from offload.decoding.speculation.drafter import ALL_ROWS
from offload.decoding.speculation.tree import Node
from offload.graph.taps import Sink
from offload.hybrid.planning.speculation import SIZES


class TappedStates:
    """A ring of the states that a head has yet to read. The newest is that of the token before the
    text's latest. If one was never seen, the older ones are dropped, so that none is misplaced."""

    def __init__(self, ring: torch.Tensor, taps: Sequence[Callable[[Sink], object]]) -> None:
        """Each tap gives an equal part of a row of the ring."""
        self._ring, self._parts = ring, ring.chunk(len(taps), dim=1)
        self._end = self._count = 0
        self._is_in_prompt = False
        self._latest: dict[int, torch.Tensor] = {}  # each tap's states from the latest pass
        self._checked: list[torch.Tensor] = []  # those from the latest pass that had nodes
        self._rows: dict[Node, int] = {}  # of its nodes, counted from the end
        self._node: Node | None = None  # the text's latest token, if it is one of them
        self._error: Exception | None = None  # of a tap, until the next `append`
        self.rows: slice | None = ALL_ROWS  # its text's tokens, among all those of a pass
        self._listeners = weakref.WeakSet([self])  # It shares the taps with its forks.
        for index, tap in enumerate(taps):
            tap(partial(self._hand_out, index))

    def fork(self, ring: torch.Tensor) -> "TappedStates":
        """Returns one for another text, which takes nothing until it is given its `rows`."""
        other = copy.copy(self)
        other._ring, other._parts = ring, ring.chunk(len(self._parts), dim=1)
        other._end, other.rows = 0, None
        other.forget()
        self._listeners.add(other)
        return other

    @property
    def is_in_prompt(self) -> bool:
        return self._is_in_prompt

    def begin(self) -> None:
        """The passes until the next `append` run the end of a prompt."""
        self.forget()
        self._is_in_prompt = True

    def forget(self) -> None:
        self._count, self._is_in_prompt = 0, False
        self._latest, self._checked, self._rows = {}, [], {}
        self._node = self._error = None

    def note_pass(self, nodes: Sequence[Node]) -> None:
        parts, self._latest = [*self._latest.values()], {}
        is_whole = len(parts) == len(self._parts) and all(e.shape[1] >= len(nodes) for e in parts)
        self._checked, self._node = parts, nodes[0]
        self._rows = {node: row for row, node in enumerate(nodes, -len(nodes))} if is_whole else {}

    @torch.inference_mode()
    def append(self, token: int) -> None:
        if error := self._error:
            self._error = None
            raise error
        if self._is_in_prompt:
            self._is_in_prompt = False
        elif self._node is not None and self._node in self._rows:
            for part, states in zip(self._parts, self._checked, strict=True):
                part[self._end] = states[0, self._rows[self._node]]
            self._advance(1)
            self._node = self._node.children.get(token)
        else:
            self._count = 0

    def take(self, most: int) -> list[torch.Tensor]:
        """Removes all of them, and returns views of the newest in order, as one or two runs."""
        start, self._count = self._end - min(self._count, most), 0
        runs = [self._ring[start:]] if start < 0 else []
        return [run for run in (*runs, self._ring[max(0, start) : self._end]) if len(run)]

    def _hand_out(self, index: int, states: torch.Tensor) -> None:
        for each in self._listeners:
            if each.rows is ALL_ROWS:
                each._receive(index, states)
            elif each.rows:
                each._receive(index, states.flatten(0, 1)[None, each.rows])

    def _receive(self, index: int, states: torch.Tensor) -> None:
        """Runs in the midst of the target's pass, which the head's error must not stop."""
        try:
            if states.shape[0] == 1 and not states.requires_grad:
                self._keep(index, states if states.ndim == 3 else states.flatten(2))
        except Exception as error:
            self._error = error.with_traceback(None)  # Its frames would hold the pass's tensors.

    def _keep(self, index: int, states: torch.Tensor) -> None:
        if self._is_in_prompt:
            rows, size = states[0, -len(self._ring) :], len(self._ring)
            first, rest = rows[: size - self._end], rows[size - self._end :]
            with torch.inference_mode():
                self._parts[index][self._end : self._end + len(first)] = first
                self._parts[index][: len(rest)] = rest
            if index == len(self._parts) - 1:
                self._advance(len(rows))
        else:
            most = SIZES[-1] + 1
            self._latest[index] = (states if states.shape[1] <= most else states[:, -most:]).clone()

    def _advance(self, count: int) -> None:
        self._end = (self._end + count) % len(self._ring)
        self._count = min(self._count + count, len(self._ring))
