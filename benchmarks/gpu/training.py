"""Checks training on the GPU, beside plain torch with all of its state in VRAM."""

import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers

import offload
from benchmarks.gpu.context import GB, Context, relative_error
from benchmarks.gpu.models import TINY, VOCABULARY, loaded, write_model
from offload.base.sizes import MB
from offload.hybrid.planning.update_split import UpdateClocks

LAYERS = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16}
SIDES = {"as the cost model chose": None, "all on the CPU": False, "all on the GPU": True}

_LEARNING_RATE = 1e-4
_GRADIENT_TOLERANCE = 0.1  # bfloat16 gives a few hundredths.

Batch = dict[str, torch.Tensor]


class Run(NamedTuple):
    losses: list[float]
    tokens_per_second: float


def check_bfloat16(context: Context) -> None:
    """Heads are grouped, and backward recomputes each block, as when users fine-tune.

    A padded batch has a mask, and so takes other attention kernels than a full one.
    """
    if not context.gpu.has_bf16:
        context.report("Not checked", "this card has no bfloat16")
        return
    sizes = LAYERS | {"num_hidden_layers": 4, "num_key_value_heads": 4, "vocab_size": 16000}
    sizes = sizes if context.is_real else TINY | {"num_key_value_heads": 2}
    folder = write_model(context.scratch / "model", sizes)
    rows = range(4 if context.is_real else 2)
    ids = torch.stack([torch.tensor(context.prompt).roll(37 * row) for row in rows])
    mask = torch.ones_like(ids)
    mask[0, ids.shape[1] // 2 :] = 0
    padded = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    for name, batch in {"full": {"input_ids": ids, "labels": ids}, "padded": padded}.items():
        with context.attempt(f"A {name} batch"):
            _check_batch(context, folder, name, batch)


def _check_batch(context: Context, folder: Path, name: str, batch: Batch) -> None:
    context.reset_peak_vram()
    with loaded(folder, train=True, dtype=torch.bfloat16) as model:
        context.expect(model.device == context.gpu.device, "The model did not train on the GPU.")
        found = _gradients(model, batch)
        ours = train(context, model, offload.AdamW(model, lr=_LEARNING_RATE), batch, False)
        peak, budget = context.peak_vram(), offload.stats(model).gpu_budget_bytes
    context.expect(peak <= budget, f"The GPU budget was broken by a {name} batch.")
    context.reset_peak_vram()
    plain = _load_plain(context, folder)
    expected = _gradients(plain, batch)
    theirs = _train_plain(context, plain, batch, autocasts=True)
    errors = torch.tensor([relative_error(found[key], expected[key]) for key in expected])
    error, worst = errors.max().item(), list(expected)[errors.argmax()]
    row = {"Batch": name, "Tokens/s": ours.tokens_per_second, "Peak VRAM, GB": peak / GB}
    row |= {"Plain torch's tokens/s": theirs.tokens_per_second, "Worst gradient's error": error}
    context.add_row("Steps of AdamW", row)
    context.expect(
        error < _GRADIENT_TOLERANCE, f"In a {name} batch, {worst}'s gradient is off by {error:.2g}."
    )
    tolerance = 0.01 + 0.05 * abs(theirs.losses[0] - theirs.losses[-1])  # Rounding adds up.
    check_losses(context, f"Losses of a {name} batch", ours, theirs, tolerance)


def _gradients(model: Any, batch: Batch) -> dict[str, torch.Tensor]:
    """Returns the first block's gradients, which have come back through every other block."""
    model(**{key: value.to(model.device) for key, value in batch.items()}).loss.backward()
    weights = model.model.layers[0].named_parameters()
    # A clone of an offloaded gradient would be lazy, and end with the model.
    gradients = {name: torch.empty(weight.shape).copy_(weight.grad) for name, weight in weights}
    model.zero_grad()
    return gradients


def check_divided_updates(context: Context) -> None:
    """Times full AdamW with VRAM for half of its state, in each way of dividing the update."""
    layers = 8 if context.gpu.memory()[1] > 14 * GB else 3  # Plain torch must fit too.
    sizes = LAYERS | {"num_hidden_layers": layers, "vocab_size": VOCABULARY}
    folder = write_model(context.scratch / "model", sizes if context.is_real else TINY)
    ids = torch.tensor([context.prompt] * (layers if context.is_real else 1))
    batch, runs = {"input_ids": ids, "labels": ids}, {}
    budget = 4 * (folder / "model.safetensors").stat().st_size if context.is_real else 24 * MB
    for name, side in SIDES.items():
        forced = mock.patch.object(UpdateClocks, "takes_gpu", return_value=side)
        with (
            nullcontext() if side is None else forced,
            loaded(folder, gpu=budget, train=True, dtype=torch.float32) as model,
        ):
            optimizer = offload.AdamW(model, lr=_LEARNING_RATE)
            runs[name] = run = train(context, model, optimizer, batch, context.is_real)
            share = optimizer.split.gpu_bytes / max(1, optimizer.split.divided_bytes)
            found = f"{run.tokens_per_second:.0f} tokens/s; {share:.0%} on the GPU"
            context.report(f"Updates of state in RAM, {name}", found)
            context.check_vram(budget)
    theirs = _train_plain(context, _load_plain(context, folder), batch, context.is_real)
    context.report("Plain torch, all in VRAM", f"{theirs.tokens_per_second:.0f} tokens/s")
    for name, run in runs.items():
        check_losses(context, f"Losses, {name}", run, theirs, 0.05 if context.is_real else 1e-3)


def _load_plain(context: Context, folder: Path) -> Any:
    model = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    model.to(context.gpu.device if context.is_real else "cpu").gradient_checkpointing_enable()
    return model


def _train_plain(context: Context, model: Any, batch: Batch, autocasts: bool) -> Run:
    optimizer = torch.optim.AdamW(model.parameters(), lr=_LEARNING_RATE, fused=True)
    return train(context, model, optimizer, batch, autocasts)


def train(context: Context, model: Any, optimizer: Any, batch: Batch, autocasts: bool) -> Run:
    """Takes a few steps, and returns their losses and the rate of all but the first."""
    losses, starts = [], []
    batch = {key: value.to(model.device) for key, value in batch.items()}
    for _ in range(4 if context.is_real else 2):
        starts.append(time.perf_counter())
        with torch.autocast(model.device.type, torch.bfloat16, autocasts and context.gpu.has_bf16):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    tokens = batch["input_ids"].numel() * (len(starts) - 1)
    return Run(losses, tokens / (time.perf_counter() - starts[1]))


def check_losses(context: Context, title: str, ours: Run, theirs: Run, tolerance: float) -> None:
    listed = [", ".join(f"{loss:.4f}" for loss in run.losses) for run in (ours, theirs)]
    context.report(title, "; plain torch ".join(listed))
    pairs = zip(ours.losses, theirs.losses, strict=True)
    agree = all(abs(own - other) <= tolerance for own, other in pairs)
    context.expect(agree, f"{title} differ from plain torch's by more than {tolerance:.2g}.")
