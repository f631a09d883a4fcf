"""Finds, loads and saves one model's prefixes in a folder. A bad file costs only speed."""

import logging
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from offload.base.errors import one_line
from offload.kv_cache import blocks
from offload.kv_cache.prefix import LEAST_TOKENS, Match, Prefix, shared_length
from offload.kv_cache.stored import contents
from offload.kv_cache.stored.file_format import PIECE_BYTES, BadFileError, FileReader, Key
from offload.kv_cache.stored.folder import PromptFolder
from offload.kv_cache.stored.names import SEGMENT, SEGMENT_TOKENS, STATE, Chain, Name
from offload.kv_cache.stored.writing import QUEUED_BYTES, Saving
from offload.memory.paging.page import Role
from offload.memory.paging.pager import Pager

# The RAM that it takes: the writer's pieces, and two that are being read.
WORKING_BYTES = QUEUED_BYTES + 4 * PIECE_BYTES
_MOST_NEIGHBOURS = 32  # So many segments are opened to see where they differ from a prompt's.
_POLL_SECONDS = 0.002


class PromptCache(NamedTuple):
    """Where a model's prefixes are stored."""

    folder: PromptFolder
    identity: str  # a digest of all that its keys and states depend on, but for the tokens


class _Found(NamedTuple):
    match: Match
    segments: list[Name]  # those that cover the usable tokens
    state: Name | None


class _Unsaved(NamedTuple):
    ids: np.ndarray
    scope: Hashable
    prefix: Prefix


class _UnreadableError(Exception):
    """A file could not be used, and has been struck from the listing."""


