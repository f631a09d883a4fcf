"""When the GPU runs out of memory in a pass: weights make way, and the pass runs again."""

from collections.abc import Callable
from typing import Any

import torch

from offload.base.errors import BudgetError
from offload.base.sizes import format_size
from offload.memory.vram_governor import VramGovernor
from offload.models import kv_cache


def retrying(
    vram: VramGovernor, cache: Any, run: Callable[[], Any], can_repeat: bool = True
) -> Any:
    undo = kv_cache.prepare_undo(cache) if can_repeat else None
    while True:
        try:
            return run()
        except torch.OutOfMemoryError:
            pass  # out here, the failed pass's tensors are freed
        if undo:
            undo()
        has_shrunk = vram.retreat()
        if not (has_shrunk and undo):
            gpu = vram.tier.gpu
            mend = "Weights have made way, so call it again" if has_shrunk else "Shorten the input"
            raise BudgetError(
                f"{gpu.name} ran out of memory, and has {format_size(gpu.memory()[1])} free. "
                f"{mend}, or close other programs that use it. The model is still usable."
            )
