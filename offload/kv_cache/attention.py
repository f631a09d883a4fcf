"""Attention over keys and values that lie in KV blocks."""

import torch

from offload.kernels.attention import RunningAttention, Scoring
from offload.kernels.isa import Isa
from offload.kv_cache.blocks import States
from offload.kv_cache.tiered import LayerSnapshot
from offload.machine.rates import Rates


def attend_to_kv_blocks(
    isa: Isa,
    query: torch.Tensor,
    past: LayerSnapshot,
    mask: torch.Tensor | None,
    sinks: torch.Tensor | None,
    scoring: Scoring,
) -> torch.Tensor:
    """Attends to one block at a time, each on the device where that is quicker."""
    rates = past.owner.rates
    running, masks = RunningAttention(isa, query, past.latest[1].shape[-1]), {query.is_cpu: mask}
    sends = rates is not None and is_worth_sending(query, past.latest[0], rates)
    start = 0

    def add(states: States) -> None:
        nonlocal start
        keys, values = (each.movedim(0, -2) for each in states)
        own, end = None, start + keys.shape[-2]
        if mask is not None:
            if keys.is_cpu not in masks:
                masks[keys.is_cpu] = mask.to(keys.device)
            own = masks[keys.is_cpu].expand(-1, -1, -1, past.tokens)[..., start:end]  # type: ignore[union-attr]
        running.add(keys, values, own, scoring._replace(lead=scoring.lead - start))
        start = end

    with past.owner.pager.working():
        for run in past.runs:
            with run.read(sends) as states:
                add(states)
    if len(past.latest[0]):
        add(past.latest)
    return running.result(sinks)


def is_worth_sending(query: torch.Tensor, keys: torch.Tensor, rates: Rates) -> bool:
    """Whether a KV block in RAM is attended to sooner on the GPU, its transfer included."""
    assert rates.gpu
    flops = 2 * query.shape[-2] * query.shape[1] / keys.shape[-2]
    on_cpu = max(keys.itemsize / rates.kernel, flops / rates.flops)
    return keys.itemsize / rates.gpu.link + flops / rates.gpu.float32_flops < on_cpu
