"""How well a model predicts a text, measured as llama.cpp's llama-perplexity does."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from offload.base.errors import UsageError
from offload.decoding.timing import without_gradients

_SCORED_AT_ONCE = 8  # rows of logits, whose float32 copy is outside the model's own claim


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    standard_error: float
    scored_tokens: int
    chunks: int
    chunk_tokens: int


def cut_into_chunks(tokenizer: Any, text: str, size: int, most: int | None) -> list[list[int]]:
    """Whole ones only. If the tokenizer starts a text with a token, each starts with it."""
    ids = tokenizer(text, verbose=False, split_special_tokens=True)["input_ids"]
    start = [each for each in tokenizer("a")["input_ids"][:1] if each == tokenizer.bos_token_id]
    if len(ids) < size:
        raise UsageError(
            f"The text has {len(ids)} tokens, and a chunk takes {size}. Use a longer one, or lower "
            "--prompt-tokens."
        )
    firsts = range(0, len(ids) - size + 1, size)[:most]
    return [start + ids[first + len(start) : first + size] for first in firsts]


def measure_perplexity(
    model: Any, chunks: list[list[int]], on_chunk: Callable[[Perplexity], object]
) -> Perplexity:
    """Only the second half of a chunk is scored, so that every token has some context."""
    size, losses = len(chunks[0]), list[float]()
    kept = size - size // 2
    can_keep = "logits_to_keep" in inspect.signature(type(model).forward).parameters
    for done, chunk in enumerate(chunks, 1):
        ids = torch.tensor([chunk], device=model.device)
        with without_gradients(model):
            logits = model(ids, **{"logits_to_keep": kept} if can_keep else {}).logits[0, -kept:-1]
            pairs = logits.split(_SCORED_AT_ONCE), ids[0, 1 - kept :].split(_SCORED_AT_ONCE)
            for rows, wanted in zip(*pairs, strict=True):
                loss = torch.nn.functional.cross_entropy(rows.float(), wanted, reduction="none")
                losses += loss.tolist()
        del logits, pairs, rows
        spread, mean = torch.std_mean(torch.tensor(losses, dtype=torch.float64, device="cpu"))
        value = mean.exp().item()
        result = Perplexity(
            value, value * spread.item() / math.sqrt(len(losses)), len(losses), done, size
        )
        on_chunk(result)
    return result
