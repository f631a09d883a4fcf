"""Cores and container limits, on sysfs trees written after the kernel's documentation."""

import json
import os
from pathlib import Path
from unittest import mock

import pytest
import torch

import offload
from offload.kernels.isa import choose_isa
from offload.machine import system
from offload.machine.cpu import best_thread_count
from offload.machine.probes import host, training
from offload.machine.system import system_memory
from offload.storage.files import LocalFile


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def cores(*kinds):
    """Each kind is (cores, threads of each, files of each thread)."""
    files, number = {}, 0
    for count, threads, extra in kinds:
        for _ in range(count):
            siblings = {"topology/thread_siblings_list": f"{number}-{number + threads - 1}"}
            for cpu in range(number, number + threads):
                for name, value in (siblings | extra).items():
                    files[f"sys/devices/system/cpu/cpu{cpu}/{name}"] = value
            number += threads
    return files


def clocked(megahertz, shares_cache=True):
    cache = {"cache/index3/level": 3} if shares_cache else {}
    return {"cpufreq/cpuinfo_max_freq": megahertz * 1000} | cache


V2 = {"proc/self/cgroup": "0::/user.slice/job"}
V1 = {"proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/"}
SIXTEEN = cores((16, 2, clocked(5700)))


@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        (SIXTEEN, 32, 16),
        (SIXTEEN, 6, 3),
        (cores((8, 2, clocked(5400)), (8, 1, clocked(4200))), 24, 16),
        (cores((6, 2, clocked(4800)), (8, 1, clocked(3800)), (2, 1, clocked(2500, False))), 22, 14),
        (cores((4, 1, {"cpu_capacity": 414}), (4, 1, {"cpu_capacity": 1024})), 8, 4),
        (SIXTEEN | V2 | {"sys/fs/cgroup/user.slice/cpu.max": "450000 100000"}, 32, 4),
        (SIXTEEN | V2 | {"sys/fs/cgroup/user.slice/job/cpu.max": "max 100000"}, 32, 16),
        (SIXTEEN | V2 | {"sys/fs/cgroup/cpu.max": "20000 100000"}, 32, 1),
        (
            SIXTEEN
            | V1
            | {
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 3000,
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": 1000,
            },
            32,
            3,
        ),
        (
            SIXTEEN
            | V1
            | {
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1,
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": 1000,
            },
            32,
            16,
        ),
        ({}, 5, 5),
    ],
    ids=[
        "smt",
        "affinity",
        "hybrid",
        "low-power island",
        "big.little",
        "v2 parent quota",
        "v2 no quota",
        "tiny quota",
        "v1 quota",
        "v1 no quota",
        "no sysfs",
    ],
)
def test_thread_count(tmp_path, files, allowed, expected):
    assert best_thread_count(write_tree(tmp_path, files), set(range(allowed))) == expected


def test_a_v2_parent_binds_and_its_page_cache_is_free(tmp_path):
    group = "sys/fs/cgroup/user.slice"
    files = {
        f"{group}/job/memory.max": "max",
        f"{group}/memory.max": 9000,
        f"{group}/memory.high": 8000,
        f"{group}/memory.current": 5000,
        f"{group}/memory.stat": "anon 3000\nactive_file 500\ninactive_file 1500",
    }
    assert system_memory(write_tree(tmp_path, V2 | files)) == (8000, 5000)


def test_a_v1_container_sees_its_group_at_the_root(tmp_path):
    files = {
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 9000,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 7000,
        "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 1000",
    }
    assert system_memory(write_tree(tmp_path, V1 | files)) == (9000, 3000)


def test_no_limit_leaves_the_machine(tmp_path):
    files = {"sys/fs/cgroup/memory/memory.limit_in_bytes": 9223372036854771712}
    assert (
        system_memory(write_tree(tmp_path, V1 | files)).total == system_memory(tmp_path / "x").total
    )


@pytest.mark.parametrize(
    "stored", [None, "{", "[]", '{"version": 1, "entries": 3}', '{"version": 9}']
)
def test_the_probe_is_cached_and_a_damaged_cache_is_replaced(tmp_path, monkeypatch, stored):
    monkeypatch.setenv("OFFLOAD_CACHE", str(tmp_path))
    monkeypatch.setattr(host, "PROCESSOR_SECONDS", 0)
    monkeypatch.setattr(host, "DRIVE_SECONDS", 0)
    monkeypatch.setattr(host, "DRIVE_SAMPLE_BYTES", 2**23)
    if stored:
        (tmp_path / "probe.json").write_text(stored)
    first = host.probe(choose_isa(), tmp_path, [], 2**24)
    assert host.probe(choose_isa(), tmp_path, [], 2**24) == first
    assert host.probe(choose_isa(), tmp_path, [], 2**26).ram != first.ram
    assert json.loads((tmp_path / "probe.json").read_text())["version"] == 1
    assert [path.name for path in tmp_path.iterdir()] == ["probe.json"]


@pytest.mark.parametrize(
    ("path", "is_wsl", "is_slow"),
    [("/mnt/my c/m", True, True), ("/home/m", True, False), ("/mnt/my c/m", False, False)],
)
def test_a_windows_drive_is_known_by_its_mount(tmp_path, monkeypatch, path, is_wsl, is_slow):
    (tmp_path / "self").mkdir()
    (tmp_path / "self/mounts").write_text(
        "/dev/sdc / ext4 rw 0 0\nC:\\134 /mnt/my\\040c 9p rw,aname=drvfs 0 0\n"
    )
    monkeypatch.setattr(system, "is_wsl", lambda: is_wsl)
    monkeypatch.setattr("psutil.PROCFS_PATH", str(tmp_path))
    assert system.is_on_windows_drive(Path(path)) is is_slow


def test_a_model_on_a_windows_drive_is_warned_of(monkeypatch, caplog, llama):
    monkeypatch.setattr("offload.loading.loader.is_on_windows_drive", lambda _: True)
    offload.load(llama)
    assert "Windows drive" in caplog.text


def test_the_rates_of_training_are_measured_once(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFLOAD_CACHE", str(tmp_path))
    monkeypatch.setattr(training, "TIMED_WRITES", 2)
    first, second = (
        (training.matmul_rate(torch.float32), training.drive_rates(tmp_path)) for _ in range(2)
    )
    assert first == second


@pytest.mark.parametrize(
    ("written", "size", "direct", "is_read"),
    [(9, 9, "1", True), (1, 1, "1", False), (9, 99, "1", False), (9, 9, "0", False)],
)
def test_the_probe_reads_a_checkpoint_that_is_large_uncached_and_has_no_holes(
    tmp_path, monkeypatch, written, size, direct, is_read
):
    monkeypatch.setenv("OFFLOAD_DIRECT_IO", direct)
    monkeypatch.setenv("OFFLOAD_CACHE", str(tmp_path))
    monkeypatch.setattr(host, "PROCESSOR_SECONDS", 0)
    monkeypatch.setattr(host, "DRIVE_SAMPLE_BYTES", 2**23)
    monkeypatch.setattr(host, "read_rate", spy := mock.Mock(return_value=1e9))
    with (path := tmp_path / "weights").open("wb") as stream:
        stream.write(os.urandom(written * 2**20))
        stream.truncate(size * 2**20)
        os.fsync(stream)
    host.probe(choose_isa(), tmp_path, files := [LocalFile(path)], 2**24)
    assert (spy.call_args.args[0] == files) == is_read
