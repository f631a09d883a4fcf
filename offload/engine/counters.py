"""Gathers a model's `Stats` from the counters of its parts."""

from dataclasses import replace

from offload.engine.gpu_parts import GpuParts
from offload.engine.parts import Parts
from offload.engine.stats import ExpertStats, NeuronStats, SpeculationStats, Stats
from offload.experts.mixture import Mixture
from offload.graph.stats import FusionStats
from offload.memory.cyclic import CyclicStream
from offload.memory.paging.pager import Pager
from offload.neurons.forward import NeuronCalls


def collect_stats(
    parts: Parts, fusion: FusionStats | None, speculation: SpeculationStats | None
) -> Stats:
    stats = replace(_dense_stats(parts), fusion=fusion, speculation=speculation)
    if pager := parts.paging.pager_if_any:
        stats = _with_pager(stats, pager)
    if parts.neurons:
        stats = _with_neurons(stats, parts.neurons)
    if parts.mixture:
        stats = _with_experts(stats, parts.mixture, parts.stream)
    governor = parts.governor
    in_ram = 0 if governor.is_closed else stats.resident_bytes - governor.weights.far_bytes
    return replace(stats, resident_bytes=max(0, in_ram))


def _dense_stats(parts: Parts) -> Stats:
    governor, needs, gpu, matmul = parts.governor, parts.needs, parts.gpu, parts.context.matmul
    stream, reader = parts.stream, parts.reader
    on_drive = needs.without_padding(max(0, stream.demand.total - stream.kept_bytes))
    in_vram = gpu.vram.tier.resident_bytes if gpu else 0
    if parts.footprint.is_on_gpu:
        in_vram += needs.weight_bytes - needs.tiered_bytes
    in_ram = max(0, needs.weight_bytes - needs.experts.weight_bytes - in_vram - on_drive)
    kernel_bytes, kernel_seconds = matmul.cpu_work
    stats = Stats(
        budget_bytes=governor.budget.limit,
        peak_bytes=governor.peak_bytes,
        weight_bytes=needs.weight_bytes,
        resident_bytes=in_ram,
        passes=parts.activation_budget.passes,
        bytes_read=reader.bytes_read,
        read_seconds=reader.busy_seconds,
        stall_seconds=stream.residency.stall_seconds,
        hit_rate=1 - stream.bytes_missed / max(1, stream.bytes_used),
        kernel_bytes=kernel_bytes,
        kernel_seconds=kernel_seconds,
        attention_seconds=matmul.attention_seconds,
        kernels=parts.context.isa.name,
        direct_io=all(file.is_direct for file in parts.files),
        vram_bytes=0 if governor.is_closed else in_vram,
        cxl_budget_bytes=governor.budget.far.limit,
        cxl_peak_bytes=governor.far_peak_bytes,
        cxl_bytes=governor.far_bytes,
    )
    return _with_gpu(stats, gpu, stream) if gpu else stats


def _with_pager(stats: Stats, pager: Pager) -> Stats:
    reader = pager.residency.reader
    return replace(
        stats,
        bytes_read=stats.bytes_read + reader.bytes_read,
        bytes_written=reader.bytes_written,
        read_seconds=stats.read_seconds + reader.busy_seconds,
        stall_seconds=stats.stall_seconds + pager.residency.stall_seconds,
        scratch_bytes=pager.scratch_bytes,
    )


def _with_gpu(stats: Stats, gpu: GpuParts, stream: CyclicStream) -> Stats:
    splitter = gpu.splitter
    return replace(
        stats,
        gpu=gpu.gpu.name,
        gpu_budget_bytes=gpu.vram.budget.limit,
        gpu_peak_bytes=gpu.vram.peak_bytes,
        gpu_kernel_bytes=splitter.gpu_bytes,
        link_bytes=splitter.staging_ring.bytes_sent,
        pinned=stream.residency.can_pin,
        launches=splitter.launches,
        syncs=splitter.exchange.syncs,
        sync_seconds=splitter.exchange.wait_seconds,
    )


def _with_neurons(dense: Stats, neurons: NeuronCalls) -> Stats:
    on_host, on_gpu = neurons.counts.table.tolist(), neurons.counts.read_gpu()
    seen, active, dense_bytes, used_bytes = map(sum, zip(on_host, on_gpu, strict=True))
    by_cpu, by_gpu = (whole - used for _, _, whole, used in (on_host, on_gpu))  # bytes skipped
    return replace(
        dense,
        kernel_bytes=dense.kernel_bytes - by_cpu,
        gpu_kernel_bytes=dense.gpu_kernel_bytes - by_gpu,
        neurons=NeuronStats(active / seen if seen else 1, neurons.recall, dense_bytes, used_bytes),
    )


def _with_experts(dense: Stats, mixture: Mixture, stream: CyclicStream) -> Stats:
    cache, stalled, gpu = mixture.ram.cache, mixture.ram.stall_seconds, mixture.runner.gpu
    counts = cache.counts
    prefetches = counts.right_prefetches, counts.prefetches
    missed = stream.bytes_missed + counts.bytes_missed
    stats = replace(
        dense,
        resident_bytes=dense.resident_bytes + cache.ready_length,
        stall_seconds=dense.stall_seconds + stalled,
        hit_rate=1 - missed / max(1, stream.bytes_used + counts.bytes_used),
        kernel_bytes=dense.kernel_bytes + counts.kernel_bytes,
        kernel_seconds=dense.kernel_seconds + counts.kernel_seconds,
        experts=ExpertStats(counts.uses, counts.in_vram, counts.in_ram, *prefetches, stalled),
    )
    if not gpu:
        return stats
    return replace(
        stats,
        vram_bytes=dense.vram_bytes + gpu.vram.kept_bytes,
        gpu_kernel_bytes=dense.gpu_kernel_bytes + counts.bytes_used - counts.kernel_bytes,
        link_bytes=dense.link_bytes + gpu.vram.bytes_sent,
        launches=dense.launches + gpu.launches,
    )
