"""Runs a batch under the server's monitor."""

from safetensors.torch import load_file
from support.batches import request, tokens


def report_after_answer(batcher, monitor, steps=12):
    batcher.submit(request(tokens(40, seed=steps), steps))
    with batcher.running():
        while batcher.is_busy:
            monitor.step()
    return monitor.report()


def stored_bytes(folder, part=""):
    tensors = load_file(folder / "model.safetensors")
    return sum(tensor.nbytes for name, tensor in tensors.items() if part in name)


def weights_by_tier(report):
    return {tier["name"]: tier["weight_bytes"] for tier in report["tiers"]}
