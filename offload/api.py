"""The public functions: the one place that wires the parts together."""

import inspect
import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ParamSpec, Protocol, TypeVar, cast, get_type_hints, overload

import torch
from transformers import PreTrainedModel

from offload.base.errors import UsageError
from offload.base.tracing import trace
from offload.config import DECLARED, Options, PathName
from offload.decoding.rollouts import around_rollouts
from offload.decoding.speculation.speculator import make_speculator
from offload.engine.runtime import find_runtimes, runtime_of
from offload.engine.stats import Stats
from offload.hybrid.planning.plan import Plan
from offload.loading.inspection import inspect_model, read_tokenizer
from offload.loading.loader import load_model
from offload.loading.planning import LoadPlan, Purpose, plan_load
from offload.loading.wrapping.wrapper import wrap_module
from offload.machine.description import read_machine
from offload.training.adapters import read_adapter_config
from offload.training.checkpoint.checkpoints import Checkpoints
from offload.training.lora_loading import load_only_adapter
from offload.training.optimizers.adamw import AdamW, AdamW8bit
from offload.training.optimizers.low_rank import APOLLO, GaLore
from offload.training.optimizers.zeroth_order import ZerothOrder
from offload.training.runner import TrainingRunner, allow_training
from offload.training.trainer_support import support_trl

__all__ = [
    "APOLLO",
    "AdamW",
    "AdamW8bit",
    "Checkpoints",
    "GaLore",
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

Module = TypeVar("Module", bound=torch.nn.Module)
Result = TypeVar("Result", covariant=True)
Keywords = ParamSpec("Keywords")

_FOR_WRAP = [name for name, option in DECLARED.items() if option.for_wrap]


class _TakesOptions(Protocol[Keywords, Result]):
    """Shows type checkers the options. Any other keyword may be a setting of the model's config."""

    @overload
    def __call__(self, model: PathName, *_: Keywords.args, **given: Keywords.kwargs) -> Result: ...
    @overload
    def __call__(self, model: PathName, **given: Any) -> Result: ...


def _show_options(function: Any, names: Iterable[str], has_others: bool) -> None:
    """Lists these options in the signature and the help of a function that takes `**keywords`."""
    signature, types = inspect.signature(function), get_type_hints(Options, None, {"torch": torch})
    *parameters, keywords = signature.parameters.values()
    entries = []
    for name in names:
        option, kind = DECLARED[name], inspect.Parameter.KEYWORD_ONLY
        parameters.append(
            inspect.Parameter(name, kind, default=option.default, annotation=types[name])
        )
        entries.append(f"{name}: {option.help}")
    if has_others:
        parameters.append(keywords)
        entries.append("**keywords: Settings of the model's config.")
    function.__signature__ = signature.replace(parameters=parameters)
    lines = [
        textwrap.fill(each, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for each in entries
    ]
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Args:", *lines])


def _takes(
    _: Callable[Keywords, Options],
) -> Callable[[Callable[..., Result]], _TakesOptions[Keywords, Result]]:
    def decorate(function: Callable[..., Result]) -> _TakesOptions[Keywords, Result]:
        _show_options(function, DECLARED, has_others=True)
        return cast(_TakesOptions[Keywords, Result], function)

    return decorate


def _read_keywords(keywords: dict[str, Any]) -> Options:
    if "machine" in keywords:
        raise UsageError("Only offload.plan takes `machine`.")
    options = Options.from_keywords(keywords)
    if isinstance(options.adapter, Mapping):
        raise UsageError("adapter must be a folder or a Hub id. `offload serve` takes several.")
    if options.train and options.adapter:
        raise UsageError("To train an adapter further, use PEFT's PeftModel.from_pretrained.")
    return options


@_takes(Options)
def load(model: PathName, **keywords: Any) -> PreTrainedModel:
    """Opens a checkpoint in place, as a model of its own transformers class.

    `model` is a Hub id, a folder, a GGUF file, or "org/repo-GGUF:Q4_K_M".
    """
    inspection = inspect_model(model, _read_keywords(keywords))
    if inspection.adapter:
        read_adapter_config(inspection.adapter)
    return cast(PreTrainedModel, start(plan_load(inspection, Purpose.LOAD_AT_ONCE)))


def start(load_plan: LoadPlan) -> Any:
    """Loads a planned model with all that `load` gives it: training, its draft and its adapter."""
    model = load_model(load_plan, TrainingRunner, make_speculator)
    allow_training(model)
    support_trl(model, around_rollouts)
    if load_plan.inspection.adapter:
        load_only_adapter(model, load_plan.inspection)
    return model


@_takes(Options)
def load_tokenizer(model: PathName, **keywords: Any) -> Any:
    """Returns the tokenizer of what `load` opens with these arguments. A GGUF's is built from the
    file, and an `adapter` that has a tokenizer or a chat template gives its own."""
    return read_tokenizer(model, Options.from_keywords(keywords))


@_takes(Options)
def plan(model: PathName, *, machine: PathName | None = None, **keywords: Any) -> Plan:
    """Returns what `load` would do with these arguments, from the checkpoint's headers alone.

    `machine` is another one to plan for: a file from `offload probe --save`, or a card's name.
    """
    described = None if machine is None else read_machine(machine)
    inspection = inspect_model(model, _read_keywords(keywords), described)
    return plan_load(inspection, Purpose.SHOW).report()


def wrap(module: Module, **keywords: Any) -> Module:
    """Brings a module that is already built under a budget, in place, and returns it.

    Its matrices move to a nameless file in `scratch` (by default offload's cache folder), which
    disappears with the module. All of its parameters are frozen, and the matrices are new objects,
    so make an optimizer afterwards: the step of an earlier one raises.

    Unlike `load`, it uses a GPU only when asked to. With `gpu` the GPU helps with the matmuls; with
    `device` the module moves there, so its code must make no tensors on the CPU.
    """
    if unknown := [name for name in keywords if name not in _FOR_WRAP]:
        raise TypeError(f"wrap() got an unexpected keyword argument {unknown[0]!r}")
    wrap_module(module, Options(**keywords))
    return module


_show_options(wrap, _FOR_WRAP, has_others=False)


def stats(model: torch.nn.Module) -> Stats:
    """Returns the bytes moved, hit rate, stalls and peaks of a model from `load` or `wrap`."""
    return runtime_of(model).stats()


def close(model: torch.nn.Module) -> None:
    """Frees the model's weights and files now, rather than when it is garbage collected."""
    for runtime in find_runtimes(model) or [runtime_of(model)]:
        runtime.close()
