"""The statistics that `offload.stats` returns."""

from dataclasses import dataclass, replace

from offload.base.sizes import format_size
from offload.graph.stats import FusionStats


@dataclass(frozen=True)
class ExpertStats:
    """Where the experts were when they were used. A pass counts each expert once."""

    uses: int
    vram_hits: int
    ram_hits: int
    prefetch_hits: int
    """Uses that came from the drive, and were predicted in time to start the read early."""
    prefetches: int
    """Reads that were started on a prediction, right or wrong."""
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
        before = vars(earlier)
        return ExpertStats(**{name: value - before[name] for name, value in vars(self).items()})

    def __str__(self) -> str:
        in_vram = f"{self.vram_hit_rate:.0%} in VRAM, " if self.vram_hits else ""
        parts = [f"{in_vram}{self.ram_hit_rate:.0%} in RAM"]
        if (precision := self.prefetch_precision) is not None:
            share = self.prefetch_hits / self.uses
            parts += [f"{share:.0%} prefetched ({precision:.0%} of guesses were right)"]
        if self.vram_hits + self.ram_hits < self.uses:
            parts += [f"{self.stall_seconds:.2f} s stalled"]
        return ", ".join(parts)


@dataclass(frozen=True)
class SpeculationStats:
    """How much speculative decoding has gained."""

    draft: str
    shape: str
    """The shape of the latest drafts: "tree", "chain" or "none"."""
    reason: str | None
    """Why the shape is not a tree."""
    passes: int
    """Passes of the model itself, while it decoded with the draft."""
    tokens: int
    """Tokens that those passes gave."""
    guesses: int
    """Draft tokens that those passes checked."""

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
        return f"{text} ({self.shape}: {self.reason})" if self.reason else text


@dataclass(frozen=True)
class NeuronStats:
    """The work saved in the passes that skipped neurons. A prompt skips none."""

    active_share: float
    recall: float | None
    """The share of the neurons that mattered which their gates let pass, on calibration's text.
    None without a sparsity."""
    dense_bytes: int
    """Bytes that the feed-forward blocks would have multiplied without skipping."""
    used_bytes: int
    """Bytes that they did multiply."""

    def __str__(self) -> str:
        recall = "" if self.recall is None else f", recall {self.recall:.1%}"
        fewer = self.dense_bytes / self.used_bytes if self.used_bytes else 1
        return f"{self.active_share:.0%} active{recall}, {fewer:.2f}x fewer feed-forward bytes"


@dataclass(frozen=True)
class Stats:
    """A model's counters since it was loaded, and where its memory is now."""

    budget_bytes: int
    """The budget for RAM."""
    peak_bytes: int
    """The most of that budget that has been assigned at once."""
    weight_bytes: int
    resident_bytes: int
    """Weights that are in RAM."""
    passes: int
    bytes_read: int
    """Bytes read from the drive, loading included."""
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
    """GPU launches of graphs and of matmuls with weights. Other kernels are not counted."""
    syncs: int = 0
    """Times that a matmul made the host wait for the GPU."""
    sync_seconds: float = 0
    experts: ExpertStats | None = None
    """None unless the model is a mixture. The figures above include its experts."""
    bytes_written: int = 0
    """Bytes of training state and checkpoints that were written."""
    scratch_bytes: int = 0
    fusion: FusionStats | None = None
    """None unless the model generates."""
    attention_seconds: float = 0
    """Attention's time in fused steps on the CPU. `kernel_seconds` does not include it."""
    speculation: SpeculationStats | None = None
    """None without a draft. The draft's bytes are in the peaks, and in no other figure."""
    neurons: NeuronStats | None = None
    """None unless a profile lets neurons be skipped."""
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
