"""What `offload.stats` gives."""

from dataclasses import dataclass, replace

from offload.base.sizes import format_size
from offload.graph.stats import FusionStats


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
