"""Keys and values that no longer change, as pages of the pager. Sequences share them freely."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from offload.base.sizes import MIB, round_up
from offload.kv_cache.layers import Form
from offload.memory.paging.page import Access, Page, Role
from offload.memory.paging.pager import Pager

PAGE_BYTES = 2 * MIB
LEAST_BLOCK_TOKENS, MOST_BLOCK_TOKENS = 16, 1024  # the bounds on the tokens in a block
_LINE = 64
_STEPS = 255

States = tuple[torch.Tensor, ...]  # keys and values, each [tokens, batch, heads, size]


def kv_block_tokens(token_bytes: int) -> int:
    return max(LEAST_BLOCK_TOKENS, min(MOST_BLOCK_TOKENS, PAGE_BYTES // max(1, token_bytes)))


class KvBlock:
    """A fixed number of one layer's tokens, in one page. In 8 bits each channel has its own lowest
    value and step, since keys have channels that are far larger than the rest."""

    def __init__(self, pager: Pager, states: States, role: Role, is_rounded: bool) -> None:
        self.pager, self.tokens, self.is_rounded = pager, len(states[0]), is_rounded
        self.forms = tuple(Form(tuple(e.shape[1:]), e.dtype, e.device) for e in states)
        parts = [part for each in states for part in (_round(each) if is_rounded else [each])]
        self._parts, end = [], 0
        for part in parts:
            self._parts.append((slice(end, end + part.nbytes), part.dtype, part.shape))
            end = round_up(end + part.nbytes, _LINE)
        with pager.working():
            (self.page,) = pager.new_pages([end], role, ())
            with pager.lease(self.page, Access.OVERWRITE) as memory:
                for target, part in zip(self._views(memory), parts, strict=True):
                    target.copy_(part)

    def __del__(self) -> None:
        if page := vars(self).get("page"):
            self.pager.forget([page])

    @contextmanager
    def read(self, on_gpu: bool) -> Iterator[States]:
        """Leases the states, on the GPU if `on_gpu`. Call it within the pager's `working`."""
        with self.pager.lease(self.page, Access.READ, on_gpu) as memory:
            views = self._views(memory)
            if self.is_rounded:
                triples = zip(views[::3], views[1::3], views[2::3], self.forms, strict=True)
                views = [
                    codes.float().mul_(step).add_(lowest).to(form.dtype)
                    for codes, lowest, step, form in triples
                ]
            yield tuple(views)

    def _views(self, memory: torch.Tensor) -> list[torch.Tensor]:
        return [memory[place].view(dtype).view(shape) for place, dtype, shape in self._parts]


def _round(states: torch.Tensor) -> list[torch.Tensor]:
    lowest, highest = states.float().aminmax(dim=0)
    step = (highest - lowest) / _STEPS
    codes = (states - lowest).div_(step.clamp(min=torch.finfo(step.dtype).tiny)).round_()
    return [codes.to(torch.uint8), lowest, step]


class Run(NamedTuple):
    """The first tokens of a KV block, as one cache sees them."""

    kv_block: KvBlock
    tokens: int
    rows: torch.Tensor | None = None  # the order of the batch, once beams have changed places

    @contextmanager
    def read(self, on_gpu: bool) -> Iterator[States]:
        with self.kv_block.read(on_gpu) as states:
            if self.tokens < self.kv_block.tokens:
                states = tuple(each[: self.tokens] for each in states)
            if self.rows is not None:
                states = tuple(each.index_select(1, self.rows.to(each.device)) for each in states)
            yield states


def seal(pager: Pager, states: States, role: Role, is_rounded: bool) -> list[Run]:
    """Copies the states into new KV blocks."""
    step = kv_block_tokens(sum(math.prod(each.shape[1:]) * each.itemsize for each in states))
    parts = zip(*(each.split(step) for each in states), strict=True) if len(states[0]) else ()
    return [Run(KvBlock(pager, part, role, is_rounded), len(part[0])) for part in parts]


def tokens_of(runs: Iterable[Run]) -> int:
    return sum(run.tokens for run in runs)


def bytes_of(runs: Sequence[Run]) -> int:
    """Returns the bytes of the runs' tokens, without rounding to 8 bits."""
    return tokens_of(runs) * sum(each.token_bytes for each in runs[0].kv_block.forms) if runs else 0


def pages_of(runs: Iterable[Run]) -> list[Page]:
    return [run.kv_block.page for run in runs]


def first_tokens(runs: Sequence[Run], count: int) -> list[Run]:
    kept = []
    for run in runs:
        if count > 0:
            kept.append(run._replace(tokens=min(run.tokens, count)))
        count -= run.tokens
    return kept


def copy_out(runs: Sequence[Run], first: int, targets: States) -> None:
    """Fills the targets with the tokens from `first` on, as far as both go."""
    start, end = 0, first + len(targets[0])
    for run in runs:
        low, high = max(first, start), min(end, start + run.tokens)
        if low < high:
            with run.kv_block.pager.working(), run.read(not targets[0].is_cpu) as states:
                for target, each in zip(targets, states, strict=True):
                    target[low - first : high - first].copy_(each[low - start : high - start])
        start += run.tokens
