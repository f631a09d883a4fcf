"""Short and failed reads, and a full disk. test_drive.py runs these with shim.c preloaded."""

import copy
import ctypes
import errno
import os
import shutil
from contextlib import contextmanager

import pytest
import torch
from support.tiny import token_ids
from support.workloads import decoding, is_same

import offload
from offload.storage import weight_cache

READS, WRITES, NEVER = 1, 2, 2**62
FAILURES = {"a failed read": (READS, errno.EIO), "a full disk": (WRITES, errno.ENOSPC)}
PLACES = 12  # at which each failure strikes

either_failure = pytest.mark.parametrize("failure", FAILURES)


class Drive:
    def __init__(self, folder):
        self._shim, self._folder = ctypes.CDLL(None), os.fsencode(folder)

    @contextmanager
    def _armed(self, kinds, error, start, stop):
        self._shim.shim_arm(self._folder, kinds, error, *map(ctypes.c_long, (start, stop)))
        try:
            yield
        finally:
            self._shim.shim_disarm()

    @contextmanager
    def choppy(self):
        with self._armed(READS | WRITES, 0, 0, NEVER):
            yield
        assert self._shim.shim_faults()

    def failures(self, failure, run_dry):
        """Contexts in which it strikes at places all through what `run_dry` does, once or for
        good. Each takes an error that names the cause, and some must get one."""
        kinds, error = FAILURES[failure]
        with self._armed(kinds, error, NEVER, NEVER):
            run_dry()
        calls, raised = self._shim.shim_calls(), []

        @contextmanager
        def striking(start, stop):
            try:
                with self._armed(kinds, error, start, stop):
                    yield
            except offload.OffloadError as found:
                raised.append(str(found))

        for place in range(PLACES):
            start = calls * (2 * place + 1) // (2 * PLACES + 1)
            yield from (striking(start, stop) for stop in (start + 1, NEVER))
        assert raised
        assert not [each for each in raised if os.strerror(error) not in each]


@pytest.fixture
def drive(tmp_path_factory):
    return Drive(tmp_path_factory.getbasetemp())


def test_decoding_through_short_transfers(workload, drive, monkeypatch):
    expected = workload.run(workload.load())
    monkeypatch.setattr("offload.tensor.weight.UNIT_BYTES", 16384)  # several sectors
    with drive.choppy():
        assert is_same(workload.run(workload.load()), expected)


def test_decoding_goes_on_after_a_failed_read(workload, drive):
    expected = workload.run(model := workload.load())
    for striking in drive.failures("a failed read", lambda: workload.run(model)):
        with striking:
            assert is_same(workload.run(model), expected)
        assert is_same(workload.run(model), expected)


def test_kv_blocks_on_a_full_disk(request, drive):
    workload = decoding("sheets", request.getfixturevalue)
    expected = workload.run(workload.load())
    for striking in drive.failures("a full disk", lambda: workload.run(workload.load())):
        model = workload.load()  # its scratch file has no KV blocks of an earlier answer
        with striking:
            assert is_same(workload.run(model), expected)
        assert is_same(workload.run(model), expected)


@pytest.mark.parametrize(
    ("failure", "quantize"),
    [("a failed read", None), ("a failed read", "q8_0"), ("a full disk", "q8_0")],
)
def test_loading(llama, drive, failure, quantize):
    def load_and_run():
        return offload.load(llama, quantize=quantize)(token_ids()).logits

    def from_the_start():
        weight_cache.clear()
        return load_and_run()

    expected = from_the_start()
    with drive.choppy():
        assert torch.equal(from_the_start(), expected)
    for striking in drive.failures(failure, from_the_start):
        with striking:
            assert torch.equal(from_the_start(), expected)
        assert torch.equal(load_and_run(), expected)


@either_failure
def test_a_save_replaces_all_of_the_old_one_or_none(llama, streaming, tmp_path, drive, failure):
    model, folder = offload.load(llama), tmp_path / "saved"

    def contents():
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    def save():
        model.save_pretrained(folder, max_shard_size="60kB")

    def put_old_back():  # New shards avoid the names of those that are there.
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(llama, folder)

    put_old_back()
    old = contents()
    save()
    new = contents()
    put_old_back()
    with drive.choppy():
        save()
    assert contents() == new != old
    for striking in drive.failures(failure, save):
        put_old_back()
        expected = old
        with striking:
            save()
            expected = new
        assert contents() == expected


@either_failure
def test_a_wrap_that_fails_leaves_the_weights(reference, drive, failure):
    expected = reference(token_ids()).logits
    for striking in drive.failures(failure, lambda: offload.wrap(copy.deepcopy(reference))):
        module = copy.deepcopy(reference)
        with striking:
            offload.wrap(module)
        assert is_same(module(token_ids()).logits, expected)


def test_training_through_short_transfers(new_trainee, drive):
    expected = new_trainee().finish()
    with drive.choppy():
        assert torch.equal(new_trainee().finish(), expected)


@either_failure
def test_training_goes_on_exactly_or_says_that_its_state_is_lost(new_trainee, drive, failure):
    expected = new_trainee().finish()
    for striking in drive.failures(failure, new_trainee().finish):
        trainee = new_trainee()
        with striking:
            trainee.finish()
        with unless_lost():
            assert torch.equal(trainee.finish(), expected)


@contextmanager
def unless_lost():
    try:
        yield
    except offload.OffloadError as error:
        if "training state is lost" not in str(error):
            raise
