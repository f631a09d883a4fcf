"""Where threads and arenas go on a large machine, whose sockets and nodes are imitated."""

import ctypes
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from support.far_node import CXL, RAM, pretend, require_mbind

from offload.base import native
from offload.machine import locality, numa
from offload.machine.arena import SLAB_BYTES, Arena
from offload.machine.cpu import cores_to_bind
from offload.machine.load import SHORTEST_SECONDS, LoadMeter, allowed_cpus
from offload.machine.threads import DecodingThreads
from offload.machine.topology import Kind, Topology

VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY", "LOCAL_WORLD_SIZE")
SECOND = replace(RAM, number=2, cpus=frozenset({1}))
HBM = replace(CXL, number=3, kind=Kind.OTHER)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Two sockets of 16 cores. They take the cores by turns, and CPU n + 32 is n's sibling."""
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    for cpu in range(64):
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu % 32},{cpu % 32 + 32}\n")
        (folder / "physical_package_id").write_text(f"{cpu % 2}\n")
    return tmp_path


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [
        (range(64), [(n, n + 32) for n in (*range(0, 32, 2), *range(1, 32, 2))]),
        (range(32, 64, 2), [(n,) for n in range(32, 64, 2)]),
        (range(4), [(0,), (2,), (1,), (3,)]),
        (range(0, 16, 2), []),
    ],
)
def test_threads_get_the_allowed_physical_cores_unless_the_machine_is_small(
    allowed, expected, server
):
    assert list(cores_to_bind(server, set(allowed))) == expected


@pytest.mark.parametrize(
    ("name", "value"), list(zip(VARIABLES, ("false", "cores", "0-63", "compact", "2"), strict=True))
)
def test_a_placement_of_the_users_or_other_ranks_leave_threads_unbound(
    name, value, server, monkeypatch
):
    monkeypatch.setenv(name, value)
    assert not cores_to_bind(server, set(range(64)))


@pytest.mark.parametrize(("quota", "count"), [(31, 0), (32, 32)])
def test_a_container_with_a_part_of_the_cores_time_is_not_bound(quota, count, server):
    for name, text in {
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/cpu.max": f"{quota}00000 100000",
    }.items():
        (server / name).parent.mkdir(parents=True)
        (server / name).write_text(text)
    assert len(cores_to_bind(server, set(range(64)))) == count


@pytest.mark.parametrize("is_fixed", [False, True])
def test_threads_are_bound_only_while_no_other_program_is_busy(is_fixed, monkeypatch, set_threads):
    cores, given, loads = ((0,), (1,)), [], iter([2, 0, 0.1, 1, 0])
    monkeypatch.setattr(DecodingThreads, "cores", cores)
    monkeypatch.setattr(DecodingThreads, "is_fixed", is_fixed)
    monkeypatch.setattr(LoadMeter, "seconds", SHORTEST_SECONDS)
    monkeypatch.setattr(LoadMeter, "busy_cores", lambda _: next(loads))
    monkeypatch.setattr(native.core, "use_cores", given.append)
    set_threads(2)
    threads, bound = DecodingThreads(), []
    for _ in range(5):
        threads.begin_pass(is_short=True)
        bound.append(given[-1] if given else ())
        assert not is_fixed or torch.get_num_threads() == 2
    assert bound == [(), cores, cores, (), cores]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has affinities")
def test_the_cores_that_openmp_binds_threads_to_stay_allowed():
    code = "import torch, offload.machine.load as load; print(load.allowed_cpus())"
    environment = os.environ | {"OMP_PROC_BIND": "true"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed == f"{allowed_cpus()}\n"


@pytest.mark.parametrize(
    ("nodes", "situation", "expected"),
    [
        ((RAM,), {}, None),
        ((RAM, SECOND), {}, ("interleave", [0, 2])),
        ((RAM, SECOND, HBM), {}, ("interleave", [0, 2])),
        ((RAM, SECOND), {"cpus": [1]}, None),
        ((RAM, SECOND), {"allowed": {2}}, ("bind", [2])),
        ((RAM, SECOND), {"near": 2}, ("prefer", 2)),
        ((RAM, SECOND), {"policy": {0}}, None),
        ((RAM, SECOND), {"policy": {0}, "near": 2}, None),
        ((RAM, SECOND), {"policy": set()}, None),  # numactl --localalloc
        ((RAM, CXL, SECOND), {}, ("bind", [0, 2])),
        ((RAM, CXL, SECOND), {"allowed": {0, 2}}, ("interleave", [0, 2])),
        ((RAM, CXL, SECOND), {"policy": {0, 2}}, None),
        ((RAM, CXL, SECOND), {"policy": {0, 1, 2}}, ("bind", [0, 2])),
    ],
)
def test_an_arena_is_interleaved_over_the_threads_ram(nodes, situation, expected, monkeypatch):
    def bind(address, nbytes, nodes, stripes=False):
        calls.append(("interleave" if stripes else "bind", nodes))

    calls, allowed = [], situation.get("allowed", {node.number for node in nodes})
    pretend(monkeypatch, Topology(nodes, (), frozenset(allowed)))
    monkeypatch.setattr(locality, "allowed_cpus", lambda: situation.get("cpus", [0, 1]))
    monkeypatch.setattr(numa, "chosen_nodes", lambda: situation.get("policy"))
    monkeypatch.setattr(numa, "bind", bind)
    monkeypatch.setattr(numa, "prefer", lambda *given: calls.append(("prefer", given[2])))
    Arena(SLAB_BYTES, near=situation.get("near"))
    assert calls == ([expected] if expected else [])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it names a system call by its number")
@pytest.mark.parametrize(("mode", "mask", "nodes"), [(0, 0, None), (3, 1, {0}), (4, 0, set())])
def test_the_kernel_tells_a_threads_policy(mode, mask, nodes):
    def set_and_ask():
        bits = ctypes.byref(ctypes.c_ulong(mask))
        assert not ctypes.CDLL(None).syscall(238, mode, bits, ctypes.c_ulong(64))
        return numa.chosen_nodes()

    require_mbind()
    with ThreadPoolExecutor(1) as thread:  # The policy ends with it.
        assert thread.submit(set_and_ask).result() == nodes
