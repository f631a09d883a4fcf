"""Holds an answer to a JSON schema. Reasoning before it, and tool calls, stay free."""

import hashlib
import importlib.util
import itertools
import json
import re
import threading
from collections.abc import Collection, Hashable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from offload.base.errors import BudgetError, UsageError
from offload.base.sizes import MB, format_size
from offload.chat.readers.base import Phase, Reader
from offload.chat.tokenizing import TextEncoder
from offload.decoding.batching.reservations import CrowdedError, Reservation
from offload.decoding.replies.grammar_process import (
    CODE_BYTES,
    EMPTY_BYTES,
    GrammarProcess,
    SchemaError,
    SchemaMemoryError,
)
from offload.decoding.replies.vocabulary import Vocabulary

_LONGEST_SCHEMA = MB
_COMPILING_BYTES = (4 * MB, 32 * MB, 256 * MB)  # A schema is tried with each of these in turn.
_MATCHER_BYTES = 250_000  # An ordinary answer's matcher grows by less than this.
_STEP_BYTES = 8 * MB  # A matcher may grow by this much for one token.
_LISTING_BYTES = 128  # Listing the vocabulary takes this for each token.
# Building the table of tokens takes these bytes for each token and each node of their trie. The
# slice, which makes the masks within strings several times quicker, adds a share of that.
_TOKEN_BYTES, _NODE_BYTES, _SLICE_SHARE = 62, 72, 0.4
_MOST_NODES = 4  # trie nodes assumed for each token before they are counted; English has about 2
_LONGEST_FORCED_TEXT = 1000  # characters; the worker tokenizes a longer text greedily
_KEPT_SCHEMAS = 256
_BOUND_PHASES = (Phase.OPEN, Phase.ANSWER)  # those in which the schema applies
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[bB1-9]")  # look-around, word boundaries, back-references
_NO_BOUND = 1e20  # Generated schemas give the range of a double, which llguidance cannot spell.
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_PURPOSE = "An answer that follows a schema"


class Schema(NamedTuple):
    """A JSON Schema that is known to compile."""

    text: str
    nbytes: int  # the memory that one matcher of this schema takes


