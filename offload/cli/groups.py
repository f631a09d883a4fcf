"""The flags with which a model is opened, in groups that the verbs take whole."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offload.base import tracing
from offload.base.collector import without_collection
from offload.base.sizes import ProcessSize
from offload.cli import flags

if TYPE_CHECKING:
    from offload.loading.loader import Loader


@dataclass
class Group:
    def keywords(self) -> dict[str, Any]:
        """As `offload.load` takes them."""
        return dict(vars(self))


@dataclass
class SourceFlags(Group):
    config: flags.Config = None
    revision: flags.Revision = None
    trust_remote_code: flags.TrustRemoteCode = False


@dataclass
class ArithmeticFlags(SourceFlags):
    dtype: flags.Dtype = "auto"
    threads: flags.Threads = None


@dataclass
class PlacementFlags(ArithmeticFlags):
    ram: flags.Ram = None
    gpu: flags.Gpu = None
    cxl: flags.Cxl = None
    cxl_nodes: flags.CxlNodes = None
    mirror: flags.Mirror = None
    scratch: flags.Scratch = None
    device: flags.Device = "auto"

    def __post_init__(self) -> None:
        for name in ("ram", "gpu", "cxl"):
            flags.check_size(getattr(self, name), f"--{name}")
        flags.parse_nodes(self.cxl_nodes)

    def keywords(self) -> dict[str, Any]:
        return super().keywords() | {"cxl_nodes": flags.parse_nodes(self.cxl_nodes)}


@dataclass
class DecodingFlags(ArithmeticFlags):
    kv_cache: flags.KvCache = None
    quantize: flags.Quantize = None
    draft: flags.Draft = None
    profile: flags.Profile = None
    sparsity: flags.Sparsity = None
    expert_profile: flags.ExpertProfile = None
    fuse: flags.Fuse = True


@dataclass
class ModelFlags(DecodingFlags, PlacementFlags):
    ctx_size: flags.CtxSize = None


def open_model(model: str, ram: str | None = None, **keywords: Any) -> "Loader":
    with without_collection():  # it would take a fifth of the imports' time
        from offload.loading.loader import Loader

    return Loader(model, ram=ProcessSize(ram), **keywords)


def tracing_to(path: Path | None) -> AbstractContextManager[object]:
    return tracing.trace(path) if path else nullcontext()


def with_groups(verb: Callable[..., None]) -> Callable[..., None]:
    """Gives a verb the fields of each dataclass that it takes, as flags."""
    own = inspect.signature(verb).parameters.values()
    groups: dict[str, Any] = {
        each.name: each.annotation for each in own if is_dataclass(each.annotation)
    }
    fields = {name: inspect.signature(kind).parameters for name, kind in groups.items()}

    @functools.wraps(verb)
    def command(**given: Any) -> None:
        for name, kind in groups.items():
            given[name] = kind(**{flag: given.pop(flag) for flag in fields[name]})
        verb(**given)

    listed = [flag for each in own for flag in fields.get(each.name, {"": each}).values()]
    listed = [each.replace(kind=each.KEYWORD_ONLY) for each in listed]
    vars(command)["__signature__"] = inspect.Signature(listed)
    command.__annotations__ = {each.name: each.annotation for each in listed}
    return command
