"""Starts each request from the longest prefix that has been computed."""

import logging
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from offload.base.errors import BudgetError, UsageError, one_line
from offload.base.notices import say_once
from offload.decoding.batching.boundaries import choose_stops
from offload.decoding.batching.request import Request
from offload.decoding.batching.stepping import Stepper
from offload.engine.runtime import Runtime
from offload.kv_cache.indexed import IndexedLayer
from offload.kv_cache.prefix import LEAST_TOKENS, shared_length
from offload.kv_cache.prefix_cache import PrefixCache, can_keep
from offload.kv_cache.rollback import has_fixed_states
from offload.kv_cache.stored.store import WORKING_BYTES, PromptCache, PromptStore

DEFAULT_BYTES = 8 * 10**9
_DISK_SHARE = 4  # By default, prefixes take at most this part of the drive's free space.
_EVERY_CALLER = "every caller"


@dataclass(frozen=True)
class ReuseSettings:
    """Which prefixes a batch keeps, and where."""

    limit_bytes: int | None = None  # By default, it follows the drive's free space.
    keeps_ended: bool = True  # Otherwise only the prefixes that running requests share are kept.
    turn_ends: frozenset[int] = frozenset()  # the tokens that end a chat's messages
    prompt_cache: PromptCache | None = None


def public_scope(scope: Hashable) -> Hashable:
    """Returns the scope of the prompts that were read for every caller. A scope is None, or a tuple
    of the caller and whatever else keeps prefixes apart."""
    rest = [*scope[1:]] if isinstance(scope, tuple) else []
    while rest and rest[-1] is None:
        rest.pop()
    return _EVERY_CALLER, *rest


class Reuse:
    """Keeps and restores prefixes. One that fails is computed again, and fails no request."""

    def __init__(
        self,
        model: Any,
        runtime: Runtime,
        stepper: Stepper,
        settings: ReuseSettings,
        chunk: int,
        wake: threading.Event,
    ) -> None:
        """`chunk` is the usual length of a prompt's passes. `wake` is set whenever `write_some` has
        something to do."""
        self._stepper, scratch, limit = stepper, runtime.settings.scratch, settings.limit_bytes
        self._turn_ends, self._chunk = settings.turn_ends, chunk
        self._prefixes: PrefixCache | None = None
        self._store: PromptStore | None = None
        if limit is None:
            limit = min(DEFAULT_BYTES, scratch.free_bytes // _DISK_SHARE)
        cache, obstacle = stepper.new_cache(False), None
        kinds = [type(each) for each in getattr(cache, "layers", ())]
        # Whether a sequence has states that cannot be cut back. An indexer's first pass shows that.
        self._needs_stops = stepper.is_recurrent or any(issubclass(e, IndexedLayer) for e in kinds)
        if not limit:
            obstacle = "--prefix-cache leaves no room, so no prefix is kept."
        elif scratch.in_ram:
            obstacle = (
                f"{scratch.in_ram} is in RAM, so no prefix is kept. Choose another --scratch."
            )
        elif not (stepper.longest_split and cache is not None and can_keep(cache)):
            obstacle = "This model cannot go on from a prefix."
        if obstacle and settings.prompt_cache:
            raise UsageError(f"--prompt-cache cannot be used. {obstacle}")
        if obstacle:
            if limit and scratch.in_ram:
                say_once(obstacle)
            return
        if settings.prompt_cache:
            runtime.parts.governor.claim(self, WORKING_BYTES, "The prompt cache")
            self._store = PromptStore(settings.prompt_cache, kinds, model.device, wake)
        self._prefixes = PrefixCache(runtime.runner.kv_tiers, stepper.itemsize, limit, self._store)

    @property
    def held_bytes(self) -> int:
        return self._prefixes.held_bytes if self._prefixes else 0

    def should_wait(self, request: Request, running: Sequence[Request]) -> bool:
        """Whether a running request is about to compute much of the same prompt."""
        return self._serves(request) and any(
            shared_length(request.keys, other.keys) - other.read >= 2 * LEAST_TOKENS
            for other in running
            if other.scope == request.scope and not other.is_decoding
        )

    def expected_unread(self, request: Request) -> int:
        """Returns how many tokens of a waiting request are likely to be computed."""
        if request.expected_unread is None:
            request.expected_unread = len(request.ids)
            if self._prefixes and self._serves(request):
                with self._trying():
                    match = self._prefixes.measure(request.keys[:-1], _scopes_of(request))
                    request.expected_unread -= match.usable
        return request.expected_unread

    def start(self, request: Request, running: Sequence[Request]) -> None:
        request.cache = self._stepper.new_cache(self._serves(request))
        if not (self._prefixes and self._serves(request)):
            return
        wanted, scopes = request.keys[: -self._stepper.shortest_chunk], _scopes_of(request)
        shared, is_restored = 0, False
        running = [each for each in running if each.scope == request.scope]
        lengths = [min(each.read, shared_length(wanted, each.keys)) for each in running]
        with self._trying():
            gain = max(lengths, default=0) - LEAST_TOKENS
            if gain >= 0 and gain >= self._prefixes.measure(wanted, scopes).shared:
                self.keep(running[lengths.index(max(lengths))])
            (shared, length), prefix = self._prefixes.find(wanted, scopes)
            if length:
                self._prefixes.restore(request.cache, prefix, length)
            request.read, request.prefix, is_restored = length, prefix, True
        if not is_restored:
            request.cache = self._stepper.new_cache(True)
        if self._needs_stops:
            ids, read = request.ids, request.read
            request.stops = choose_stops(ids, read, shared, self._turn_ends, self._chunk)

    def follow(self, request: Request, is_mid_prompt: bool) -> None:
        """Notes what a pass has added to the request's cache. No draft token may be in doubt."""
        if self._prefixes and self._serves(request):
            if request.stops and not has_fixed_states(request.cache):
                self._needs_stops, request.stops = False, ()
            with self._trying():
                self._prefixes.follow(request.cache, request.prefix)
                if is_mid_prompt:
                    # A chunk has a least length, so it may end just after its stop.
                    places = range(
                        request.read + 1 - self._stepper.shortest_chunk, request.read + 1
                    )
                    is_stop = any(each in request.stops for each in places)
                    self._prefixes.mark(request.cache, request.prefix, request.read, is_stop)

    def write_some(self) -> None:
        """Moves the writing of the prompt cache on, between passes. It waits for no write."""
        if self._store:
            with self._trying():
                self._store.write_some()

    def flush(self) -> None:
        """Returns once the prompt cache has every prefix that is kept."""
        if self._store:
            with self._trying():
                self._store.flush()

    def keep(self, request: Request) -> None:
        if self._prefixes and self._serves(request):
            with self._trying():
                ids = request.keys[: request.read]
                self._prefixes.keep(ids, request.scope, request.cache, request.prefix)

    def clear(self) -> None:
        if self._prefixes:
            self._prefixes.clear()

    def _serves(self, request: Request) -> bool:
        if request.score:  # A prefix has no logits.
            return False
        return bool(self._prefixes) and len(request.ids) <= self._stepper.longest_split

    @contextmanager
    def _trying(self) -> Iterator[None]:
        try:
            yield
        except BudgetError:
            say_once("The budget has no room to keep some prefixes, so they are computed again.")
        except Exception as error:
            logging.getLogger("offload").warning(f"{one_line(error)}. The prefixes are forgotten.")
            self.clear()


def _scopes_of(request: Request) -> list[Hashable]:
    return [*dict.fromkeys((request.scope, public_scope(request.scope)))]
