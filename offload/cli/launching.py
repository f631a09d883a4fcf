"""What each rank takes of a machine that torchrun has started several on."""

from dataclasses import replace
from typing import Any

from offload.base.errors import UsageError
from offload.config import Options
from offload.devices.interface import GpuKind
from offload.devices.registry import installed_kind
from offload.loading.options import gpu_request
from offload.machine.cpu import best_thread_count
from offload.machine.system import process_bytes, system_memory
from offload.memory.budget import margin_for
from offload.memory.cxl.budget import CxlRequest, cxl_limit, cxl_memory, find_nodes
from offload.training.ranks import Ranks


def take_own_gpu(ranks: Ranks, loading: Options) -> GpuKind | None:
    """Makes this rank's GPU the current one, which a model takes, and returns its kind, if any."""
    request = gpu_request(loading.gpu, loading.device)
    if ranks.count == 1 or request.is_off:
        return None
    kind = installed_kind(request.device_type)
    if not (count := kind.count_cards()):
        return None
    if ranks.local_count > (count if request.index is None else 1):
        raise UsageError(
            f"The {ranks.local_count} ranks of this machine need a GPU each. Lower "
            "--nproc-per-node, leave --device out, or pass --gpu 0."
        )
    kind.make_current(ranks.local_rank if request.index is None else request.index)
    return kind


def own_share(ranks: Ranks, loading: Options) -> Options:
    """Fills in this rank's share of what the flags leave open. torchrun would give one thread."""
    nodes = find_nodes(CxlRequest.of(loading.cxl, loading.cxl_nodes))
    free, sharers = system_memory().available, ranks.local_count
    shares: dict[str, Any] = {
        "threads": max(1, best_thread_count() // sharers),
        "ram": str(process_bytes() + (free - margin_for(free)) // sharers),
        "cxl": str(cxl_limit(None, *cxl_memory(nodes), None) // sharers) if nodes else None,
    }
    ranks.sum(0)  # so that none loads before all have looked
    if sharers == 1:
        return loading
    return replace(loading, **{k: v for k, v in shares.items() if getattr(loading, k) is None})


def require_same_run(ranks: Ranks, settings: dict[str, Any]) -> None:
    first, *others = ranks.gather(settings)
    for rank, own in enumerate(others, 1):
        if differing := next((name for name in first if own.get(name) != first[name]), None):
            raise UsageError(
                f"Rank {rank} differs from rank 0 in its {differing}. Start all alike."
            )
