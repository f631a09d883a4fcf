import itertools
import random

import pytest

from offload.hybrid.planning.expert_schedule import ExpertCosts, count_to_copy


def finish(costs, resident, copied, on_cpu):
    """The three clocks, played for any choice of experts, with launches free."""
    gpu = sum(map(costs.on_gpu, resident))
    for place, tokens in enumerate(sorted(copied, reverse=True), 1):
        gpu = max(gpu, place * costs.copy) + costs.on_gpu(tokens)
    return max(gpu, sum(map(costs.on_cpu, on_cpu)))


@pytest.mark.parametrize("seed", range(30))
def test_within_five_percent_of_the_best_of_all_divisions(seed):
    rng = random.Random(seed)
    costs = ExpertCosts(1, rng.uniform(0.02, 0.3), 0.06, 0.001, rng.uniform(0.5, 5))
    tokens = [rng.choice([1, 1, rng.randint(1, 100)]) for _ in range(rng.randint(1, 10))]
    resident, others = tokens[: (cut := rng.randrange(len(tokens)))], sorted(tokens[cut:])[::-1]
    best = min(
        finish(
            costs,
            resident,
            itertools.compress(others, way),
            itertools.compress(others, (not e for e in way)),
        )
        for way in itertools.product((False, True), repeat=len(others))
    )
    count, seconds = count_to_copy(costs, resident, others)
    assert seconds == pytest.approx(finish(costs, resident, others[:count], others[count:]))
    assert seconds <= 1.05 * best


def test_small_experts_are_not_worth_their_launches():
    costs = ExpertCosts(5e-5, 1e-6, 1e-5, 1e-8, 1e-4)
    assert count_to_copy(costs, [], [1] * 8)[0] > 0
    assert count_to_copy(costs._replace(launch=1e-5), [], [1] * 8)[0] == 0
