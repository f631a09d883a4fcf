"""Starts each request from the longest prefix that has been computed."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from offload.base.errors import BudgetError, one_line
from offload.base.notices import say_once
from offload.decoding.batching.request import Request
from offload.decoding.batching.stepping import Stepper
from offload.engine.runtime import Runtime
from offload.kv_cache.prefix_cache import LEAST_TOKENS, PrefixCache, can_keep, shared_length

DEFAULT_BYTES = 8 * 10**9
_DISK_SHARE = 4  # By default, prefixes take at most this part of the drive's free space.
_OPENING_TOKENS = 8  # A template may write these first tokens of a turn otherwise next time.


class Reuse:
    """Keeps and restores prefixes. One that fails is computed again, and fails no request."""

    def __init__(self, model: Any, runtime: Runtime, stepper: Stepper, limit: int | None) -> None:
        self._stepper, scratch = stepper, runtime.settings.scratch
        self._prefixes: PrefixCache | None = None
        if limit is None:
            limit = min(DEFAULT_BYTES, scratch.free_bytes // _DISK_SHARE)
        cache = stepper.new_cache(False)
        if limit and scratch.in_ram:
            say_once(f"{scratch.in_ram} is in RAM, so no prefix is kept. Choose another --scratch.")
        elif limit and stepper.longest_split and cache is not None and can_keep(cache):
            self._prefixes = PrefixCache(runtime.runner.kv_tiers, model.dtype.itemsize, limit)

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
                request.expected_unread -= self._prefixes.find(request.keys[:-1], request.scope)[1]
        return request.expected_unread

    def start(self, request: Request, running: Sequence[Request]) -> None:
        request.cache = self._stepper.new_cache(self._serves(request))
        if not (self._prefixes and self._serves(request)):
            return
        wanted, is_restored = request.keys[: -self._stepper.shortest_chunk], False
        shared, length, prefix = self._prefixes.find(wanted, request.scope)
        running = [each for each in running if each.scope == request.scope]
        lengths = [min(each.read, shared_length(wanted, each.keys)) for each in running]
        if max(lengths, default=0) >= shared + LEAST_TOKENS:
            self.keep(running[lengths.index(max(lengths))])
            shared, length, prefix = self._prefixes.find(wanted, request.scope)
        if self._stepper.is_recurrent:
            stops = (shared, len(request.ids) - _OPENING_TOKENS)
            request.stops = tuple(each for each in stops if each >= length + LEAST_TOKENS)
        if not length:
            return
        with self._trying():
            self._prefixes.restore(request.cache, prefix, length)
            request.read, request.prefix, is_restored = length, prefix, True
        if not is_restored:
            request.cache = self._stepper.new_cache(True)

    def follow(self, request: Request, is_mid_prompt: bool) -> None:
        """Notes what a pass has added to the request's cache. No draft token may be in doubt."""
        if self._prefixes and self._serves(request):
            with self._trying():
                self._prefixes.follow(request.cache, request.prefix)
                if is_mid_prompt:
                    self._prefixes.mark(request.cache, request.prefix, request.read)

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
