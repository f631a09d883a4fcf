import random
from dataclasses import replace

import pytest

from offload.hybrid.planning.update_split import UpdateClocks, UpdateWork
from offload.machine.description import read_machine

GPU, PAGE = read_machine("rtx4090").rates.gpu, 2**23
ADAMW = [(PAGE, True), (PAGE, False), (PAGE, True), (PAGE, True)]


def seconds(works, cpu_rate, gpu, on_gpu):
    clocks = UpdateClocks(cpu_rate, gpu)
    for index, work in enumerate(works):
        clocks.takes_gpu(work) if on_gpu is None else clocks.add(work, index < on_gpu)
    return clocks.seconds


@pytest.mark.parametrize("seed", range(20))
def test_the_split_is_near_the_best_for_pages_that_lie_alike(seed):
    rng = random.Random(seed)
    cpu_rate, gpu = 10 ** rng.uniform(8.5, 10.5), replace(GPU, link=10 ** rng.uniform(9.5, 10.8))
    held = rng.randrange(3)
    works = [UpdateWork.of(ADAMW, [each < held for each in range(4)])] * 60
    best = min(seconds(works, cpu_rate, gpu, count) for count in range(61))
    assert seconds(works, cpu_rate, gpu, None) <= 1.1 * best


def test_a_slow_cpu_shares_the_work_and_both_then_end_sooner():
    works = [UpdateWork.of(ADAMW, [False] * 4)] * 100
    alone = min(seconds(works, 3e9, GPU, count) for count in (0, 100))
    assert seconds(works, 3e9, GPU, None) < 0.9 * alone
