"""Takes over TRL's scoring of tokens for an offloaded head.

TRL's own code copies 32,768 rows of the head at a time, and makes the head's gradient whole.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from packaging.version import Version

from offload.base.errors import OffloadError
from offload.integrations.patching import Forward, replace_while_alive
from offload.integrations.private import require

UTILITIES = "trl.trainer.utils"
_LOSS = "_ChunkedLogProbFunction"
_REQUIRED_FROM = Version("1.20")  # Earlier versions may do without what offload patches.
_OPERANDS = ("hidden", "weight", "bias", "targets")
_TAKEN = (*_OPERANDS, "logit_scale", "final_logit_softcapping", "temperature", "outputs")
_LEFT_TO_TRL = ("support_ids", "score_ids")


class HeadCall(NamedTuple):
    """Tokens to score. A logit is scaled, then soft-capped, then divided by the temperature."""

    hidden: torch.Tensor  # a row for each token
    weight: torch.Tensor
    bias: torch.Tensor | None
    targets: torch.Tensor
    scale: float
    softcap: float | None
    temperature: float
    wanted: tuple[str, ...]  # the names of the scores, besides `log_probs`


class TokenScores(NamedTuple):
    """One number for each token, by TRL's names and in its order. Those not wanted are None."""

    log_probs: Any  # of the targets
    entropy: Any
    log_sum_sq_probs: Any
    mean_logits: Any
    is_top1: Any  # whether the target is the likeliest token


class Scorer(NamedTuple):
    """Both functions return None for a head that is not offloaded."""

    score: Callable[[HeadCall], TokenScores | None]
    # For a call that is left to TRL: takes the weight and the hidden states, and returns how many
    # rows of the weight may be taken at a time.
    rows_for_trl: Callable[[torch.Tensor, torch.Tensor], int | None]


def take_over_trl_loss(holder: object, scorer: Scorer) -> None:
    """Lasts while `holder` is alive. Without TRL, it does nothing."""
    if (utilities := sys.modules.get(UTILITIES)) and should_have(utilities, _LOSS):
        function = require(utilities, _LOSS)
        signature = inspect.signature(partial(function.forward, None))
        replace_while_alive(holder, function, "apply", partial(_apply, scorer, signature))


def should_have(module: ModuleType, name: str) -> bool:
    """Whether this module of TRL has the name, or is of a version that is known to need it."""
    return Version(sys.modules["trl"].__version__) >= _REQUIRED_FROM or hasattr(module, name)


def _apply(scorer: Scorer, signature: inspect.Signature, apply: Forward, *args: Any) -> Any:
    call = signature.bind(*args)
    call.apply_defaults()
    given = call.arguments
    if _is_known(given) and (scores := scorer.score(HeadCall(*(given[e] for e in _TAKEN)))):
        return *scores, None
    if rows := scorer.rows_for_trl(args[1], args[0]):
        if "chunk_size" not in given:
            raise OffloadError(
                "offload needs the chunk_size of TRL's loss, which trl "
                f"{sys.modules['trl'].__version__} does not have. Install another version."
            )
        given["chunk_size"] = rows
    return apply(*call.args)


def _is_known(given: dict[str, Any]) -> bool:
    """Whether the function has the arguments that offload knows, and asks only for its scores."""
    if given.keys() != {*_TAKEN, *_LEFT_TO_TRL, "chunk_size"}:
        return False
    is_plain = all(given[name] is None for name in _LEFT_TO_TRL)
    return is_plain and set(given["outputs"]) <= set(TokenScores._fields)
