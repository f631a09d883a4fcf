"""Keeps the budget where training passes and other passes take turns."""

import weakref
from typing import Any

from offload.activations.budget import ActivationBudget
from offload.base.sizes import MB
from offload.engine.calls import plain_tensors

# What training leaves for later passes: the code that backward and an optimizer have paged in, and
# the copies of pages that trained weights are multiplied by. A training pass claims these itself.
_REMAINS_BYTES = 48 * MB


class TrainingClaims:
    """Holds a training pass's claim until its backward, and afterwards what training has left."""

    def __init__(self, activation_budget: ActivationBudget) -> None:
        self._budget, self._governor = activation_budget, activation_budget.governor
        self._awaited = weakref.WeakSet[_Graph]()
        self._has_remains = False  # that no claim of this class covers
        self._key = object()

    def before_training(self) -> None:
        if self._governor.claim_of(self._key):
            self._governor.disclaim(self._key)
            self._has_remains = True

    def after_forward(self, output: Any) -> None:
        if nodes := [each.grad_fn for each in plain_tensors(output) if each.grad_fn]:
            self._awaited.add(graph := _Graph(self))
            self._budget.keep_for_backward(graph)
            for node in nodes:
                node.register_prehook(graph)

    def begin_backward(self, graph: "_Graph") -> None:
        self._awaited.discard(graph)
        self._budget.begin_backward(graph)
        self.expect_remains()

    def expect_remains(self) -> None:
        """Has the next passes claim the remains, unless they do so already."""
        if not self._governor.claim_of(self._key):
            self._has_remains = self._budget.ledger is self._governor

    def before_inference(self) -> None:
        """Takes the remains out of the last training pass's claim, which is about to be dropped."""
        if self._has_remains and not self._awaited:
            governor, self._has_remains = self._governor, False
            rest = max(0, governor.claim_of(self._budget) - _REMAINS_BYTES)
            governor.claim(self._budget, rest, "Training")
            governor.claim(self._key, min(_REMAINS_BYTES, governor.room_for(self._key)), "Training")


class _Graph:
    """A hook on a pass's outputs, which lives as long as their autograd graph."""

    def __init__(self, claims: TrainingClaims) -> None:
        self._claims = weakref.ref(claims)

    def __call__(self, _: object) -> None:
        if claims := self._claims():
            claims.begin_backward(self)
