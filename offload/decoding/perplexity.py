"""How well a model predicts a text, measured as llama.cpp's llama-perplexity does."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy
import torch
from torch.nn.functional import cross_entropy

from offload.base.errors import BudgetError, UsageError
from offload.chat.start_tokens import start_tokens
from offload.decoding.timing import without_gradients

_SCORED_AT_ONCE = 8  # rows of logits, whose float32 copy is outside the model's own claim
# Text is tokenized in windows, since a tokenizer takes 200 bytes for each character of its input.
WINDOW_CHARACTERS, OVERLAP_CHARACTERS = 2**16, 2**10


@dataclass(frozen=True)
class Perplexity:
    """A perplexity over the chunks that have been scored so far."""

    perplexity: float
    standard_error: float
    scored_tokens: int
    chunks: int
    chunk_tokens: int


def cut_into_chunks(tokenizer: Any, text: str, size: int, most: int | None) -> torch.Tensor:
    """Returns whole chunks of `size` tokens. Each starts with the start token, if there is one."""
    start = start_tokens(tokenizer)
    stream = itertools.chain(start, token_ids(tokenizer, text))
    ids = numpy.fromiter(itertools.islice(stream, most * size if most else None), numpy.int32)
    if len(ids) < size:
        raise UsageError(
            f"The text has {len(ids)} tokens, and a chunk takes {size}. Use a longer one, or lower "
            "--prompt-tokens."
        )
    chunks = ids[: len(ids) // size * size].reshape(-1, size)
    chunks[:, : len(start)] = start
    return torch.from_numpy(chunks)


def token_ids(tokenizer: Any, text: str) -> Iterator[int]:
    """Yields the text's tokens, from windows that overlap."""
    encode = partial(tokenizer, verbose=False, split_special_tokens=True, add_special_tokens=False)
    if not tokenizer.is_fast:
        yield from encode(text)["input_ids"]
        return
    for start in range(0, len(text), WINDOW_CHARACTERS):
        end = start + WINDOW_CHARACTERS + OVERLAP_CHARACTERS
        lead = min(start, OVERLAP_CHARACTERS)
        found = encode(text[start - lead : end], return_offsets_mapping=True)
        for token, (offset, _) in zip(found["input_ids"], found["offset_mapping"], strict=True):
            if lead <= offset < lead + WINDOW_CHARACTERS:
                yield token


def measure_perplexity(
    model: Any, chunks: torch.Tensor, on_chunk: Callable[[Perplexity], object]
) -> Perplexity:
    """Only the second half of a chunk is scored, so that every token has some context."""
    size, total, squares = chunks.shape[1], 0.0, 0.0
    scored = rows = size - size // 2 - 1
    for done, chunk in enumerate(chunks, 1):
        ids, end = chunk.to(model.device, torch.int64), size - scored
        while end < size:
            count = min(rows, size - end)
            try:
                losses = _losses(model, ids[: end + count], count)
            except BudgetError:  # the logits do not fit, so fewer are made in each pass
                if rows <= _SCORED_AT_ONCE:
                    raise
                rows = -(-rows // 2)
                continue
            total, end = total + sum(losses), end + count
            squares += sum(loss * loss for loss in losses)
        count = done * scored
        mean = total / count
        error = math.sqrt(max(0, squares / count - mean**2) / (count - 1))
        result = Perplexity(math.exp(mean), math.exp(mean) * error, count, done, size)
        on_chunk(result)
    return result


def _losses(model: Any, ids: torch.Tensor, count: int) -> list[float]:
    """Returns the loss of each of the last `count` tokens."""
    can_keep = "logits_to_keep" in inspect.signature(type(model).forward).parameters
    with without_gradients(model):
        logits = model(ids[None, :-1], **{"logits_to_keep": count} if can_keep else {}).logits
        pairs = logits[0, -count:].split(_SCORED_AT_ONCE), ids[-count:].split(_SCORED_AT_ONCE)
        return [
            loss
            for rows, wanted in zip(*pairs, strict=True)
            for loss in cross_entropy(rows.float(), wanted, reduction="none").tolist()
        ]
