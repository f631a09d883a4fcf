"""An open model: its memory, and the methods that are replaced on it."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from huggingface_hub.utils import tqdm
from transformers import PreTrainedModel

from offload.base.errors import UsageError
from offload.hybrid.planner import Needs
from offload.memory.budget import Budget
from offload.memory.cyclic import CyclicStream
from offload.memory.governor import Governor
from offload.models.footprint import Footprint
from offload.models.passes import Passes
from offload.models.saving import save_pretrained
from offload.models.store import Store
from offload.models.survey import Survey
from offload.models.workspace import Workspace
from offload.storage.files import LocalFile

_ATTRIBUTE = "_offload_runtime"
_runtimes: "weakref.WeakSet[Runtime]" = weakref.WeakSet()


@dataclass(frozen=True)
class Stats:
    """A model's counters since it was loaded, and where its memory is now."""

    budget_bytes: int
    peak_bytes: int
    """The most of the budget that has been assigned at once."""
    weight_bytes: int
    resident_bytes: int
    passes: int
    bytes_read: int
    """From the drive, loading included."""
    read_seconds: float
    """The time for which any read was in flight."""
    stall_seconds: float
    """The time for which computing waited for the drive."""
    hit_rate: float
    """The share of the weight bytes used that were resident."""
    kernel_bytes: int
    kernel_seconds: float
    kernels: str
    direct_io: bool


class Runtime:
    """Belongs to the model and never refers to it, so that it goes when the model does."""

    def __init__(
        self,
        store: Store,
        survey: Survey,
        footprint: Footprint,
        needs: Needs,
        budget: Budget,
        files: list[LocalFile],
    ) -> None:
        self.needs = needs
        self._store, self._footprint, self._files = store, footprint, files
        survey.link()
        self._stream = CyclicStream(survey.units, budget.ceiling)
        self._governor = Governor(self._stream, budget, needs.overhead)
        store.start(self._governor, Workspace(self._governor, footprint))
        _runtimes.add(self)

    def fill(self) -> None:
        """Reads the weights that stay in RAM."""
        self._store.workspace.expect(self.needs.cache_bytes + self.needs.step_bytes)
        bar = tqdm(
            desc="Loading",
            total=self._stream.kept_bytes,
            unit="B",
            unit_scale=True,
            disable=None,
            leave=False,
        )
        with bar:
            self._governor.run(self._stream.fill, bar.update)
        self._stream.residency.stall_seconds = 0

    def attach(self, model: Any, ctx_size: int | None, stored_dtype: torch.dtype | None) -> None:
        """`stored_dtype` is the checkpoint's, if the model's own was chosen only for speed."""
        passes = Passes(model, self._store.workspace, self._footprint, ctx_size)
        passes.install(model)
        store, chosen = self._store, getattr(model, "dtype", None)

        def save(model: Any, *args: Any, **kwargs: Any) -> Any:
            if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
                return type(model).save_pretrained(model, *args, **kwargs)
            dtype = stored_dtype if model.dtype is chosen else None
            return save_pretrained(model, store, dtype, *args, **kwargs)

        def apply(model: Any, convert: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            """Every `.to`, `.half` and `.cuda` ends here, a wrapper's too."""
            if not (probe := convert(torch.empty(0))).is_cpu:
                _refuse_move(probe.device)
            try:
                store.is_converting = True
                return type(model)._apply(model, convert, *args, **kwargs)
            finally:
                store.is_converting = False

        methods: dict[str, Callable[..., Any]] = {"to": _to, "cuda": _cuda, "_apply": apply}
        if isinstance(model, PreTrainedModel):
            methods["save_pretrained"] = save
        for name, method in methods.items():
            setattr(model, name, MethodType(method, model))
        setattr(model, _ATTRIBUTE, self)

    def stats(self) -> Stats:
        stream, store, needs = self._stream, self._store, self.needs
        absent = needs.without_padding(needs.demand.total - stream.kept_bytes)
        return Stats(
            budget_bytes=self._governor.budget.limit,
            peak_bytes=self._governor.peak_bytes,
            weight_bytes=needs.weight_bytes,
            resident_bytes=0 if self._governor.is_closed else needs.weight_bytes - absent,
            passes=store.workspace.passes,
            bytes_read=stream.residency.reader.bytes_read,
            read_seconds=stream.residency.reader.busy_seconds,
            stall_seconds=stream.residency.stall_seconds,
            hit_rate=1 - stream.bytes_missed / max(1, stream.bytes_used),
            kernel_bytes=store.kernel_bytes,
            kernel_seconds=store.kernel_seconds,
            kernels=store.level.name,
            direct_io=all(file.is_direct for file in self._files),
        )

    def close(self) -> None:
        _runtimes.discard(self)
        self._governor.close()
        for file in self._files:
            file.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Runtime":
        return self  # a copy of the model shares its weights and its budget

    def __reduce__(self) -> Any:
        raise UsageError("An offloaded model cannot be pickled. Use save_pretrained.")


def find_runtimes(model: Any) -> list[Runtime]:
    """Also looks inside wrappers, such as PEFT's."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    return [vars(each)[_ATTRIBUTE] for each in modules if _ATTRIBUTE in vars(each)]


def runtimes_of(model: Any) -> list[Runtime]:
    if not (runtimes := find_runtimes(model)):
        raise UsageError(f"This {type(model).__name__} is not from offload.load or offload.wrap.")
    return runtimes


def open_runtimes() -> list[Runtime]:
    return list(_runtimes)


def _to(model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    device = torch._C._nn._parse_to(*args, **kwargs)[0] if not _names_gpu(args, kwargs) else "cuda"
    if device is not None and getattr(device, "type", device) != "cpu":
        _refuse_move(device)
    return type(model).to(model, *args, **kwargs)


def _names_gpu(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return isinstance(kwargs.get("device", args[0] if args else None), int)


def _cuda(model: torch.nn.Module, device: Any = None) -> None:
    _refuse_move("cuda")


def _refuse_move(device: Any) -> None:
    raise UsageError(
        f"An offloaded model cannot move to {device}: that would load all of its weights there. "
        "offload computes on the CPU; leave the model where it is (for a pipeline, device='cpu')."
    )