class Grammars:
    """Makes grammars for one tokenizer. Their matchers live in a process started at first use."""

    def __init__(self, tokenizer: Any, vocabulary: int, ends: Collection[int]) -> None:
        self.tokenizer = tokenizer
        self._ends = sorted(ends or {tokenizer.eos_token_id} - {None})
        self.vocabulary = max(vocabulary, len(tokenizer))
        self._encoder = TextEncoder(tokenizer)
        self._keys = itertools.count()
        self._compiled_bytes: dict[Hashable, int] = {}
        self._process: GrammarProcess | None = None
        self._matchers: dict[int, int] = {}  # the bytes of each matcher in the process, by its key
        self._table_bytes = self._shared_bytes = 0
        # Only the batch's thread calls a process that is running, but either thread may start one.
        self._lock = threading.RLock()

    def compile(self, schema: dict[str, Any], memory: Reservation, scope: Hashable) -> Schema:
        """Raises UsageError if the schema cannot be followed. Each scope has a cache of its own."""
        if not importlib.util.find_spec("llguidance"):
            raise UsageError("JSON answers need llguidance: pip install 'offload[serve]'")
        text = json.dumps(_followable(schema), ensure_ascii=False, separators=(",", ":"))
        data = text.encode(errors="replace")
        if len(data) > _LONGEST_SCHEMA:
            raise SchemaError(f"it is longer than {format_size(_LONGEST_SCHEMA)}")
        key = scope, hashlib.sha256(data).digest()
        try:
            nbytes = self._compiled_bytes.pop(key, 0) or _try_schema(text, memory)
            self._start(memory)
        except BudgetError as error:
            raise self._with_later_needs(error, memory) from None
        self._compiled_bytes[key] = nbytes
        if len(self._compiled_bytes) > _KEPT_SCHEMAS:
            del self._compiled_bytes[next(iter(self._compiled_bytes))]
        return Schema(text, nbytes)

    def new_grammar(
        self, schema: Schema, end_tokens: Collection[int], memory: Reservation
    ) -> "Grammar":
        memory.grow(schema.nbytes, _PURPOSE)
        return Grammar(self, next(self._keys), schema, list(end_tokens), memory)

    def call(self, grammar: "Grammar", method: str, *arguments: object) -> Any:
        """Calls a grammar's matcher, which is made at first use and after the process died."""
        key, schema, memory = grammar.key, grammar.schema, grammar.memory
        process = self._start(memory)
        if key not in self._matchers:
            self._reserve_growth(process, memory)
            self._matchers[key] = schema.nbytes
            most = _STEP_BYTES + 2 * schema.nbytes
            process.call("start", key, schema.text, grammar.tokens, most_bytes=most)
        # An array that doubles asks for as much again as it has, and touches little of that.
        most = _STEP_BYTES + max(0, process.resident_bytes - self._table_bytes)
        result = process.call(method, key, *arguments, most_bytes=most)
        self._reserve_growth(process, memory)
        return result

    def drop(self, grammar: "Grammar") -> None:
        if self._matchers.pop(grammar.key, None) and (process := self._process):
            with suppress(OSError, ValueError, UsageError):  # Its answer is whole all the same.
                process.call("drop", grammar.key)
                if not self._matchers:
                    wanted = min(self._shared_bytes, process.resident_bytes + CODE_BYTES)
                    self._resize(wanted, grammar.memory)

    def opening_token(self, markup: str) -> int | None:
        """Returns the added token with which the markup starts, or None."""
        first = self.tokenizer.encode(markup.strip(), add_special_tokens=False)[:1]
        return first[0] if first and first[0] in self._added_tokens else None

    @cached_property
    def _added_tokens(self) -> set[int]:
        return set(self.tokenizer.get_added_vocab().values())

    def _with_later_needs(self, error: BudgetError, memory: Reservation) -> BudgetError:
        """Restates an early step's refusal to name a budget that also holds the table of tokens."""
        if self._process or isinstance(error, CrowdedError):
            return error
        table = (_TOKEN_BYTES + _MOST_NODES * _NODE_BYTES) * self.vocabulary
        try:
            with memory.borrowing(EMPTY_BYTES + CODE_BYTES + table + _STEP_BYTES, _PURPOSE):
                return error
        except BudgetError as later:
            return max(error, later, key=lambda each: each.least_bytes)

    def _start(self, memory: Reservation) -> GrammarProcess:
        if (process := self._process) and process.is_alive:
            return process
        # A model that has no end token gets one past its vocabulary, which it never chooses.
        ends = self._ends or [self.vocabulary]
        count = max(self.vocabulary, ends[-1] + 1)
        with memory.borrowing(_LISTING_BYTES * count, _PURPOSE):
            vocabulary = Vocabulary.of(self.tokenizer, count)
            table = _TOKEN_BYTES * count + _NODE_BYTES * vocabulary.count_prefixes()
        with suppress(BudgetError):
            sliced = round(table * (1 + _SLICE_SHARE)) + EMPTY_BYTES + _COMPILING_BYTES[0]
            return self._load(vocabulary, ends, sliced, memory, is_sliced=True)
        return self._load(vocabulary, ends, table, memory, is_sliced=False)

    def _load(
        self,
        vocabulary: Vocabulary,
        ends: list[int],
        table_bytes: int,
        memory: Reservation,
        is_sliced: bool,
    ) -> GrammarProcess:
        peak = max(0, EMPTY_BYTES + CODE_BYTES + table_bytes - self._shared_bytes)
        # No lock is held while a thread waits for memory, since the batch's thread grants it.
        with memory.borrowing(peak, _PURPOSE), self._lock:
            if not ((process := self._process) and process.is_alive):
                process = GrammarProcess(self._tokenize)
                process.call("load", *vocabulary, ends, is_sliced)
                self._matchers.clear()
                self._process, self._table_bytes = process, process.resident_bytes
                self._resize(process.resident_bytes + CODE_BYTES, memory)
        return process

    def _tokenize(self, text: str) -> list[int]:
        return self._encoder.encode_within(text) if len(text) <= _LONGEST_FORCED_TEXT else []

    def _reserve_growth(self, process: GrammarProcess, memory: Reservation) -> None:
        """Reserves what the process holds beyond its matchers' own bytes, and one more step."""
        wanted = process.resident_bytes + CODE_BYTES - sum(self._matchers.values()) + _STEP_BYTES
        if wanted > self._shared_bytes:
            more = wanted - self._shared_bytes
            memory.grow(more, _PURPOSE)
            self._resize(wanted, memory)
            memory.shrink(more)

    def _resize(self, nbytes: int, memory: Reservation) -> None:
        with self._lock:
            memory.share(nbytes - self._shared_bytes)
            self._shared_bytes = nbytes


