"""Training's attention without a mask of every token against every other.

The model gets a stand-in for its mask, and its own attention function is called for each sequence,
or for each band of a sliding window. Code that looks into the stand-in gets the whole mask.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers.masking_utils import (
    ALL_MASK_ATTENTION_FUNCTIONS,
    and_masks,
    packed_sequence_mask_function,
)

from offload.integrations.attention_names import (
    AttentionBackend,
    attention_name,
    set_attention_name,
)
from offload.integrations.model_facts import generates
from offload.kernels.attention import causal_mask
from offload.kernels.deferred import Deferred, computed
from offload.layers.attention import has_replaceable_attention, original_function
from offload.training.packing.rows import Row, packed_rows, padded_rows

LEAST_PAIRS = 2**20  # A mask of padding or of a window is kept if it has fewer elements.
LEAST_BAND = 256  # queries in a band of a sliding window
_CHECKED_PAIRS = 2**18  # A mask's function is checked on so many elements at a time.
_UNUSED_TENSORS = ("position_ids", "seq_idx")


class _Pass(NamedTuple):
    numbers: torch.Tensor | None  # of each token's sequence, if rows are packed
    on_square: Callable[[], object]


_current: ContextVar[_Pass | None] = ContextVar("pass", default=None)


class SplitAttention:
    """Puts itself in the place of one model's `sdpa` or `eager`."""

    def __init__(self, model: Any) -> None:
        is_known = generates(model) and has_replaceable_attention(model)
        self._config = model.config.get_text_config(decoder=True) if is_known else None
        self._users = 0  # a count, since passes in lockstep end in any order
        self._is_registered = False

    @property
    def name(self) -> str | None:
        """The implementation that it can replace, if the model uses one."""
        name = None if self._config is None else attention_name(self._config)
        return name if name in _BACKEND.aliases else None

    @contextmanager
    def masking(
        self, numbers: torch.Tensor | None, on_square: Callable[[], object]
    ) -> Iterator[None]:
        """Surrounds a forward pass. `on_square` is called before a whole mask is made."""
        token = _current.set(_Pass(numbers, on_square))
        try:
            with self.attending():
                yield
        finally:
            _current.reset(token)

    @contextmanager
    def attending(self) -> Iterator[None]:
        """Surrounds the recomputation of a block of such a pass."""
        if (name := self.name) is None:
            yield
            return
        if not self._is_registered:
            _BACKEND.register_for(self)
            self._is_registered = True
        self._users += 1
        try:
            set_attention_name(self._config, _BACKEND.aliases[name])
            yield
        finally:
            self._users -= 1
            if not self._users:
                set_attention_name(self._config, name)


class _SplitMask(Deferred):
    """Stands for a mask under which each sequence is causal, within a window if there is one."""

    def __new__(cls, shape: Any, dtype: torch.dtype, device: Any, *_: Any) -> Any:
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def __init__(
        self, shape: Any, dtype: torch.dtype, device: Any, rows: list[Row], window: int
    ) -> None:
        self.rows, self.window = rows, window
        self._later_band: torch.Tensor | None = None  # the mask of each band but the first

    def __getitem__(self, index: Any) -> torch.Tensor:
        """Models often cut a mask to the size that it has already."""
        cuts = zip(index if isinstance(index, tuple) else (index,), self.shape, strict=False)
        is_whole = all(type(cut) is slice and len(range(size)[cut]) == size for cut, size in cuts)
        return self if is_whole else self.value()[index]

    def attend(self, theirs: Callable[..., Any], *states: torch.Tensor) -> torch.Tensor:
        """Takes the query, keys and values as transformers does, and returns its output."""
        groups = [(row, len([*alike])) for row, alike in itertools.groupby(self.rows)]
        outputs = []
        for (row, _), own in zip(groups, _split(states, [n for _, n in groups], 0), strict=True):
            sizes = [*row.lengths, row.padding] if row.padding else list(row.lengths)
            parts = _split(own, sizes, 2)
            found = [
                out for part in parts[: len(row.lengths)] for out in self._in_bands(theirs, *part)
            ]
            if row.padding:  # Its queries see the whole sequence.
                found.append(theirs(parts[1][0], *parts[0][1:], None, is_causal=False)[0])
            outputs.append(_joined(found, 1))
        return _joined(outputs, 0)

    def _in_bands(
        self, theirs: Callable[..., Any], query: torch.Tensor, *cached: torch.Tensor
    ) -> Iterator[torch.Tensor]:
        length, window = query.shape[2], self.window
        if not 0 < window < length:
            yield self._attend_causally(theirs, query, *cached)
            return
        yield self._attend_causally(theirs, *(each[:, :, :window] for each in (query, *cached)))
        step = max(window, LEAST_BAND)
        if self._later_band is None:
            self._later_band = self._band(query, step, window - 1, window)
        for start in range(window, length, step):
            count = min(step, length - start)
            seen = (each[:, :, start + 1 - window : start + count] for each in cached)
            mask = self._later_band[:, :, :count, : count + window - 1]
            yield theirs(query[:, :, start : start + count], *seen, mask)[0]

    def _attend_causally(self, theirs: Callable[..., Any], *states: torch.Tensor) -> torch.Tensor:
        if self.dtype is torch.bool:
            return theirs(*states, None, is_causal=True)[0]
        return theirs(*states, self._band(states[0], states[0].shape[2], 0, 0))[0]

    def _band(self, like: torch.Tensor, queries: int, lead: int, window: int) -> torch.Tensor:
        """Returns a mask for queries that follow `lead` keys, in the form that this one has."""
        pairs = like.new_empty(()).expand(queries, lead + queries)
        seen = causal_mask(pairs, lead, window)[None, None]
        if self.dtype is torch.bool:
            return seen
        return (~seen).to(self.dtype).mul_(torch.finfo(self.dtype).min)


