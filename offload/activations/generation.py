"""The least memory, besides weights, in which a whole generation can run."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from offload.activations.budget import LEAST_CHUNK
from offload.activations.context import context_limit, longest_split
from offload.activations.footprint import Call, Footprint
from offload.memory.paging.pager import ring_for

SHORT_CONTEXT = 256  # A cache of so few tokens is never worth putting in KV blocks.
_DEFAULT_ANSWER = 20  # transformers' limit, where nothing sets one


class Generation(NamedTuple):
    """The size of a prompt with its answer, for a decoder."""

    sequences: int
    prompt: int
    total: int  # tokens in each sequence at the end
    longest_split: float  # the longest prompt that may be split into chunks
    uses_cache: bool = True  # Without one, each pass reads the whole text again.

    @property
    def steps(self) -> int:
        return self.total - self.prompt


def describe_generation(
    model: Any, tokens: Any, setting: Callable[[str], Any]
) -> Generation | None:
    """Returns the size of a call of `generate`, or None unless it continues `tokens`."""
    if model.config.is_encoder_decoder or not torch.is_tensor(tokens) or tokens.ndim < 2:
        return None
    copies = max(setting("num_beams") or 1, setting("num_return_sequences") or 1)
    prompt, answer = tokens.shape[1], setting("max_new_tokens")
    total = prompt + answer if answer else setting("max_length") or prompt + _DEFAULT_ANSWER
    total = max(prompt + 1, min(total, context_limit(model.config) or total))
    uses_cache = setting("use_cache") is not False
    return Generation(len(tokens) * copies, prompt, total, longest_split(model), uses_cache)


def least_bytes(footprint: Footprint, job: Generation, itemsize: int) -> int:
    """Assumes the shortest chunks, and a cache in KV blocks where that takes less."""
    whole = _busiest_pass(footprint, job, itemsize)
    if not (footprint.starts_in_kv_blocks or (footprint.is_pageable and job.total > SHORT_CONTEXT)):
        return whole
    in_kv_blocks = footprint.in_kv_blocks(job.sequences, itemsize)
    paged = _busiest_pass(in_kv_blocks, job, itemsize)
    if footprint.starts_in_kv_blocks:  # Whose attention will read them is not known yet.
        return max(paged, _busiest_pass(replace(in_kv_blocks, tiles_scores=True), job, itemsize))
    if not footprint.is_on_gpu:  # The pager's ring is needed while the cache is still whole.
        paged += 2 * ring_for(footprint.kv_block_bytes(job.sequences, itemsize))
    return min(whole, paged)


def _busiest_pass(footprint: Footprint, job: Generation, itemsize: int) -> int:
    longest = job.prompt if job.uses_cache else job.total
    chunk = min(LEAST_CHUNK, longest) if longest <= job.longest_split else longest
    return max(
        footprint.with_cache(Call(job.sequences, longest), chunk, itemsize),
        footprint.with_cache(Call(job.sequences, 1, job.total - 1), 1, itemsize),
    )
