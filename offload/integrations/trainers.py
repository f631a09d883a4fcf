"""Patches of transformers' Trainer and of TRL. Neither is imported unless the user has done so."""

import inspect
import sys
import weakref
from typing import Any

from packaging.version import Version
from torch import nn

from offload.base.errors import OffloadError
from offload.integrations.patching import Around, Forward, set_forward, surround_while_alive
from offload.integrations.private import require

_TRL_LOSS = "_ChunkedLogProbFunction"
_TRL_LOSS_REQUIRED_FROM = Version("1.20")  # Earlier versions may compute their loss without it.
_loss_rows = weakref.WeakKeyDictionary[nn.Module, int]()  # by output head


def surround_optimizer_loading(holder: object, around: Around) -> None:
    """Puts `around` around a Trainer's reading of `optimizer.pt`, while `holder` is alive."""
    if module := sys.modules.get("transformers.trainer"):
        trainer = require(module, "Trainer")
        surround_while_alive(holder, trainer, "_load_optimizer_and_scheduler", around)


def drop_wrappers_of_forward(model: nn.Module) -> None:
    """Leaves the class's own forward, without what accelerate and TRL have put around it."""
    set_forward(model, None)
    vars(model).pop("_original_forward", None)


def adapts_by_position(model: Any) -> bool:
    """Whether PEFT gives it a learned prompt, or an adapter that starts within the text."""
    if "prepare_inputs_for_generation" not in vars(model):  # PEFT puts its own there.
        return False
    wrapper = getattr(model.prepare_inputs_for_generation, "__self__", model)
    configs = getattr(wrapper, "peft_config", {}).values()
    return any(e.is_prompt_learning or getattr(e, "alora_invocation_tokens", None) for e in configs)


def narrow_trl_loss(head: nn.Module, rows: int) -> None:
    """Makes TRL's loss take `rows` rows of this output head at a time, and not 32,768."""
    if not (utilities := sys.modules.get("trl.trainer.utils")):
        return
    is_required = Version(sys.modules["trl"].__version__) >= _TRL_LOSS_REQUIRED_FROM
    if is_required or hasattr(utilities, _TRL_LOSS):
        _loss_rows[head] = rows
        surround_while_alive(head, require(utilities, _TRL_LOSS), "forward", _narrowed)


def _narrowed(_: Any, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = inspect.signature(forward).bind(*args, **kwargs)
    for head, rows in _loss_rows.items():
        if any(each is head.weight for each in call.args):
            if "chunk_size" not in call.arguments:
                raise OffloadError(
                    "offload needs the chunk_size of TRL's loss, which trl "
                    f"{sys.modules['trl'].__version__} does not have. Install another version."
                )
            call.arguments["chunk_size"] = rows
    return forward(*call.args, **call.kwargs)
