"""Checks and times the fine-tuning of mixtures: LoRA on a GGUF's experts, and all weights."""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

import offload
from benchmarks.gpu.context import GB, Context, relative_error
from benchmarks.gpu.mixtures import QWEN3_MOE, TINY_MOE, budget_for_quarter, write_true_shape
from benchmarks.gpu.models import loaded, write_model
from benchmarks.gpu.training import Batch, check_losses, train
from offload.base.sizes import MB, format_size
from offload.benchmarking import worker
from offload.experts import gpu_training
from offload.hybrid.gpu_stacks import GpuStacks

_LAYERS = 8  # Their 4.5 GB exceed the budget, and so does the state of their adapters.
_RANK, _TARGET = 16, 30  # percent of the prefill's rate
_ROOM = GB  # of VRAM beside the weights, for the activations and the adapters' state
_CHECKED_TOKENS = 24
_GRADIENT_TOLERANCE = 0.01  # in float32, where a near tie may send one token to another expert
# Plain torch trains it on a card of 8 GB, and its experts have few enough tokens for the kernels.
_FULL_SIZES = {"num_hidden_layers": 2, "num_experts": 32, "num_experts_per_tok": 4}
_FULL_SIZES |= {"moe_intermediate_size": 512, "vocab_size": 16000}
_STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
_COUNTS_TO_COPY = {
    "as the cost model chose": None,
    "all copied": lambda *arguments: (len(arguments[2]), 0),
    "on the CPU": lambda *_: (0, 0),
}


def check_lora(context: Context) -> None:
    """Trains LoRA on attention and on the experts, with VRAM for less than half of those."""
    path, shape = write_true_shape(context, "qwen3.5-35b-a3b", layers=_LAYERS)
    budget = budget_for_quarter(path, shape.experts, shape.experts_used)
    budget += _ROOM if context.is_real else 8 * MB
    ids = torch.tensor([context.prompt]) % shape.vocabulary
    with context.attempt("LoRA's gradients"):
        _compare_gradients(context, path, budget, ids[:, :_CHECKED_TOKENS])
    context.reset_peak_vram()
    with loaded(path, gpu=budget) as base:
        clocks = [worker.generate(base, ids[0].tolist(), 1) for _ in range(1 + context.repeats)]
        prefill = ids.numel() / statistics.median(e.first_token_seconds for e in clocks[1:])
        context.report("Prefill", f"{prefill:,.0f} tokens/s, of which the target is {_TARGET}%")
        model = _with_lora(base)
        optimizer = offload.AdamW(model, lr=1e-4)
        for name, choose in _COUNTS_TO_COPY.items():
            forced = mock.patch.object(gpu_training, "count_to_copy", choose)
            with context.attempt(name), forced if choose else nullcontext():
                _time_lora(context, model, optimizer, ids, name, prefill)
        context.check_vram(budget)


def _time_lora(
    context: Context, model: Any, optimizer: Any, ids: torch.Tensor, name: str, prefill: float
) -> None:
    with _counted(gpu_training.GpuTraining, "run") as calls:
        run = train(context, model, optimizer, {"input_ids": ids, "labels": ids}, False)
    row = {"Experts outside VRAM": name, "Tokens/s": run.tokens_per_second}
    context.add_row("LoRA", row | {"% of prefill": 100 * run.tokens_per_second / prefill})
    context.expect(calls, "The experts were not trained by offload's kernels.")
    context.expect(run.losses[-1] < run.losses[0], f"With experts {name}, the loss did not fall.")


