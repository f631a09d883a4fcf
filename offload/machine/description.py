"""A machine's description, as `probe --save` writes it and `plan --machine` reads it."""

import json
import math
import os
from dataclasses import asdict, dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any, get_args, get_origin

from offload.base.errors import UsageError, explaining_os_errors, one_line
from offload.base.folders import replace_text
from offload.base.sizes import MB
from offload.machine.rates import CxlRates, Rates

FORMAT_VERSION = 1

_SHIPPED = Path(__file__).with_name("machines")
_MOST_BYTES = MB


@dataclass(frozen=True)
class Card:
    """The GPU of a described machine."""

    name: str
    link: str
    has_bf16: bool
    total_bytes: int
    free_bytes: int  # once CUDA has started
    runtime_bytes: int  # the VRAM that CUDA's libraries take during a run


@dataclass(frozen=True)
class CxlMemory:
    """The CXL tier of a described machine."""

    total_bytes: int
    free_bytes: int
    rates: CxlRates


@dataclass(frozen=True)
class Machine:
    """All that a plan needs to know of a machine, which need not be this one."""

    name: str
    source: str  # where its figures come from
    cpu: str
    has_bf16: bool
    ram_bytes: int
    free_ram_bytes: int
    card: Card | None
    rates: Rates
    cxl: CxlMemory | None = None


def shipped_machines() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.json"))


def write_machine(machine: Machine, path: Path) -> None:
    text = json.dumps({"version": FORMAT_VERSION} | asdict(machine), indent=2) + "\n"
    with explaining_os_errors(f"Cannot write {path}"):
        replace_text(path, text)


def read_machine(name: str | os.PathLike[str]) -> Machine:
    """Reads a file, or the description that comes with offload under this name."""
    path = Path(name).expanduser()
    if not path.is_file():
        if str(name) not in shipped_machines():
            raise UsageError(
                f"The machine {name} is neither a file nor one of {', '.join(shipped_machines())}. "
                "`offload probe --save FILE` describes one."
            )
        path = _SHIPPED / f"{name}.json"
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError("it is over 1 MB")
        stored = json.loads(path.read_bytes())
        version = stored.pop("version", None) if isinstance(stored, dict) else None
        if type(version) is not int:
            raise ValueError("it has no version")
        if version != FORMAT_VERSION:
            raise ValueError(f"it has version {version}, and this offload reads {FORMAT_VERSION}")
        machine: Machine = _parse(Machine, stored, "")
        if (machine.card is None) != (machine.rates.gpu is None):
            raise ValueError("it must have both `card` and `rates.gpu`, or neither")
    except (OSError, ValueError, RecursionError) as error:
        reason = one_line(error)
        raise UsageError(
            f"{path} is not a machine from `offload probe --save`: {reason}."
        ) from None
    return machine


def _parse(kind: Any, value: Any, name: str) -> Any:
    """Builds a value of the annotated type from JSON. Errors name the field."""
    if get_origin(kind) is tuple:
        if not isinstance(value, list):
            raise ValueError(f"`{name}` must be a list")
        return tuple(_parse(get_args(kind)[0], e, f"{name}[{i}]") for i, e in enumerate(value))
    if options := get_args(kind):  # optional
        return None if value is None else _parse(options[0], value, name)
    if is_dataclass(kind) and isinstance(kind, type):
        if not isinstance(value, dict):
            raise ValueError(f"`{name}` must be an object")
        kinds = {field.name: field.type for field in fields(kind)}
        prefix = f"{name}." if name else ""
        if unknown := value.keys() - kinds.keys():
            raise ValueError(f"`{prefix}{min(unknown)}` is not a setting")
        parsed = {key: _parse(each, value.get(key), prefix + key) for key, each in kinds.items()}
        return kind(**parsed)
    if kind in (int, float):
        if type(value) not in (int, float) or not 1e-12 < value < 1e18:
            raise ValueError(f"`{name}` must be a positive number")
        return math.ceil(value) if kind is int else float(value)
    if type(value) is not kind:
        raise ValueError(f"`{name}` must be {'text' if kind is str else 'true or false'}")
    return value
