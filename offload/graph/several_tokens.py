"""What a prompt and a chain of draft tokens have in common: both run one token's recording for
several tokens of a sequence."""

from typing import Any

import torch

from offload.graph.arguments import split
from offload.graph.steps import (
    AddLora,
    Along,
    Append,
    Attend,
    ByHead,
    Collect,
    Experts,
    LookUp,
    Map,
    Matmul,
    Recording,
    Recur,
    Step,
    UnfusableError,
    Value,
)
from offload.integrations.keywords import TOKEN_AXES
from offload.kernels.recurrent import Kind

CHECKED_TOKENS = 3
# How many of each kind's first inputs have a token's values. The others are parameters.
BY_TOKEN = {Kind.CONVOLUTION: 1, Kind.DELTA_RULE: 5, Kind.STATE_SPACE: 4, Kind.GATED_NORM: 2}

_WITH_WEIGHTS = (Matmul, AddLora, ByHead, LookUp, Experts, Collect)
_KNOWN_STEPS = (Map, Along, Append, Attend, Recur, *_WITH_WEIGHTS)


def counts_tokens(step: Step) -> bool:
    """Whether the step adds a fixed number to an integer in the cache."""
    if type(step) is not Map or step.function != "add":
        return False
    (out,), (x, number) = step.outs, step.ins
    is_counter = out.buffer.state is not None and not out.dtype.is_floating_point
    return is_counter and x == out and type(number) is int


def require_tokens_apart(recording: Recording) -> None:
    """Raises UnfusableError unless the tokens meet only in attention and in recurrences."""
    for step in recording.steps:
        if type(step) not in _KNOWN_STEPS:
            raise UnfusableError("one of its steps is only for decoding")
        if type(step) is Recur:
            held = step.ins[-1]
            is_known = step.states == ([held.buffer.state] * 2 if held else [])
        else:
            is_known = not step.states or counts_tokens(step)
        if not is_known:
            raise UnfusableError("it works on its states outside offload's recurrences")
    results = [each for each in recording.outputs if isinstance(each, Value)]
    if len(results) != 1 or results[0].shape[:-1] != (1, 1) or not results[0].buffer.is_in_arena:
        raise UnfusableError("it gives more than logits")
    if any(value.shape[:2] != (1, 1) for _, value in recording.taps):
        raise UnfusableError("its hidden states are not by token")


def require_no_padding(given: dict[str, Any]) -> None:
    if (mask := given.get("attention_mask")) is not None and not bool(mask.all()):
        raise UnfusableError("it is padded")


def token_count(given: dict[str, Any]) -> int:
    name = next(each for each in TOKEN_AXES if given.get(each) is not None)
    return int(given[name].shape[TOKEN_AXES[name]])


def kept_count(given: dict[str, Any]) -> int:
    """Returns how many tokens get logits. Any indices are those of the last ones."""
    count, kept = token_count(given), given.get("logits_to_keep", 0)
    return len(kept) if torch.is_tensor(kept) else min(kept or count, count)


def described(given: dict[str, Any], count: int, kept: int = 1) -> tuple[Any, list[Any]]:
    """Returns the description and the leaves of the call for only its first `count` tokens. For
    one, those are as `Block` finds them in a decoding step."""
    part, leaves = dict(sorted(given.items())), list[Any]()
    for name, axis in TOKEN_AXES.items():
        if given.get(name) is not None:
            part[name] = given[name].narrow(axis, 0, count)
    if (mask := given.get("attention_mask")) is not None:
        part["attention_mask"] = mask[:, : mask.shape[1] - token_count(given) + count]
    if "logits_to_keep" in given:
        part["logits_to_keep"] = kept
    return split(({}, part), "", leaves), leaves