def _split(states: Any, sizes: list[int], axis: int) -> list[Any]:
    if len(sizes) == 1:
        return [states]
    return [*zip(*(each.split(sizes, axis) for each in states), strict=True)]


def _joined(parts: list[torch.Tensor], axis: int) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _make_mask(name: str, **settings: Any) -> Any:
    make = ALL_MASK_ATTENTION_FUNCTIONS[name]
    if (current := _current.get()) is None:
        return make(**settings)
    numbers, whole = current.numbers, dict(settings)
    if numbers is not None:  # Some models do not tell transformers of their positions.
        function = and_masks(settings["mask_function"], packed_sequence_mask_function(numbers))
        whole |= {"mask_function": function, "allow_is_causal_skip": False}

    def make_whole() -> Any:
        current.on_square()
        return make(**whole)

    size, length = settings["batch_size"], settings["q_length"]
    window, is_real = settings.get("local_size") or 0, settings.get("attention_mask")
    window = window if window < length else 0
    rows: list[Row] | None
    if numbers is not None:
        rows = packed_rows(numbers) if is_real is None else None
    elif is_real is None or is_real.all():
        if not window:
            return make(**settings)
        rows = [Row((length,))] * size
    else:
        rows = None if window else padded_rows(is_real)
    if rows is None or not _is_causal_within(rows, window, settings):
        return make_whole()
    dtype = torch.bool if name == "sdpa" else settings["dtype"]
    mask = _SplitMask((size, 1, length, length), dtype, settings["device"], rows, window)
    return mask.computed_by(make_whole)


def _is_causal_within(rows: list[Row], window: int, settings: dict[str, Any]) -> bool:
    """Whether the model's mask shows each token just the `window` latest of its sequence."""
    shape = settings["batch_size"], settings["q_length"], settings["kv_length"]
    length = sum(rows[0].lengths) + rows[0].padding
    has_past = settings.get("q_offset") or settings.get("kv_offset")
    if shape != (len(rows), length, length) or has_past or settings.get("use_vmap"):
        return False
    places = torch.arange(max(length, len(rows)), device=settings["device"])
    for index, row in enumerate(rows):
        for keys in places[:length].split([*row.lengths[:-1], row.lengths[-1] + row.padding]):
            for queries in keys[:, None].split(max(1, _CHECKED_PAIRS // len(keys))):
                seen = settings["mask_function"](places[index], places[0], queries, keys[None])
                behind = queries - keys
                if (seen != ((behind >= 0) & (behind < (window or length)))).any():
                    return False
    return True


def _attend(name: str, module: Any, *operands: Any, **options: Any) -> Any:
    theirs = original_function(name, module)
    if "attention_mask" in options:
        operands += (options.pop("attention_mask"),)
    *states, mask = operands
    if type(mask) is _SplitMask and _can_split(mask, states, options):
        return mask.attend(partial(theirs, module, **options), *states), None
    return theirs(module, *map(computed, operands), **options)


def _can_split(mask: _SplitMask, states: list[Any], options: dict[str, Any]) -> bool:
    """Whether the call has nothing else that goes by the token."""
    size, _, length, _ = mask.shape
    if [(each.ndim, len(each), each.shape[-2]) for each in states] != [(4, size, length)] * 3:
        return False
    tensors = (key for key, each in options.items() if torch.is_tensor(each) and each.ndim > 1)
    if options.get("output_attentions") or not set(tensors).issubset(_UNUSED_TENSORS):
        return False
    # Split calls would drop other weights than transformers does, which only packing is worth.
    return not options.get("dropout") or any(len(row.lengths) > 1 for row in mask.rows)


_BACKEND = AttentionBackend("split", _attend, _make_mask)
