"""Discovery, on trees recorded in a QEMU guest, on made-up variants, and on this machine."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from support.sysfs import unpack, write_tree

from offload.machine.topology import Kind, Offline, Topology, node_memory, pci_node, read_topology

MIB = 2**20
CARD = 512 * MIB
NODES, BLOCKS = "sys/devices/system/node", "sys/devices/system/memory"
CXL, DAX = "sys/bus/cxl/devices", "sys/bus/dax/devices"
LOOK_ALIKES = [Kind.DRAM, Kind.OTHER, Kind.PMEM]
WINDOW, HIDDEN = "330000000-42fffffff", "00000000-00000000"


def kinds(root):
    return [node.kind for node in read_topology(root).nodes]


def meminfo(node, **sizes):
    lines = (f"Node {node} {name}: {size >> 10} kB" for name, size in sizes.items())
    return {f"{NODES}/node{node}/meminfo": "\n".join(lines)}


def without_cxl_driver(folder, iomem, more=()):
    """Node 3 is still there, as the firmware would leave it."""
    root = unpack("online", folder)
    shutil.rmtree(root / "sys/bus/cxl")
    (root / DAX / "dax1.0").unlink()
    return write_tree({"proc/iomem": "\n".join(iomem), **dict(more)}, root)


def soft_reserved(node, start=None, driver="kmem"):
    dax = f"{DAX}/dax5.0"
    return {
        dax: "-> ../../../devices/platform/hmem.5/dax5.0",
        f"{dax}/driver": f"-> ../../../../bus/dax/drivers/{driver}",
        f"{dax}/size": str(CARD),
        f"{dax}/target_node": str(node),
    } | ({f"{dax}/resource": hex(start)} if start else {})


class TestRecorded:
    @pytest.mark.parametrize("name", ["online", "online_unprivileged"])
    def test_nodes_without_cpus_are_told_apart(self, name, tmp_path):
        topology = read_topology(unpack(name, tmp_path))
        dram, plain, nvdimm, card = topology.nodes
        assert [node.kind for node in topology.nodes] == [*LOOK_ALIKES, Kind.CXL]
        assert (dram.cpus, card.cpus) == ({0, 1}, set())
        assert (card.number, card.total_bytes, card.devices) == (3, CARD, ("region1", "dax1.0"))
        assert (plain.devices, nvdimm.devices) == ((), ("region0", "dax0.0"))
        assert dram.distances == (10, 24, 17, 20)
        assert [node.tier for node in topology.nodes] == [4, 4, 22, 22]
        assert [node.is_movable for node in topology.nodes] == [False, False, True, True]
        assert (topology.offline, topology.allowed) == ((), {0, 1, 2, 3})

    @pytest.mark.parametrize(
        ("name", "device", "hint"),
        [
            ("no_region", "mem0", "cxl create-region -m -t ram -d decoder0.0 mem0"),
            ("region_disabled", "region1", "cxl enable-region region1"),
            ("devdax", "dax1.0", "daxctl reconfigure-device --mode=system-ram dax1.0"),
            ("blocks_offline", "dax1.0", "daxctl online-memory dax1.0"),
        ],
    )
    def test_a_card_that_is_not_online_has_the_hint_that_worked(self, name, device, hint, tmp_path):
        topology = read_topology(unpack(name, tmp_path))
        assert topology.offline == (Offline(device, CARD, hint),)
        assert [node.kind for node in topology.nodes] == LOOK_ALIKES


class TestMadeUp:
    """What QEMU cannot show, written from the kernel's documentation and seen on no machine."""

    def test_two_sockets_with_a_gap_in_their_numbers(self, tmp_path):
        entries = {"proc/self/status": "Mems_allowed:\t04\nMems_allowed_list:\t2"}
        for node, cpus, distance in ((0, "0-1,4-5", "10 21"), (2, "2-3,6", "21 10")):
            entries |= meminfo(node, MemTotal=CARD)
            entries[f"{NODES}/node{node}/cpulist"] = cpus
            entries[f"{NODES}/node{node}/distance"] = distance
        topology = read_topology(write_tree(entries, tmp_path))
        near, far = topology.nodes
        assert (near.kind, near.cpus, near.tier) == (Kind.DRAM, {0, 1, 4, 5}, None)
        assert (far.kind, far.cpus, far.number) == (Kind.DRAM, {2, 3, 6}, 2)
        assert (near.distances[far.number], topology.allowed) == (21, {2})

    def test_hbm_is_not_cxl_though_the_machine_has_some(self, tmp_path):
        root = write_tree(soft_reserved(1, 0x140000000), unpack("online", tmp_path))
        hbm = read_topology(root).nodes[1]
        assert (hbm.kind, hbm.devices) == (Kind.OTHER, ("dax5.0",))
        assert not read_topology(write_tree(soft_reserved(1, driver="device_dax"), root)).offline

    def test_gpu_memory(self, tmp_path):
        status = "proc/driver/nvidia/gpus/0009:01:00.0/numa_status"
        root = write_tree({status: "Node: 1\nStatus: online"}, unpack("online", tmp_path))
        assert kinds(root) == [Kind.DRAM, Kind.GPU, Kind.PMEM, Kind.CXL]
        assert kinds(write_tree({status: "Node: 10\nStatus: online"}, root))[1] == Kind.OTHER

    def test_system_ram_inside_a_window(self, tmp_path):
        root = without_cxl_driver(tmp_path, [f"{WINDOW} : CXL Window 0"])
        assert kinds(root) == [*LOOK_ALIKES, Kind.CXL]
        write_tree({"proc/iomem": "530000000-62fffffff : CXL Window 0"}, root)
        assert kinds(root) == [*LOOK_ALIKES, Kind.OTHER]

    def test_hidden_addresses_decide_only_where_one_node_could_be_meant(self, tmp_path):
        iomem = [f"{HIDDEN} : CXL Window 0", f"  {HIDDEN} : System RAM"]
        root = without_cxl_driver(tmp_path, iomem)
        assert kinds(root) == [*LOOK_ALIKES, Kind.OTHER]
        write_tree(meminfo(1, MemTotal=0) | meminfo(2, MemTotal=0), root)
        assert kinds(root) == [Kind.DRAM, Kind.CXL]
        write_tree({"proc/iomem": f"{HIDDEN} : CXL Window 0\n{HIDDEN} : System RAM"}, root)
        assert kinds(root) == [Kind.DRAM, Kind.OTHER]

    @pytest.mark.parametrize(
        ("iomem", "start"),
        [
            ([f"{WINDOW} : CXL Window 0"], 0x330000000),
            ([f"{HIDDEN} : CXL Window 0", f"  {HIDDEN} : dax5.0"], None),
        ],
    )
    def test_soft_reserved_memory_inside_a_window(self, iomem, start, tmp_path):
        root = without_cxl_driver(tmp_path, iomem, soft_reserved(3, start))
        assert kinds(root) == [*LOOK_ALIKES, Kind.CXL]
        write_tree(soft_reserved(3, start, "device_dax") | meminfo(3, MemTotal=0), root)
        assert [each.name for each in read_topology(root).offline] == ["dax5.0"]

    def test_a_region_that_the_firmware_made_ram_is_online(self, tmp_path):
        root = write_tree({"proc/iomem": ""}, unpack("online_unprivileged", tmp_path))
        (root / DAX / "dax1.0").unlink()
        topology = read_topology(root)
        assert (topology.nodes[3].kind, topology.nodes[3].devices) == (Kind.CXL, ("region1",))
        assert not topology.offline

    def test_a_card_that_names_its_node(self, tmp_path):
        card = {f"{CXL}/mem0/numa_node": "3", f"{CXL}/mem0/ram/size": hex(CARD)}
        topology = read_topology(without_cxl_driver(tmp_path, [], card))
        assert (topology.nodes[3].kind, topology.nodes[3].devices) == (Kind.CXL, ("mem0",))
        assert not topology.offline

    def test_a_card_without_its_driver(self, tmp_path):
        root = write_tree({f"{CXL}/mem0/ram/size": hex(CARD)}, tmp_path)
        assert read_topology(root).offline == (Offline("mem0", CARD, "cxl enable-memdev mem0"),)

    def test_a_card_that_is_partly_online(self, tmp_path):
        last = {f"{BLOCKS}/memory105/state": "offline"} | meminfo(3, MemTotal=CARD - 128 * MIB)
        root = write_tree(last, unpack("online", tmp_path))
        expected = (Offline("dax1.0", 128 * MIB, "daxctl online-memory dax1.0"),)
        assert read_topology(root).offline == expected
        (root / DAX / "dax1.0/resource").unlink()  # as for a user other than root
        assert read_topology(root).offline == expected
        assert not read_topology(write_tree(meminfo(3, MemTotal=CARD - 8 * MIB), root)).offline

    def test_no_hint_would_overwrite_persistent_memory(self, tmp_path):
        entries = {
            f"{CXL}/mem0/ram/size": "0x0",
            f"{CXL}/mem0/pmem/size": hex(CARD),
            f"{DAX}/dax0.0/driver": "-> ../device_dax",
        }
        assert not read_topology(write_tree(entries, unpack("no_region", tmp_path))).offline

    @pytest.mark.parametrize("damage", [None, "9" * 5000, "-1 0-99999999999 \0 é"], ids=range(3))
    def test_damaged_files(self, damage, tmp_path):
        root = unpack("online", tmp_path)
        for folder, _, names in os.walk(root):
            for path in (Path(folder, name) for name in set(names) - {"meminfo"}):
                path.unlink() if damage is None else path.write_text(damage)
        topology = read_topology(root)
        assert [node.number for node in topology.nodes] == [0, 1, 2, 3]
        assert all(len(node.distances) == 4 for node in topology.nodes)

    def test_no_sysfs(self, tmp_path):
        assert read_topology(tmp_path) == Topology((), (), frozenset())
        assert node_memory(0, tmp_path) == (0, 0)
        assert pci_node("0000:3b:00.0", tmp_path) is None

    def test_file_pages_count_as_available(self, tmp_path):
        sizes = {"MemFree": MIB, "Active(file)": 2 * MIB, "Inactive(file)": 4 * MIB}
        entries = meminfo(1, MemTotal=CARD, Active=64 * MIB, **sizes)
        assert node_memory(1, write_tree(entries, tmp_path)) == (CARD, 7 * MIB)

    @pytest.mark.parametrize(("text", "node"), [("1", 1), ("0", 0), ("-1", None)])
    def test_a_pci_device_by_either_spelling(self, text, node, tmp_path):
        root = write_tree({"sys/bus/pci/devices/0000:3b:00.0/numa_node": text}, tmp_path)
        assert pci_node("0000:3b:00.0", root) == pci_node("00000000:3B:00.0", root) == node


@pytest.mark.skipif(sys.platform != "linux" or not Path("/", NODES).exists(), reason="no NUMA")
def test_this_machine():
    topology = read_topology()
    total = int(re.search(r"MemTotal: +(\d+)", Path("/proc/meminfo").read_text())[1]) << 10
    # A container may be shown less.
    assert sum(node.total_bytes for node in topology.nodes) >= 0.99 * total
    assert any(
        node.kind == Kind.DRAM and node.number in topology.allowed for node in topology.nodes
    )
    assert all(node.distances[node.number] == 10 for node in topology.nodes)
