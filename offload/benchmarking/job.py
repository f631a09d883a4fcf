"""What one timed run is asked to do, and what it reports."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Job:
    """One engine's timed run, as a worker process gets it."""

    engine: str
    model: str  # a local folder, or a GGUF file
    prompt: list[int]  # the tokens that prefill is timed on
    context: int  # decoding starts after this much of the prompt
    new_tokens: int
    ram: str | None
    dtype: str
    threads: int
    trust_remote_code: bool = False
    gpu: str | None = None  # a budget; None is the CPU only
    most_seconds: float | None = None  # ends a slow engine's decoding early
    samples: bool = False  # for random weights, whose greedy answer would repeat one routing
    options: dict[str, Any] = field(default_factory=dict)  # load options, which only offload takes
    trace: str | None = None  # a file, for a further answer that is not timed


@dataclass(frozen=True)
class Measurement:
    """The speeds and peaks of one timed run."""

    prefill_tokens_per_second: float
    first_token_seconds: float
    tokens_per_second: float
    peak_rss_bytes: float
    peak_vram_bytes: float | None = None  # the most that torch reserved
    busy_cores: float | None = None  # the cores that other programs took, on average
    # Only offload reports these. They describe decoding, measured in turn with each limit.
    predicted_tokens_per_second: float | None = None
    kernel_bytes_per_second: float | None = None
    ram_limit_bytes_per_second: float | None = None
    drive_bytes_per_second: float | None = None
    drive_limit_bytes_per_second: float | None = None
    share_of_limit: float | None = None
    # These describe a mixture's experts, in the timed decoding.
    vram_hit_rate: float | None = None
    ram_hit_rate: float | None = None
    prefetch_precision: float | None = None
    stalled_share: float | None = None
    # The fields of `bounds.Use`, also in the timed decoding.
    drive_share: float | None = None
    link_share: float | None = None
    gpu_share: float | None = None
    cpu_share: float | None = None
    host_share: float | None = None
    cpu_share_of_ram_rate: float | None = None
    limit_tokens_per_second: float | None = None
