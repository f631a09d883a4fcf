"""One pass for several sequences, each with a cache of its own.

Their tokens lie end to end in one row, so that no matmul sees padding, and only attention takes
them apart, as recurrent mixers do. Where a model has those and no sequence brings more than one
token, each sequence is a row instead. A short batch in which all sequences decode runs fused.
"""

import copy
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple, NoReturn

import torch
from transformers import Cache

from offload.engine.packed_indexer import PackedIndexers
from offload.engine.packed_mixers import Mixers, Stretch, running_apart
from offload.graph.cpu_packs import Member
from offload.graph.fuser import Fuser
from offload.graph.past import window_of
from offload.graph.steps import UnfusableError
from offload.integrations.patching import Forward
from offload.kernels.attention import attend_sequences, is_native
from offload.kernels.indexer import Selected, attend_selected
from offload.kernels.isa import Isa
from offload.kernels.scoring import Scoring
from offload.kv_cache.deferral import deferral_of
from offload.kv_cache.indexed import IndexedLayer
from offload.kv_cache.layers import Form, GrowingLayer
from offload.kv_cache.recurrent import copy_row, has_states, is_recurrent, stack_states, updating
from offload.layers.attention import OwnAttention
from offload.layers.indexer import UnknownIndexerError

# The addresses of a sequence's keys and values, the first token it sees, and the new token's index.
Cursor = tuple[int, int, int, int]


class UnpackableError(Exception):
    """The model does something that would mix the sequences up. Their caches are spoiled."""


class PackedSequence(NamedTuple):
    """One sequence of a packed batch: `tokens` new ones follow the `past` ones in its cache."""

    cache: Any
    past: int
    tokens: int


class _LayerUpdate(NamedTuple):
    """The real keys and values behind the empty ones that a layer's update gave the model."""

    states: list[Any]  # the keys and values of each sequence that the native call leaves out
    cursors: Sequence[Cursor] = ()
    new: tuple[torch.Tensor, ...] = ()
    handed: tuple[torch.Tensor, ...] = ()  # the empty tensors that the model got


class _Window(NamedTuple):
    """Stands in for a mask, which is causal and may slide."""

    size: int | None


class _NoLength:
    """The sequences have no length in common. A model may ask for it, but not use it."""

    def _refuse(self, *_: object) -> NoReturn:
        raise UnpackableError("it goes by the length of the cache, and not by the positions")

    __bool__ = __index__ = __int__ = __lt__ = __le__ = __gt__ = __ge__ = __eq__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = _refuse
    __hash__ = object.__hash__


class _OpaqueLayer:
    """Stands in for a cache layer. A model that wants more of it fails."""

    is_compileable = False

    def __init__(self, layer: Any) -> None:
        self.is_sliding = getattr(layer, "is_sliding", False)


@dataclass(frozen=True, eq=False)
class PackedBatch:
    """What a caller gives the model as its cache, to run several sequences in one pass."""

    sequences: Sequence[PackedSequence]
    logit_rows: int  # the tokens that get logits
    chains: Container[int] = ()  # the indices of the sequences that decode several tokens
    mixers: Mixers = field(default_factory=dict)  # the model's, if it has recurrent layers
    may_fuse: bool = False  # It may be set only if all the sequences decode.

    @property
    def is_in_rows(self) -> bool:
        """Whether each sequence is a row of the input, rather than a stretch of its only row."""
        return is_recurrent(self.sequences[0].cache) and self.decoding == len(self.sequences)

    @property
    def decoding(self) -> int:
        """How many of the leading sequences bring one token after a past."""
        are_steps = (each.tokens == 1 and each.past > 0 for each in self.sequences)
        return sum(takewhile(bool, are_steps))

    def run_fused(self, fuser: Fuser, forward: Forward, given: dict[str, Any]) -> tuple[Any] | None:
        """Returns the output in a tuple, or None if the pass is left to the caller."""
        if not self.may_fuse:
            return None
        members = [Member(e.cache, e.tokens, deferral_of(e.cache)) for e in self.sequences]
        own = {name: members[0].cache if each is self else each for name, each in given.items()}
        own |= {name: given[name].reshape(1, -1) for name in ("input_ids", "position_ids")}
        if result := fuser.run_pack(forward, own, members):
            logits, kept = result[0].logits, given["logits_to_keep"]
            if self.is_in_rows:
                result[0].logits = logits.transpose(0, 1)
            elif len(kept) < logits.shape[1]:
                result[0].logits = logits[:, kept]
        return result

    def before_update(self) -> None:
        """Precedes a pass that is not fused, which moves the states on by all its draft tokens."""
        for sequence in self.sequences:
            if deferred := deferral_of(sequence.cache):
                deferred.before_update()