class PromptStore:
    """Only the batch's thread may call it."""

    def __init__(
        self, place: PromptCache, kinds: Sequence[type], device: torch.device, wake: threading.Event
    ) -> None:
        """`kinds` are the classes of the model's cache layers, and `device` is where those lie.
        `wake` is set whenever `write_some` has something to do."""
        self._folder, self._identity = place
        self._kinds, self._device, self._wake = kinds, device, wake
        self._unsaved: deque[_Unsaved] = deque()
        self._saving: Saving | None = None
        self._saved_prefix: Prefix | None = None  # that of `_saving`, until it is cancelled

    def measure(self, ids: Sequence[int], scope: Hashable) -> Match:
        return self._find(Chain(self._identity, scope, ids), self._folder.files()).match

    def extend(
        self,
        ids: Sequence[int],
        scope: Hashable,
        known: Match,
        prefix: Prefix,
        open_pager: Callable[[], Pager],
    ) -> tuple[Match, Prefix]:
        """Returns a longer prefix of `ids` than the one that is known, or else that one. It reads
        only what the known one lacks."""
        chain, files = Chain(self._identity, scope, ids), self._folder.files()
        longer, length = prefix, known.usable
        while True:
            match, segments, state = self._find(chain, files)
            shared = max(known.shared, match.shared)
            if match.usable < known.usable + LEAST_TOKENS:
                return Match(shared, known.usable), prefix
            first = min(length, match.usable) // SEGMENT_TOKENS
            longer = longer.cut(length := first * SEGMENT_TOKENS)
            with suppress(_UnreadableError):
                for name, following in pairwise([*segments[first:], state]):
                    assert name
                    if following:
                        self._folder.read_ahead(str(following))
                    contents.add_segment(longer, *self._load(name, files, open_pager()))
                    length = min(length + SEGMENT_TOKENS, match.usable)
                if state:
                    loaded = self._load(state, files, open_pager())
                    longer.marks[length] = contents.read_mark(*loaded, self._kinds, self._device)
                return Match(shared, length), longer.cut(length)

    def save(self, ids: np.ndarray, scope: Hashable, prefix: Prefix) -> None:
        """Queues a prefix, which must not change any more."""
        self._unsaved.append(_Unsaved(ids, scope, prefix))
        self._wake.set()

    def cancel_all_but(self, prefixes: Sequence[Prefix]) -> None:
        kept = set(prefixes)
        self._unsaved = deque(each for each in self._unsaved if each.prefix in kept)
        if self._saving and self._saved_prefix not in kept:
            self._saving.cancel()
            self._saved_prefix = None

    def write_some(self) -> bool:
        """Moves the queue on without waiting for the drive. Returns whether any work is left."""
        try:
            if self._saving and not self._saving.feed():
                self._saving = self._saved_prefix = None
        except BaseException:
            self.cancel_all_but([each.prefix for each in self._unsaved])
            raise
        if not self._saving and self._unsaved:
            ids, scope, prefix = self._unsaved.popleft()
            chain = Chain(self._identity, scope, ids)
            self._saving = Saving(self._folder, chain, prefix, self._wake)
            self._saved_prefix = prefix
        return self._saving is not None

    def flush(self) -> None:
        """Returns once every queued prefix is in the folder, or has failed."""
        while True:
            self._wake.clear()
            if not self.write_some():
                return
            self._wake.wait(_POLL_SECONDS)

    def _find(self, chain: Chain, files: set[str]) -> _Found:
        segments, states, shared = list[Name](), dict[int, Name](), 0
        for segment, names in chain.neighbours(files):
            best, tokens = self._closest(chain, segment, names, files)
            if not best:
                break
            segments.append(best)
            shared += tokens
            for each in names:
                has_keys = each.kind == STATE and each.tokens <= tokens
                if has_keys and chain.passes_through(segment, each):
                    states[segment.start + each.tokens] = each
            if tokens < SEGMENT_TOKENS:
                break
        if shared < LEAST_TOKENS:
            return _Found(Match(shared, 0), [], None)
        if not (header := self._header(segments[0], files)):
            return self._find(chain, files)
        usable = max(states, default=0) if header["needs_states"] else shared
        count = -(-usable // SEGMENT_TOKENS)
        return _Found(Match(shared, usable), segments[:count], states.get(usable))

    def _closest(
        self, chain: Chain, segment: range, names: list[Name], files: set[str]
    ) -> tuple[Name | None, int]:
        """Returns the file that has most of the segment's tokens, and how many that is."""
        if (own := chain.name(segment.stop, SEGMENT)) in names:
            return own, len(segment)
        names = [each for each in names if each.kind == SEGMENT]
        lengths = {each: each.tokens for each in names if chain.passes_through(segment, each)}
        for name in [each for each in names if each not in lengths][:_MOST_NEIGHBOURS]:
            if header := self._header(name, files):
                lengths[name] = shared_length(header["tokens"], chain.ids[segment.start :])
        best = max(lengths, key=lengths.__getitem__, default=None)
        return (best, lengths[best]) if best and lengths[best] else (None, 0)

    def _header(self, name: Name, files: set[str]) -> dict[str, Any] | None:
        with suppress(_UnreadableError), self._reading(name, files) as reader:
            return reader.header
        return None

    def _load(
        self, name: Name, files: set[str], pager: Pager
    ) -> tuple[dict[str, Any], contents.Loaded]:
        streams: dict[Key, list[blocks.Run]] = defaultdict(list)
        with self._reading(name, files) as reader, pager.working():
            for key, states in reader.pieces():
                states = tuple(each.to(self._device) for each in states)
                streams[key] += blocks.seal(pager, states, Role.PREFIXES, is_rounded=False)
        return reader.header, streams

    @contextmanager
    def _reading(self, name: Name, files: set[str]) -> Iterator[FileReader]:
        """Strikes a file that cannot be read from `files`, and removes one that is bad."""
        try:
            with self._folder.reading(str(name)) as source:
                yield FileReader(source, str(name))
        except (BadFileError, OSError, ValueError, LookupError, TypeError) as error:
            files.discard(str(name))
            if not isinstance(error, FileNotFoundError):  # Another process has made room.
                self._folder.remove(str(name))
                message = f"A file of the prompt cache is dropped: {one_line(error)}."
                logging.getLogger("offload").warning(message)
            raise _UnreadableError from None
