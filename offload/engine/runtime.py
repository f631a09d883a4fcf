"""A loaded model's runtime: starting it, finding it from the model, and closing it."""

import logging
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from offload.base.errors import UsageError
from offload.engine.counters import collect_stats
from offload.engine.methods import flatten_inputs_of_plain_head, replace_methods
from offload.engine.parts import Parts, fill
from offload.engine.precision import note_stored_precision
from offload.engine.runner import ModelRunner, Speculation, Training
from offload.engine.settings import RunSettings
from offload.engine.stats import Stats
from offload.experts.profile import Profile
from offload.layers.recurrent import OwnRecurrence
from offload.tensor.context import TensorContext

_ATTRIBUTE = "_offload_runtime"
_runtimes: "weakref.WeakSet[Runtime]" = weakref.WeakSet()


class Extensions(NamedTuple):
    """Makes, from a model and its parts, the handlers that higher layers add to its passes."""

    training: Callable[[Any, Parts], Training] | None = None
    speculation: Callable[[Any, Parts], Speculation] | None = None


@dataclass(eq=False, repr=False)
class Runtime:
    """All that offload adds to a model. It never refers to the model, so both go together."""

    parts: Parts
    settings: RunSettings
    runner: ModelRunner
    draft: "Runtime | None"  # It is closed with this runtime.
    origin: object  # loading's record of the checkpoint, if there was one
    savers: Sequence[Callable[[], object]] = ()  # Each runs once: at close, collection or exit.

    def stats(self) -> Stats:
        fusers, speculation = self.runner.fusers, self.runner.speculation
        fusion = fusers.stats() if fusers else None
        return collect_stats(self.parts, fusion, speculation.stats() if speculation else None)

    def close(self) -> None:
        _runtimes.discard(self)
        for save in self.savers:
            save()
        if self.draft:
            self.draft.close()
        if self.runner.fusers:
            self.runner.fusers.close()
        self.parts.governor.close()
        for file in self.parts.files:
            file.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Runtime":
        return self  # A copy of the model shares its weights and its budget.

    def __reduce__(self) -> Any:
        raise UsageError("An offloaded model cannot be pickled. Use save_pretrained.")


def start_runtime(
    model: Any,
    parts: Parts,
    settings: RunSettings,
    extensions: Extensions,
    draft: Runtime | None = None,
    origin: object = None,
) -> None:
    """Replaces the model's methods, and reads the weights that stay in memory."""
    training = extensions.training(model, parts) if extensions.training else None
    speculation = extensions.speculation(model, parts) if extensions.speculation else None
    runner = ModelRunner(model, parts, settings, training, speculation)
    runner.install(model)
    OwnRecurrence(parts.context.isa).install(model)
    flatten_inputs_of_plain_head(model)
    if parts.neurons:
        parts.neurons.take_over(model)
    replace_methods(model, parts, settings.stored_dtype, settings.options.fuse)
    note_stored_precision(model, settings.stored_dtype)
    savers: list[Callable[[], object]] = [runner.monitor.observed.report]
    if settings.expert_profile:
        path, fingerprint = settings.expert_profile
        if parts.mixture:
            profile = Profile(path, parts.expert_layers, parts.mixture.usage, fingerprint)
            savers.insert(0, profile.save)
        else:
            message = f"{parts.needs.name} has no experts to keep in {path}."
            logging.getLogger("offload").warning(message)
    runtime = Runtime(parts, settings, runner, draft, origin)
    runtime.savers = [weakref.finalize(runtime, each) for each in savers]
    setattr(model, _ATTRIBUTE, runtime)
    _runtimes.add(runtime)
    fill(parts, settings.options.train, settings.first_pass_seconds)
    runner.monitor.note_reads()


def find_runtimes(model: Any) -> list[Runtime]:
    """Returns those of the model and of its submodules, so that wrappers such as PEFT's work."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    return [vars(each)[_ATTRIBUTE] for each in modules if _ATTRIBUTE in vars(each)]


def runtime_of(model: Any) -> Runtime:
    """Returns the model's runtime, or that of its first offloaded submodule."""
    if own := getattr(model, "__dict__", {}).get(_ATTRIBUTE):
        return own
    if not (runtimes := find_runtimes(model)):
        raise UsageError(f"This {type(model).__name__} is not from offload.load or offload.wrap.")
    return runtimes[0]


def open_runtime_with(context: TensorContext) -> Runtime | None:
    """Returns the runtime whose tensors have this context, unless it has been closed."""
    return next((each for each in open_runtimes() if each.parts.context is context), None)


def open_runtimes() -> list[Runtime]:
    return list(_runtimes)
