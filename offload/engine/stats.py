"""What `offload.stats` gives."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from offload.base.sizes import format_size
from offload.engine.gpu_parts import GpuParts
from offload.experts.mixture import Mixture
from offload.memory.cyclic import CyclicStream
from offload.memory.governor import Governor
from offload.memory.paging.pager import Pager
from offload.neurons.gathering import Gatherer


@dataclass(frozen=True)
class ExpertStats:
    """A pass uses an expert once, however many of its tokens chose it."""

    uses: int
    vram_hits: int
    ram_hits: int
    prefetch_hits: int
    """Uses that came from the drive, and were guessed in time to start the read early."""
    prefetches: int
    """Guesses that a read was started for, right or wrong."""
    stall_seconds: float

    @property
    def vram_hit_rate(self) -> float:
        return self.vram_hits / max(1, self.uses)

    @property
    def ram_hit_rate(self) -> float:
        return self.ram_hits / max(1, self.uses)

    @property
    def prefetch_precision(self) -> float | None:
        return self.prefetch_hits / self.prefetches if self.prefetches else None

    def __sub__(self, earlier: "ExpertStats") -> "ExpertStats":
        return ExpertStats(
            **{name: value - vars(earlier)[name] for name, value in vars(self).items()}
        )

    def __str__(self) -> str:
        in_vram = f"{self.vram_hit_rate:.0%} in VRAM, " * bool(self.vram_hits)
        parts = [f"{in_vram}{self.ram_hit_rate:.0%} in RAM"]
        if (precision := self.prefetch_precision) is not None:
            share = self.prefetch_hits / self.uses
            parts += [f"{share:.0%} prefetched ({precision:.0%} of guesses were right)"]
        if self.vram_hits + self.ram_hits < self.uses:
            parts += [f"{self.stall_seconds:.2f} s stalled"]
        return ", ".join(parts)


@dataclass(frozen=True)
class FusionStats:
    """Of the latest token that was decoded."""

    fused: tuple[str, ...]
    """The modules that ran as programs, by path. The model itself goes by its class."""
    unfused: dict[str, str]
    """Why each of these did not. Its parts were tried instead."""
    in_torch: tuple[str, ...] = ()
    """Operators that the programs leave to torch."""
    graphs: int = 0
    """CUDA graphs that the programs replay."""

    def __str__(self) -> str:
        lines = [f"Fused: {_summarise(self.fused) or 'nothing'}."]
        lines += [f"Left to torch: {', '.join(self.in_torch)}."] * bool(self.in_torch)
        lines += [f"CUDA graphs: {self.graphs}."] * bool(self.graphs)
        reasons: dict[str, list[str]] = {}
        for name, reason in self.unfused.items():
            reasons.setdefault(reason, []).append(name)
        lines += [f"Not {_summarise(names)}: {reason}." for reason, names in reasons.items()]
        return "\n".join(lines)


def _summarise(paths: Iterable[str]) -> str:
    """The same module of each layer is named once."""
    alike: dict[str, list[str]] = {}
    for path in paths:
        alike.setdefault(re.sub(r"\.\d+\b", ".*", path), []).append(path)
    return ", ".join(f"{key} ({len(own)})" if own[1:] else own[0] for key, own in alike.items())


@dataclass(frozen=True)
class SpeculationStats:
    draft: str
    shape: str
    """Of late: "tree", "chain" or "none"."""
    reason: str | None
    """Why it is not a tree."""
    passes: int
    """Of the model itself, while it decoded with the draft."""
    tokens: int
    """That those passes gave."""
    guesses: int
    """That they checked."""

    @property
    def tokens_per_pass(self) -> float:
        return self.tokens / max(1, self.passes)

    def __sub__(self, earlier: "SpeculationStats") -> "SpeculationStats":
        names = ("passes", "tokens", "guesses")
        return replace(self, **{name: vars(self)[name] - vars(earlier)[name] for name in names})

    def __str__(self) -> str:
        if not self.guesses:
            return f"not used: {self.reason or 'no guess was worth checking'}"
        guesses = self.guesses / max(1, self.passes)
        text = f"{self.tokens_per_pass:.1f} tokens a pass, from {guesses:.1f} guesses"
        return text + f" ({self.shape}: {self.reason})" * bool(self.reason)


@dataclass(frozen=True)
class NeuronStats:
    """Of the passes that skipped neurons. A prompt skips none."""

    active_share: float
    recall: float | None
    """The share of the neurons that mattered which the predictor chose. It is estimated from a
    sample of the skipped ones outside VRAM. None without a predictor."""
    dense_bytes: int
    """That the feed-forward blocks would have multiplied."""
    used_bytes: int
    """That they did, predictors included."""

    def __str__(self) -> str:
        recall = "" if self.recall is None else f", recall {self.recall:.1%}"
        fewer = self.dense_bytes / max(1, self.used_bytes)
        return f"{self.active_share:.0%} active{recall}, {fewer:.1f}x fewer feed-forward bytes"


@dataclass(frozen=True)
class Stats:
    """A model's counters since it was loaded, and where its memory is now."""

    budget_bytes: int
    """Of RAM, as the next is."""
    peak_bytes: int
    """The most of the budget that has been assigned at once."""
    weight_bytes: int
    resident_bytes: int
    """In RAM."""
    passes: int
    bytes_read: int
    """From the drive, loading included."""
    read_seconds: float
    """The time for which any read was in flight."""
    stall_seconds: float
    """The time for which computing waited for the drive."""
    hit_rate: float
    """The share of the weight bytes used that did not come from the drive."""
    kernel_bytes: int
    """Weights that the CPU has multiplied."""
    kernel_seconds: float
    kernels: str
    direct_io: bool
    gpu: str | None = None
    gpu_budget_bytes: int = 0
    gpu_peak_bytes: int = 0
    vram_bytes: int = 0
    """Weights that are in VRAM."""
    gpu_kernel_bytes: int = 0
    """Weights that the GPU has multiplied."""
    link_bytes: int = 0
    """Weights that were streamed to the GPU, loading aside."""
    pinned: bool = False
    launches: int = 0
    """Kernels for products with weights, and graphs. The model's own others are not counted."""
    syncs: int = 0
    """Times that a product made the host wait for the GPU."""
    sync_seconds: float = 0
    experts: ExpertStats | None = None
    """For a mixture. The figures above include its experts."""
    bytes_written: int = 0
    """Of training state and checkpoints."""
    scratch_bytes: int = 0
    fusion: FusionStats | None = None
    """For a model that generates."""
    attention_seconds: float = 0
    """In fused steps on the CPU. `kernel_seconds` does not include it."""
    speculation: SpeculationStats | None = None
    """With a draft. Its bytes are in the peaks, and in no other figure."""
    neurons: NeuronStats | None = None
    """With a profile, if it lets neurons be skipped."""
    cxl_budget_bytes: int = 0
    cxl_peak_bytes: int = 0
    cxl_bytes: int = 0
    """Weights and training state on the CXL tier. The figures for RAM leave them out."""

    def __str__(self) -> str:
        def memory(weights: int, peak: int, budget: int) -> str:
            held, most, allowed = map(format_size, (weights, peak, budget))
            return f"{held} of weights; up to {most} of the {allowed} allowed" if budget else ""

        read, written = map(format_size, (self.bytes_read, self.bytes_written))
        lines = {
            "Weights": f"{format_size(self.weight_bytes)}; {self.passes} passes",
            "VRAM": memory(self.vram_bytes, self.gpu_peak_bytes, self.gpu_budget_bytes),
            "RAM": memory(self.resident_bytes, self.peak_bytes, self.budget_bytes),
            "CXL": memory(self.cxl_bytes, self.cxl_peak_bytes, self.cxl_budget_bytes),
            "Drive": f"{read} read, {written} written, {self.stall_seconds:.2f} s stalled; "
            f"{self.hit_rate:.0%} of the weights used were in memory",
            "Experts": self.experts,
            "Draft": self.speculation,
            "Neurons": self.neurons,
        }
        return "\n".join(f"{name}: {text}." for name, text in lines.items() if text)


