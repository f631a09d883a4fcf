"""The GPU check's training: beside plain torch, and with each way of dividing the update."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

import offload
from offload.hybrid.update_split import UpdateClocks

SIDES = {"as the cost model chose": None, "all on the CPU": False, "all on the GPU": True}


def time_training(
    folder: Path,
    ids: torch.Tensor,
    budget: int,
    is_real: bool,
    check_vram: Callable[[int], None],
    report: Callable[[str, object], None],
) -> None:
    def train(model: Any, optimizer: Any) -> tuple[list[float], float]:
        losses, times, tokens = [], [], ids.to(model.device)
        for _ in range(4 if is_real else 2):
            times.append(time.perf_counter())
            with torch.autocast(tokens.device.type, torch.bfloat16, is_real):
                loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses, ids.numel() * (len(times) - 1) / (time.perf_counter() - times[1])

    runs = {}
    for name, side in SIDES.items():
        forced = mock.patch.object(UpdateClocks, "takes_gpu", return_value=side)
        with nullcontext() if side is None else forced:
            model = offload.load(folder, gpu=budget, train=True, dtype=torch.float32)
            runs[name], rate = train(model, optimizer := offload.AdamW(model, lr=1e-4))
        share = optimizer.split.gpu_bytes / max(1, optimizer.split.divided_bytes)
        report(f"Updates of state in RAM, {name}", f"{rate:.0f} tokens/s; {share:.0%} on the GPU")
        check_vram(budget)
        offload.close(model)
    plain = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    plain.to("cuda" if is_real else "cpu").gradient_checkpointing_enable()
    wanted, peer = train(plain, torch.optim.AdamW(plain.parameters(), lr=1e-4, fused=True))
    report("Plain torch, all in VRAM", f"{peer:.0f} tokens/s")
    report("Losses", f"{runs}; plain torch {wanted}")
    for losses in runs.values():
        torch.testing.assert_close(losses, wanted, atol=0.05 if is_real else 1e-3, rtol=0)