def _compare_gradients(context: Context, path: Path, budget: int, ids: torch.Tensor) -> None:
    """The reference is the CPU's path, which the tests compare with PEFT."""
    gradients = []
    for gpu in (budget, 0):
        with loaded(path, gpu=gpu, dtype="float32") as base:
            model, generator = _with_lora(base), torch.Generator().manual_seed(0)
            trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
            with torch.no_grad():  # PEFT starts one factor at zero, which hides half of the work.
                for each in trained.values():
                    each.copy_(torch.randn(each.shape, generator=generator) / 100)
            model(input_ids=ids, labels=ids).loss.backward()
            first = {name: each for name, each in trained.items() if ".layers.0." in name}
            gradients.append({n: torch.empty(e.shape).copy_(e.grad) for n, e in first.items()})
    found, expected = gradients
    error, worst = max((relative_error(found[name], expected[name]), name) for name in expected)
    context.report("The first layer's worst gradient against the CPU", f"{error:.2g}, in {worst}")
    context.expect(error < _GRADIENT_TOLERANCE, f"{worst}'s gradient is off by {error:.2g}.")


def _with_lora(model: Any) -> Any:
    import peft

    modules = ["q_proj", "v_proj", "in_proj_qkv"]
    config = peft.LoraConfig(r=_RANK, target_modules=modules, target_parameters=_STACKS)
    return peft.get_peft_model(model, config).train()


def check_full_mixture(context: Context) -> None:
    """Trains all weights of a mixture, with most of the state in RAM, beside plain torch."""
    sizes = QWEN3_MOE | _FULL_SIZES if context.is_real else TINY_MOE
    folder = write_model(context.scratch / "model", sizes, "Qwen3Moe")
    ids = torch.tensor([context.prompt])
    batch: Batch = {"input_ids": ids, "labels": ids}
    budget = 3 * GB // 2 if context.is_real else 48 * MB
    context.report("GPU budget", format_size(budget))
    runs, dtype = {}, torch.bfloat16 if context.is_real and context.gpu.has_bf16 else torch.float32
    for name in ("offload's kernels", "torch's matmuls"):
        off = mock.patch.object(GpuStacks, "for_tokens", return_value=None)
        context.reset_peak_vram()
        with (
            off if runs else nullcontext(),
            loaded(folder, gpu=budget, train=True, dtype=dtype) as model,
            _counted(GpuStacks, "add_outer") as calls,
        ):
            optimizer = offload.AdamW(model, lr=1e-4)
            run = train(context, model, optimizer, batch, False)
            row = {"Experts by": name, "Tokens/s": run.tokens_per_second}
            context.add_row("Full fine-tuning", row | _time_backward(context, model, batch))
            context.expect(runs or calls, "The experts were not trained by offload's kernels.")
            context.check_vram(budget, f"Peak VRAM with {name}")
        runs[name] = run
    plain = transformers.Qwen3MoeForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    plain.to(context.gpu.device if context.is_real else "cpu")
    optimizer = torch.optim.AdamW(plain.parameters(), lr=1e-4, fused=True)
    theirs = train(context, plain, optimizer, batch, context.is_real)
    context.report("Plain torch, all in VRAM", f"{theirs.tokens_per_second:.0f} tokens/s")
    fall = abs(theirs.losses[0] - theirs.losses[-1])  # Rounding to 16 bits adds up.
    tolerance = 0.05 * (1 + fall) if context.is_real else 1e-3
    for name, run in runs.items():
        check_losses(context, f"Losses with {name}", run, theirs, tolerance)


def _time_backward(context: Context, model: Any, batch: Batch) -> dict[str, float]:
    """Returns how long a backward pass keeps the host, and how long until its gradients have left.
    The further apart they are, the less the host has waited for the GPU."""
    loss = model(**{key: value.to(model.device) for key, value in batch.items()}).loss
    context.gpu.drain()
    start = time.perf_counter()
    loss.backward()
    queued = time.perf_counter() - start
    context.gpu.drain()
    return {"Backward, queued in ms": 1000 * queued, "Done": 1000 * (time.perf_counter() - start)}


@contextmanager
def _counted(owner: type, name: str) -> Iterator[list[None]]:
    """Yields a list that grows with each call of a method. A mock would keep its tensors alive."""
    calls, method = list[None](), getattr(owner, name)

    def count(*arguments: Any) -> Any:
        calls.append(None)
        return method(*arguments)

    with mock.patch.object(owner, name, count):
        yield calls
