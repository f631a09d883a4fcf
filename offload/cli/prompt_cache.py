"""The flags of the prompt cache, and what its entries depend on."""

import hashlib
import json
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from offload.base.errors import UsageError
from offload.base.sizes import parse_size
from offload.cli.answering import AnswerFlags
from offload.cli.output import note

if TYPE_CHECKING:
    from offload.decoding.batching.batcher import Batcher
    from offload.kv_cache.stored.store import PromptCache
    from offload.loading.inspection import Inspection
    from offload.serving.service import Service

_HEADING = "Prompt cache"


@dataclass
class PromptCacheFlags:
    """The flags that keep prompts beyond the process. They are checked before the model loads."""

    prompt_cache: Annotated[
        Path | None,
        Option(metavar="DIR", help="Keep prompts there for later runs.", rich_help_panel=_HEADING),
    ] = None
    prompt_cache_size: Annotated[
        str | None,
        Option(metavar="SIZE", help="Its limit. By default, up to 20GB.", rich_help_panel=_HEADING),
    ] = None
    prefill: Annotated[
        Path | None,
        Option(metavar="FILE", help="Rows to read ahead, for all.", rich_help_panel=_HEADING),
    ] = None

    def __post_init__(self) -> None:
        limit, self._folder = None, None
        if self.prompt_cache_size is not None:
            limit = parse_size(self.prompt_cache_size, "--prompt-cache-size")
            if not (limit and self.prompt_cache):
                raise UsageError("--prompt-cache-size must be above 0, and needs --prompt-cache.")
        if self.prefill and not self.prefill.is_file():
            raise UsageError(f"--prefill: {self.prefill} is not a file.")
        if self.prompt_cache:
            from offload.kv_cache.stored.folder import PromptFolder

            self._folder = PromptFolder(self.prompt_cache, limit)

    def place_for(self, inspection: "Inspection", model: Any) -> "PromptCache | None":
        from offload.kv_cache.stored.store import PromptCache

        return PromptCache(self._folder, identify(inspection, model)) if self._folder else None

    def warm(self, service: "Service", batcher: "Batcher") -> None:
        if self.prefill:
            from offload.serving.prefill import prefill

            rows, counts = prefill(self.prefill, service, batcher), batcher.counts
            note(
                f"Read {rows} prompts of {self.prefill}: {counts.prompt_tokens} tokens, and "
                f"{counts.cached_tokens} more cached."
            )


def identify(inspection: "Inspection", model: Any) -> str:
    """Returns a digest of all that a loaded model's keys and states depend on, but for the tokens.

    That is what a resumed batch must share, which follows from each option's `Effect`, and what
    loading has made of it. Another release may lay a cache out otherwise. A named adapter is in
    its requests' scope instead, so that a change to one leaves the entries of the others usable.
    """
    from offload.cli.batch_origin import origin_of, with_rare_experts
    from offload.loading.base_record import base_of

    base = base_of(model)
    origin = origin_of(inspection, AnswerFlags(), None, {})
    origin = with_rare_experts(origin, base.quantization if base else None)
    unused = {"tokenizer"} if inspection.adapter else {"tokenizer", "adapter"}
    sources = {name: each for name, each in origin.sources.items() if name not in unused}
    releases = [version(each) for each in ("offload", "transformers")]
    parts = sources, origin.settings, inspection.options.config_overrides, model.dtype, releases
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()
