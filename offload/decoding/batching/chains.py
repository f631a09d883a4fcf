"""Gives the requests of a pass their chains of draft tokens, out of one budget for the pass.

A chain says that a request's text goes on as it did where its latest tokens came before, or else as
the model's head or draft model expects. The request's own sampler still chooses each token from the
model's logits, so a chain decides only how many of those choices one pass can serve.
"""

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median_low
from weakref import WeakKeyDictionary

from offload.base.errors import BudgetError
from offload.config import NGRAM, NO_DRAFT, Options
from offload.decoding.batching.request import Request
from offload.decoding.batching.stepping import Part, Stepper
from offload.decoding.speculation.copying import CopyDetector
from offload.decoding.speculation.drafter import TreeRequest
from offload.decoding.speculation.ngrams import NgramDrafter
from offload.decoding.speculation.tree import Node, Odds, ranked
from offload.hybrid.planning.speculation import SIZES, PassTimes, Sizer
from offload.kv_cache.rollback import can_roll_back

_LONG_MATCH = 5  # Unless n-grams were asked for, a draft needs so many tokens that came before.
_SHORT_MATCH = 1
_LONGEST_EDIT = 8  # For so many tokens after a long match, short ones count: the copy may go on.
_LONGEST_CHAIN = 63  # with the tokens that a rollback has left to be read again
_MOST_DRAFTS = SIZES[-1] - 1  # in one pass
_SURE_COPY = 0.5  # If a copy's first token has this chance, no network is asked.
_STEADY_PASSES = 64  # The claims for draft tokens outlast the latest of them by so many passes.
_KEPT_TIMES = 4  # of the passes without draft tokens, for each size of batch
_SIGNIFICANT_BITS = 3  # Batches whose sizes agree in these bits share a record of times.


class _Lookup:
    """Follows one request's text, and learns how often its draft tokens are right."""

    def __init__(self, ids: list[int], least_match: int) -> None:
        self._copies, self._drafter = CopyDetector(ids, least_match), NgramDrafter()
        self._drafter.begin(ids)
        self._odds, self._length = Odds(), len(ids)
        self._node: Node | None = None  # the latest token's place in the latest draft

    @property
    def is_copying(self) -> bool:
        return self._copies.tokens_since_match <= _LONGEST_EDIT

    def follow(self, ids: list[int]) -> None:
        """Takes in the tokens that have come since the last call."""
        for token in ids[self._length :]:
            self._copies.append(token)
            self._drafter.append(token)
            if self._node:
                self._odds.learn(self._node, token)
                self._node = self._node.children.get(token)
        self._length = len(ids)

    def propose(self, latest: int, most: int, sizer: Sizer) -> list[Node]:
        self._node = Node(latest)
        self._drafter.grow(self._node, TreeRequest(self._odds, sizer, most, True, 0))
        return ranked(self._node, is_chain=True)[1:]


class _OneOfMany(Sizer):
    """Prices one request's drafting as if each of so many requests did the same."""

    def __init__(self, batch: Sizer, certain: list[float], requests: int) -> None:
        """`certain` has the chances that the pass has without them, the requests' own first."""
        super().__init__(batch.times)
        self._certain, self._requests = certain, requests

    def gain(self, chances: Sequence[float], more: Sequence[float], seconds: float) -> float:
        count = self._requests
        of_all = sorted(self._certain + [*chances[1:]] * count, reverse=True)
        return super().gain(of_all, [*more] * count, seconds * count) / count


