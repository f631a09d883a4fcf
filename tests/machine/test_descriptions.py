"""Described machines, and plans for them."""

import json
import random
from dataclasses import asdict
from pathlib import Path

import pytest
from support.commands import invoke
from support.decoding import write_decoder
from support.mixtures import write_mixture

import offload
from offload.benchmarking.synthetic import write_synthetic
from offload.machine.description import read_machine, shipped_machines, write_machine

VERSION_1 = Path(__file__).with_name("machine-version-1.json")  # saved by a probe; never edit it
SHIPPED = json.dumps({"version": 1} | asdict(read_machine("rtx3060")), indent=2)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_synthetic(folder := tmp_path_factory.mktemp("described"), 300 * 10**6)
    return folder


def test_every_shipped_machine_survives_being_written(tmp_path):
    assert {"cxl-server", "laptop-8gb", "rtx3060", "rtx4090"} < set(shipped_machines())
    for name in shipped_machines():
        write_machine(machine := read_machine(name), tmp_path / "copy.json")
        assert machine.name == name
        assert read_machine(tmp_path / "copy.json") == machine


def test_a_stored_description_opens_whole():
    machine, stored = read_machine(VERSION_1), json.loads(VERSION_1.read_text())
    assert (machine.cpu, machine.ram_bytes) == (stored["cpu"], stored["ram_bytes"])
    assert machine.rates.kernel == stored["rates"]["kernel"]


def test_a_description_with_a_rate_of_small_reads_opens(tmp_path):
    stored = json.loads(VERSION_1.read_text())
    stored["rates"]["requests"] = 1e5
    (tmp_path / "machine.json").write_text(json.dumps(stored))
    assert read_machine(tmp_path / "machine.json") == read_machine(VERSION_1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_description_that_was_edited_on_windows(tmp_path, encoding):
    (path := tmp_path / "mine.json").write_text(SHIPPED, encoding, newline="\r\n")
    assert read_machine(path) == read_machine("rtx3060")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "has version 2"),
        ({"version": None}, "no version"),
        ({"ram_bytes": "32GB"}, "`ram_bytes` must be a positive number"),
        ({"ram_bytes": float("nan")}, "`ram_bytes` must be a positive number"),
        ({"rma_bytes": 1}, "`rma_bytes` is not a setting"),
        ({"card": None}, "both `card` and `rates.gpu`"),
        ({"rates": {"ram": 1e9}}, "`rates.kernel` must be"),
    ],
)
def test_a_bad_description_names_the_field(tmp_path, change, cause):
    (path := tmp_path / "bad.json").write_text(json.dumps(json.loads(SHIPPED) | change))
    with pytest.raises(offload.OffloadError, match=cause):
        read_machine(path)


def test_a_damaged_description_is_read_or_refused(tmp_path):
    rng, whole, refused = random.Random(0), SHIPPED.encode(), 0
    for _ in range(300):
        start = rng.randrange(len(whole))
        filler = rng.choice([b"", b"null", b"-", b"[]", b"\xff", b"e999", b"}"])
        (tmp_path / "m").write_bytes(whole[:start] + filler + whole[start + rng.randrange(9) :])
        try:
            assert read_machine(tmp_path / "m").rates.kernel > 0
        except offload.OffloadError:
            refused += 1
    assert 100 < refused < 300


def test_more_ram_a_faster_drive_and_more_vram_each_buy_speed(model):
    def speed(*flags):
        outcome = invoke("plan", model, "--machine", "rtx3060", "--json", *flags)
        assert outcome.status == 0, outcome.err
        return json.loads(outcome.out)["tokens_per_second"]

    little = invoke("plan", model, "--machine", "rtx3060", "--gpu", "200MB", "--json").out
    ram = str(json.loads(little)["least_budget_bytes"] + 50 * 10**6)
    assert (
        speed("--gpu", "200MB", "--ram", ram)
        < speed("--gpu", "200MB", "--ram", ram, "--drive", "7GB/s")
        < speed("--gpu", "200MB")
        < speed()
    )
    assert "Simulated for rtx3060" in invoke("plan", model, "--machine", "rtx3060").out


def planned_with(folder, model, rates, **options):
    stored = json.loads(SHIPPED)
    stored["rates"] |= rates
    (path := folder / "changed.json").write_text(json.dumps(stored))
    return offload.plan(model, machine=path, gpu=0, **options)


def test_slow_unpacking_bounds_only_quantized_weights(tmp_path, model):
    slow = {"unpacking": 1e8}
    plain = planned_with(tmp_path, model, slow)
    assert plain.tokens_per_second == planned_with(tmp_path, model, {}).tokens_per_second
    quantized = planned_with(tmp_path, model, slow, quantize="q8_0")
    assert quantized.tokens_per_second == pytest.approx(1e8 / (plain.cpu_bytes / 2), rel=0.05)


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_each_format_has_a_speed_of_its_own(tmp_path, name):
    write_decoder(model := tmp_path / "model", name, hidden_size=256, intermediate_size=256)

    def speeds(format_name, one_token, prompt):
        formats = [{"name": format_name, "one_token": one_token, "prompt": prompt}]
        rates = {"unpacking": 1e10, "formats": formats}
        plan = planned_with(tmp_path, model, rates, quantize="q8_0")
        return plan.tokens_per_second, plan.prefill_tokens_per_second

    slow, slower = speeds("Q8_0", 1e-4, 1e-4), speeds("Q8_0", 1e-5, 1e-5)
    assert slow == pytest.approx([10 * each for each in slower], rel=0.05)
    assert speeds("IQ2_XXS", 1e-5, 1e-5)[0] > 50 * slow[0]


def test_each_layer_that_misses_an_expert_waits_for_the_drives_latency(tmp_path):
    write_mixture(model := tmp_path / "moe", "qwen3_moe", 64, moe_intermediate_size=256)
    late, least = {"drive_latency": 1.0}, planned_with(tmp_path, model, {}).least_budget_bytes
    assert 2.5 < 1 / planned_with(tmp_path, model, late, ram=least).tokens_per_second < 3.1
    assert planned_with(tmp_path, model, late).tokens_per_second > 10


def test_ram_too_small_for_cuda_is_planned_on_the_cpu(model):
    on_cpu = invoke("plan", model, "--machine", "rtx3060", "--gpu", "0", "--json").out
    ram = json.loads(on_cpu)["least_budget_bytes"] + 400 * 10**6
    outcome = invoke("plan", model, "--machine", "rtx3060", "--ram", ram)
    assert "CUDA itself takes RAM" in outcome.out


def test_a_plan_says_which_host_it_assumed(model):
    flags = "--machine", "RTX 4060 Ti 16GB", "--cores", 12, "--ram-speed", "DDR5-6000"
    outcome = invoke("plan", model, *flags, "--pcie", "3.0", "--drive", "2GB/s")
    assert (
        "Simulated for rtx4060ti-16gb: AVX-512 with bf16 on 12 cores, 32 GiB of RAM at 72 GB/s, "
        "PCIe 3.0 x8 at 6.3 GB/s, a drive at 2 GB/s"
    ) in outcome.out


@pytest.mark.parametrize(
    "change", [("--drive", "7GB"), ("--cores", 8), ("--pcie", "4"), ("--ram-speed", "DDR4-3200")]
)
def test_a_change_needs_a_machine(model, change):
    assert f"{change[0]} changes the machine of" in invoke("plan", model, *change).err