def with_pager(stats: Stats, pager: Pager) -> Stats:
    reader = pager.residency.reader
    return replace(
        stats,
        bytes_read=stats.bytes_read + reader.bytes_read,
        bytes_written=reader.bytes_written,
        read_seconds=stats.read_seconds + reader.busy_seconds,
        stall_seconds=stats.stall_seconds + pager.residency.stall_seconds,
        scratch_bytes=pager.scratch_bytes,
    )


def with_gpu(stats: Stats, side: GpuParts, stream: CyclicStream, vram_bytes: int) -> Stats:
    pins, splitter = stream.residency.pins, side.splitter
    return replace(
        stats,
        gpu=side.gpu.name,
        gpu_budget_bytes=side.vram.budget.limit,
        gpu_peak_bytes=side.vram.peak_bytes,
        vram_bytes=vram_bytes,
        gpu_kernel_bytes=splitter.gpu_bytes,
        link_bytes=side.vram.tier.staging_ring.bytes_sent,
        pinned=pins is not None and not pins.is_refused,
        launches=splitter.launches,
        syncs=splitter.exchange.syncs,
        sync_seconds=splitter.exchange.wait_seconds,
    )


def with_cxl(stats: Stats, governor: Governor) -> Stats:
    held = 0 if governor.is_closed else governor.cxl_bytes
    weights = held - (governor.pager.cxl_bytes if governor.pager else 0)
    return replace(
        stats,
        resident_bytes=max(0, stats.resident_bytes - weights),
        cxl_budget_bytes=governor.budget.cxl_limit,
        cxl_peak_bytes=governor.cxl_peak_bytes,
        cxl_bytes=held,
    )


