"""Runs a text through a model, fits a neuron profile to it, and measures what skipping costs."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from offload.base.errors import UsageError
from offload.base.sizes import MIB
from offload.chat.start_tokens import start_tokens
from offload.decoding.perplexity import token_ids
from offload.decoding.timing import without_gradients
from offload.devices.interface import CPU
from offload.engine.runtime import runtime_of
from offload.loading.inspection import Inspection
from offload.loading.loader import load_model
from offload.loading.planning import Purpose, Workload, plan_load
from offload.neurons.feed_forward import (
    FeedForward,
    by_output,
    find_feed_forwards,
    fingerprint_of,
    read_rows,
)
from offload.neurons.fitting import Samples, sample_bytes
from offload.neurons.profile import BlockProfile, write_profile
from offload.neurons.profiled import require_skippable
from offload.tensor.offloaded import OffloadedTensor

CHUNK = 128  # tokens
LEAST_TOKENS = 4 * CHUNK
_READING_BYTES = 8 * MIB  # for slices of a matrix
_HELD_OUT = 4  # one chunk in so many
_SMOOTH_LEVELS, _RELU_LEVELS = (0.3, 0.4, 0.5, 0.6), (0.7, 0.8, 0.9, 0.95)

Progress = Callable[[str], object]


@dataclass(frozen=True)
class Quality:
    """How well a model predicts the held-out text at one sparsity."""

    sparsity: float
    perplexity: float
    same_tokens: float  # the share of greedy choices that are the dense model's


def built_in_text() -> str:
    return files("offload.decoding").joinpath("calibration.txt").read_text("utf-8")


def divide_text(tokenizer: Any, text: str, most: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns chunks to fit to and chunks to hold out, taken evenly from all of the text."""
    ids = torch.tensor([*token_ids(tokenizer, text)], dtype=torch.int64)
    if len(ids) < LEAST_TOKENS:
        raise UsageError(
            f"The text has {len(ids)} tokens, and calibrating takes at least {LEAST_TOKENS}. Give "
            "a longer one, or leave --data out to use offload's own."
        )
    chunks = ids[: len(ids) // CHUNK * CHUNK].view(-1, CHUNK)
    count = min(len(chunks), most // CHUNK)
    chunks = chunks[torch.arange(count) * len(chunks) // count]
    if start := start_tokens(tokenizer):
        chunks[:, 0] = start[0]
    is_held_out = torch.arange(count) % _HELD_OUT == _HELD_OUT - 1
    return chunks[~is_held_out], chunks[is_held_out]


def feed_forwards_of(inspection: Inspection) -> list[FeedForward]:
    sketch = inspection.build().model
    blocks = find_feed_forwards(sketch, inspection.name)
    require_skippable(sketch, blocks, inspection.name)
    return blocks


def calibrate(
    inspection: Inspection,
    blocks: Sequence[FeedForward],
    chunks: torch.Tensor,
    path: Path,
    show: Progress,
) -> None:
    """Loads the model, runs the chunks through it, and writes its profile to `path`."""
    model = load_model(plan_load(inspection, Purpose.LOAD_AT_ONCE, Workload(decodes=False)))
    runtime, fingerprint = runtime_of(model), fingerprint_of(inspection.checkpoint, blocks)
    samples = [Samples(block.size, len(chunks) * (CHUNK - 2)) for block in blocks]
    # A hook keeps the gate's values until up's have come, and copies those in float32.
    needed = sum(sample_bytes(each.size) for each in blocks) + _READING_BYTES
    needed += 12 * CHUNK * max(each.size.width for each in blocks)
    with ExitStack() as stack:
        stack.callback(runtime.close)
        runtime.parts.governor.claim(stack, needed, purpose="Calibrating")
        for block, own in zip(blocks, samples, strict=True):
            results: dict[str, torch.Tensor] = {}
            for name in block.children[:-1]:
                child = model.get_submodule(f"{block.path}.{name}")
                child.register_forward_hook(partial(_sample, block, own, results, name))
        for done, chunk in enumerate(chunks):
            show(f"Reading chunk {done + 1} of {len(chunks)}")
            _logits(model, chunk)
        fitted = [_fit(model, *each) for each in zip(blocks, samples, strict=True)]
    write_profile(path, runtime.parts.needs.name, fingerprint, fitted)


def levels_for(blocks: Sequence[FeedForward]) -> tuple[float, ...]:
    return _RELU_LEVELS if all(each.size.gate.relu_power for each in blocks) else _SMOOTH_LEVELS


def measure_quality(
    model: Any, chunks: torch.Tensor, levels: Sequence[float], show: Progress
) -> list[Quality]:
    """Scores a model that was loaded with a sparsity, first at none and then at each level."""
    calls, found, dense = runtime_of(model).parts.neurons, list[Quality](), list[int]()
    if calls is None:
        return found
    for level in (0, *levels):
        calls.skip_in_prompts(level)
        show(f"Measuring sparsity {calls.sparsity}")
        loss, best = 0.0, list[int]()
        for chunk in chunks:
            for logits, wanted in zip(
                _logits(model, chunk).split(8), chunk[1:].split(8), strict=True
            ):
                loss += float(cross_entropy(logits.float().cpu(), wanted, reduction="sum"))
                best += logits.argmax(-1).tolist()
        dense = dense or best
        same = sum(ours == theirs for ours, theirs in zip(best, dense, strict=True))
        found.append(Quality(calls.sparsity, math.exp(loss / len(best)), same / len(best)))
    return found


def _logits(model: Any, chunk: torch.Tensor) -> torch.Tensor:
    """Returns the logits after each token but the last. An encoder-decoder copies the chunk."""
    ids = chunk[None].to(model.device)
    given = {"input_ids": ids[:, :-1]}
    if model.config.is_encoder_decoder:
        given = {"input_ids": ids, "decoder_input_ids": ids[:, :-1].clone()}
        given["decoder_input_ids"][:, 0] = model.generation_config.decoder_start_token_id or 0
    with without_gradients(model):
        return model(**given, use_cache=False).logits[0]


def _sample(
    block: FeedForward,
    samples: Samples,
    results: dict[str, torch.Tensor],
    name: str,
    *hooked: Any,
) -> None:
    """Notes a child's result, and samples the block once all its inputs have given theirs."""
    results[name] = hooked[-1]
    if len(results) == len(block.children) - 1:
        # A text's first token is unlike any other.
        samples.add(*(each[1:] for each in block.values_in(results)))
        results.clear()


def _fit(model: Any, block: FeedForward, samples: Samples) -> BlockProfile:
    profile = samples.fit(_column_lengths(by_output(model.get_submodule(block.down_path))))
    if not all(each.isfinite().all() for each in profile):
        raise UsageError(f"{block.path} got values that are not finite. Try --dtype float32.")
    return profile


def _column_lengths(matrix: torch.Tensor) -> torch.Tensor:
    if not isinstance(matrix, OffloadedTensor):  # It is too small to be offloaded.
        return matrix.detach().to(CPU, torch.float32).norm(dim=0)
    matrix = matrix.lazy_copy(torch.float32, CPU)
    if matrix.stride(0) == 1:
        return torch.cat([rows.norm(dim=1) for rows in read_rows(matrix.t())])
    return torch.stack([rows.norm(dim=0) for rows in read_rows(matrix)]).norm(dim=0)
