"""What the drafters that run a network share: turning logits into draft tokens, and judging whether
another step would pay."""

from collections.abc import Callable, Sequence

import torch

from offload.decoding.speculation.drafter import TreeRequest
from offload.decoding.speculation.tree import Node
from offload.hybrid.planning.speculation import FIRST_ACCEPTANCE

PROMPT_CHUNK = 128

_CHILDREN = 6  # draft tokens after each node
GREEDY_TEMPERATURE = 0.6  # the draft's first choice is the target's more often than it claims
_LOOKAHEAD_STEPS = (1, 3, 8)  # one draft token may not pay for a larger pass, while a few do
_HIGHEST_RATE, _RATE_GROWTH = 0.9, 0.002
_BACK_OFF, _LEAST_GROWTH = 0.7, 0.0003
_FIRST_EVIDENCE, _EVIDENCE_MEMORY = 4, 0.98  # in tokens; and the share that outlasts a round
_IDLE_ROUNDS = 8  # Once drafting does not pay, that is worked out again only after so many.


class Acceptance:
    """A moving average of how often a node's first draft token is right. It moves quickly while it
    has little evidence, and slowly later, so that a few unlucky tokens do not stop a drafter."""

    def __init__(self) -> None:
        self._rate, self._evidence = FIRST_ACCEPTANCE, 0.0
        self._growth, self._idle_rounds = _RATE_GROWTH, 0

    def recover(self) -> None:
        """Raises the rate a little in each round, so that drafting is tried again. Each try must
        first read the text that was skipped, so tries that fail come ever more rarely."""
        self._rate += self._growth * max(0, _HIGHEST_RATE - self._rate)
        self._evidence *= _EVIDENCE_MEMORY
        self._idle_rounds -= 1

    def note(self, parent: Node, token: int) -> None:
        is_right = token == next(iter(parent.children))
        self._evidence += 1
        self._rate += (is_right - self._rate) / (_FIRST_EVIDENCE + self._evidence)
        self._growth = _RATE_GROWTH if is_right else max(_LEAST_GROWTH, _BACK_OFF * self._growth)

    def pays(
        self, nodes: Sequence[Node], chosen: Sequence[Node], seconds: float, request: TreeRequest
    ) -> bool:
        """Whether steps of this many seconds after the `chosen` nodes gain more than they cost."""
        if self._idle_rounds > 0:
            return False
        if request.is_chain:  # A token also brings scoring, a rollback and its being read again.
            seconds = max(seconds, request.sizer.drafting_seconds)
        chances, rate = [each.chance for each in nodes], self._rate
        for steps in _LOOKAHEAD_STEPS:
            more = [each.chance * rate**n for each in chosen for n in range(1, steps + 1)]
            if not request.is_chain:
                more += [each.chance * (1 - rate) / 3 for each in chosen]
            if request.sizer.gain(chances, more, steps * seconds) > 0:
                return True
        if len(nodes) == 1:
            self._idle_rounds = _IDLE_ROUNDS
        return False


def add_children(
    nodes: Sequence[Node],
    logits: torch.Tensor,
    request: TreeRequest,
    token_of: Callable[[int], int] = int,
) -> None:
    """Gives each node the likeliest tokens of its row. `token_of` maps a logit's index."""
    shares = (logits.float() / (request.temperature or GREEDY_TEMPERATURE)).softmax(-1)
    best, indices = shares.nan_to_num_().topk(min(_CHILDREN, logits.shape[-1]))
    for node, claims, drafted in zip(nodes, best.tolist(), indices.tolist(), strict=True):
        for rank, (claimed, index) in enumerate(zip(claims, drafted, strict=True)):
            kind = not request.temperature, rank > 0
            request.odds.add_child(node, token_of(index), kind, claimed)
