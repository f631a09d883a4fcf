"""A machine's description, as `probe --save` writes it and `plan --machine` reads it."""

import difflib
import json
import math
import os
from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, get_args, get_origin

from offload.base.errors import UsageError, explaining_os_errors, one_line
from offload.base.folders import replace_text
from offload.base.sizes import MB, MIB, format_size
from offload.machine.parts import CARDS, SERVER, CardSpec, Host, Link, cards_like, find_card
from offload.machine.rates import CxlRates, GpuRates, Rates

FORMAT_VERSION = 1

# The shares of vendors' peak figures that a machine which is described by its parts reaches.
RAM_SHARE, LINK_SHARE = 0.75, 0.8
_VRAM_SHARE, _ARITHMETIC_SHARE, _DRIVE_SHARE = 0.9, 0.75, 0.85
_CORE_UNPACKS = 20e9  # Q4_K weights that one core multiplies in a second
_SYNC_SECONDS = 1e-5
_RUNTIME_BYTES = 72 * MIB
# CUDA's context and the desktop take these bytes of VRAM, and the driver this share of it.
_CONTEXT_BYTES, _DRIVER_SHARE = 650 * MB, 0.028
_GIB = 2**30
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
    cores: int | None = None  # those that the CPU's rates were reached with

    @property
    def host(self) -> str:
        """Says what a plan takes the machine to have, besides its card."""
        rates, cpu = self.rates, f"{self.cpu} on {self.cores} cores" if self.cores else self.cpu
        parts = [cpu, f"{self.ram_bytes / _GIB:.0f} GiB of RAM at {format_size(rates.ram)}/s"]
        if self.card and rates.gpu:
            parts.append(f"{self.card.link} at {format_size(rates.gpu.link)}/s")
        if rates.drive:
            parts.append(f"a drive at {format_size(rates.drive)}/s")
        return ", ".join(parts)


def shipped_machines() -> list[str]:
    return [*(card.short_name for card in CARDS), "laptop-8gb", "cxl-server"]


def write_machine(machine: Machine, path: Path) -> None:
    text = json.dumps({"version": FORMAT_VERSION} | asdict(machine), indent=2) + "\n"
    with explaining_os_errors(f"Cannot write {path}"):
        replace_text(path, text)


def read_machine(name: str | os.PathLike[str]) -> Machine:
    """Reads a file, or puts the card of this name in its typical host."""
    path = Path(os.path.expanduser(name))
    if not os.path.isfile(path):  # Path's own methods raise on a name that is too long.
        return _shipped(os.fspath(name))
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError("it is over 1 MB")
        stored = json.loads(path.read_bytes())
        version = stored.pop("version", None) if isinstance(stored, dict) else None
        if type(version) is not int:
            raise ValueError("it has no version")
        if version != FORMAT_VERSION:
            raise ValueError(f"it has version {version}, and this offload reads {FORMAT_VERSION}")
        if isinstance(stored.get("rates"), dict):
            stored["rates"].pop("requests", None)  # Some files have this rate, which no plan uses.
        machine: Machine = _parse(Machine, stored, "")
        if (machine.card is None) != (machine.rates.gpu is None):
            raise ValueError("it must have both `card` and `rates.gpu`, or neither")
    except (OSError, ValueError, RecursionError) as error:
        reason = one_line(error)
        raise UsageError(
            f"{path} is not a machine from `offload probe --save`: {reason}."
        ) from None
    return machine


def _shipped(name: str) -> Machine:
    stands_for = {"laptop-8gb": "rtx4060-laptop", "cxl-server": "rtx4090"}
    if not (card := find_card(stands_for.get(name, name))):
        near = [each.short_name for each in cards_like(name)]
        near += difflib.get_close_matches(name.lower(), stands_for)
        hint = f"{'Near' if near else 'The'} names are {', '.join(near or shipped_machines())}"
        raise UsageError(
            f"The machine {name} is neither a file nor a card that offload knows. {hint}. "
            "`offload probe --save FILE` describes any other."
        )
    if name != "cxl-server":
        return _assemble(name if name in stands_for else card.short_name, card, card.host)
    # Two CXL cards of 256 GiB, on PCIe 5.0 x16. With RAM they are taken to reach 90% of the sum.
    machine, cxl = _assemble(name, card, SERVER), RAM_SHARE * 2 * Link(5, 16).peak
    rates = CxlRates(machine.rates.ram, cxl, 0.9 * (machine.rates.ram + cxl))
    return replace(machine, cxl=CxlMemory(512 * _GIB, 503 * _GIB, rates))


def _assemble(name: str, spec: CardSpec, host: Host) -> Machine:
    ram, vram_bytes = RAM_SHARE * host.ram.peak, spec.vram_gib * _GIB
    free_vram = int(vram_bytes * (1 - _DRIVER_SHARE)) - _CONTEXT_BYTES
    gpu = GpuRates(
        kernel=_VRAM_SHARE * spec.vram_gb_per_second * 1e9,
        flops=_ARITHMETIC_SHARE * spec.tflops * 1e12,
        float32_flops=_ARITHMETIC_SHARE * spec.float32_tflops * 1e12,
        link=LINK_SHARE * spec.link.peak,
        shared=ram,
        launch_seconds=host.launch_seconds,
        sync_seconds=_SYNC_SECONDS,
    )
    drive, unpacking = _DRIVE_SHARE * host.drive, _CORE_UNPACKS * host.cores
    return Machine(
        name=name,
        source="Shares of vendors' peak figures, and a typical host. Nothing is measured.",
        cpu="AVX-512 with bf16" if host.has_avx512 else "AVX2",
        has_bf16=host.has_avx512,
        ram_bytes=host.ram_gib * _GIB,
        free_ram_bytes=host.free_ram_gib * _GIB,
        card=Card(spec.name, str(spec.link), spec.has_bf16, vram_bytes, free_vram, _RUNTIME_BYTES),
        rates=Rates(ram, ram, host.flops, host.step_seconds, drive, gpu, unpacking=unpacking),
        cores=host.cores,
    )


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
