"""The machine's memory nodes and what backs each of them, from sysfs and procfs.

A node without CPUs may be CXL, persistent memory, HBM or a GPU's memory, and its own folder does
not say which. The devices and address ranges behind it do. Most physical addresses are shown only
to root, so names and links are tried first.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path

from offload.devices import registry
from offload.machine.cgroups import MemoryLimit, read_text

_NODES = "sys/devices/system/node"
_BLOCKS = "sys/devices/system/memory"
_CXL = "sys/bus/cxl/devices"


class Kind(StrEnum):
    """What backs a NUMA node's memory."""

    DRAM = "DRAM"
    CXL = "CXL"
    PMEM = "persistent memory"
    GPU = "GPU memory"
    OTHER = "other memory"  # No CPUs, and nothing says what backs it: HBM, for one.


@dataclass(frozen=True)
class Node:
    """A NUMA node that has memory."""

    number: int
    kind: Kind
    cpus: frozenset[int]
    total_bytes: int
    distances: tuple[int, ...]  # By node number, with 0 for a number that no node has.
    tier: int | None  # The kernel's memory tier: smaller is faster.
    is_movable: bool  # All in ZONE_MOVABLE, so pinning a page for long moves it to another node.
    devices: tuple[str, ...]


@dataclass(frozen=True)
class Offline:
    """Volatile CXL memory that is present and not usable as RAM.

    Persistent capacity is left out, since bringing it online would overwrite what it holds.
    """

    name: str
    size_bytes: int
    hint: str  # A command for root.


@dataclass(frozen=True)
class Topology:
    """The machine's memory, as this process sees it."""

    nodes: tuple[Node, ...]  # Those that have memory.
    offline: tuple[Offline, ...]
    allowed: frozenset[int]  # The nodes that this process may allocate from.


def read_topology(root: Path = Path("/")) -> Topology:
    machine = _Machine(root)
    listed = re.search(r"^Mems_allowed_list:(.*)", read_text(root / "proc/self/status"), re.M)
    allowed = _parse_list(listed[1] if listed else "") or frozenset(machine.totals)
    offline = (*_offline_cards(machine), *_offline_regions(machine), *_offline_daxes(machine))
    return Topology(machine.nodes, offline, allowed)


def node_memory(number: int, root: Path = Path("/")) -> MemoryLimit:
    text = read_text(root / _NODES / f"node{number}/meminfo")
    sizes = {name: int(size) << 10 for name, size in re.findall(r"(\S+): +(\d{1,18}) kB", text)}
    total = sizes.get("MemTotal", 0)
    available = sum(sizes.get(name, 0) for name in ("MemFree", "Active(file)", "Inactive(file)"))
    return MemoryLimit(total, min(total, available))


def pci_node(address: str, root: Path = Path("/")) -> int | None:
    # A GPU's driver may write the domain with eight digits, and in capitals.
    name = re.sub(r"^0+(?=\w{4}:)", "", address.lower())
    return _integer(root / "sys/bus/pci/devices" / name / "numa_node")


@dataclass(frozen=True)
class _Dax:
    name: str
    region: str | None
    kind: Kind
    is_persistent: bool
    node: int | None
    size: int
    start: int | None
    is_ram: bool  # Handed to the page allocator, whether or not its blocks are online.


