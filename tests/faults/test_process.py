"""What the rest of the process and the machine may do to a model: take its memory, send signals,
fork, and call it from another thread."""

import itertools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
import torch
from support.tiny import token_ids
from support.workloads import Trainee, decoding, is_same

import offload
from offload.machine.cgroups import MemoryLimit
from offload.memory import governor
from offload.memory.paging import paged_array


@contextmanager
def meanwhile(action):
    """Repeats it on another thread."""
    stop = threading.Event()

    def repeat():
        action()
        while not stop.wait(0.001):
            action()

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        result.result()


@contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture
def free(monkeypatch):
    """A list of the system's free bytes, for the test to change."""
    free = [10**10]
    monkeypatch.setattr(governor, "system_memory", lambda: MemoryLimit(10**11, free[0]))
    monkeypatch.setattr(governor, "WATCH_SECONDS", 0.002)
    return free


@contextmanager
def rival(free):
    """Another program, which takes nearly all of the memory and gives it back, again and again."""
    amounts = itertools.cycle([5 * 10**7] * 5 + [10**10] * 5)
    with meanwhile(lambda: free.__setitem__(0, next(amounts))):
        yield


def test_decoding_while_another_program_takes_the_memory(workload, free):
    expected = workload.run(model := workload.load())
    budgets = {offload.stats(model).budget_bytes}
    with rival(free), meanwhile(lambda: budgets.add(offload.stats(model).budget_bytes)):
        for _ in range(3):
            assert is_same(workload.run(model), expected)
    assert min(budgets) < max(budgets) / 2


def test_training_while_another_program_takes_the_memory(llama, free):
    expected, trainee = Trainee(llama).finish(), Trainee(llama)
    with rival(free):
        while trainee.steps < trainee.STEPS:
            with suppress(offload.BudgetError):  # a step cannot start while the memory is gone
                trainee.finish()
    assert torch.equal(trainee.finish(), expected)
    assert offload.stats(trainee.model).bytes_written


def test_memory_is_still_given_back_after_the_system_could_not_be_asked(medium, free, monkeypatch):
    model, ask, errors = offload.load(medium), governor.system_memory, [OSError(24, "")] * 9

    def ask_or_fail():
        if errors:
            raise errors.pop()
        return ask()

    monkeypatch.setattr(governor, "system_memory", ask_or_fail)
    wait_until(lambda: not errors)
    assert offload.stats(model).resident_bytes > 9e7
    free[0] = 0
    wait_until(lambda: offload.stats(model).resident_bytes < 1e7)


def test_a_hail_of_signals_changes_nothing(workload):
    expected, received = workload.run(model := workload.load()), []
    with (
        handling(signal.SIGUSR1, lambda *_: received.append(1)),
        meanwhile(lambda: os.kill(os.getpid(), signal.SIGUSR1)),
    ):
        assert is_same(workload.run(model), expected)
    assert received


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGUSR1])
def test_a_handler_that_raises_does_not_cut_an_update_in_half(new_trainee, monkeypatch, number):
    def time_out(*_):
        raise TimeoutError

    def defer_with_a_signal(array, update, **options):
        def run(*arguments):
            update.run(*arguments)
            if next(updates) == 5:
                signal.raise_signal(number)

        defer(array, update._replace(run=run), **options)

    expected, defer, updates = (
        new_trainee().finish(),
        paged_array.PagedArray.defer,
        itertools.count(),
    )
    monkeypatch.setattr(paged_array.PagedArray, "defer", defer_with_a_signal)
    trainee = new_trainee()
    with handling(number, time_out), pytest.raises(TimeoutError):
        trainee.finish()
    assert torch.equal(trainee.finish(), expected)


def test_a_data_loader_forks_in_the_middle_of_training(new_trainee):
    def fork_workers(*_):
        loader = torch.utils.data.DataLoader(
            range(2), num_workers=1, multiprocessing_context="fork"
        )
        assert [*map(int, loader)] == [0, 1]

    expected, trainee = new_trainee().finish(), new_trainee()
    trainee.model.model.norm.register_forward_hook(fork_workers)
    assert torch.equal(trainee.finish(), expected)


def test_a_worker_that_is_forked_during_another_threads_call_gets_an_error(request):
    workload = decoding("dense", request.getfixturevalue)
    expected, barrier = workload.run(model := workload.load()), threading.Barrier(2)

    def pause(*_):
        hook.remove()
        barrier.wait(), barrier.wait()

    hook = model.model.norm.register_forward_hook(pause)
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 10}
    loader = torch.utils.data.DataLoader([0], collate_fn=lambda _: workload.run(model), **options)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(workload.run, model)
        barrier.wait()
        try:
            with pytest.raises(offload.OffloadError, match="forked"):
                next(iter(loader))
        finally:
            barrier.wait()
    assert is_same(answer.result(), expected)


def test_another_thread_uses_the_parts_of_a_model(workload, tmp_path):
    def use_parts():
        return model.model(token_ids(2, 5)).last_hidden_state, model.lm_head.weight + 0

    def use_parts_again():
        assert all(map(is_same, use_parts(), parts))
        model.save_pretrained(tmp_path)
        offload.stats(model)

    expected = workload.run(model := workload.load())
    parts = use_parts()
    with meanwhile(use_parts_again):
        for _ in range(2):
            assert is_same(workload.run(model), expected)


@pytest.mark.parametrize("is_streamed", [True, False])
def test_another_thread_closes_a_model_in_mid_answer(request, llama, is_streamed):
    workload = decoding("sheets", request.getfixturevalue) if is_streamed else None
    model = workload.load() if workload else offload.load(llama, dtype=torch.float32)
    steps = []

    def answer():
        allow = lambda *_: steps.append(1) or [5]  # noqa: E731
        while True:
            model.generate(token_ids(), max_new_tokens=20, prefix_allowed_tokens_fn=allow)

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(answer)
        wait_until(lambda: len(steps) > 5)
        offload.close(model)
        with pytest.raises(offload.OffloadError, match="closed"):
            result.result()
