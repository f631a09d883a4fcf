"""Decides which requests are in each pass, and how many of their tokens."""

from offload.activations.budget import ActivationBudget
from offload.activations.footprint import Call
from offload.base.notices import say_once
from offload.decoding.batching.request import Request
from offload.decoding.batching.reuse import Reuse
from offload.decoding.batching.roster import Roster
from offload.decoding.batching.stepping import Part, Stepper
from offload.hybrid.planning.pass_seconds import PassSeconds
from offload.kv_cache import caches

MOST_SEQUENCES = 256
TAKING_TURNS = "Requests take turns, since this model cannot share a pass."

_MOST_UNPACKED = 4  # the most running requests if they can only take turns
_MOST_SCORED = 256  # the tokens of a scored prompt in a pass, each of which gets its logits
_USUAL_ANSWER = 128  # A request is admitted if there is room for this many tokens of answer.


class Scheduler:
    """Admits requests as the budget and the cost model allow, and cuts prompts into chunks."""

    def __init__(
        self,
        roster: Roster,
        stepper: Stepper,
        reuse: Reuse,
        activation_budget: ActivationBudget,
        costs: PassSeconds,
        batch_size: int | None,
    ) -> None:
        self._roster, self._stepper, self._reuse = roster, stepper, reuse
        self._activation_budget, self._costs = activation_budget, costs
        self._batch_size, self._best_chunk = batch_size, costs.chunk()

    @property
    def chunk(self) -> int:
        """The tokens of a pass that reads prompts."""
        return self._best_chunk >> self._roster.chunk_halvings

    def choose_parts(self) -> list[Part]:
        """Prompts are read in their order, but shorter ones may overtake one that needs further
        passes. They get up to half of the chunk, so the long one is never starved."""
        for each in self._roster.active:
            if 0 < each.read <= self._stepper.rope_switch < len(each.ids):
                self._roster.restart(each)
        parts = [Part(each, each.unread) for each in self._roster.active if each.is_decoding]
        reading = [each for each in self._roster.active if not each.is_decoding]
        room = max(self.chunk - len(parts), self.chunk // 2)
        if reading and reading[0].unread > room:
            ahead = self._overtake(reading, room // 2)
            parts += ahead
            room -= sum(each.tokens for each in ahead)
        while room > 0 and (request := reading.pop(0) if reading else self._admit_first()):
            parts.append(self._part_of(request, room))
            room -= parts[-1].tokens
        return parts

    def _overtake(self, reading: list[Request], room: int) -> list[Part]:
        """Returns parts of the shortest prompts, which it admits or removes from `reading`."""
        unread = {each: each.unread for each in reading[1:]}
        unread |= {each: self._reuse.expected_unread(each) for each in self._roster.waiting.copy()}
        parts, has_room = list[Part](), True
        for request in sorted(unread, key=unread.__getitem__):
            if room <= 0 or unread[request] >= reading[0].unread:
                break
            if request in reading:
                reading.remove(request)
            elif not has_room or self._reuse.should_wait(request, self._roster.active):
                continue
            elif has_room := self._has_room_for(request, is_overtaking=True):
                self._roster.admit(request)
            else:
                continue
            parts.append(self._part_of(request, room))
            room -= parts[-1].tokens
        return parts

    def _part_of(self, request: Request, room: int) -> Part:
        if len(request.ids) > self._stepper.longest_split:
            return Part(request, request.unread)
        room = min(room, _MOST_SCORED) if request.is_scoring else room
        stops = (each - request.read for each in request.stops if each > request.read)
        shortest = self._stepper.shortest_chunk
        tokens = max(shortest, min(request.unread, room, *stops))
        tokens = request.unread if request.unread - tokens < shortest else tokens
        return Part(request, self._stepper.images.tokens_to_read(request, tokens))

    def _admit_first(self) -> Request | None:
        waiting = self._roster.waiting
        if not waiting or (self._roster.active and not self._has_room_for(waiting[0])):
            return None
        return self._roster.admit(waiting[0])

    def _has_room_for(self, request: Request, is_overtaking: bool = False) -> bool:
        """Whether it may join. One that overtakes needs room only beside what others hold now."""
        if not self._stepper.can_pack:
            say_once(TAKING_TURNS)
        most = self._batch_size or (MOST_SEQUENCES if self._stepper.can_pack else _MOST_UNPACKED)
        is_full = self._roster.is_full or len(self._roster.active) >= most
        if is_full or self._reuse.should_wait(request, self._roster.active):
            return False
        activation_budget, itemsize = self._activation_budget, self._stepper.itemsize
        # A packed batch holds a second copy of each sequence's recurrent states.
        states = activation_budget.footprint.state(1, 1) if self._stepper.is_recurrent else 0
        sizes = [states + self._expected_bytes(each) for each in (*self._roster.active, request)]
        if is_overtaking:
            sizes[:-1] = (states + caches.held_bytes(each.cache) for each in self._roster.active)
        call = Call(1, max(len(sizes), self.chunk // 2), logit_rows=len(sizes))
        working = activation_budget.footprint.pass_bytes(call, call.length, itemsize)
        if sum(sizes) + working > activation_budget.ledger.room_for(activation_budget):
            return False
        return is_overtaking or bool(self._batch_size) or self._costs.pays_to_join(sizes)

    def _expected_bytes(self, request: Request) -> int:
        left = request.most_tokens - request.answered if request.most_tokens else _USUAL_ANSWER
        tokens = len(request.ids) + min(left, _USUAL_ANSWER)
        return self._activation_budget.footprint.cache(1, tokens, 0, self._stepper.itemsize)