class _Machine:
    """One look at sysfs, which reads only what the questions put to it need."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.numbers = _numbers(root / _NODES, "node")
        totals = {number: node_memory(number, root).total for number in self.numbers}
        self.totals = {number: total for number, total in totals.items() if total}
        self.block_size = _integer(root / _BLOCKS / "block_size_bytes", 16)
        self.regions = _entries(root / _CXL, r"region\d+")
        self.memdevs = _entries(root / _CXL, r"mem\d+")
        self.daxes = [self._dax(path) for path in _entries(root / "sys/bus/dax/devices", "dax.*")]
        self.nodes = tuple(self._node(number) for number in self.totals)

    def _node(self, number: int) -> Node:
        folder = self.root / _NODES / f"node{number}"
        cpus = _parse_list(read_text(folder / "cpulist"))
        # The kernel lists one distance for each node that is online, and numbers may have gaps.
        listed = map(int, re.findall(r"\d{1,3}", read_text(folder / "distance")))
        by_node = dict(zip(self.numbers, listed, strict=False))
        distances = tuple(by_node.get(other, 0) for other in range(self.numbers[-1] + 1))
        tier = next((tier for tier, members in self._tiers.items() if number in members), None)
        zones = {zone for node, zone in self._zones if node == str(number)}
        daxes = [dax for dax in self.daxes if dax.is_ram and dax.node == number]
        devices = [name for dax in daxes for name in (dax.region, dax.name) if name]
        kind = Kind.DRAM
        if not cpus:
            kind, found = self._backing(number, daxes)
            devices = found + devices
        total, names = self.totals[number], tuple(dict.fromkeys(devices))
        return Node(number, kind, cpus, total, distances, tier, zones == {"Movable"}, names)

    def _backing(self, number: int, daxes: list[_Dax]) -> tuple[Kind, list[str]]:
        """Returns the kind of a node without CPUs, and the devices beside `daxes` that show it."""
        for gpu_kind in registry.kinds():
            if gpu := gpu_kind.card_of_node(number, self.root):
                return Kind.GPU, [gpu]
        if known := [dax for dax in daxes if dax.kind != Kind.OTHER]:
            return max(known, key=lambda dax: dax.size).kind, []
        # What is left of CXL was set up by the firmware.
        if self._cxl_ranges and self.block_size:
            blocks = _numbers(self.root / _NODES / f"node{number}", "memory")
            # The first and last blocks can be shared with a neighbour.
            middle = blocks[len(blocks) // 2] * self.block_size if blocks else -1
            if names := [name for name, span in self._cxl_ranges.items() if middle in span]:
                return Kind.CXL, [name for name in names if name.startswith("region")]
        cards = [card.name for card in self.memdevs if _integer(card / "numa_node") == number]
        if cards or (not daxes and self._must_hold_window_ram(number)):
            return Kind.CXL, cards
        return Kind.OTHER, []

    def _must_hold_window_ram(self, number: int) -> bool:
        """With addresses hidden, the nesting of /proc/iomem still shows RAM in a CXL window."""
        if self._cxl_ranges or "System RAM" not in self._names_in_windows:
            return False
        lists = {n: read_text(self.root / _NODES / f"node{n}/cpulist") for n in self.totals}
        return [node for node, cpus in lists.items() if not cpus] == [number]

    def _dax(self, path: Path) -> _Dax:
        parents = os.path.realpath(path).removeprefix(os.path.realpath(self.root))
        region = re.search(r"/(region\d+)/", parents)
        start = _integer(path / "resource") or None
        is_persistent = "/ndbus" in parents
        if re.search(r"/root\d+/", parents):  # Only CXL has such a port.
            kind = Kind.CXL
        elif is_persistent:
            kind = Kind.PMEM
        else:  # Soft-reserved by the firmware, as both CXL and HBM may be.
            spans = self._cxl_ranges.values()
            is_inside = start is not None and any(start in span for span in spans)
            kind = Kind.CXL if is_inside or path.name in self._names_in_windows else Kind.OTHER
        return _Dax(
            name=path.name,
            region=region[1] if region else None,
            kind=kind,
            is_persistent=is_persistent,
            node=_integer(path / "target_node"),
            size=_integer(path / "size") or 0,
            start=start,
            is_ram=_link_name(path / "driver") == "kmem",
        )

    def block_states(self, start: int | None, size: int) -> set[str]:
        """Returns the states of a range's first and last whole memory block, where they exist."""
        if not start or not self.block_size:
            return set()
        ends = (-(-start // self.block_size), (start + size) // self.block_size - 1)
        return {read_text(self.root / _BLOCKS / f"memory{block}/state") for block in ends} - {""}

    @cached_property
    def _tiers(self) -> dict[int, frozenset[int]]:
        folder = self.root / "sys/devices/virtual/memory_tiering"
        tiers = _numbers(folder, "memory_tier")
        return {n: _parse_list(read_text(folder / f"memory_tier{n}/nodelist")) for n in tiers}

    @cached_property
    def _zones(self) -> list[tuple[str, str]]:
        return re.findall(r"Node (\d+), zone +(\w+)", read_text(self.root / "proc/buddyinfo"))

    @cached_property
    def _iomem(self) -> list[tuple[str, str, str, str]]:
        text = read_text(self.root / "proc/iomem")
        return re.findall(r"^( *)([0-9a-f]+)-([0-9a-f]+) : (.*)", text, re.M)

    @cached_property
    def _names_in_windows(self) -> set[str]:
        names, window_depth = set(), None
        for indent, _, _, name in self._iomem:
            if window_depth is not None and len(indent) > window_depth:
                names.add(name)
            else:
                window_depth = len(indent) if name.startswith("CXL Window") else None
        return names

    @cached_property
    def _cxl_ranges(self) -> dict[str, range]:
        """The physical addresses that lead to CXL, as far as this user may see them."""
        ranges = {
            name: range(int(first, 16), int(last, 16) + 1)
            for _, first, last, name in self._iomem
            if name.startswith("CXL Window") and int(first, 16)
        }
        for path in _entries(self.root / _CXL, r"region\d+|decoder.*"):
            start = _integer(path / "resource") or _integer(path / "start")
            if start and (size := _integer(path / "size")):
                ranges[path.name] = range(start, start + size)
        return ranges


def _offline_cards(machine: _Machine) -> Iterator[Offline]:
    ports = _entries(machine.root / _CXL, r"endpoint\d+")
    endpoints = {_link_name(port / "uport"): port for port in ports}
    # Memory that the firmware mapped and no region claims may come from a card without a driver.
    has_unclaimed = any(dax.kind == Kind.CXL and not dax.region for dax in machine.daxes) or any(
        node.kind in (Kind.CXL, Kind.OTHER) and not any("region" in name for name in node.devices)
        for node in machine.nodes
    )
    for card in machine.memdevs:
        unused = _integer(card / "ram/size") or 0
        hint = f"cxl create-region -m -t ram {_window_option(machine, card)}{card.name}"
        if card.name in endpoints:
            for decoder in _entries(endpoints[card.name], "decoder.*"):
                if read_text(decoder / "mode") == "ram" and _integer(decoder / "size"):
                    unused -= _integer(decoder / "dpa_size") or 0
        elif has_unclaimed:
            continue
        else:
            hint = f"cxl enable-memdev {card.name}"
        if unused > 0:
            yield Offline(card.name, unused, hint)


def _window_option(machine: _Machine, card: Path) -> str:
    """Names a root decoder that takes RAM from this card's host bridge alone."""
    bridge = re.search(r"/pci[0-9a-f]{4,}:[0-9a-f]{2}(?=/)", os.path.realpath(card))
    for port in _entries(machine.root / _CXL, r"root\d+"):
        links = _entries(port, r"dport\d+")
        # A host bridge is linked as its PCI root or as its ACPI device, by kernel version.
        own = {
            link.name.removeprefix("dport")
            for link in links
            if bridge and bridge[0][1:] in (_link_name(link), _link_name(link / "physical_node"))
        }
        for decoder in _entries(port, "decoder.*"):
            if _integer(decoder / "cap_ram") and read_text(decoder / "target_list") in own:
                return f"-d {decoder.name} "
    return ""


def _offline_regions(machine: _Machine) -> Iterator[Offline]:
    with_dax = {dax.region for dax in machine.daxes if dax.size and not dax.is_persistent}
    for region in machine.regions:
        size = _integer(region / "size")
        if not size or read_text(region / "mode") != "ram" or region.name in with_dax:
            continue
        if machine.block_states(_integer(region / "resource"), size):
            continue  # The firmware made it System RAM.
        if not _integer(region / "commit"):
            hint = f"cxl destroy-region {region.name}"  # Half made: its cards are free after this.
        elif not _link_name(region / "driver"):
            hint = f"cxl enable-region {region.name}"
        elif not (holders := _entries(region, r"dax_region\d+")):
            continue
        elif not _link_name(holders[0] / "driver"):
            hint = "modprobe dax_cxl"
        else:
            hint = f"daxctl create-device -r {region.name.removeprefix('region')}"
        yield Offline(region.name, size, hint)


def _offline_daxes(machine: _Machine) -> Iterator[Offline]:
    # daxctl refuses to race with a kernel that brings new blocks online by itself.
    policy = read_text(machine.root / _BLOCKS / "auto_online_blocks")
    force = "--force " if policy.startswith("online") else ""
    for dax in machine.daxes:
        if dax.kind != Kind.CXL or dax.is_persistent or not dax.size:
            continue
        if not dax.is_ram:
            hint = f"daxctl reconfigure-device --mode=system-ram {force}{dax.name}"
            yield Offline(dax.name, dax.size, hint)
            continue
        given = sum(
            other.size for other in machine.daxes if other.is_ram and other.node == dax.node
        )
        missing = given - (machine.totals.get(dax.node, 0) if dax.node is not None else 0)
        states = machine.block_states(dax.start, dax.size)
        # Page descriptors and alignment take a few percent of a device that is wholly online.
        if "offline" in states or (not states and missing > given // 16):
            size = missing if 0 < missing < dax.size else dax.size
            yield Offline(dax.name, size, f"daxctl online-memory {dax.name}")


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _entries(folder: Path, pattern: str) -> list[Path]:
    names = filter(re.compile(pattern).fullmatch, _names(folder))
    return [folder / name for name in sorted(names, key=lambda name: (len(name), name))]


def _numbers(folder: Path, prefix: str) -> list[int]:
    return sorted(map(int, re.findall(rf"^{prefix}(\d+)$", "\n".join(_names(folder)), re.M)))


def _link_name(path: Path) -> str:
    try:
        return os.path.basename(os.readlink(path))
    except OSError:
        return ""


def _integer(path: Path, base: int = 0) -> int | None:
    """Reads a decimal or hexadecimal number. The kernel writes -1, signed or not, for unknown."""
    try:
        value = int(read_text(path), base)
    except ValueError:
        return None
    return value if 0 <= value < 2**63 else None


def _parse_list(text: str) -> frozenset[int]:
    """Returns the numbers in a list such as "0-3,8"."""
    spans = re.findall(r"\b(\d{1,5})(?:-(\d{1,5}))?\b", text)
    return frozenset(n for first, last in spans for n in range(int(first), int(last or first) + 1))