def _followable(value: Any) -> Any:
    """Returns a schema without the patterns and bounds that llguidance would fail on."""
    if isinstance(value, list):
        return [_followable(each) for each in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, each in value.items():
        is_odd_pattern = key == "pattern" and isinstance(each, str) and _NOT_REGULAR.search(each)
        is_huge = key in _BOUNDS and isinstance(each, int | float) and abs(each) > _NO_BOUND
        if not (is_odd_pattern or is_huge):
            kept[key] = each if key in ("const", "enum") else _followable(each)
    return kept


def _try_schema(text: str, memory: Reservation) -> int:
    """Compiles a schema in a process of its own, and returns the bytes that a matcher takes."""

    def within(limit: int) -> int:
        with memory.borrowing(EMPTY_BYTES + limit, _PURPOSE), closing(GrammarProcess()) as trial:
            return int(trial.call("check", text, most_bytes=limit)) + _MATCHER_BYTES

    for limit in _COMPILING_BYTES[:-1]:
        with suppress(SchemaMemoryError):
            return within(limit)
    return within(_COMPILING_BYTES[-1])


@dataclass(eq=False)
class Grammar:
    """Follows one answer through its schema, with a matcher in the worker's process."""

    grammars: Grammars
    key: int  # the matcher's name in that process
    schema: Schema
    end_tokens: list[int]
    memory: Reservation

    def __post_init__(self) -> None:
        self.tokens: list[int] = []  # those consumed so far, from which a lost matcher is rebuilt
        self._is_bound = self.is_complete = False
        self._openings: list[int] = []

    def allowed(self, reader: Reader, may_call: bool) -> torch.Tensor | None:
        """Returns a mask of the tokens that may come next, or None if all may."""
        grammars = self.grammars
        phase = self._phase(reader)
        self._is_bound = phase in _BOUND_PHASES
        if phase is Phase.CALL:
            return None
        if phase is Phase.BEFORE:
            allowed = torch.ones(grammars.vocabulary, dtype=torch.bool)
            allowed[self.end_tokens] = False
            return allowed
        mask = np.frombuffer(grammars.call(self, "mask"), np.uint8)
        bits = np.unpackbits(mask, count=grammars.vocabulary, bitorder="little")
        allowed = torch.from_numpy(bits.view(bool))
        openings = reader.openings(may_call) if phase is Phase.OPEN else ()
        tokens = map(grammars.opening_token, openings)
        self._openings = [each for each in tokens if each is not None and not allowed[each]]
        allowed[self._openings] = True
        return allowed

    def count_allowed(self, reader: Reader, draft: list[int]) -> int:
        """Returns how many draft tokens the schema allows, and consumes none. Reasoning and calls
        are free, so a draft that begins in one of them is allowed whole."""
        if not draft or self._phase(reader) not in _BOUND_PHASES:
            return len(draft)
        return int(self.grammars.call(self, "count_allowed", draft))

    def take(self, token: int) -> bool:
        """Consumes a token, and returns whether it is part of the JSON."""
        if not self._is_bound or token in self._openings:
            return False
        self.is_complete = self.grammars.call(self, "consume", [token])
        self.tokens.append(token)
        return True

    def close(self) -> None:
        self.grammars.drop(self)

    def _phase(self, reader: Reader) -> Phase:
        return Phase.ANSWER if self.tokens else reader.phase
