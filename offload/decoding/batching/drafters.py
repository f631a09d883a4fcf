"""Lends each request of a batch a drafter on the model's head, or on its draft model.

The drafters share the network, and each has a cache of its own. A request keeps its drafter while
others come and go, and the speculator uses that one whenever the request is alone.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from weakref import WeakSet

from offload.base.errors import BudgetError, one_line
from offload.base.notices import say_once
from offload.decoding.batching.request import Request
from offload.decoding.speculation.drafter import ALL_ROWS, NetworkDrafter, TreeRequest
from offload.decoding.speculation.tree import Node, Odds, ranked
from offload.hybrid.planning.speculation import Sizer

_MOST_DRAFTERS = 16  # They run one after another, while a larger batch fills its passes anyway.


@dataclass
class _Loan:
    """A request's drafter, and how far that has followed its text."""

    drafter: NetworkDrafter
    length: int | None = None  # of the text, or None if the drafter must begin anew
    is_in_prompt: bool = True  # It has had no token since it began.
    may_grow: bool = False  # It has had a token since the latest draft.
    node: Node | None = None  # the latest token's place in the latest draft


class Drafters:
    """The loans of one batch. A drafter that fails or lacks room costs only its draft tokens."""

    def __init__(self, first: NetworkDrafter | None, vocabulary: float) -> None:
        """The plan has paid for `first`, which is None if the model has no such draft."""
        self._first, self._vocabulary = first, vocabulary
        self._loans: dict[Request, _Loan] = {}
        self._refused = WeakSet[Request]()
        self._is_lending = True
        self._odds = Odds()  # How far the network's claims hold is the same for any text.

    def follow(self, request: Request) -> None:
        """Precedes each of the request's passes, but for those that the speculator runs."""
        with self._guarding(request):
            if not (loan := self._loans.get(request) or self._lend(request)):
                return
            if loan.length is None:
                loan.drafter.begin(request.ids)
                loan.length, loan.node = len(request.ids), None
                loan.is_in_prompt, loan.may_grow = True, False
            for token in request.ids[loan.length :]:
                loan.drafter.append(token)
                if loan.node:
                    self._odds.learn(loan.node, token)
                    loan.node = loan.node.children.get(token)
                loan.is_in_prompt, loan.may_grow = False, True
            loan.length = len(request.ids)

    def is_in_prompt(self, request: Request) -> bool:
        """Whether its drafter would take all the tokens of the next pass for those of its text."""
        return request in self._loans and self._loans[request].is_in_prompt

    def can_propose(self, request: Request) -> bool:
        return request in self._loans and self._loans[request].may_grow

    def propose(self, request: Request, most: int, sizer: Sizer) -> list[Node]:
        """Returns a chain of at most so many tokens, which is empty where drafting does not pay."""
        loan = self._loans[request]
        loan.node, loan.may_grow = Node(request.ids[-1]), False
        wanted = TreeRequest(self._odds, sizer, most, True, request.answerer.temperature)
        with self._guarding(request):
            loan.drafter.grow(loan.node, wanted)
            return ranked(loan.node, True, self._vocabulary)[1:]
        return []

    def listen(self, rows: Mapping[Request, slice]) -> None:
        """Says where each request's tokens are in the next pass. The others are not in it."""
        for request, loan in self._loans.items():
            loan.drafter.listen(rows.get(request))

    def note_pass(self, request: Request, draft: Sequence[int]) -> None:
        """Follows a pass that has ended with the request's latest token and these draft tokens."""
        if (loan := self._loans.get(request)) and not loan.is_in_prompt:
            nodes = [*map(Node, (request.ids[-1], *draft))]
            for parent, child in pairwise(nodes):
                parent.children[child.token] = child
            with self._guarding(request):
                loan.drafter.note_pass(nodes)

    def hand_over(self, request: Request) -> NetworkDrafter | None:
        """Returns the drafter with which the speculator is to serve a request that is alone."""
        if not self._first:
            return None
        earlier = self._loans.get(request)
        self._loans[request] = loan = _Loan(earlier.drafter if earlier else self._first)
        loan.drafter.listen(ALL_ROWS)
        return loan.drafter

    def take_back(self, request: Request) -> None:
        if loan := self._loans.pop(request, None):
            loan.drafter.forget()
            loan.drafter.listen(ALL_ROWS if loan.drafter is self._first else None)

    def stop_lending(self) -> bool:
        """Takes all the drafters back until `resume_lending`. Returns whether any had drafted."""
        had_drafted = not all(each.is_in_prompt for each in self._loans.values())
        had_forks = any(each.drafter is not self._first for each in self._loans.values())
        for request in [*self._loans]:
            self.take_back(request)
        self._is_lending = False
        return had_drafted or had_forks

    def resume_lending(self) -> None:
        self._is_lending = True

    def _lend(self, request: Request) -> _Loan | None:
        first, loans = self._first, self._loans
        if not (first and self._is_lending and len(loans) < _MOST_DRAFTERS):
            return None
        if request not in self._refused:
            is_free = all(each.drafter is not first for each in loans.values())
            loans[request] = _Loan(first if is_free else first.fork())
        return loans.get(request)

    @contextmanager
    def _guarding(self, request: Request) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = "the budget has no room for it" if isinstance(error, BudgetError) else None
            reason = reason or f"it failed ({one_line(error).rstrip('.')})"
            say_once(f"Some requests of a batch go on without the draft: {reason}.")
            self._refused.add(request)
            self.take_back(request)
