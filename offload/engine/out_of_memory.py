"""Repeats a call in which the GPU ran out of memory, after weights have made way."""

from collections.abc import Callable
from typing import Any

from offload.base.errors import BudgetError
from offload.base.sizes import format_size
from offload.devices.registry import is_out_of_memory
from offload.memory.gpu.vram_governor import VramGovernor


def retrying(vram: VramGovernor, run: Callable[[], Any], take_back: Callable[[], bool]) -> Any:
    """Returns `run()`. `take_back` undoes what a failed run did, and says whether it could."""
    while True:
        try:
            return run()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        # Out here, the failed run's tensors are freed.
        can_repeat, has_shrunk = take_back(), vram.retreat()
        if not (has_shrunk and can_repeat):
            gpu = vram.tier.gpu
            hint = "Weights have made way, so call it again" if has_shrunk else "Shorten the input"
            raise BudgetError(
                f"{gpu.name} ran out of memory, and has {format_size(gpu.memory()[1])} free. "
                f"{hint}, or close other programs that use it. The model is still usable."
            )