class PackedCache(PackedIndexers, Cache):
    """What the model's own code gets in the place of a packed batch. It takes attention's calls."""

    def __init__(
        self, batch: PackedBatch, attention: OwnAttention, isa: Isa, joins_states: bool
    ) -> None:
        """With `joins_states` the model works on its cached states before it attends."""
        self.sequences = sequences = batch.sequences
        self.is_in_rows, self._decoding = batch.is_in_rows, batch.decoding
        self._chains, self._mixers = batch.chains, {} if self.is_in_rows else batch.mixers
        self._attention, self._isa, self._joins_states = attention, isa, joins_states
        self._is_dummy = getattr(sequences[0].cache, "is_dummy", [])
        super().__init__(layers=[_OpaqueLayer(each) for each in sequences[0].cache.layers])
        self._shares_keys = any(self._is_dummy) and not is_recurrent(sequences[0].cache)
        self._counts = [sequence.tokens for sequence in sequences]
        self._joined: dict[int, list[int]] = {}  # the sequences' lengths, by their total
        self._updates: dict[int, _LayerUpdate] = {}  # by the id of the keys that the model got
        self._unattended = 0  # layers that were updated, and have not attended yet

    def run(self, forward: Forward, given: dict[str, Any]) -> Any:
        """Returns the output of the pass, which must have claimed room for stacked states."""
        decoding = [each.cache for each in self.sequences[: self._decoding]]
        # In one row, only the mixers may see the states. Any other use of them must fail.
        together = self if self.is_in_rows else copy.copy(self)
        together.layers = list(self.layers)
        for index, layers in enumerate(zip(*(each.layers for each in decoding), strict=True)):
            if has_states(layers[0]):
                together.layers[index] = stack_states(layers)
        own = {name: self if type(each) is PackedBatch else each for name, each in given.items()}
        # The states of the sequences that decode are updated on a copy, and the others' in place.
        with (
            updating(*(each.cache for each in self.sequences[self._decoding :])),
            running_apart(self._mixers, self, self._stretches(together)),
        ):
            output = self._attend_within(partial(forward, **own))
        with updating(*decoding):
            for index, stacked in enumerate(together.layers):
                if has_states(stacked):
                    for row, cache in enumerate(decoding):
                        copy_row(stacked, row, cache.layers[index])
        return output

    def _attend_within(self, forward: Callable[[], Any]) -> Any:
        try:
            output = self._attention.redirect(self, forward)
        except UnknownIndexerError as error:
            raise UnpackableError(str(error)) from None
        self._updates.clear()
        if self._unattended:
            raise UnpackableError("it attends in a way of its own")
        return output

    def _stretches(self, together: Any) -> list[Stretch]:
        start = self._decoding
        stretches = [Stretch(together, 0, start, start)] if start else []
        for index, sequence in enumerate(self.sequences[start:], start):
            is_chain = index in self._chains
            stretches.append(Stretch(sequence.cache, start, sequence.tokens, 1, is_chain))
            start += sequence.tokens
        return stretches

    @property
    def is_dummy(self) -> list[bool]:
        return self._is_dummy

    @property
    def is_linear(self) -> list[bool]:
        return list(self.sequences[0].cache.is_linear)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return _NoLength()

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return query_length, 0

    def update(
        self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        layers = [sequence.cache.layers[layer_idx] for sequence in self.sequences]
        new = self._checked(key_states), self._checked(value_states)
        cursors = [] if self._joins_states else self._open(layers, *new)
        done = len(cursors)
        others = zip(layers[done:], *(self._split(each, done) for each in new), strict=True)
        states = [layer.update(keys, values) for layer, keys, values in others]
        self._unattended += 1
        if not self._joins_states:
            keys, values = key_states[:, :, :0], value_states[:, :, :0]
            if not self._shares_keys:  # or else all layers' states would be held
                self._updates.clear()
            self._updates[id(keys)] = _LayerUpdate(states, cursors, new, (keys, values))
            return keys, values
        lengths = [keys.shape[-2] for keys, _ in states]
        self._joined[sum(lengths)] = lengths
        keys, values = (torch.cat(side, -2) for side in zip(*states, strict=True))
        return keys, values

    def make_mask(self, **settings: Any) -> Any:
        if settings.get("attention_mask") is not None:
            raise UnpackableError("it makes a mask of its own")
        try:
            return _Window(window_of(settings["mask_function"], settings.get("local_size")))
        except UnfusableError as error:
            raise UnpackableError(str(error)) from None

    def attend(self, get_scoring: Callable[[], Scoring | None], sinks: Any, *operands: Any) -> Any:
        query, keys, values, window = operands
        if type(window) not in (_Window, Selected) or (scoring := get_scoring()) is None:
            raise UnpackableError("its attention does more than offload's")
        states, cursors, new, _ = self._find(keys, values)
        self._unattended = max(0, self._unattended - 1)
        if type(window) is Selected:
            parts = zip(self._split(query, 0), states, self._apart(window.indices), strict=True)
            attend = partial(attend_selected, self._isa, sinks=sinks, scoring=scoring)
            return self._joined_tokens(
                [attend((own, *held), places) for own, held, places in parts]
            )
        outputs, reach = [], window.size or 2**62
        if cursors:
            rows = [self._rows(each, len(cursors)) for each in (self._checked(query), *new)]
            seen = [(k, v, max(first, place + 1 - reach), place) for k, v, first, place in cursors]
            if rows[0].dtype is not rows[1].dtype or rows[0].shape[-1] != rows[1].shape[-1]:
                raise UnpackableError("its queries are not of the form of its keys")
            out = attend_sequences(self._isa, rows[0], rows[1], rows[2], sinks, scoring, seen)
            outputs.append(out if self.is_in_rows else out.transpose(0, 1))
        queries = self._split(query, len(cursors))
        for own, (own_keys, own_values) in zip(queries, states, strict=True):
            lead = own_keys.shape[-2] - own.shape[-2]
            causal = scoring._replace(is_causal=True, lead=lead, window=window.size or 0)
            out = self._attention.attend_causally(own, own_keys, own_values, sinks, causal)
            outputs.append(out)
        return self._joined_tokens(outputs)

    def _open(self, layers: list[Any], keys: torch.Tensor, values: torch.Tensor) -> list[Cursor]:
        """Makes room in the leading sequences that each bring one token to a contiguous layer in
        RAM. One native call then writes and attends for all of them, which saves a call each."""
        cursors = list[Cursor]()
        if not (keys.is_cpu and keys.dtype is values.dtype and is_native(self._isa, keys.dtype)):
            return cursors
        forms = tuple(Form((1, e.shape[1], e.shape[3]), e.dtype, e.device) for e in (keys, values))
        for layer, count in zip(layers, self._counts, strict=True):
            is_ready = count == 1 and isinstance(layer, GrowingLayer) and layer.held
            if (
                not is_ready
                or isinstance(layer, IndexedLayer)
                or not (found := layer.open(forms, 1))
            ):
                break
            cursors.append((layer.pages[0].address, layer.pages[1].address, *found))
            layer.commit(1)
        return cursors

    def _checked(self, states: torch.Tensor) -> torch.Tensor:
        rows, length = (len(self.sequences), 1) if self.is_in_rows else (1, sum(self._counts))
        if states.ndim != 4 or (len(states), states.shape[-2]) != (rows, length):
            raise UnpackableError("its cache does not hold one entry for each token")
        return states

    def _rows(self, states: torch.Tensor, count: int) -> torch.Tensor:
        """Returns the tokens of the first `count` sequences, as a batch."""
        return states[:count] if self.is_in_rows else states[:, :, :count].transpose(0, 2)

    def _split(self, states: torch.Tensor, skipped: int) -> Sequence[torch.Tensor]:
        """Returns the tokens of each sequence after the first `skipped`."""
        if not (counts := self._counts[skipped:]):
            return ()
        if self.is_in_rows:
            return self._checked(states)[skipped:].split(1)
        return self._checked(states)[:, :, skipped:].split(counts, -2)

    def _find(self, keys: torch.Tensor, values: torch.Tensor) -> _LayerUpdate:
        if (given := self._updates.get(id(keys))) and given.handed[1] is values:
            return given
        if lengths := self._joined.get(keys.shape[-2] if keys.ndim == 4 else -1):
            pairs = zip(keys.split(lengths, -2), values.split(lengths, -2), strict=True)
            return _LayerUpdate(list(pairs))
        raise UnpackableError("it changes its keys or values after it has cached them")