class ChainPlanner:
    """Adds to a pass the likeliest draft tokens of all its requests, for as long as they raise the
    tokens that it is expected to yield in a second."""

    def __init__(
        self, stepper: Stepper, pass_seconds: Callable[[int], float], options: Options
    ) -> None:
        self._stepper, self._drafters, self._pass_seconds = stepper, stepper.drafters, pass_seconds
        # Sparsity skips neurons only in a step of one token, so a chain would change the answer.
        self._is_on = options.draft != NO_DRAFT and not options.sparsity
        self._least_match = _SHORT_MATCH if options.draft == NGRAM else _LONG_MATCH
        self._lookups = WeakKeyDictionary[Request, _Lookup]()
        self._sizers: dict[int, Sizer] = {}  # by the number of requests that decode, rounded
        self._plain_seconds = defaultdict[int, deque[float]](partial(deque, maxlen=_KEPT_TIMES))
        self._most = _MOST_DRAFTS
        self._steady_passes = 0

    def with_drafts(self, parts: list[Part]) -> list[Part]:
        """Returns the parts of one pass, with chains for those that decode. A pass that also reads
        prompts gets the chains that would pay without those, since they cost no more there."""
        if not self._is_on:
            return parts
        for part in parts:
            if part.request is not self._stepper.drafted:
                self._drafters.follow(part.request)
        decoding = [each.request for each in parts if each.request.is_decoding]
        drafts = self._choose(decoding, len(parts) > 1) if self._most else {}
        if drafts:
            self._steady_passes = _STEADY_PASSES
        elif self._steady_passes > 1:
            self._steady_passes -= 1
        elif self._steady_passes:
            self._release_claims()
        is_steady = self._steady_passes and len(decoding) == len(parts)
        self._stepper.share_claims(len(parts) + _MOST_DRAFTS if is_steady else 0)
        return [each._replace(draft=drafts.get(each.request, ())) for each in parts]

    def observe(self, parts: Sequence[Part], seconds: float) -> None:
        """Notes the time of a pass in which all requests decoded, once its parts are settled."""
        more = sum(each.length - 1 for each in parts)
        if not more:
            self._plain_seconds[_rounded(len(parts))].append(seconds)
            return
        # A pass is charged for the tokens that it leaves to be read again.
        times, lacking = self._sizer(len(parts)).times, sum(e.request.lacking for e in parts)
        later = times.seconds[bisect_left(times.sizes, 1 + min(lacking, _MOST_DRAFTS))]
        times.observe(1 + more, seconds + max(0, later - times.seconds[0]))
        # Otherwise slow chains would pass for a slow spell of the machine, and so stay in use.
        if plain := self._plain_seconds[_rounded(len(parts))]:
            times.observe(1, median_low(plain))

    def give_way(self, parts: Sequence[Part], error: Exception) -> bool:
        """Drafts less after a pass that failed. Returns whether drafting may have been the cause,
        in which case the pass is to be tried again."""
        drafted = sum(len(each.draft) for each in parts)
        lacks_room, had_claims = isinstance(error, BudgetError), bool(self._steady_passes)
        self._release_claims()
        if drafted:
            self._most = drafted // 2 if lacks_room else 0
        return bool(drafted) or (lacks_room and (had_claims or self._drafters.stop_lending()))

    def restore_budget(self) -> None:
        """Undoes `give_way`, once a request has left."""
        self._most = _MOST_DRAFTS
        self._drafters.resume_lending()

    def _release_claims(self) -> None:
        self._steady_passes = 0
        for request in self._lookups:
            request.rollback = None  # Its snapshot gives its claim back.

    def _choose(self, requests: list[Request], is_packed: bool) -> dict[Request, tuple[int, ...]]:
        rooms = {each: self._room(each, is_packed) for each in requests}
        if not (chains := self._propose({e: n for e, n in rooms.items() if n > 0}, len(requests))):
            return {}
        sizer = self._sizer(len(requests))
        # Chances fall along a chain, so any number of the likeliest tokens are starts of chains.
        offers = [(node.chance, request) for request, chain in chains.items() for node in chain]
        offers.sort(key=lambda offer: -offer[0])
        # Tokens that are read again yield nothing, and then the root yields one for each request.
        given = [*(0.0 for each in requests for _ in range(each.lacking)), len(requests)]
        if len(given) >= _MOST_DRAFTS:
            return {}
        count = sizer.choose(given + [chance for chance, _ in offers[: self._most]]) - len(given)
        lengths = Counter(request for _, request in offers[: max(0, count)])
        return {e: tuple(node.token for node in chains[e][:n]) for e, n in lengths.items()}

    def _room(self, request: Request, is_packed: bool) -> int:
        """Returns the most draft tokens that the request can use in the next pass."""
        limits = [self._stepper.room_for_drafts(request, is_packed)]
        if request.most_tokens:
            limits.append(request.most_tokens - request.answered - 1)
        return int(min(_LONGEST_CHAIN - request.lacking, *limits))

    def _is_copying(self, request: Request) -> bool:
        if (lookup := self._lookups.get(request)) is None:
            lookup = self._lookups[request] = _Lookup(request.ids, self._least_match)
        lookup.follow(request.ids)
        return lookup.is_copying

    def _propose(self, rooms: dict[Request, int], requests: int) -> dict[Request, list[Node]]:
        """Returns chains for some of the requests that have room, in a pass of so many."""
        copying = {each for each in rooms if self._is_copying(each)}
        wanted = (each for each in rooms if each in copying or self._drafters.can_propose(each))
        if not (able := [each for each in wanted if can_roll_back(each.cache)]):
            return {}
        sizer, chains = self._sizer(requests), {each: list[Node]() for each in able}
        for each in copying.intersection(able):
            chain = self._lookups[each].propose(each.ids[-1], rooms[each], sizer)
            chains[each] = _allowed(each, chain)
        sure = [each for each in able if chains[each] and chains[each][0].chance >= _SURE_COPY]
        asked = [each for each in able if each not in sure and self._drafters.can_propose(each)]
        certain = [requests, *(node.chance for each in sure for node in chains[each])]
        for each in asked:
            chain = self._drafters.propose(
                each, rooms[each], _OneOfMany(sizer, certain, len(asked))
            )
            chains[each] = _allowed(each, chain) or chains[each]
        return {each: chain for each, chain in chains.items() if chain}

    def _sizer(self, requests: int) -> Sizer:
        """Returns the sizer for a batch. Its sizes count all the requests' own tokens as one."""
        batch = _rounded(requests)
        if batch not in self._sizers:
            times = PassTimes(lambda size: self._pass_seconds(batch + size - 1))
            self._sizers[batch] = Sizer(times)
        return self._sizers[batch]


def _allowed(request: Request, chain: list[Node]) -> list[Node]:
    """Returns the chain up to the first token that the request's answer cannot have."""
    try:
        return chain and chain[: request.answerer.count_allowed([each.token for each in chain])]
    except Exception:  # If its next choice fails too, that ends this request alone.
        return []


def _rounded(count: int) -> int:
    dropped = max(0, count.bit_length() - _SIGNIFICANT_BITS)
    return count >> dropped << dropped
