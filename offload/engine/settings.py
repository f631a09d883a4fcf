"""What loading has decided about how a model runs."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from offload.config import Options
from offload.kv_cache.mode import KvCacheMode
from offload.memory.paging.stripes import Scratch


@dataclass(frozen=True)
class RunSettings:
    """The engine's view of the options, and of the checkpoint that they were applied to."""

    options: Options
    scratch: Scratch
    kv_cache_mode: KvCacheMode = field(default_factory=KvCacheMode)
    trainable: frozenset[str] = frozenset()  # the parameters that transformers would train
    pages_writes: bool = False  # Otherwise a weight that is written to stays in memory.
    stored_dtype: torch.dtype | None = None  # given if the model's dtype was chosen only for speed
    # Its path, or None for one in the cache folder, and the experts' fingerprint.
    expert_profile: tuple[Path | None, str] | None = None
    is_draft: bool = False
    first_pass_seconds: float = 0  # Loading returns when its reads would end within this time.
