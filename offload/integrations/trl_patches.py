"""Patches of TRL, which is not imported unless the user has done so.

Its trainers call a few helper functions to load a reference model, to hash a model and to sample
from one. Those are replaced when a Trainer is given an offloaded model, for that model alone.
"""

import hashlib
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from offload.base.errors import UsageError
from offload.integrations.attention_names import attention_name
from offload.integrations.late_imports import when_imported
from offload.integrations.patching import (
    Around,
    Forward,
    replace_while_alive,
    surround_while_alive,
    surrounded,
    with_forwards,
)
from offload.integrations.private import require
from offload.integrations.trl_loss import UTILITIES, Scorer, should_have, take_over_trl_loss

_HARMLESS_KEYWORDS = ("trust_remote_code", "device_map")


class Support(NamedTuple):
    """What the higher layers do for TRL. None of these holds a model."""

    is_loaded: Callable[[nn.Module], bool]  # whether this very module came from `offload.load`
    reference_of: Callable[[Any], Any]
    slices_of: Callable[[torch.Tensor], Iterator[memoryview]]
    scorer: Scorer
    around_rollouts: Around  # stands around `generate`


class _ModelName(str):
    """The name of a trainer's model, which remembers the model. A copy is a plain string."""

    model: "weakref.ref[Any]"

    def __reduce__(self) -> Any:
        return str, (str(self),)


_holders = weakref.WeakKeyDictionary[Any, Support]()
_trained = weakref.WeakKeyDictionary[Any, Support]()  # the models that a Trainer has been given


def support_trainers(holder: object, support: Support) -> None:
    """Patches TRL for each Trainer that gets an offloaded model while `holder` is alive."""
    _holders[holder] = support
    when_imported("transformers.trainer", _watch_trainers)


def _watch_trainers(module: ModuleType) -> None:
    for holder, support in list(_holders.items()):
        around = partial(_start_trainer, support)
        surround_while_alive(holder, require(module, "Trainer"), "__init__", around)


def _start_trainer(support: Support, trainer: Any, start: Forward, args: Any, kwargs: Any) -> None:
    """TRL's trainers load their reference just after Trainer's own `__init__`."""
    start(*args, **kwargs)
    for model in filter(support.is_loaded, trainer.model.modules()):
        _trained[model] = support
        take_over_trl_loss(model, support.scorer)
        _replace_helper(model, UTILITIES, "get_config_model_id", _name_of)
        _replace_helper(model, UTILITIES, "create_model_from_path", _load_reference)
        _replace_helper(model, UTILITIES, "hash_module", _hash)
        _replace_helper(model, "trl.models.utils", "unwrap_model_for_generation", _for_rollouts)


def _replace_helper(holder: object, home: str, name: str, replacement: Forward) -> None:
    """Replaces a function in its own module, and in each of TRL's that has imported it."""
    if not ((module := sys.modules.get(home)) and should_have(module, name)):
        return
    original = inspect.unwrap(require(module, name))
    for path, each in sys.modules.copy().items():
        found = vars(each).get(name) if path.startswith("trl.") and each else None
        if found and inspect.unwrap(found) is original:
            replace_while_alive(holder, each, name, replacement)


def _trained_in(module: Any) -> Any:
    """Returns the offloaded model of a Trainer that this is or wraps, or None."""
    return next((each for each in module.modules() if each in _trained), None)


def _name_of(get_name: Forward, config: Any) -> str:
    name = get_name(config)
    for model in _trained:
        if model.config is config:
            name = _ModelName(name)
            name.model = weakref.ref(model)
    return name


def _load_reference(load: Forward, model_id: Any, *args: Any, **keywords: Any) -> Any:
    """Only a name that TRL took from the trained model means that model's reference."""
    if not (isinstance(model_id, _ModelName) and (model := model_id.model())):
        return load(model_id, *args, **keywords)
    own = {"dtype": model.dtype, "attn_implementation": attention_name(model.config)}
    for name, value in keywords.items():
        is_own = str(value).removeprefix("torch.") == str(own.get(name)).removeprefix("torch.")
        if not (is_own or name in _HARMLESS_KEYWORDS):
            raise UsageError(
                f"The reference is {model_id} as offload.load opened it, so it cannot have "
                f"{name}={value!r}. Give that to offload.load, and not in model_init_kwargs."
            )
    return _trained[model].reference_of(model)


def _hash(hash_whole: Forward, module: nn.Module) -> str:
    """TRL would hold each tensor twice. The digest only names a cache of the reference's scores."""
    support = next(iter(_trained.values()), None)
    if not (support and any(map(support.is_loaded, module.modules()))):
        return str(hash_whole(module))
    digest = hashlib.sha256()
    for _, tensor in sorted(module.state_dict().items()):
        digest.update(str(tensor.dtype).encode())
        for part in support.slices_of(tensor):
            digest.update(part)
    return digest.hexdigest()


@contextmanager
def _for_rollouts(unwrap: Forward, *args: Any, **kwargs: Any) -> Iterator[Any]:
    with unwrap(*args, **kwargs) as unwrapped:
        if (model := _trained_in(unwrapped)) is None:
            yield unwrapped
            return
        # For mixed precision, accelerate has put autocast around the forward, under which offload's
        # own kernels do not run. The model's own dtype is at least as exact.
        forward = vars(model).get("_original_forward", model.forward)
        with (
            with_forwards({model: forward}),
            surrounded(model, "generate", _trained[model].around_rollouts),
        ):
            yield unwrapped
