"""Gives commands the flags of the load options, in the groups that they take whole."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_origin

from offload.base import tracing
from offload.base.collector import making_lasting_objects
from offload.cli import flags
from offload.cli.adapters import parse_adapters
from offload.config import DECLARED, Group, Options, PathName

if TYPE_CHECKING:
    from offload.loading.inspection import Inspection
    from offload.machine.description import Machine

SourceFlags = Annotated[Options, Group.SOURCE]
PlacementFlags = Annotated[SourceFlags, Group.ARITHMETIC, Group.PLACEMENT]
DecodingFlags = Annotated[SourceFlags, Group.ARITHMETIC, Group.DECODING]
ModelFlags = Annotated[PlacementFlags, Group.DECODING, Group.CONTEXT]
AdaptedFlags = Annotated[ModelFlags, Group.ADAPTER, Group.IMAGES]


def open_model(model: PathName, options: Options, machine: "Machine | None" = None) -> "Inspection":
    """Inspects a model for a command, whose RAM budget covers the whole process."""
    from offload.integrations.import_table import remembering_scans

    with making_lasting_objects(), remembering_scans():
        import offload.loading.loader  # noqa: F401  A plan counts what the process has imported.
        from offload.loading.inspection import inspect_model

    return inspect_model(model, options, machine, covers_process=True)


def tracing_to(path: Path | None) -> AbstractContextManager[object]:
    return tracing.trace(path) if path else nullcontext()


def with_groups(verb: Callable[..., None]) -> Callable[..., None]:
    """Expands each parameter that is a dataclass, or one of the groups above, into its flags.
    A load option's flag that the verb declares itself is left out of its group."""
    listed: list[inspect.Parameter] = []
    groups: dict[str, tuple[Callable[..., Any], list[inspect.Parameter]]] = {}
    own = inspect.signature(verb).parameters
    for parameter in own.values():
        kind, members = parameter.annotation, [parameter]
        if get_origin(kind) is Annotated and get_args(kind)[0] is Options:
            members = [each for group in get_args(kind)[1:] for each in _flags_in(group)]
            members = [each for each in members if each.name not in own]
            groups[parameter.name] = _read_options, members
        elif isinstance(kind, type) and is_dataclass(kind):
            members = [*inspect.signature(kind).parameters.values()]
            groups[parameter.name] = kind, members
        listed += [each.replace(kind=each.KEYWORD_ONLY) for each in members]

    @functools.wraps(verb)
    def command(**given: Any) -> None:
        for name, (make, members) in groups.items():
            given[name] = make(**{each.name: given.pop(each.name) for each in members})
        verb(**given)

    vars(command)["__signature__"] = inspect.Signature(listed)
    command.__annotations__ = {each.name: each.annotation for each in listed}
    return command


def _flags_in(group: Group) -> list[inspect.Parameter]:
    return [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=option.flag.default or option.default,
            annotation=Annotated[option.flag.kind, flags.of_option(name)],
        )
        for name, option in DECLARED.items()
        if option.flag and option.flag.group is group
    ]


def _read_options(**given: Any) -> Options:
    for name, value in given.items():
        flag = DECLARED[name].flag
        assert flag
        if flag.metavar == "SIZE":
            flags.check_size(value, flags.name_of(name))
        if flag.default and value == flag.default:
            given[name] = DECLARED[name].default
    given["cxl_nodes"] = flags.parse_nodes(given.get("cxl_nodes"))
    given["adapter"] = parse_adapters(given.get("adapter"))
    return Options(**given)
