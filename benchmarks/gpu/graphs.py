"""Checks decoding in CUDA graphs, and what a failed capture leaves behind."""

from functools import partial
from pathlib import Path

import torch

import offload
from benchmarks.gpu.context import Context
from benchmarks.gpu.models import (
    TINY,
    VOCABULARY,
    compare_with_cpu,
    make_job,
    time_paths,
    write_model,
)
from offload.base.sizes import MIB

# The layers of Llama 3.2 1B. Their matmuls are so short that launches decide the speed.
LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 16,
    "max_position_embeddings": 8192,
    "vocab_size": VOCABULARY,
}


def check_graphs(context: Context) -> None:
    sizes = LLAMA_1B if context.is_real else TINY | {"num_key_value_heads": 2}
    with context.attempt("Decoding"):
        check_decoding(context, write_model(context.scratch / "model", sizes))
    with context.attempt("After a failed capture"):
        _check_failed_capture(context)


def check_decoding(context: Context, folder: Path) -> None:
    """Times each path with as much of the model in VRAM as the card takes."""
    model = offload.load(folder)
    for length in (32, 4096) if context.is_real else (32,):
        job = make_job(context, folder, prompt=context.prompt * 8, context=length)
        time_paths(context, model, job, "Decode")
    compare_with_cpu(context, model, folder)


def _check_failed_capture(context: Context) -> None:
    """A capture that makes the host wait must fail, and leave graphs and the allocator working."""
    gpu = context.gpu
    nbytes = 256 * MIB if context.is_real else 24 * MIB
    count = torch.zeros(1, device=gpu.device)
    try:
        gpu.capture(lambda: count.add_(1).item())
    except RuntimeError:
        pass
    else:
        context.expect(False, "A capture that waits for the device did not fail.")
    gpu.release_cached()
    before = gpu.cached_bytes()
    gpu.allocate(nbytes)
    gpu.release_cached()
    is_freed = gpu.cached_bytes() - before < nbytes
    context.expect(is_freed, "After a failed capture, freed VRAM does not return to the driver.")
    replay = gpu.capture(partial(count.add_, 1))
    replay()
    replay()
    replays = count.item() == 2
    context.expect(replays, "After a failed capture, a new graph gives a wrong answer.")
    if is_freed and replays:
        context.report("After a failed capture", "VRAM is freed, and a new graph replays")