def with_neurons(dense: Stats, gatherer: Gatherer) -> Stats:
    counts = gatherer.counts
    recall = counts.caught / (counts.caught + counts.missed) if counts.caught else None
    share = counts.active / max(1, counts.offered)
    return replace(
        dense,
        stall_seconds=dense.stall_seconds + gatherer.recent.stall_seconds,
        kernel_bytes=dense.kernel_bytes + counts.cpu_bytes,
        kernel_seconds=dense.kernel_seconds + counts.cpu_seconds,
        neurons=NeuronStats(share, recall, counts.dense_bytes, counts.used_bytes),
    )


def with_experts(dense: Stats, mixture: Mixture, stream: CyclicStream, is_open: bool) -> Stats:
    runner, stalled = mixture.runner, mixture.ram.residency.stall_seconds
    counts, gpu = runner.counts, runner.gpu
    stats = replace(
        dense,
        resident_bytes=dense.resident_bytes + is_open * mixture.ram.kept_bytes,
        stall_seconds=dense.stall_seconds + stalled,
        hit_rate=1
        - (stream.bytes_missed + counts.bytes_missed)
        / max(1, stream.bytes_used + counts.bytes_used),
        kernel_bytes=dense.kernel_bytes + runner.cpu.bytes,
        kernel_seconds=dense.kernel_seconds + runner.cpu.seconds,
        experts=ExpertStats(
            counts.uses,
            counts.in_vram,
            counts.in_ram,
            runner.prefetcher.right_prefetches,
            runner.prefetcher.prefetches,
            stalled,
        ),
    )
    if not gpu:
        return stats
    return replace(
        stats,
        vram_bytes=dense.vram_bytes + gpu.vram.kept_bytes,
        gpu_kernel_bytes=dense.gpu_kernel_bytes + gpu.bytes,
        link_bytes=dense.link_bytes + gpu.vram.bytes_sent,
        launches=dense.launches + gpu.launches,
    )
