"""Real runs correct the cached rates. The kernels' clock and the cached rates are made up."""

import copy
import gc
import os

import pytest
import torch

import offload
from offload.formats.encodings import QUANT_TYPES
from offload.kernels.isa import choose_isa
from offload.machine.probes import host, observed_rates
from offload.machine.probes.cache import cached
from offload.machine.probes.observed_rates import ObservedRates
from offload.storage.files import LocalFile
from offload.tensor.matmul import WeightMatmul

GB = 10**9
PROBED = dict.fromkeys(("ram", "kernel", "rounded", "unrounded", "drive"), 10.0 * GB)


class Cached:
    """An entry from a quiet machine, and how often it has been measured."""

    def __init__(self, name):
        self.name, self.probes = name, 0
        self.rates()

    def rates(self):
        return cached(self.name, 0, self._measure, tuple(PROBED), False)

    def changes(self):
        """In GB/s."""
        changed = {field: rate for field, rate in self.rates().items() if rate != PROBED[field]}
        return {field: round(rate / GB, 1) for field, rate in changed.items()}

    def _measure(self, _):
        self.probes += 1
        return dict(PROBED)


@pytest.fixture
def processor(others):
    gc.collect()  # or the model of an earlier test could report during this one
    return Cached(host.processor_name(choose_isa()))


@pytest.mark.parametrize(
    ("run", "changes", "probes"),
    [
        ({"rate": 15}, {"ram": 15, "kernel": 15}, 1),
        ({"rate": 15, "busy": 2}, {"ram": 15, "kernel": 15}, 1),
        ({"rate": 10.5}, {}, 1),
        ({"rate": 7}, {}, 1),
        ({"rate": 2}, {}, 2),
        ({"rate": 2, "busy": 2}, {}, 1),
        ({"rate": 15, "more_threads": -1}, {"ram": 15, "kernel": 15}, 1),
        ({"rate": 2, "more_threads": -1}, {}, 1),
        ({"rate": 15, "more_threads": 1}, {}, 1),
        ({"rate": 90, "length": 20 * 10**6}, {}, 1),
        ({"rate": 15, "tokens": 1}, {}, 1),
        ({"rate": 15, "itemsize": 4}, {"ram": 15}, 1),
        ({"rate": 2, "packing": "Q4_K"}, {}, 1),
        ({"rate": 9, "packing": "Q4_K"}, {"rounded": 16}, 1),
        ({"rate": 9, "packing": "Q4_0"}, {}, 1),
    ],
    ids=str,
)
def test_what_a_runs_matmuls_correct(processor, others, monkeypatch, run, changes, probes):
    quant_type = QUANT_TYPES.get(run.get("packing"))
    itemsize = quant_type.itemsize if quant_type else run.get("itemsize", 2)
    observed = ObservedRates(choose_isa(), itemsize, quant_type, [], True)
    length, others.busy_cores = run.get("length", 20 * GB), run.get("busy", 0)
    threads = torch.get_num_threads() + run.get("more_threads", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    for _ in range(run.get("tokens", 9)):
        observed.note_token(length, length / (run["rate"] * GB))
    observed.note_token(length, 1e-6)  # an outlier
    observed.report()
    others.busy_cores = 0
    assert (processor.changes(), processor.probes) == (changes, probes)


@pytest.mark.parametrize(
    ("run", "changes", "probes"),
    [
        ({"rate": 15}, {"drive": 15}, 1),
        ({"rate": 2}, {}, 2),
        ({"rate": 2, "busy": 2}, {}, 1),
        ({"rate": 2, "in_bulk": False}, {}, 1),
        ({"rate": 15, "length": 10**6}, {}, 1),
        ({"rate": 15, "is_direct": False}, {}, 1),
        ({"rate": 15, "size": 2**30}, {}, 1),
    ],
    ids=str,
)
def test_what_a_runs_reads_correct(others, tmp_path, monkeypatch, run, changes, probes):
    monkeypatch.setattr(host, "DRIVE_SAMPLE_BYTES", 2**16)
    with (path := tmp_path / "weights").open("wb") as stream:
        stream.write(os.urandom(2**18))
        stream.truncate(run.get("size"))
        os.fsync(stream)
    file = LocalFile(path)
    file.is_direct = run.get("is_direct", True)
    drive = Cached(host.drive_name(file.device, True))
    observed = ObservedRates(choose_isa(), 2, None, [file], run.get("in_bulk", True))
    length, others.busy_cores = run.get("length", GB), run.get("busy", 0)
    observed.note_reads(length, length / (run["rate"] * GB))
    observed.report()
    others.busy_cores = 0
    assert (drive.changes(), drive.probes) == (changes, probes)


def test_the_cpus_caches_are_each_counted_once(tmp_path, monkeypatch):
    for cpu, sharers in enumerate(["0-1", "0-1", "2-3", "2-3"]):
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{cpu}/cache/index3").mkdir(parents=True)
        (folder / "size").write_text("98304K\n")
        (folder / "shared_cpu_list").write_text(f"{sharers}\n")
    monkeypatch.setattr(observed_rates, "allowed_cpus", lambda: range(4))
    assert observed_rates.cpu_cache_bytes(tmp_path) == 2 * 96 * 2**20


@pytest.fixture
def fast_kernels(monkeypatch):
    """They multiply 18 GB/s, and a tiny model is larger than the CPU's cache."""
    measured = WeightMatmul.cpu_work.fget
    steady = property(lambda own: (measured(own)[0], measured(own)[0] / (18 * GB)))
    monkeypatch.setattr(WeightMatmul, "cpu_work", steady)
    monkeypatch.setattr(observed_rates, "cpu_cache_bytes", lambda: 1)


def answer(model, batch=1):
    ids = torch.arange(3, 11).repeat(batch, 1)
    model.generate(ids, min_new_tokens=12, max_new_tokens=12, do_sample=False)


@pytest.mark.parametrize("is_closed", [True, False])
def test_a_model_corrects_the_rates_when_it_goes(processor, fast_kernels, llama, is_closed):
    answer(model := offload.load(llama))
    assert not processor.changes()
    if is_closed:
        offload.close(model)
    else:
        del model
        gc.collect()
    assert processor.changes()["ram"] == 18


def test_prompts_and_batches_correct_nothing(processor, fast_kernels, llama):
    answer(model := offload.load(llama), batch=2)
    for _ in range(6):
        model(torch.arange(3, 11)[None])
    offload.close(model)
    assert not processor.changes()


def test_streamed_weights_say_nothing_of_ram(processor, fast_kernels, llama, streaming):
    answer(model := offload.load(llama))
    offload.close(model)
    assert not processor.changes()


def test_a_deep_copy_still_runs_its_own_forward(llama):
    twin, called = copy.deepcopy(offload.load(llama)), []
    twin.lm_head.register_forward_hook(lambda *_: called.append(True))
    twin(torch.arange(3, 11)[None])
    assert called
