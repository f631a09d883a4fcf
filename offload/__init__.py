"""Run and fine-tune Hugging Face models that do not fit in memory."""

import sys as _sys
from typing import TYPE_CHECKING, Any

from offload.base.compiled_matmuls import keep_few_compiled_matmuls as _keep_few_compiled_matmuls
from offload.base.errors import BudgetError, CheckpointError, OffloadError
from offload.base.platforms import require_supported_platform as _require_supported_platform

if TYPE_CHECKING:
    from offload.api import (
        APOLLO,
        AdamW,
        AdamW8bit,
        Checkpoints,
        GaLore,
        Plan,
        Stats,
        ZerothOrder,
        close,
        load,
        load_tokenizer,
        plan,
        stats,
        trace,
        wrap,
    )

__all__ = [
    "APOLLO",
    "AdamW",
    "AdamW8bit",
    "BudgetError",
    "CheckpointError",
    "Checkpoints",
    "GaLore",
    "OffloadError",
    "Plan",
    "Stats",
    "ZerothOrder",
    "close",
    "load",
    "load_tokenizer",
    "plan",
    "stats",
    "trace",
    "wrap",
]

_keep_few_compiled_matmuls()


def __getattr__(name: str) -> Any:
    # The API brings in torch and transformers, which take seconds to import.
    if name not in __all__:
        raise AttributeError(f"module 'offload' has no attribute {name!r}")
    _require_supported_platform()
    if "offload.api" not in _sys.modules:
        _import_api()
    from offload import api

    return getattr(api, name)


def _import_api() -> None:
    from offload.base.collector import making_lasting_objects
    from offload.integrations.import_table import remembering_scans

    with making_lasting_objects(), remembering_scans():
        import offload.api  # noqa: F401


def __dir__() -> list[str]:
    return __all__
